//! Launches are ordered or refused.

use std::time::Duration;

use device_cache::{Config, Instance};
use graph_pool::{CaptureError, GraphPool};

use crate::helpers::*;
use crate::rig::*;

on_both_backends![
    launches_in_one_pool_follow_each_other_and_other_pools_overlap,
    a_launch_is_ordered_within_the_streams_of_its_buffers,
    a_launch_follows_the_readers_of_another_graphs_output,
    a_new_output_follows_launches_that_used_its_bytes,
    a_launch_that_cannot_be_ordered_is_refused,
    an_earlier_launch_is_followed_though_its_stream_is_captured_now,
    each_capture_prepares_for_the_latest_launch_on_a_stream_that_joins_it,
    a_reader_in_another_pool_follows_what_a_new_output_could_not,
    a_streams_last_use_is_awaited_once_and_then_forgotten,
    threads_that_launch_and_write_never_race,
];

/// Whether the stream's work stays unfinished for a while.
fn is_stuck(instance: &Instance) -> bool {
    !instance.stream().record_event().unwrap().wait_timeout(Duration::from_millis(100)).unwrap()
}

fn launches_in_one_pool_follow_each_other_and_other_pools_overlap(rig: &Rig) {
    let (cache, shared, [a, b, c]) = pooled(rig, Config::new());
    let apart = GraphPool::new(&cache).unwrap();
    let [mut first, mut second, mut third] = [&shared, &shared, &apart]
        .map(|pool| captured(pool, &a, || drop(filled(&a, 8 * MIB, 1))).0);
    let gate = hold(&a);
    first.launch(&a).and(second.launch(&b)).and(third.launch(&c)).unwrap();
    assert!(is_stuck(&b) && !is_stuck(&c) && gate.is_holding());
}

fn a_launch_is_ordered_within_the_streams_of_its_buffers(rig: &Rig) {
    let (_, pool, [feeder, a, launcher]) = pooled(rig, Config::new());
    let mut input = feeder.alloc(8 * MIB).unwrap();
    let (mut graph, output) = captured(&pool, &a, || {
        let mut output = a.alloc(8 * MIB).unwrap();
        output.copy_from(&input).map(|()| output).unwrap()
    });
    for (value, slow) in [(1, &feeder), (2, &launcher)] {
        slow.stream().delay(Duration::from_millis(20)).unwrap();
        input.fill(value).unwrap();
        graph.launch(&launcher).unwrap();
        input.fill(9).unwrap();
        assert_holds(&output, value);
    }
}

fn a_launch_follows_the_readers_of_another_graphs_output(rig: &Rig) {
    for is_dropped in [false, true] {
        let (_, pool, [a, reader]) = pooled(rig, Config::new());
        let (mut scribbler, ()) = captured(&pool, &a, || drop(filled(&a, 8 * MIB, 9)));
        let (mut producer, mut output) = captured(&pool, &a, || filled(&a, 8 * MIB, 1));
        producer.launch(&a).unwrap();

        let (copy, gate) = (reader.alloc(8 * MIB).unwrap(), hold(&reader));
        reader.wait_for(&a).and(output.record_use(&reader)).unwrap();
        unsafe { reader.stream().copy(copy.ptr(), output.ptr(), 8 * MIB) }.unwrap();
        let output = (!is_dropped).then_some(output);
        scribbler.launch(&a).unwrap();
        assert!(is_stuck(&a));
        gate.open();
        assert_holds(&copy, 1);
        output.iter().for_each(|overwritten| assert_holds(overwritten, 9));
    }
}

fn a_new_output_follows_launches_that_used_its_bytes(rig: &Rig) {
    let (_, pool, [a, b]) = pooled(rig, Config::new());
    let (mut scribbler, ()) = captured(&pool, &a, || drop(filled(&a, 8 * MIB, 9)));
    let gate = hold(&a);
    scribbler.launch(&a).unwrap();
    let (_graph, output) = captured(&pool, &b, || b.alloc(8 * MIB).unwrap());
    unsafe { b.stream().fill(output.ptr(), output.len(), 1) }.unwrap();
    gate.open();
    a.stream().synchronize().unwrap();
    assert_holds(&output, 1);
}

fn a_launch_that_cannot_be_ordered_is_refused(rig: &Rig) {
    let (cache, pool, [a, b]) = pooled(rig, Config::new());
    let (mut graph, output) = captured(&pool, &a, || filled(&a, KIB, 1));
    captured(&GraphPool::new(&cache).unwrap(), &a, || {
        assert_eq!(misuse(graph.launch(&b)), CaptureError::Unordered);
    });
    graph.launch(&b).unwrap();
    assert_holds(&output, 1);
}

