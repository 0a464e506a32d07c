//! With more streams than a miss looks at, their idle memory is still found.

use device_cache::{Config, DeviceCache, Instance, Reuse, Strategy};

use crate::rig::*;

const STREAMS: usize = 2000;

fn crowded(rig: &Rig, config: Config) -> (DeviceCache, Vec<Instance>) {
    let (cache, []) = rig.cache(config);
    let instances = Vec::from_iter((0..STREAMS).map(|_| cache.new_instance().unwrap()));
    (cache, instances)
}

/// Blocks of whole pages, which leave no idle memory, on the first 200 streams.
fn one_each(instances: &[Instance]) -> Vec<device_cache::Buffer> {
    Vec::from_iter(instances[..200].iter().map(|it| filled(it, 20 * MIB, 1)))
}

#[test]
fn a_block_freed_on_a_stream_that_missed_long_ago_is_reused() {
    for is_shared in [false, true] {
        let rig = Rig::sim();
        let (cache, instances) = crowded(&rig, Config::new());
        let mut buffers = one_each(&instances);
        let reserved = cache.stats().reserved_bytes;
        // Each slot is reused twice, so that a stream is found again after it was emptied.
        for (round, taker) in instances[1000..1400].iter().enumerate() {
            let mut oldest = buffers.remove(0);
            if is_shared {
                write_on(&instances[STREAMS - 1], &mut oldest, 2);
            }
            drop(oldest);
            rig.simulator().finish_all();
            buffers.push(filled(taker, 20 * MIB, 3));
            assert_eq!(cache.stats().reserved_bytes, reserved, "round {round}");
        }
        cache.check_invariants().unwrap();
    }
}

#[test]
fn memory_that_was_busy_at_one_search_is_found_by_the_next() {
    let rig = Rig::sim();
    let (cache, instances) = crowded(&rig, Config::new());
    let mut buffers = one_each(&instances);
    for (holder, takers) in instances.iter().zip(instances[1000..1020].chunks(2)) {
        let gate = hold(holder);
        drop(buffers.remove(0));
        let before = cache.stats().reserved_bytes;
        buffers.push(filled(&takers[0], 20 * MIB, 2));
        drop(gate);
        rig.simulator().finish_all();
        buffers.push(filled(&takers[1], 20 * MIB, 3));
        assert_eq!(cache.stats().reserved_bytes, before + 20 * MIB);
    }
}

#[test]
fn a_stream_that_may_wait_takes_busy_memory_of_one_that_missed_long_ago() {
    let rig = Rig::sim();
    let (cache, instances) = crowded(&rig, Config::new().reuse(Reuse::Wait));
    let mut buffers = one_each(&instances);
    let reserved = cache.stats().reserved_bytes;
    for taker in &instances[1000..1010] {
        drop(buffers.remove(0));
        buffers.push(filled(taker, 20 * MIB, 2));
        assert_eq!(cache.stats().reserved_bytes, reserved);
    }
}

#[test]
fn the_next_request_releases_what_must_not_be_cached_on_whichever_stream() {
    let binned = Config::new().strategy(Strategy::Binned);
    let configs = [
        Config::new().strategy(Strategy::Direct),
        binned.clone().apply("max_bin:1MiB").unwrap(),
        binned.apply("max_cached:0").unwrap(),
    ];
    for config in configs {
        let rig = Rig::sim();
        let (cache, instances) = crowded(&rig, config);
        let mut buffers = one_each(&instances);
        for taker in &instances[1000..1100] {
            drop(buffers.remove(0));
            rig.simulator().finish_all();
            // Its size differs, so it cannot reuse the freed block.
            buffers.push(taker.alloc(4 * KIB).unwrap());
            assert_eq!(cache.stats().driver_allocations, 200);
        }
    }
}

#[test]
fn a_block_is_found_behind_many_streams_whose_pending_frees_end_meanwhile() {
    let rig = Rig::sim();
    let (cache, instances) = crowded(&rig, Config::new());
    // Each round meets the sweeps at another offset.
    for taker in &instances[1000..1005] {
        let long = filled(&instances[0], 400 * MIB, 1);
        let mut short = Vec::from_iter(instances[1..200].iter().map(|it| filled(it, 512, 1)));
        let _others = one_each(&instances[500..]);
        short.iter_mut().for_each(|it| write_on(&instances[STREAMS - 1], it, 2));
        drop((long, short));
        rig.simulator().finish_all();
        let reserved = cache.stats().reserved_bytes;
        let _taken = taker.alloc(400 * MIB).unwrap();
        assert_eq!(cache.stats().reserved_bytes, reserved);
    }
}

#[test]
fn pages_of_small_blocks_on_streams_that_missed_long_ago_serve_a_large_one() {
    let rig = Rig::sim();
    let (cache, instances) = crowded(&rig, Config::new());
    let ten_each = |it: &Instance| [(); 10].map(|()| it.alloc(MIB).unwrap());
    let small = Vec::from_iter(instances[..100].iter().map(ten_each));
    let _others = one_each(&instances[500..]);
    drop(small);
    let reserved = cache.stats().reserved_bytes;
    let _large = instances[1000].alloc(700 * MIB).unwrap();
    assert_eq!(cache.stats().reserved_bytes, reserved);
}

