//! A graph keeps alive what it uses.

use std::sync::Arc;

use device_cache::{Buffer, Config};
use graph_pool::{Capture, GraphPool};

use crate::helpers::*;
use crate::rig::*;

on_both_backends![
    a_captured_buffer_can_be_dropped_after_its_graph,
    an_earlier_buffer_lives_until_the_graph_dies,
    an_earlier_graphs_output_is_kept_by_a_graph_that_reads_it,
    a_graph_dropped_in_flight_keeps_everything_until_it_has_run,
    a_graph_outlives_its_pool_cache_and_capture_stream,
    a_retained_values_drop_may_capture,
    a_request_waits_for_what_only_a_dropped_graph_keeps,
];

fn a_captured_buffer_can_be_dropped_after_its_graph(rig: &Rig) {
    let (cache, pool, [a, b]) = pooled(rig, Config::new());
    for value in 1..4 {
        let mut buffer = a.alloc(4 * MIB).unwrap();
        write_on(&b, &mut buffer, 0);
        a.wait_for(&b).unwrap();
        let (mut graph, ()) = captured(&pool, &a, || buffer.fill(value).unwrap());
        graph.launch(&a).unwrap();
        assert_holds(&buffer, value);
        drop(graph);
        drop(buffer);
    }
    drop(pool);
    assert_all_goes(&cache);
}

fn an_earlier_buffer_lives_until_the_graph_dies(rig: &Rig) {
    let (cache, pool, [a]) = pooled(rig, Config::new());
    let bare_copy = |to: &Buffer, from: &Buffer| unsafe {
        a.stream().copy(to.ptr(), from.ptr(), from.len()).unwrap();
    };
    type Use<'a> = &'a dyn Fn(&Capture, &mut Buffer, Buffer);
    let uses: [Use<'_>; 4] = [
        &|_, output, weights| output.copy_from(&weights).unwrap(),
        &|capture, output, weights| {
            capture.keep(&weights).map(|()| bare_copy(output, &weights)).unwrap()
        },
        &|_, output, mut weights| {
            weights.record_use(&a).map(|()| bare_copy(output, &weights)).unwrap()
        },
        &|capture, output, weights| {
            bare_copy(output, &weights);
            capture.retain(weights).unwrap();
        },
    ];
    for use_and_drop in uses {
        let (weights, capture) = (filled(&a, 32 * MIB, 1), pool.capture(&a).unwrap());
        let mut output = a.alloc(32 * MIB).unwrap();
        use_and_drop(&capture, &mut output, weights);
        let mut graph = capture.finish().unwrap();
        let canary = filled(&a, 32 * MIB, 2);
        cache.trim().unwrap();
        graph.launch(&a).unwrap();
        assert_holds(&output, 1);
        assert_holds(&canary, 2);
        assert_eq!(cache.stats().requested_bytes, 64 * MIB);
        drop(graph);
        assert_eq!(cache.stats().requested_bytes, 32 * MIB);
    }
}

fn an_earlier_graphs_output_is_kept_by_a_graph_that_reads_it(rig: &Rig) {
    let (_, pool, [a]) = pooled(rig, Config::new());
    let (mut first, middle) = captured(&pool, &a, || filled(&a, 4 * MIB, 1));
    let (mut second, output) = captured(&pool, &a, || {
        let mut output = a.alloc(4 * MIB).unwrap();
        output.copy_from(&middle).map(|()| output).unwrap()
    });
    drop(middle);
    let (mut third, ()) = captured(&pool, &a, || drop(filled(&a, 4 * MIB, 3)));
    [&mut first, &mut third, &mut second].into_iter().for_each(|graph| graph.launch(&a).unwrap());
    assert_holds(&output, 1);
}

