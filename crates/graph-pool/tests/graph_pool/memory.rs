//! Graphs that share a pool need about as much as the largest.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use device_cache::{Buffer, Config, Instance};

use crate::helpers::*;
use crate::rig::*;

on_both_backends![
    seven_graphs_cost_the_largest_in_any_order_on_any_streams,
    a_capture_gets_what_the_callback_evicts_from_its_own_stream,
    a_capture_does_not_wait_for_a_stuck_stream_after_a_callback,
];

const ORDERS: [[usize; 7]; 4] = [
    [1, 2, 4, 8, 16, 32, 64],
    [64, 32, 16, 8, 4, 2, 1],
    [8, 32, 1, 4, 64, 2, 16],
    [32, 1, 16, 2, 8, 4, 64],
];

/// The output is allocated while the scratch is live, and so stays behind it.
fn step(instance: &Instance, input: &Buffer, batch: usize) -> Buffer {
    let (mut scratch, output) =
        (filled(instance, batch * 8 * MIB, 0), instance.alloc(input.len()).unwrap());
    scratch.copy_from(input).unwrap();
    unsafe { instance.stream().copy(output.ptr(), scratch.ptr(), output.len()) }.unwrap();
    output
}

fn seven_graphs_cost_the_largest_in_any_order_on_any_streams(rig: &Rig) {
    for (order, output_per_item) in ORDERS.into_iter().flat_map(|it| [(it, KIB), (it, 50 * KIB)]) {
        let (cache, pool, streams) = pooled::<7>(rig, Config::new());
        let mut buckets = Vec::new();
        for (batch, on) in order.into_iter().zip(&streams) {
            let input = on.alloc(batch * output_per_item).unwrap();
            let (graph, output) = captured(&pool, on, || step(on, &input, batch));
            buckets.push((graph, input, output, batch));
        }
        let stats = pool.stats();
        assert!(stats.reserved_bytes <= 512 * MIB / 100 * 102 + 16 * MIB, "{order:?}: {stats:?}");
        for (value, (graph, input, output, batch)) in (1..).zip(&mut buckets) {
            input.fill(value).unwrap();
            graph.launch(&streams[value as usize * 3 % 7]).unwrap();
            assert_holds(&step(&streams[0], input, *batch), value);
            assert_holds(output, value);
        }
        cache.check_invariants().unwrap();
    }
}

fn a_capture_gets_what_the_callback_evicts_from_its_own_stream(rig: &Rig) {
    let pages = Arc::new(Mutex::new(Vec::new()));
    let evictable = pages.clone();
    let evict = move |_: &_| evictable.lock().unwrap().pop().is_some();
    let (_cache, pool, [a]) = pooled(rig, limited(64 * MIB).on_pressure(evict));
    pages.lock().unwrap().extend((0..6).map(|_| filled(&a, 8 * MIB, 1)));
    let (mut graph, output) = captured(&pool, &a, || filled(&a, 32 * MIB, 2));
    graph.launch(&a).unwrap();
    assert_holds(&output, 2);
    let kept = std::mem::take(&mut *pages.lock().unwrap());
    assert!(kept.len() >= 3, "{} pages are left", kept.len());
    kept.iter().for_each(|page| assert_holds(page, 1));
}

/// Stream 0 is captured. The gate would open by itself if each of the callback's rounds waited anew.
fn a_capture_does_not_wait_for_a_stuck_stream_after_a_callback(rig: &Rig) {
    for (owner, stuck, is_granted) in [(0, 0, false), (0, 1, false), (2, 1, true)] {
        let blocks = Arc::new(Mutex::new(Vec::new()));
        let evictable = blocks.clone();
        let evict = move |_: &_| evictable.lock().unwrap().pop().is_some();
        let config = limited(64 * MIB).on_pressure(evict).max_wait(Duration::from_millis(100));
        let (_cache, pool, streams @ [_, _, _]) = pooled(rig, config);
        blocks.lock().unwrap().extend((0..256).map(|_| filled(&streams[owner], 256 * KIB, 1)));
        rig.device.synchronize().unwrap();
        let gate = hold(&streams[stuck]);
        let capture = pool.capture(&streams[0]).unwrap();
        let outcome = streams[0].alloc(32 * MIB);
        drop((capture, std::mem::take(&mut *blocks.lock().unwrap())));
        assert!(gate.is_holding(), "blocks on {owner}, and {stuck} is stuck");
        match is_granted {
            true => assert_eq!(outcome.unwrap().len(), 32 * MIB),
            false => assert_eq!(refusal(outcome).requested, 32 * MIB),
        }
    }
}

#[test]
fn a_watcher_sees_which_pool_a_page_is_of() {
    #[derive(Default)]
    struct Pages(std::sync::Mutex<Vec<device_cache::Reservation>>);
    impl device_cache::Watcher for Pages {
        fn reserved(&self, page: &device_cache::Reservation) {
            self.0.lock().unwrap().push(*page);
        }
        fn released(&self, page: &device_cache::Reservation) {
            self.0.lock().unwrap().retain(|known| known != page);
        }
    }

    let (rig, pages) = (Rig::sim(), std::sync::Arc::new(Pages::default()));
    let (cache, pool, [on]) = pooled(&rig, Config::new().watcher(pages.clone()));
    drop(on.alloc(64 * MIB).unwrap());
    let (graph, ()) = captured(&pool, &on, || drop(filled(&on, 10 * MIB, 1)));
    let held_by = |id| -> usize {
        pages.0.lock().unwrap().iter().filter(|it| it.private_pool == id).map(|it| it.len).sum()
    };
    let id = Some(pool.stats().id);
    assert_eq!([held_by(None), held_by(id)], [64 * MIB, 10 * MIB]);
    cache.trim().unwrap();
    assert_eq!([held_by(None), held_by(id)], [0, 10 * MIB]);
    drop((graph, pool));
    assert_all_goes(&cache);
    assert_eq!(held_by(id), 0);
}
