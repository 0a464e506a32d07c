//! Nothing that the allocator does breaks a capture, and other streams and threads carry on.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use device_cache::{Config, Strategy};
use graph_pool::{CaptureMode, GraphPool};

use crate::helpers::*;
use crate::rig::*;

on_both_backends![
    a_use_recorded_on_a_captured_stream_is_never_polled,
    memory_passes_between_other_streams_during_a_capture,
    what_a_stream_freed_before_it_joined_each_capture_passes_to_another,
    work_that_was_named_before_a_capture_ends_although_its_stream_joins,
    housekeeping_in_a_capture_leaves_it_whole,
    threads_that_allocate_and_trim_leave_captures_whole,
    threads_capture_side_by_side,
    a_capture_that_runs_short_takes_the_caches_idle_pages,
    a_capture_that_runs_short_takes_the_memory_of_a_graph_dropped_in_flight,
    a_thread_that_needs_a_free_waits_for_the_capture_to_end,
];

fn a_use_recorded_on_a_captured_stream_is_never_polled(rig: &Rig) {
    let (cache, pool, [a, b]) = pooled(rig, Config::new());
    let mut block = filled(&a, MIB, 1);
    let (ptr, capture) = (block.ptr(), pool.capture_in_mode(&b, CaptureMode::ThreadLocal).unwrap());
    block.record_use(&b).unwrap();
    unsafe { b.stream().fill(ptr, MIB, 2) }.unwrap();
    drop(block);
    let next = [filled(&a, MIB, 3), filled(&a, 64 * MIB, 3)];
    cache.trim().unwrap();
    capture.finish().unwrap().launch(&b).unwrap();
    next.iter().for_each(|buffer| assert_holds(buffer, 3));
}

fn memory_passes_between_other_streams_during_a_capture(rig: &Rig) {
    let (cache, pool, [a, b, c]) = pooled(rig, Config::new());
    let default = cache.default_instance().unwrap();
    captured(&pool, &a, || {
        for (own, user) in [(&b, &c), (&c, &default), (&default, &b)].into_iter().cycle().take(30) {
            user.wait_for(own).unwrap();
            write_on(user, &mut filled(own, 64 * MIB, 1), 2);
            user.stream().synchronize().unwrap();
        }
    });
    assert!(cache.stats().peak_reserved_bytes <= 192 * MIB, "{:?}", cache.stats());
}

fn what_a_stream_freed_before_it_joined_each_capture_passes_to_another(rig: &Rig) {
    let (cache, pool, [origin, joiner, other]) = pooled(rig, Config::new());
    let mut kept = Vec::new();
    for round in 1..=3 {
        let block = filled(&joiner, 64 * MIB, 1);
        // After this capture the joining stream has nothing left to mark, until the next free.
        joiner.stream().synchronize().unwrap();
        captured(&pool, &origin, || ());
        drop(block);
        captured(&pool, &origin, || {
            joiner.wait_for(&origin).unwrap();
            kept.push(other.alloc(64 * MIB).unwrap());
            origin.wait_for(&joiner).unwrap();
        });
        assert_eq!(cache.stats().reserved_bytes, round * 64 * MIB);
    }
}

fn work_that_was_named_before_a_capture_ends_although_its_stream_joins(rig: &Rig) {
    let (_cache, pool, [origin, reader, fenced, other]) = pooled(rig, limited(64 * MIB));
    for _ in 0..2 {
        let mut block = filled(&other, 64 * MIB, 1);
        write_on(&reader, &mut block, 2);
        block.record_last_use(&reader).unwrap();
        let fence = fenced.fence().unwrap();
        rig.device.synchronize().unwrap();
        captured(&pool, &origin, || {
            reader.wait_for(&origin).and(fenced.wait_for(&origin)).unwrap();
            drop(block);
            other.alloc(64 * MIB).unwrap();
            assert!(fence.is_done().unwrap());
            origin.wait_for(&reader).and(origin.wait_for(&fenced)).unwrap();
        });
    }
}

