//! Running short of memory.

use std::time::Duration;

use gpu_sys::{Call, sim};
use numa_host::{Backing, Config, ErrorKind, Host};

use crate::machine::Mock;
use crate::rig::{Rig, fetch, filled, hold, kind, opening, upload};
use crate::{KIB, MIB};

on_both_backends![idle_memory_gives_way_under_the_limit, a_full_cache_waits_for_a_copy_to_finish];

fn idle_memory_gives_way_under_the_limit(rig: &Rig) {
    let cache = rig.cache(Config::new().limit(16 * MIB));
    for len in [1, 8 * MIB, 12 * MIB, 16 * MIB] {
        cache.alloc::<u8>(len).unwrap();
    }
    assert!(matches!(kind(cache.alloc::<u8>(16 * MIB + 1)), ErrorKind::LimitReached { .. }));
    assert!(cache.alloc::<u8>(16 * MIB + 1).unwrap_err().is_out_of_memory());
    assert!(!cache.alloc::<u64>(usize::MAX).unwrap_err().is_out_of_memory());

    let live = [12 * MIB, KIB].map(|len| cache.alloc::<u8>(len).unwrap());
    let error = kind(cache.register(vec![0_u8; MIB])).to_string();
    assert_eq!(
        error,
        "pinning 1.0 MiB more would pass the limit of 16.0 MiB, with 12.0 MiB live, 0 B pending \
         and 4.0 MiB cached; raise `Config::limit`, or drop buffers"
    );
    drop(live);
    cache.register(vec![0_u8; MIB]).unwrap();
    assert_eq!(cache.stats().peak_pinned_bytes, 16 * MIB);
}

fn a_full_cache_waits_for_a_copy_to_finish(rig: &Rig) {
    let (cache, [stream]) = (rig.cache(Config::new().limit(MIB)), rig.streams());
    let (dst, gate) = (rig.on_device(MIB, 0), hold(&stream));
    upload(&filled(&cache, MIB, 1), &stream, dst);
    opening(gate, || filled(&cache, MIB, 2));
    assert_eq!(fetch(&stream, dst, MIB), vec![1; MIB]);
}

#[test]
fn the_wait_is_bounded_and_passes_over_a_stuck_copy() {
    let rig = Rig::sim();
    let cache = rig.cache(Config::new().limit(2 * MIB).max_wait(Duration::from_millis(200)));
    let ([stuck, busy], dst) = (rig.streams(), rig.on_device(2 * MIB, 0));
    let gate = hold(&stuck);
    upload(&filled(&cache, MIB, 1), &stuck, dst);
    upload(&filled(&cache, MIB, 2), &busy, dst + MIB as u64);
    let _live = filled(&cache, MIB, 3);
    let refusal = kind(cache.alloc::<u8>(MIB));
    assert!(matches!(refusal, ErrorKind::LimitReached { stats, .. } if stats.pending_bytes == MIB));
    assert!(cache.trim() == Ok(0) && gate.is_holding());
}

#[test]
fn nothing_is_unpinned_under_a_free_guard() {
    let rig = Rig::sim();
    let cache = rig.cache(Config::new().limit(2 * MIB));
    drop(cache.alloc::<u8>(MIB));
    let guard = rig.device.hold_off_frees();
    assert_eq!(cache.trim().unwrap_err().driver_kind(), Some(gpu_sys::ErrorKind::HeldOff));
    assert!(matches!(kind(cache.alloc::<u8>(2 * MIB)), ErrorKind::LimitReached { .. }));
    assert_eq!(rig.simulator().calls(Call::Unregister), 0);
    drop(guard);
    cache.alloc::<u8>(2 * MIB).unwrap();
}

#[test]
fn a_locked_memory_limit_is_named_once_idle_memory_is_gone() {
    let rig = Rig::sim_with(sim::Config::new().pinnable(8 * MIB));
    let cache_under = |locked_memory_limit, backing| {
        let host =
            Host::new().unwrap().with_kernel(Mock { locked_memory_limit, ..Mock::default() });
        rig.device.synchronize().unwrap();
        rig.cache(Config::new().host(host).backing(backing))
    };
    for backing in [Backing::Mapped, Backing::Driver] {
        let cache = cache_under(Some(8 * MIB as u64), backing);
        drop(cache.alloc::<u8>(5 * MIB));
        let _live = cache.alloc::<u8>(7 * MIB).unwrap();
        let error = kind(cache.alloc::<u8>(2 * MIB));
        assert!(matches!(error, ErrorKind::LockedMemoryLimit { pinned, .. } if pinned == 7 * MIB));
        assert!(error.to_string().contains("ulimit -l"));
        cache.alloc::<u8>(1).expect("a short segment still fits");
    }
    let error = kind(cache_under(None, Backing::Mapped).alloc::<u8>(9 * MIB));
    assert!(
        matches!(error, ErrorKind::PinningFailed { .. })
            && error.to_string().contains("free host memory")
    );
}

#[test]
fn the_memory_of_a_dropped_cache_gives_way_to_another() {
    let rig = Rig::sim_with(sim::Config::new().pinnable(8 * MIB));
    let ([stream], dst) = (rig.streams(), rig.on_device(6 * MIB, 0));
    for value in 1..4 {
        upload(&filled(&rig.cache(Config::new()), 6 * MIB, value), &stream, dst);
    }
    assert_eq!(fetch(&stream, dst, 1), [3]);
}
