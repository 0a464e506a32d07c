//! Failing every driver call in turn, and panicking half-way.

use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use gpu_sys::sim::Fault;
use gpu_sys::{Call, CaptureMode, DevicePtr, Stream};
use numa_host::{
    Allocation, Backing, Config, Host, IdSet, Kernel, Observer, PinnedCache, Placement, Policy,
    Result,
};

use crate::MIB;
use crate::rig::{Ledger, Rig, fetch, filled, upload};

fn job(
    cache: &PinnedCache,
    [first, second]: &[Stream; 2],
    ptr: DevicePtr,
    value: u8,
) -> Result<()> {
    let (source, mut copy) = (cache.alloc_copy(&[value; 64])?, cache.register(vec![0_u8; 64])?);
    unsafe { source.upload(first, ptr) }?;
    drop(source);
    cache.alloc_copy(&[0xff_u8; 64])?;
    unsafe { copy.download(first, ptr) }?;
    unsafe { copy.upload(second, ptr + 64) }?;

    let capture = second.begin_capture(CaptureMode::Global)?;
    unsafe { copy.download(second, ptr + 64) }?;
    unsafe { capture.end()?.instantiate()?.launch(second) }?;
    assert_eq!(copy.read()?.to_vec(), [value; 64]);

    let mut staged = [0_u8; 64];
    unsafe { cache.upload(second, &[value + 1; 64], ptr + 128) }?;
    unsafe { cache.download(second, ptr + 128, &mut staged) }?;
    assert_eq!(staged, [value + 1; 64]);
    let raw = cache.raw_alloc(3 * MIB)?;
    cache.raw_record_use(raw, first).and(cache.raw_delete(raw))?;
    cache.alloc::<u8>(4 * MIB)?;
    cache.trim().map(drop)
}

#[test]
fn any_call_may_fail_once_or_for_good() {
    for (backing, is_lasting) in
        [(Backing::Mapped, false), (Backing::Mapped, true), (Backing::Driver, false)]
    {
        for calls in 0.. {
            let (rig, ledger) = (Rig::sim(), Arc::new(Ledger::default()));
            let config = Config::new().backing(backing).limit(6 * MIB).observer(ledger.clone());
            let (cache, streams, ptr) = (rig.cache(config), rig.streams(), rig.on_device(192, 0));
            let fault = Fault::after(calls);
            rig.simulator().inject(if is_lasting { fault.lasting() } else { fault });
            let outcome = job(&cache, &streams, ptr, 1);
            if rig.simulator().clear_faults() == 0 {
                assert!(outcome.is_ok() && calls > 50, "{outcome:?} after {calls} calls");
                break;
            }
            rig.device.synchronize().unwrap();
            job(&cache, &streams, ptr, 3)
                .unwrap_or_else(|error| panic!("after call {calls}: {error}"));
            rig.device.synchronize().unwrap();
            assert_eq!(cache.trim().map(|_| cache.stats().pinned_bytes), Ok(0));
            ledger.balanced();
        }
    }
}

fn addresses_recur_and_stay_fresh(rig: &Rig, rounds: usize, len: usize) {
    let (cache, [stream]) = (rig.cache(Config::new().backing(Backing::Mapped)), rig.streams());
    let (dst, mut addresses) = (rig.on_device(4, 0), Vec::new());
    for round in 0..rounds {
        if let Some(simulator) = rig.simulator.as_ref().filter(|_| round % 7 == 0) {
            simulator.inject(
                Fault::after(0).of(Call::Register).with(gpu_sys::ErrorKind::InvalidArgument),
            );
            cache.alloc::<u8>(len).unwrap_err();
        }
        let mut buffer = cache.alloc::<u32>(len / 4).unwrap();
        buffer.write().unwrap().set(0, round as u32).unwrap();
        unsafe { buffer.slice(..1).unwrap().upload(&stream, dst) }.unwrap();
        assert_eq!(fetch(&stream, dst, 4), (round as u32).to_ne_bytes());
        addresses.push(buffer.as_ptr().addr() as u32);
        drop(buffer);
        assert_eq!(cache.trim(), Ok(len));
    }
    assert!(addresses.into_iter().collect::<IdSet>().len() < rounds / 2);
}

#[test]
fn each_registration_ends_once_and_before_its_mapping() {
    let rig = Rig::sim();
    addresses_recur_and_stay_fresh(&rig, 1000, 64 * MIB);
    let calls = [Call::Register, Call::Unregister].map(|call| rig.simulator().calls(call));
    assert_eq!(calls, [1000 + 143, 1000]);
}

#[cfg(feature = "cuda")]
#[test]
#[ignore = "needs a GPU"]
fn recurring_addresses_never_deliver_old_bytes_on_a_gpu() {
    addresses_recur_and_stay_fresh(&Rig::cuda(), 1000, 64 * MIB);
}

#[test]
fn a_panic_half_way_leaks_nothing() {
    struct Panicky;

    impl Kernel for Panicky {
        fn bind(&self, addresses: Range<usize>, _: Policy, _: &IdSet) -> std::io::Result<()> {
            assert_ne!(addresses.len(), 3 * MIB, "as planned");
            Ok(())
        }
    }

    impl Observer for Panicky {
        fn allocated(&self, allocation: &Allocation) {
            assert_ne!(allocation.len, 5, "as planned");
        }

        fn freed(&self, _: &Allocation) {
            panic!("as planned");
        }
    }

    let (rig, host) = (Rig::sim(), Host::new().unwrap().with_kernel(Panicky));
    let config =
        Config::new().host(host).placement(Placement::Interleaved).backing(Backing::Mapped);
    let cache = rig.cache(config.observer(Arc::new(Panicky)));
    let ([stream], dst) = (rig.streams(), rig.on_device(8, 0));
    let bodies: [&dyn Fn(); 4] = [
        &|| drop(cache.alloc::<u8>(3 * MIB)),
        &|| drop(cache.alloc::<u8>(5)),
        &|| drop(cache.register(vec![0_u8; 5])),
        &|| {
            let mut buffer = filled(&cache, 8, 1);
            upload(&buffer, &stream, dst);
            buffer.record_use(&stream, |_| panic!("as planned")).unwrap()
        },
    ];
    assert!(bodies.into_iter().all(|body| catch_unwind(AssertUnwindSafe(body)).is_err()));
    assert_eq!((cache.trim(), cache.stats().pinned_bytes), (Ok(2 * MIB + 5), 0));
}

#[test]
fn a_panic_in_a_recorded_use_keeps_no_borrowed_stream() {
    let rig = Rig::sim();
    let (mut buffer, [owner]) = (filled(&rig.cache(Config::new()), 8, 1), rig.streams());
    let alive = Arc::new(());
    let stream = unsafe { rig.device.borrow_stream_from(owner.as_raw(), alive.clone()) }.unwrap();
    let record = || buffer.record_use(&stream, |_| panic!("as planned"));
    assert!(catch_unwind(AssertUnwindSafe(record)).is_err());
    drop(stream);
    assert_eq!(Arc::strong_count(&alive), 1);
}