#[test]
fn a_stream_that_stays_busy_and_takes_fences_costs_each_capture_the_same() {
    let rig = Rig::sim();
    let (_cache, pool, [origin, busy]) = pooled(&rig, Config::new());
    let _gate = hold(&busy);
    let calls = [(); 50].map(|()| {
        let (_fence, before) = (busy.fence().unwrap(), rig.simulator().total_calls());
        captured(&pool, &origin, || ());
        rig.simulator().total_calls() - before
    });
    assert_eq!(calls[49], calls[30]);
}

#[test]
fn a_capture_does_not_begin_while_another_thread_is_still_marking_streams() {
    let rig = Rig::sim();
    let (cache, pool, [first, second, joiner, other]) = pooled(&rig, Config::new());
    let second_pool = GraphPool::new(&cache).unwrap();
    drop(filled(&joiner, 64 * MIB, 1));
    // These are marked before the joining stream, which takes a while.
    let crowd = Vec::from_iter((0..3000).map(|_| cache.new_instance().unwrap()));
    let _fences = Vec::from_iter(crowd.iter().map(|it| it.fence().unwrap()));
    rig.simulator().finish_all();
    let calls = rig.simulator().total_calls();
    std::thread::scope(|scope| {
        let marker = scope.spawn(|| drop(pool.capture(&first).unwrap()));
        while rig.simulator().total_calls() < calls + 50 && !marker.is_finished() {
            std::hint::spin_loop();
        }
        let _capture = second_pool.capture(&second).unwrap();
        joiner.wait_for(&second).unwrap();
        marker.join().unwrap();
        let _taken = other.alloc(64 * MIB).unwrap();
        assert_eq!(cache.stats().reserved_bytes, 64 * MIB);
        second.wait_for(&joiner).unwrap();
    });
}

#[test]
fn a_capture_makes_no_driver_call_for_streams_that_have_freed_nothing_since_the_last() {
    let calls_beside = |streams| {
        let rig = Rig::sim();
        let (cache, pool, [origin]) = pooled(&rig, Config::new());
        let others = Vec::from_iter((0..streams).map(|_| cache.new_instance().unwrap()));
        drop(Vec::from_iter(others.iter().map(|it| filled(it, KIB, 1))));
        rig.simulator().finish_all();
        captured(&pool, &origin, || ());
        let before = rig.simulator().total_calls();
        captured(&pool, &origin, || ());
        rig.simulator().total_calls() - before
    };
    assert_eq!(calls_beside(100), calls_beside(1));
}

/// Does all that makes the cache call the driver, on streams of every kind.
fn keep_house(rig: &Rig, config: &Config) {
    let (cache, [own, other]) = rig.cache(config.clone());
    let stream = rig.device.new_stream().unwrap();
    let foreign = cache.instance(&unsafe { rig.device.foreign_stream(stream.as_raw()) }.unwrap());
    drop(foreign.unwrap().alloc(3 * MIB));
    for len in [KIB, 3 * MIB, 40 * MIB] {
        write_on(&other, &mut filled(&own, len, 1), 2);
        assert_holds(&filled(&other, len, 3), 3);
    }
    cache.trim().unwrap();
    cache.reset_peaks();
    assert_eq!(cache.stats().live_buffers, 0);
}

fn housekeeping_in_a_capture_leaves_it_whole(rig: &Rig) {
    for strategy in STRATEGIES {
        let config = Config::new().strategy(strategy).poison(true);
        let (cache, pool, [a, side]) = pooled(rig, config.clone());
        drop((filled(&a, 8 * MIB, 1), filled(&side, 8 * MIB, 1)));
        let (mut graph, output) = captured(&pool, &a, || {
            side.wait_for(&a).unwrap();
            drop(filled(&side, MIB, 4));
            a.wait_for(&side).unwrap();
            drop(side);
            keep_house(rig, &config);
            cache.trim().and(pool.trim()).unwrap();
            filled(&a, MIB, 5)
        });
        graph.launch(&a).unwrap();
        assert_holds(&output, 5);
    }
}

