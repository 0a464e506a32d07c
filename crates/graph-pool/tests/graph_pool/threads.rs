//! What one thread does between the driver calls of another.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use device_cache::Config;
use gpu_sys::sim;
use graph_pool::GraphPool;

use crate::helpers::*;
use crate::rig::*;

on_both_backends![
    a_copy_across_streams_never_races_with_a_launch,
    a_launch_never_breaks_a_capture_that_forks_to_its_buffers_stream,
    a_synchronisation_hands_back_only_what_it_waited_for,
    a_download_holds_up_no_launch_of_another_pool,
];

/// Repeats `meanwhile` on another thread for as long as `rounds` takes.
fn beside(mut meanwhile: impl FnMut() + Send, rounds: impl FnOnce()) {
    struct Stop<'a>(&'a AtomicBool);
    impl Drop for Stop<'_> {
        fn drop(&mut self) {
            self.0.store(true, Relaxed);
        }
    }
    let is_over = AtomicBool::new(false);
    std::thread::scope(|scope| {
        let _stop = Stop(&is_over);
        scope.spawn(|| {
            while !is_over.load(Relaxed) {
                meanwhile();
                std::thread::yield_now();
            }
        });
        rounds();
    });
}

fn a_copy_across_streams_never_races_with_a_launch(rig: &Rig) {
    let (_, pool, [a, b]) = pooled(rig, Config::new());
    let (mut graph, output) = captured(&pool, &a, || {
        drop(filled(&a, MIB, 9));
        filled(&a, MIB, 1)
    });
    graph.launch(&a).unwrap();
    let mut snapshot = b.alloc(MIB).unwrap();
    let copy = |_| snapshot.copy_from(&output).map(|()| assert_holds(&snapshot, 1)).unwrap();
    let launch = || {
        (0..4).for_each(|_| graph.launch(&a).unwrap());
        a.stream().synchronize().unwrap();
    };
    beside(launch, || (0..1000).for_each(copy));
}

fn a_launch_never_breaks_a_capture_that_forks_to_its_buffers_stream(rig: &Rig) {
    let (cache, pool, [origin, side, launcher]) = pooled(rig, Config::new());
    let (mut graph, _output) = captured(&pool, &side, || filled(&side, KIB, 1));
    let other = GraphPool::new(&cache).unwrap();
    let capture = |_| {
        captured(&other, &origin, || {
            std::thread::sleep(Duration::from_micros(50));
            side.wait_for(&origin).unwrap();
            drop(filled(&side, KIB, 1));
            origin.wait_for(&side).unwrap();
        });
    };
    beside(|| drop(graph.launch(&launcher)), || (0..300).for_each(capture));
}

fn a_synchronisation_hands_back_only_what_it_waited_for(rig: &Rig) {
    let (cache, [a]) = rig.cache(Config::new());
    let round = |_| {
        let outputs = || [(); 32].map(|()| a.alloc(2 * MIB).unwrap());
        let outputs = captured(&GraphPool::new(&cache).unwrap(), &a, outputs).1;
        outputs.into_iter().for_each(|mut output| output.fill(1).unwrap());
    };
    beside(|| drop(rig.device.synchronize()), || (0..100).for_each(round));
    assert_all_goes(&cache);
}

fn a_download_holds_up_no_launch_of_another_pool(rig: &Rig) {
    let (cache, pool, [a, b, c]) = pooled(rig, Config::new());
    let (_graph, output) = captured(&pool, &a, || filled(&a, KIB, 1));
    let (mut unrelated, _kept) =
        captured(&GraphPool::new(&cache).unwrap(), &b, || filled(&b, KIB, 1));
    unrelated.launch(&c).unwrap();
    std::thread::scope(|scope| {
        let gate = hold(&a);
        scope.spawn(|| output.download(0, &mut [0]).unwrap());
        std::thread::sleep(Duration::from_millis(50));
        unrelated.launch(&c).unwrap();
        assert!(gate.is_holding());
    });
}

#[test]
fn work_across_streams_never_races_with_a_capture_that_comes_and_goes() {
    for launches in [false, true] {
        let rig = Rig::sim_with(sim::Config::new().progress(sim::Progress::Lag(1000)));
        let (cache, pool, [a, b]) = pooled(&rig, Config::new());
        let (mut copy, mut source) = (a.alloc(KIB).unwrap(), b.alloc(KIB).unwrap());
        let mut graph = launches.then(|| captured(&pool, &b, || source.fill(1).unwrap()).0);
        let other = GraphPool::new(&cache).unwrap();
        let capture = || {
            let capture = other.capture(&a);
            std::thread::sleep(Duration::from_micros(100));
            drop(capture);
            std::thread::sleep(Duration::from_micros(100));
        };
        let mut round = || {
            let outcome =
                graph.as_mut().map_or_else(|| copy.copy_from(&source), |it| it.launch(&a));
            source.fill(2).unwrap();
            rig.simulator().tick();
            outcome.is_ok()
        };
        beside(capture, || (0..30_000).for_each(|_| while !round() {}));
    }
}