fn a_graph_dropped_in_flight_keeps_everything_until_it_has_run(rig: &Rig) {
    for config in backings() {
        let (cache, pool, [a, b]) = pooled(rig, config.max_wait(std::time::Duration::ZERO));
        let (value, weights, mut output) =
            (Arc::new(()), filled(&a, 8 * MIB, 1), filled(&b, 8 * MIB, 0));
        let capture = pool.capture(&b).unwrap();
        let mut scratch = b.alloc(8 * MIB).unwrap();
        scratch.copy_from(&weights).and(output.copy_from(&scratch)).unwrap();
        capture.retain(value.clone()).unwrap();
        let (mut graph, gate) = (capture.finish().unwrap(), hold(&b));
        graph.launch(&b).unwrap();

        let waits = rig.calls(HOST_WAITS);
        drop((graph, pool, weights, scratch));
        assert_eq!(rig.calls(HOST_WAITS), waits);
        cache.trim().unwrap();
        assert_eq!(cache.private_pools().iter().map(|it| it.users).collect::<Vec<_>>(), [1]);
        assert!(gate.is_holding() && Arc::strong_count(&value) == 2);
        assert_eq!(cache.stats().live_buffers, 2);

        gate.open();
        assert_holds(&output, 1);
        rig.device.synchronize().unwrap();
        assert_eq!((cache.private_pools(), Arc::strong_count(&value)), (vec![], 1));
    }
}

fn a_graph_outlives_its_pool_cache_and_capture_stream(rig: &Rig) {
    let (mut graph, output) = {
        let (cache, [a]) = rig.cache(Config::new());
        captured(&GraphPool::new(&cache).unwrap(), &a, || filled(&a, 8 * MIB, 1))
    };
    let (_, [elsewhere]) = rig.cache(Config::new());
    std::thread::scope(|scope| scope.spawn(|| graph.launch(&elsewhere)).join().unwrap()).unwrap();
    assert_holds(&output, 1);
}

fn a_request_waits_for_what_only_a_dropped_graph_keeps(rig: &Rig) {
    let (_, pool, [a]) = pooled(rig, limited(GIB));
    let mut weights = a.alloc(600 * MIB).unwrap();
    let (mut graph, ()) = captured(&pool, &a, || weights.fill(1).unwrap());
    a.stream().delay(std::time::Duration::from_millis(20)).unwrap();
    graph.launch(&a).unwrap();
    drop((graph, weights));
    assert_holds(&filled(&a, 600 * MIB, 2), 2);
}

fn a_retained_values_drop_may_capture(rig: &Rig) {
    struct Captures(GraphPool, device_cache::Instance, std::sync::mpsc::Sender<()>);
    impl Drop for Captures {
        fn drop(&mut self) {
            captured(&self.0, &self.1, || drop(filled(&self.1, KIB, 1)));
            self.2.send(()).unwrap();
        }
    }
    let ((_, pool, [a]), (drops, dropped)) =
        (pooled(rig, Config::new()), std::sync::mpsc::channel());
    for is_finished in [true, false] {
        let capture = pool.capture(&a).unwrap();
        capture.retain(Captures(pool.clone(), a.clone(), drops.clone())).unwrap();
        drop(is_finished.then(|| capture.finish().unwrap()));
    }
    assert_eq!((dropped.try_iter().count(), pool.stats().users), (2, 1));
}

#[test]
fn what_a_discarded_capture_lets_go_of_may_queue_work() {
    for is_broken in [false, true] {
        let rig = Rig::sim();
        let (_, pool, [a, b]) = pooled(&rig, Config::new());
        let (memory, mut flag) = (a.alloc(KIB).unwrap(), filled(&b, KIB, 0));
        let (sender, receiver) = std::sync::mpsc::channel();
        let give_back = move |_| sender.send(flag.fill(1).map(|()| flag)).unwrap();
        let mut wrapped = unsafe { a.wrap(memory.ptr(), KIB, give_back) }.unwrap();
        let capture = pool.capture(&a).unwrap();
        wrapped.fill(2).unwrap();
        drop(wrapped);
        assert!(!is_broken || a.stream().synchronize().is_err());
        drop(capture);
        assert_holds(&receiver.try_recv().unwrap().unwrap(), 1);
    }
}
