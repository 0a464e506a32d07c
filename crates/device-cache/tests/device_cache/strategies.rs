//! What every strategy must do, and what sets each apart.

use device_cache::{Config, Strategy};
use gpu_sys::Call;

use crate::rig::*;

/// Runs each `fn(&Rig, Config)` for every strategy, on both backends.
macro_rules! contract {
    ($($case:ident),* $(,)?) => {
        mod contract {
            use crate::rig::*;

            $(fn $case(rig: &Rig) {
                for strategy in STRATEGIES {
                    println!("strategy {strategy}");
                    super::$case(rig, device_cache::Config::new().strategy(strategy));
                    rig.device.synchronize().unwrap();
                }
            })*
            on_both_backends![$($case),*];
        }
    };
}

contract![
    buffers_are_aligned_distinct_and_counted,
    a_limit_refuses_and_idle_memory_makes_room,
    busy_memory_is_not_reused_by_another_stream_and_drops_do_not_wait,
    a_foreign_stream_can_allocate,
];

fn buffers_are_aligned_distinct_and_counted(rig: &Rig, config: Config) {
    let (cache, [a]) = rig.cache(config);
    let requests = [
        (0, 1),
        (1, 1),
        (1000, 256),
        (1000, 4096),
        (MIB + 1, 1),
        (3 * MIB, 2 * MIB),
        (70 * MIB, 512),
    ];
    let alloc = |(index, &(len, align)): (usize, &(usize, usize))| {
        let mut buffer = a.alloc_aligned(len, align).unwrap();
        assert!(buffer.ptr() % align.max(256) as u64 == 0 && buffer.capacity() >= len);
        unsafe { a.stream().fill(buffer.ptr(), buffer.capacity(), 99) }.unwrap();
        buffer.fill(index as u8).unwrap();
        buffer
    };
    let buffers: Vec<_> = requests.iter().enumerate().map(alloc).collect();
    buffers.iter().zip(0..).for_each(|(buffer, value)| assert_holds(buffer, value));
    let stats = cache.stats();
    assert_eq!(stats.requested_bytes, requests.iter().map(|(len, _)| len).sum::<usize>());
    assert!(
        stats.requested_bytes <= stats.allocated_bytes
            && stats.allocated_bytes <= stats.reserved_bytes
    );
    cache.check_invariants().unwrap();
    drop(buffers);
    cache.trim().unwrap();
    let stats = cache.stats();
    assert_eq!((stats.allocated_bytes, stats.reserved_bytes, stats.driver_allocations), (0, 0, 0));
}

fn a_limit_refuses_and_idle_memory_makes_room(rig: &Rig, config: Config) {
    let (cache, [a, b]) = rig.cache(config.limit(GIB));
    for (instance, len) in [(&a, 512 * MIB), (&b, 768 * MIB), (&a, GIB), (&b, 100)] {
        drop(filled(instance, len, 1));
    }
    // Where the last small block lay is up to the strategy, and might split the two halves.
    cache.trim().unwrap();
    let _half = filled(&a, 512 * MIB, 1);
    assert_eq!(refusal(b.alloc(513 * MIB)).live, 512 * MIB);
    assert_holds(&filled(&b, 512 * MIB, 2), 2);
    assert_eq!(cache.stats().peak_reserved_bytes, GIB);
}

fn busy_memory_is_not_reused_by_another_stream_and_drops_do_not_wait(rig: &Rig, config: Config) {
    let (_, [a, b, c]) = rig.cache(config);
    let (mut shared, gate) = (filled(&a, 32 * MIB, 1), hold(&b));
    write_on(&b, &mut shared, 2);
    let (own, host_waits) = (filled(&b, 32 * MIB, 3), rig.calls(HOST_WAITS));
    drop((shared, own));
    let next = [&a, &c, &a, &c].map(|instance| filled(instance, 32 * MIB, 4));
    assert!(gate.is_holding() && rig.calls(HOST_WAITS) == host_waits);
    gate.open();
    rig.device.synchronize().unwrap();
    next.iter().for_each(|buffer| assert_holds(buffer, 4));
}

