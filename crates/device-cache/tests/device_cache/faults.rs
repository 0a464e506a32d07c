//! Every driver call fails in turn, and nothing is lost.

use device_cache::{Config, DeviceCache, Error, ErrorKind, Instance, Strategy};
use gpu_sys::sim::Fault;
use gpu_sys::{Call, ErrorKind as DriverError};

use crate::rig::*;

#[test]
fn a_half_failed_growth_is_rolled_back_and_can_be_retried() {
    for call in [Call::CreatePage, Call::Map, Call::SetAccess] {
        let fails_at = |k: &u64| {
            let rig = Rig::sim();
            let (cache, [a]) = rig.cache(Config::new());
            rig.simulator().inject(Fault::after(*k).of(call));
            let Err(error) = a.alloc(200 * MIB) else { return false };
            assert!(matches!(error.kind(), ErrorKind::Driver(error) if error.call() == Some(call)));
            let (ledger, stats) = (rig.simulator().ledger(), cache.stats());
            assert_eq!((ledger.pages, ledger.mappings), (0, 0));
            assert_eq!((stats.reserved_bytes, stats.driver_allocations), (0, 0));
            assert_holds(&filled(&a, 200 * MIB, 1), 1);
            true
        };
        let calls = if call == Call::SetAccess { 1 } else { 10 };
        assert_eq!((0..).take_while(fails_at).count(), calls, "200 MiB is 10 pages");
    }
}

/// Grows, stitches, passes memory between streams, runs short, trims, and ends a stream.
fn busy_life(cache: &DeviceCache, a: &Instance, b: Instance) {
    let checked = |outcome: Result<(), Error>| {
        assert!(matches!(
            outcome.map_err(Error::into_kind),
            Ok(()) | Err(ErrorKind::Driver(_) | ErrorKind::OutOfMemory(_))
        ));
        cache.check_invariants().unwrap();
    };
    let write = |instance: &Instance, len| {
        let mut buffer = instance.alloc(len).map_err(|error| checked(Err(error))).ok()?;
        checked(buffer.fill(1));
        Some(buffer)
    };
    let [first, _second, third, _fourth, _small] =
        [8 * MIB, 8 * MIB, 8 * MIB, 2 * MIB, 100].map(|len| write(a, len));
    drop((first, third));
    if let Some(mut joined) = write(a, 14 * MIB) {
        joined.record_use(&b).unwrap();
        if b.stream().wait_stream(a.stream()).is_ok() {
            checked(unsafe { b.stream().fill(joined.ptr(), joined.len(), 2) }.map_err(Into::into));
        }
    }
    drop((write(&b, 16 * MIB), write(&b, 100), b));
    drop(write(a, 18 * MIB));
    checked(cache.trim().map(drop));
}

#[test]
fn any_call_may_fail_once_or_for_good() {
    let kinds = [DriverError::Other, DriverError::OutOfMemory];
    for strategy in STRATEGIES {
        for (kind, lasting) in kinds.into_iter().flat_map(|kind| [(kind, false), (kind, true)]) {
            let fails_at = |k: &u64| {
                let rig = Rig::sim();
                let config = limited(32 * MIB).strategy(strategy);
                let (cache, [a, b]) = rig.cache(config);
                let fault = Fault::after(*k).with(kind);
                rig.simulator().inject(if lasting { fault.lasting() } else { fault });
                busy_life(&cache, &a, b);
                let fired = rig.simulator().clear_faults() > 0;
                assert!(fired || strategy != Strategy::Paged || cache.stats().pages_moved > 0);

                cache.trim().unwrap();
                let (ledger, stats) = (rig.simulator().ledger(), cache.stats());
                assert_eq!((stats.reserved_bytes, stats.driver_allocations), (0, 0), "call {k}");
                assert_eq!(
                    ledger.pages
                        + ledger.mappings
                        + ledger.plain_allocations
                        + ledger.pool_allocations,
                    0,
                    "call {k}"
                );
                assert_holds(&filled(&a, 30 * MIB, 1), 1);
                fired
            };
            assert!((0..).take_while(fails_at).count() > 20);
        }
    }
}

#[test]
fn a_teardown_that_fails_is_finished_later() {
    let fails_at = |k: &u64| {
        let rig = Rig::sim();
        let (cache, [a]) = rig.cache(Config::new());
        let buffers = (every_second(&a, 4, 32 * MIB), filled(&a, 64 * MIB, 1));
        rig.simulator().finish_all();
        rig.simulator().inject(Fault::after(*k).with(DriverError::DeviceLost).lasting());
        drop((cache, a, buffers));
        rig.simulator().clear_faults() > 0
    };
    assert!((0..).take_while(fails_at).count() > 20);
}

#[test]
fn stitching_works_again_after_a_mapping_could_be_neither_finished_nor_undone() {
    let rig = Rig::sim();
    let (cache, [a]) = rig.cache(Config::new());
    let _survivors = every_second(&a, 4, 64 * MIB);
    for call in [Call::SetAccess, Call::Unmap] {
        rig.simulator().inject(Fault::after(0).of(call));
    }
    assert!(matches!(a.alloc(128 * MIB).map_err(Error::into_kind), Err(ErrorKind::Driver(_))));
    assert_holds(&filled(&a, 128 * MIB, 1), 1);
    assert_eq!(cache.stats().reserved_bytes, 256 * MIB);
}

#[test]
fn growth_goes_around_pages_that_could_not_be_rolled_back() {
    let rig = Rig::sim();
    let (cache, [a]) = rig.cache(Config::new());
    let kept = (filled(&a, 640 * MIB, 1), filled(&a, 2 * MIB, 1));
    let fails_at = |k: &u64| {
        rig.simulator()
            .inject(Fault::after(*k).of(Call::CreatePage).with(DriverError::OutOfMemory));
        rig.simulator().inject(Fault::after(0).of(Call::Unmap).lasting());
        let outcome = a.alloc(41 * MIB).map(drop);
        let fired = rig.simulator().clear_faults() > 0;
        assert!(outcome.is_ok() || fired);
        cache.check_invariants().unwrap();
        cache.trim().unwrap();
        fired
    };
    assert!((0..).take_while(fails_at).count() > 1);
    assert_holds(&kept.0, 1);
}

#[test]
fn a_copy_that_can_be_neither_ordered_nor_waited_for_holds_off_later_work() {
    let rig = Rig::sim();
    let (_cache, [a, b]) = rig.cache(Config::new());
    let (mut source, mut copy) = (filled(&a, MIB, 1), b.alloc(MIB).unwrap());
    for (calls, call) in
        [(1, Call::WaitOnStream), (0, Call::SynchronizeStream), (0, Call::SynchronizeDevice)]
    {
        rig.simulator().inject(Fault::after(calls).of(call));
    }
    copy.copy_from(&source).unwrap_err();
    assert!(source.fill(2).unwrap_err().to_string().contains("synchronise the device"));
    rig.device.synchronize().unwrap();
    source.fill(2).unwrap();
    assert_holds(&copy, 1);
}
