//! Limits, full devices, and the segment fallback.

use device_cache::{Config, Strategy};
use gpu_sys::sim::{self, Fault};
use gpu_sys::{Call, ErrorKind as DriverError};

use crate::rig::*;

on_both_backends![
    idle_memory_does_not_count_against_the_limit,
    small_and_large_blocks_use_each_others_memory_at_the_limit,
    a_full_device_refuses_and_recovers,
];

const SPLITTING: [Strategy; 2] = [Strategy::Paged, Strategy::Segments];

fn idle_memory_does_not_count_against_the_limit(rig: &Rig) {
    for strategy in SPLITTING {
        let (cache, [a]) = rig.cache(limited(GIB).strategy(strategy));
        for len in [100, 512 * MIB, 768 * MIB, GIB] {
            drop(filled(&a, len, 1));
        }
        assert_eq!(refusal(a.alloc(GIB + 1)).limit, Some(GIB));
        assert_holds(&filled(&a, 100, 2), 2);
        let stats = cache.stats();
        assert_eq!((stats.peak_reserved_bytes, stats.out_of_memory), (GIB, 1));
        cache.check_invariants().unwrap();
    }
}

fn small_and_large_blocks_use_each_others_memory_at_the_limit(rig: &Rig) {
    for strategy in SPLITTING {
        let (cache, [a, b]) = rig.cache(limited(256 * MIB).strategy(strategy));
        for (instance, len) in
            [(&a, MIB), (&b, 256 * MIB), (&a, 64 * KIB), (&b, MIB / 2), (&a, 32 * MIB)]
        {
            let all: Vec<_> = (0..256 * MIB / len).map(|_| filled(instance, len, 1)).collect();
            assert_eq!(refusal(instance.alloc(1)).live, 256 * MIB);
            drop(all);
            cache.check_invariants().unwrap();
        }
    }
}

fn a_full_device_refuses_and_recovers(rig: &Rig) {
    let (cache, [a]) = rig.cache(Config::new());
    let mut all = Vec::new();
    for len in [8 * GIB, 200 * MIB, MIB] {
        all.extend(std::iter::from_fn(|| a.alloc(len).ok()));
    }
    let report = refusal(a.alloc(64 * MIB));
    assert!(report.device_free.unwrap() + report.cached < 64 * MIB, "{report}");
    all.swap_remove(0);
    assert_holds(&filled(&a, 64 * MIB, 1), 1);
    cache.check_invariants().unwrap();
}

#[test]
fn a_refusal_says_where_the_memory_is() {
    let rig = Rig::sim();
    let (_, [a, b]) = rig.cache(limited(GIB));
    let (_live, cached, mut pending) =
        (filled(&a, 512 * MIB, 1), filled(&a, 128 * MIB, 1), filled(&a, 256 * MIB, 1));
    write_on(&b, &mut pending, 2);
    drop((cached, pending));
    insta::assert_snapshot!(
        a.alloc(600 * MIB).unwrap_err(),
        @"out of memory on device 0: requested 600.0 MiB; 512.0 MiB live, 128.0 MiB cached, 256.0 MiB pending, 79.1 GiB free on the device; the limit is 1.0 GiB"
    );
}

#[test]
fn what_a_dropped_cache_left_is_released_for_the_next() {
    for strategy in SPLITTING {
        let rig = Rig::sim_with(sim::Config::new().capacity(GIB));
        for _ in 0..3 {
            let (_, [a]) = rig.cache(Config::new().strategy(strategy));
            drop(filled(&a, GIB, 1));
        }
    }
}

#[test]
fn a_limit_between_granules_is_never_passed() {
    let rig = Rig::sim();
    let (cache, [a]) = rig.cache(limited(5 * MIB));
    let all: Vec<_> = std::iter::from_fn(|| a.alloc(MIB).ok()).collect();
    assert_eq!((all.len(), cache.stats().peak_reserved_bytes), (4, 4 * MIB));
}

#[test]
fn mapping_that_is_advertised_but_fails_falls_back_to_segments_and_says_so() {
    for call in [Call::ReserveAddresses, Call::CreatePage, Call::Map, Call::SetAccess] {
        let rig = Rig::sim();
        rig.simulator().inject(Fault::after(0).of(call).with(DriverError::NotSupported).lasting());
        let (cache, [a]) = rig.cache(Config::new());
        assert_eq!(cache.strategy(), Strategy::Segments);
        assert_eq!(cache.fallback_reason().unwrap().call(), Some(call));
        assert_holds(&filled(&a, 30 * MIB, 1), 1);
    }
}

#[test]
fn adjacent_segments_are_never_merged() {
    let rig = Rig::sim_with(sim::Config::new().virtual_memory(false));
    let (cache, [a]) = rig.cache(Config::new());
    assert_eq!(cache.fallback_reason().unwrap().kind(), DriverError::NotSupported);
    let (lower, upper) = (filled(&a, 20 * MIB, 1), filled(&a, 20 * MIB, 1));
    assert_eq!(lower.ptr() + 20 * MIB as u64, upper.ptr());
    drop((lower, upper));
    assert_holds(&filled(&a, 40 * MIB, 2), 2);
    assert_eq!(cache.stats().driver_allocations, 3);
    assert_eq!(cache.trim().unwrap(), 80 * MIB);
}

#[test]
fn idle_scratch_goes_for_another_pool_and_stays_for_a_hopeless_request() {
    let rig = Rig::sim();
    let (cache, [a]) = rig.cache(limited(64 * MIB));
    drop(a.scratch(48 * MIB).unwrap());
    refusal(a.alloc(GIB));
    assert_eq!(cache.stats().live_buffers, 1);
    let named = cache.create_pool("kv", Config::new()).unwrap();
    named.new_instance().unwrap().alloc(48 * MIB).unwrap();
}

#[test]
fn idle_pages_are_released_for_a_small_block_that_its_alignment_makes_long() {
    let rig = Rig::sim();
    let (_cache, [a]) = rig.cache(limited(64 * MIB));
    let _kept = every_second(&a, 32, 2 * MIB);
    assert_eq!(a.alloc_aligned(MIB, 2 * MIB).unwrap().ptr() % (2 * MIB) as u64, 0);
}
