//! Memory returns to the driver, and never under queued work.

use std::time::Duration;

use device_cache::{Config, DeviceCache, Strategy};
use gpu_sys::sim;

use crate::rig::*;

on_both_backends![a_trim_leaves_busy_memory_alone, dropping_a_busy_cache_neither_waits_nor_unmaps];

fn a_trim_leaves_busy_memory_alone(rig: &Rig) {
    for strategy in [Strategy::Paged, Strategy::Segments] {
        let (cache, [a]) =
            rig.cache(Config::new().strategy(strategy).max_wait(Duration::from_millis(200)));
        let gate = hold(&a);
        drop(filled(&a, 256 * MIB, 1));
        assert_eq!(cache.trim().unwrap(), 0);
        assert!(gate.is_holding());
        gate.open();
        a.stream().synchronize().unwrap();
        assert_eq!(cache.trim().unwrap(), 256 * MIB);
        assert_eq!(cache.stats().driver_allocations, 0);
    }
}

fn dropping_a_busy_cache_neither_waits_nor_unmaps(rig: &Rig) {
    for strategy in [Strategy::Paged, Strategy::Segments] {
        let (cache, [a]) = rig.cache(Config::new().strategy(strategy));
        let gate = hold(&a);
        let buffer = filled(&a, 64 * MIB, 1);
        let held = rig.device.resources();
        drop((cache, a, buffer));
        assert!(gate.is_holding() && !rig.device.poll_deferred());
        let now = rig.device.resources();
        assert_eq!((now.mappings, now.plain_allocations), (held.mappings, held.plain_allocations));
        gate.open();
        rig.device.synchronize().unwrap();
    }
}

#[test]
fn a_trim_on_one_device_waits_for_that_device_and_touches_no_other() {
    let rig = Rig::sim_with(sim::Config::new().devices(2));
    let (_, [here]) = rig.cache(Config::new());
    let cache = DeviceCache::new(&rig.simulator().driver().device(1).unwrap()).unwrap();
    let there = cache.new_instance().unwrap();
    let (_stuck, gate) = (hold(&here), hold(&there));
    drop((filled(&here, 256 * MIB, 1), filled(&there, 256 * MIB, 1)));
    std::thread::scope(|scope| {
        let trim = scope.spawn(|| cache.trim());
        std::thread::sleep(Duration::from_millis(50));
        assert_eq!(cache.stats().reserved_bytes, 256 * MIB);
        gate.open();
        assert_eq!(trim.join().unwrap(), Ok(256 * MIB));
    });
    assert_eq!(rig.device.memory_info().unwrap().free, 80 * GIB - 256 * MIB);
}

#[test]
fn a_dropped_cache_waits_for_another_caches_stream_that_used_its_buffer() {
    let rig = Rig::sim();
    let ((cache, [a]), (_, [b])) = (rig.cache(Config::new()), rig.cache(Config::new()));
    let mut buffer = a.alloc(64 * MIB).unwrap();
    write_on(&b, &mut buffer, 1);
    drop((cache, a, buffer));
    assert!(!rig.device.poll_deferred());
    rig.simulator().finish_all();
    assert!(rig.device.poll_deferred());
    assert_eq!(rig.simulator().ledger().pages, 0);
}

#[test]
fn a_dropped_cache_waits_for_no_later_work_of_another_caches_stream() {
    let rig = Rig::sim_with(gpu_sys::sim::Config::new().progress(gpu_sys::sim::Progress::Lag(0)));
    let ((cache, [own]), (_other, [user])) = (rig.cache(Config::new()), rig.cache(Config::new()));
    let (mut buffer, earlier) = (filled(&own, MIB, 1), hold(&user));
    write_on(&user, &mut buffer, 2);
    drop((buffer, own, cache));
    let _later = hold(&user);
    assert!(!rig.device.poll_deferred());
    earlier.open();
    assert!(rig.device.poll_deferred());
}