fn threads_that_launch_and_write_never_race(rig: &Rig) {
    let (cache, [home, first, second]) = rig.cache(Config::new());
    let mut shared = filled(&home, 8 * MIB, 0);
    let graphs = [(1, &first), (2, &second), (3, &home)].map(|(value, on)| {
        (captured(&GraphPool::new(&cache).unwrap(), &home, || shared.fill(value).unwrap()).0, on)
    });
    std::thread::scope(|scope| {
        for (mut graph, on) in graphs {
            scope.spawn(move || (0..300).for_each(|_| graph.launch(on).unwrap()));
        }
        let mut snapshot = home.alloc(8 * MIB).unwrap();
        for _ in 0..100 {
            shared.fill(4).and(snapshot.copy_from(&shared)).unwrap();
            let mut value = [0];
            snapshot.download(0, &mut value).unwrap();
            assert_holds(&snapshot, value[0]);
        }
    });
}

#[test]
fn a_launch_on_the_stream_of_its_buffers_makes_one_driver_call() {
    let rig = Rig::sim();
    let (_, pool, [a, side]) = pooled(&rig, Config::new());
    let input = filled(&a, MIB, 1);
    let (mut graph, _output) = captured(&pool, &a, || {
        side.wait_for(&a).unwrap();
        let (mut middle, mut output) = (side.alloc(MIB).unwrap(), a.alloc(MIB).unwrap());
        middle.copy_from(&input).and(output.copy_from(&middle)).unwrap();
        a.wait_for(&side).map(|()| output).unwrap()
    });
    graph.launch(&a).unwrap();
    let before = rig.simulator().total_calls();
    (0..10).for_each(|_| graph.launch(&a).unwrap());
    assert_eq!(rig.simulator().total_calls(), before + 10);
}

fn a_streams_last_use_is_awaited_once_and_then_forgotten(rig: &Rig) {
    let (cache, pool, [a]) = pooled(rig, Config::new());
    let (mut graph, mut output) = captured(&pool, &a, || filled(&a, KIB, 1));
    let streams = rig.device.resources().streams;
    for _ in 0..3 {
        let reader = cache.new_instance().unwrap();
        let gate = hold(&reader);
        reader.wait_for(&a).and(output.record_use(&reader)).unwrap();
        output.record_last_use(&reader).unwrap();
        drop(reader);
        graph.launch(&a).unwrap();
        assert!(is_stuck(&a) && gate.is_holding());
        assert_eq!(rig.device.resources().streams, streams);
    }
}

fn a_reader_in_another_pool_follows_what_a_new_output_could_not(rig: &Rig) {
    let (cache, pool, [a, launcher, origin]) = pooled(rig, Config::new());
    let (mut scribbler, ()) = captured(&pool, &a, || drop(filled(&a, 8 * MIB, 9)));
    let gate = hold(&launcher);
    let (mut reader, _kept) = captured(&GraphPool::new(&cache).unwrap(), &origin, || {
        // Once its stream has joined this capture, nothing can be made to follow that launch.
        scribbler.launch(&launcher).and(launcher.wait_for(&origin)).unwrap();
        let (producer, output) = captured(&pool, &a, || a.alloc(8 * MIB).unwrap());
        origin.alloc(8 * MIB).unwrap().copy_from(&output).map(|()| producer).unwrap()
    });
    reader.launch(&origin).unwrap();
    assert!(is_stuck(&origin) && gate.is_holding());
}

fn an_earlier_launch_is_followed_though_its_stream_is_captured_now(rig: &Rig) {
    let (cache, pool, [a, b]) = pooled(rig, Config::new());
    let (_, [of_another_cache]) = rig.cache(Config::new());
    let (mut graph, ()) = captured(&pool, &a, || drop(filled(&a, KIB, 1)));
    let gate = hold(&of_another_cache);
    graph.launch(&of_another_cache).unwrap();
    captured(&GraphPool::new(&cache).unwrap(), &of_another_cache, || graph.launch(&b).unwrap());
    assert!(is_stuck(&b) && gate.is_holding());
}

fn each_capture_prepares_for_the_latest_launch_on_a_stream_that_joins_it(rig: &Rig) {
    let (cache, pool, [a, b]) = pooled(rig, Config::new());
    let (_, [joiner]) = rig.cache(Config::new());
    let (mut graph, ()) = captured(&pool, &a, || drop(filled(&a, KIB, 1)));
    let other_pool = GraphPool::new(&cache).unwrap();
    for _ in 0..2 {
        // This capture finds that the pool awaits nothing.
        a.stream().device().synchronize().unwrap();
        captured(&other_pool, &a, || ());
        let gate = hold(&joiner);
        graph.launch(&joiner).unwrap();
        captured(&other_pool, &a, || {
            joiner.wait_for(&a).unwrap();
            graph.launch(&b).unwrap();
            a.wait_for(&joiner).unwrap();
        });
        assert!(is_stuck(&b) && gate.is_holding());
    }
}