fn threads_that_allocate_and_trim_leave_captures_whole(rig: &Rig) {
    for config in backings() {
        let ((cache, pool, [a, side]), is_over) =
            (pooled(rig, config.clone()), AtomicBool::new(false));
        std::thread::scope(|scope| {
            scope.spawn(|| {
                while !is_over.load(Relaxed) {
                    // These poll the two streams that keep entering and leaving captures.
                    drop(filled(&cache.new_instance().unwrap(), 24 * MIB, 1));
                    cache.trim().unwrap();
                    keep_house(rig, &config);
                }
            });
            let rounds = scope.spawn(|| {
                for round in 0..200 {
                    drop((filled(&a, 2 * MIB, 1), filled(&side, 2 * MIB, 1)));
                    let (mut graph, output) = captured(&pool, &a, || {
                        side.wait_for(&a).unwrap();
                        let output = filled(&side, KIB, round);
                        a.wait_for(&side).map(|()| output).unwrap()
                    });
                    graph.launch(&a).unwrap();
                    assert_holds(&output, round);
                }
            });
            let outcome = rounds.join();
            is_over.store(true, Relaxed);
            outcome.unwrap();
        });
    }
}

fn threads_capture_side_by_side(rig: &Rig) {
    let (cache, instances) = rig.cache::<4>(Config::new());
    let weights = filled(&cache.new_instance().unwrap(), MIB, 7);
    std::thread::scope(|scope| {
        for instance in &instances {
            scope.spawn(|| {
                for _ in 0..50 {
                    let pool = GraphPool::new(&cache).unwrap();
                    let (mut graph, output) = captured(&pool, instance, || {
                        let mut output = instance.alloc(MIB).unwrap();
                        output.copy_from(&weights).map(|()| output).unwrap()
                    });
                    assert_eq!(pool.stats().live_buffers, 1);
                    graph.launch(instance).unwrap();
                    assert_holds(&output, 7);
                }
            });
        }
    });
}

fn a_capture_that_runs_short_takes_the_caches_idle_pages(rig: &Rig) {
    for config in backings() {
        let (cache, pool, [a]) = pooled(rig, config.limit(GIB));
        drop(filled(&a, 768 * MIB, 1));
        let (mut graph, output) = captured(&pool, &a, || {
            drop(filled(&a, 128 * MIB, 2));
            match cache.strategy() {
                Strategy::Paged => filled(&a, 800 * MIB, 3),
                // A segment cannot be freed without a wait for the whole device.
                _ => {
                    let report = refusal(a.alloc(800 * MIB));
                    assert_eq!((report.cached, report.other_pools), (128 * MIB, 768 * MIB));
                    filled(&a, 100 * MIB, 3)
                }
            }
        });
        graph.launch(&a).unwrap();
        assert_holds(&output, 3);
        cache.check_invariants().unwrap();
    }
}

fn a_capture_that_runs_short_takes_the_memory_of_a_graph_dropped_in_flight(rig: &Rig) {
    let (cache, first, [a]) = pooled(rig, limited(GIB));
    let (mut old, ()) = captured(&first, &a, || drop(filled(&a, 768 * MIB, 1)));
    a.stream().delay(Duration::from_millis(50)).unwrap();
    old.launch(&a).unwrap();
    drop((old, first));
    let (mut new, output) =
        captured(&GraphPool::new(&cache).unwrap(), &a, || filled(&a, 768 * MIB, 2));
    new.launch(&a).unwrap();
    assert_holds(&output, 2);
}

fn a_thread_that_needs_a_free_waits_for_the_capture_to_end(rig: &Rig) {
    let (_, pool, [a, b]) = pooled(rig, limited(GIB).strategy(Strategy::Segments));
    drop(b.alloc(512 * MIB).unwrap());
    std::thread::scope(|scope| {
        let (_, waiter) = captured(&pool, &a, || {
            let waiter = scope.spawn(|| b.alloc(768 * MIB));
            std::thread::sleep(Duration::from_millis(50));
            assert!(!waiter.is_finished());
            waiter
        });
        waiter.join().unwrap().unwrap();
    });
}