fn a_foreign_stream_can_allocate(rig: &Rig, config: Config) {
    let ((cache, [other]), owner) =
        (rig.cache(config.limit(64 * MIB)), rig.device.new_stream().unwrap());
    let foreign =
        cache.instance(&unsafe { rig.device.foreign_stream(owner.as_raw()) }.unwrap()).unwrap();
    for _ in 0..2 {
        drop(filled(&other, 64 * MIB, 1));
        let buffer = foreign.alloc(64 * MIB).unwrap();
        unsafe { owner.fill(buffer.ptr(), buffer.len(), 2) }.unwrap();
    }
    drop(owner);
    assert_holds(&filled(&other, 64 * MIB, 3), 3);
}

#[test]
fn segments_above_the_split_size_stay_whole() {
    for (config, reserved_after_trim) in
        [(Config::new(), 400), (Config::new().max_split_size(128 * MIB), 30)]
    {
        let rig = Rig::sim();
        let (cache, [a]) = rig.cache(config.strategy(Strategy::Segments));
        let ptr = a.alloc(400 * MIB).unwrap().ptr();
        assert_eq!(a.alloc(390 * MIB).unwrap().ptr(), ptr);
        let _survivor = a.alloc(30 * MIB).unwrap();
        cache.trim().unwrap();
        assert_eq!(cache.stats().reserved_bytes, reserved_after_trim * MIB);
    }
}

#[test]
fn bins_round_geometrically_and_what_is_above_them_is_not_cached() {
    let rig = Rig::sim();
    let (cache, [a]) = rig.cache(Config::new().strategy(Strategy::Binned).bins(512, 8, 2 * MIB));
    let buffers = [1, 513, 4096, 2 * MIB, 2 * MIB + 1].map(|len| a.alloc(len).unwrap());
    assert_eq!(buffers.each_ref().map(|it| it.capacity()), [512, 4096, 4096, 2 * MIB, 2 * MIB + 1]);
    drop(buffers);
    let _again = a.alloc(600).unwrap();
    assert_eq!((rig.calls(&[Call::Alloc]), rig.calls(&[Call::Free])), (5, 1));
    assert_eq!(cache.stats().reserved_bytes, 512 + 2 * 4096 + 2 * MIB);
}

#[test]
fn bins_beyond_the_cached_maximum_are_released_once_the_device_is_idle() {
    let rig = Rig::sim();
    let (cache, [a]) = rig.cache(Config::new().strategy(Strategy::Binned).max_cached(2 * MIB));
    drop([(); 5].map(|()| filled(&a, MIB, 1)));
    let reserved_after_request = || a.alloc(MIB).map(|_| cache.stats().reserved_bytes).unwrap();
    assert_eq!(reserved_after_request(), 5 * MIB);
    rig.simulator().finish_all();
    assert_eq!(reserved_after_request(), 2 * MIB);
}

#[test]
fn direct_buffers_end_where_they_end_and_are_not_reused() {
    let simulator = gpu_sys::sim::Simulator::new();
    let config = Config::new().strategy(Strategy::Direct);
    let cache =
        device_cache::DeviceCache::with_config(&simulator.driver().device(0).unwrap(), config)
            .unwrap();
    let a = cache.new_instance().unwrap();
    for round in 1..=3 {
        let buffer = a.alloc(1001).unwrap();
        assert!(unsafe { a.stream().fill(buffer.ptr(), 1002, 0) }.is_err());
        assert_eq!((simulator.calls(Call::Alloc), simulator.calls(Call::Free)), (round, round - 1));
    }
}

#[test]
fn fitted_reuses_near_sizes_and_stays_near_its_highest_demand() {
    let rig = Rig::sim();
    let (cache, [a]) = rig.cache(Config::new().strategy(Strategy::Fitted));
    for len in [40_000, 120_000_000] {
        (0..50).for_each(|more| drop(a.alloc(len + more).unwrap()));
    }
    assert_eq!(rig.calls(&[gpu_sys::Call::Alloc]), 2);
    (1..=20).for_each(|step| drop(a.alloc(step * 50 * MIB).unwrap()));
    assert!(cache.stats().peak_reserved_bytes <= 1040 * MIB, "{:?}", cache.stats());

    // Freeing would wait for the device, so a busy one lets the pool grow.
    let _gate = hold(&a);
    drop(a.alloc(700 * MIB).unwrap());
    assert!(cache.stats().reserved_bytes >= 1700 * MIB);
}