#[test]
fn a_peak_that_grows_the_pool_is_seen_between_sweeps() {
    let rig = Rig::sim();
    let (cache, instances) = crowded(&rig, Config::new());
    drop(Vec::from_iter(instances[..20].iter().map(|it| it.alloc(GIB).unwrap())));
    assert_eq!(cache.stats().peak_allocated_bytes, 20 * GIB);
}

#[test]
fn a_trim_visits_only_the_streams_that_have_freed_since_the_last() {
    let rig = Rig::sim();
    let (cache, instances) = crowded(&rig, Config::new());
    let mut buffers = one_each(&instances);
    assert_eq!(cache.trim().unwrap(), 0);
    let gate = hold(&instances[0]);
    for _ in 0..3 {
        drop(buffers.pop());
        let before = rig.simulator().total_calls();
        assert_eq!(cache.trim().unwrap(), 20 * MIB);
        assert!(rig.simulator().total_calls() - before < 100 && gate.is_holding());
    }
}

#[test]
fn memory_that_was_busy_at_one_trim_is_released_by_the_next() {
    let rig = Rig::sim();
    let (cache, [own]) = rig.cache(Config::new().max_wait(std::time::Duration::ZERO));
    let gate = hold(&own);
    drop(filled(&own, 20 * MIB, 1));
    assert_eq!(cache.trim().unwrap(), 0);
    drop(gate);
    rig.simulator().finish_all();
    assert_eq!(cache.trim().unwrap(), 20 * MIB);
}

#[test]
fn a_trim_finds_the_hole_beside_a_buffer_that_was_freed_on_another_stream() {
    let rig = Rig::sim();
    let (cache, [own, other]) = rig.cache(Config::new());
    let [first, hole, last] = [(); 3].map(|()| filled(&own, KIB, 1));
    drop(hole);
    assert_eq!(cache.trim().unwrap(), 0);
    first.free_on(&other).and(last.free_on(&other)).unwrap();
    cache.trim().unwrap();
    assert_eq!(cache.stats().reserved_bytes, 0);
}

#[test]
fn a_shortage_finds_a_hole_on_a_stream_that_missed_long_ago() {
    for settings in ["reuse:finished", "reuse:wait", "reuse:never", "strategy:segments"] {
        let rig = Rig::sim();
        let (cache, instances) = crowded(&rig, limited(2 * MIB).apply(settings).unwrap());
        let mut blocks = Vec::from_iter((0..8).map(|_| filled(&instances[0], 256 * KIB, 1)));
        // Each refusal makes the streams clean, and they push the first out of view.
        for (round, taker) in instances[1000..1003].iter().enumerate() {
            instances[1..100].iter().for_each(|it| _ = refusal(it.alloc(256 * KIB)));
            drop(blocks.remove(round + 1));
            blocks.push(filled(taker, 256 * KIB, 2));
            cache.check_invariants().unwrap();
        }
    }
}

#[test]
fn pages_that_a_failed_request_has_left_are_trimmed() {
    for len in [40 * MIB, 128 * MIB] {
        for calls in 0.. {
            let rig = Rig::sim();
            let (cache, [own]) = rig.cache(limited(64 * MIB).spill(256 * MIB));
            rig.simulator().inject(gpu_sys::sim::Fault::after(calls));
            let outcome = own.alloc(len);
            let has_failed = rig.simulator().clear_faults() > 0;
            cache.check_invariants().unwrap();
            drop(outcome);
            cache.trim().unwrap();
            let stats = cache.stats();
            assert_eq!(
                stats.reserved_bytes + stats.spilled_bytes,
                0,
                "a fault after {calls} calls"
            );
            if !has_failed {
                break;
            }
        }
    }
}

on_both_backends![threads_that_free_during_each_others_searches_overwrite_nothing];

fn threads_that_free_during_each_others_searches_overwrite_nothing(rig: &Rig) {
    for settings in ["reuse:finished", "reuse:wait", "strategy:direct"] {
        let (cache, []) = rig.cache(Config::new().apply(settings).unwrap());
        let instances = Vec::from_iter((0..300).map(|_| cache.new_instance().unwrap()));
        let churn = |seed| {
            let (mut random, mut live) = (fastrand::Rng::with_seed(seed), Vec::new());
            for _ in 0..1000 {
                let (len, value) = (random.usize(1..=4096) * KIB, random.u8(..));
                live.push((filled(random.choice(&instances).unwrap(), len, value), value));
                if live.len() > 50 {
                    live.swap_remove(random.usize(..live.len()));
                }
            }
            live.iter().for_each(|(buffer, value)| assert_holds(buffer, *value));
        };
        std::thread::scope(|scope| (0..4).for_each(|seed| _ = scope.spawn(move || churn(seed))));
        cache.check_invariants().unwrap();
        cache.trim().unwrap();
        assert_eq!(cache.stats().reserved_bytes, 0, "{settings}");
    }
}
