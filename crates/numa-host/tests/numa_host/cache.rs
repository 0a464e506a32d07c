//! Sizes, reuse, statistics and tracking.

use std::sync::Arc;

use gpu_sys::Call;
use gpu_sys::sim::Fault;
use numa_host::{ALIGNMENT, Backing, Config, ErrorKind, Placement, Stats};

use crate::rig::{Ledger, Rig, fetch, filled, hold, kind, upload};
use crate::{KIB, MIB};

on_both_backends![
    a_segment_is_split_and_merged_again,
    blocks_never_merge_across_registrations,
    every_backing_copies_and_reports_one_free_for_each_allocation,
    a_use_on_an_inner_pointer_protects_the_whole_block,
    a_buffer_outlives_its_cache,
];

fn a_segment_is_split_and_merged_again(rig: &Rig) {
    let cache = rig.cache(Config::new());
    let base = cache.alloc::<u8>(12 * MIB).unwrap().as_ptr();
    let parts = [(); 3].map(|()| cache.alloc::<u8>(4 * MIB).unwrap());
    assert_eq!(
        parts.each_ref().map(|part| part.as_ptr().addr() - base.addr()),
        [0, 4 * MIB, 8 * MIB]
    );
    let [first, second, third] = parts;
    drop((first, third));
    assert_eq!(cache.trim(), Ok(0));
    drop(second);
    assert_eq!(cache.alloc::<u8>(12 * MIB).unwrap().as_ptr(), base);
    assert_eq!(cache.stats().peak_pinned_bytes, 12 * MIB);
    assert_eq!(cache.trim(), Ok(12 * MIB));
}

fn blocks_never_merge_across_registrations(rig: &Rig) {
    // The driver's allocations tend to be adjacent.
    let (cache, [stream]) = (rig.cache(Config::new().backing(Backing::Driver)), rig.streams());
    drop([(); 8].map(|()| cache.alloc::<u8>(2 * MIB).unwrap()));
    upload(&filled(&cache, 6 * MIB, 1), &stream, rig.on_device(6 * MIB, 0));
    assert_eq!(cache.stats().registrations, 9);
}

fn every_backing_copies_and_reports_one_free_for_each_allocation(rig: &Rig) {
    let ([stream], dst) = (rig.streams(), rig.on_device(MIB, 0));
    for (value, backing) in (1..).zip([Backing::Mapped, Backing::Driver, Backing::WriteCombined]) {
        let ledger = Arc::new(Ledger::default());
        let cache = rig.cache(Config::new().backing(backing).observer(ledger.clone()));
        for len in [100, MIB, 100] {
            upload(&filled(&cache, len, value), &stream, dst);
            assert_eq!(fetch(&stream, dst, len), vec![value; len]);
        }
        (0..3).for_each(|_| drop(cache.alloc::<u8>(300)));
        cache.raw_delete(cache.raw_alloc(5).unwrap()).unwrap();
        drop(cache.register(vec![0_u8; 6]).unwrap());
        cache.register(vec![0_u8; 7]).unwrap().unregister::<Vec<u8>>().unwrap();
        unsafe { cache.upload(&stream, &[0_u8; 8], dst) }.unwrap();
        cache.raw_alloc(9).unwrap();
        assert_eq!((cache.stats().allocations, cache.stats().frees), (11, 10));
        drop(cache);

        let all = ledger.balanced();
        let lens: Vec<_> = all.iter().map(|it| it.len).collect();
        assert_eq!(lens, [100, MIB, 100, 300, 300, 300, 5, 6, 7, 4096, 9]);
        assert!(all.iter().all(|it| it.is_registered == (6..=7).contains(&it.len)));
        assert!(all.iter().all(|it| it.caller.file().contains("tests")), "{all:?}");
    }
}

fn a_use_on_an_inner_pointer_protects_the_whole_block(rig: &Rig) {
    let (cache, [stream], dst) = (rig.cache(Config::new()), rig.streams(), rig.on_device(4, 0));
    let (base, gate) = (cache.raw_alloc(16 * MIB).unwrap(), hold(&stream));
    let inner = base.wrapping_add(4 * MIB);
    cache.raw_record_use(inner, &stream).unwrap();
    unsafe { base.write_bytes(1, 4) };
    unsafe { stream.upload_pinned(dst, base, 4) }.unwrap();
    assert_eq!(cache.raw_block(inner), Ok(std::ptr::slice_from_raw_parts_mut(base, 16 * MIB)));

    let (unknown, past) =
        (|ptr: *mut u8| ErrorKind::UnknownPointer(ptr.addr()), base.wrapping_add(16 * MIB));
    assert_eq!(kind(cache.raw_record_use(past, &stream)), unknown(past));
    assert_eq!(kind(cache.raw_delete(inner)), unknown(inner));
    cache.raw_delete(base).unwrap();
    assert_eq!(kind(cache.raw_delete(base)), unknown(base));

    let next = filled(&cache, 16 * MIB, 2);
    assert!(next.as_ptr() != base && gate.is_holding());
    gate.open();
    assert_eq!(fetch(&stream, dst, 4), [1; 4]);
    assert_eq!(cache.raw_alloc(16 * MIB), Ok(base));
}

fn a_buffer_outlives_its_cache(rig: &Rig) {
    let (cache, [stream], dst) = (rig.cache(Config::new()), rig.streams(), rig.on_device(KIB, 0));
    drop(cache.alloc::<u8>(KIB));
    let [hit, miss] = [3, 4].map(|value| filled(&cache, KIB, value));
    drop(cache);
    rig.device.synchronize().unwrap();
    upload(&miss, &stream, dst);
    drop(miss);
    rig.device.synchronize().unwrap();
    assert_eq!((hit.read().unwrap().get(0), fetch(&stream, dst, 1)), (Some(3), vec![4]));
}

#[test]
fn statistics_follow_each_block() {
    let rig = Rig::sim();
    let (cache, [stream], dst) = (rig.cache(Config::new()), rig.streams(), rig.on_device(MIB, 0));
    let bytes = |it: Stats| [it.live_bytes, it.pending_bytes, it.cached_bytes, it.pinned_bytes];
    (0..5).for_each(|_| drop(cache.alloc::<u32>(100)));
    let (small, large) = (cache.alloc::<u32>(100).unwrap(), filled(&cache, MIB - 1, 0));
    assert_eq!(bytes(cache.stats()), [MIB + 512, 0, 2 * MIB - 512, 3 * MIB]);
    upload(&large, &stream, dst);
    drop((small, large));
    assert_eq!(bytes(cache.stats()), [0, MIB, 2 * MIB, 3 * MIB]);
    assert_eq!(cache.trim(), Ok(3 * MIB));
    let stats = cache.stats();
    assert_eq!((bytes(stats), stats.allocations, stats.frees), ([0; 4], 7, 7));
}

#[test]
fn hits_and_empty_buffers_call_no_driver() {
    let rig = Rig::sim();
    let (cache, [stream]) = (rig.cache(Config::new()), rig.streams());
    let calls = rig.simulator().total_calls();
    let mut empty = cache.alloc_zeroed::<u8>(0).unwrap();
    assert_eq!(unsafe { empty.download(&stream, 0) }.unwrap().is_done(), Ok(true));
    assert_eq!(cache.alloc::<()>(7).unwrap().read().unwrap().iter().count(), 7);
    assert!(cache.raw_alloc(0).unwrap().is_null());
    assert_eq!((rig.simulator().total_calls(), cache.stats()), (calls, Stats::default()));

    drop([1, 40 * MIB].map(|len| cache.alloc::<u8>(len)));
    let calls = rig.simulator().total_calls();
    for len in (1..2000).map(|step| step * 10_007) {
        assert!(cache.alloc::<u8>(len).unwrap().as_ptr().addr().is_multiple_of(ALIGNMENT));
    }
    assert_eq!(rig.simulator().total_calls(), calls);
}

#[test]
fn impossible_sizes_are_errors() {
    let rig = Rig::sim();
    for backing in [Backing::Mapped, Backing::Driver] {
        let cache = rig.cache(Config::new().backing(backing));
        assert_eq!(kind(cache.alloc::<u64>(usize::MAX / 4)), ErrorKind::SizeOverflow);
        assert_eq!(kind(cache.raw_alloc(usize::MAX)), ErrorKind::SizeOverflow);
        let too_long = kind(cache.alloc::<u8>(isize::MAX as usize));
        assert!(matches!(too_long, ErrorKind::HostTooSmall { .. }), "{too_long}");
    }
}

#[test]
fn a_creeping_request_leaves_few_segments_behind() {
    let rig = Rig::sim();
    let cache = rig.cache(Config::new());
    (64..640).for_each(|step| drop(cache.alloc::<u8>(step * 16 * KIB).unwrap()));
    assert!(cache.stats().pinned_bytes <= 4 * 10 * MIB, "{:?}", cache.stats());

    // One idle segment earns room once, and not for every later request.
    cache.trim().unwrap();
    drop(cache.alloc::<u8>(3 * MIB));
    let _live = [(); 6].map(|()| cache.alloc::<u8>(4 * MIB).unwrap());
    assert_eq!(cache.stats().pinned_bytes, (3 + 3 + 6 * 4) * MIB);
}

#[test]
fn a_queue_of_batches_of_varied_sizes_pins_little_more_than_it_holds() {
    let bounds = [(8, 2.0), (16, 1.55), (32, 1.35), (64, 1.25), (128, 1.25)];
    for (seed, (depth, bound)) in
        bounds.into_iter().flat_map(|it| (0..4).map(move |seed| (seed, it)))
    {
        let (rig, mut random) = (Rig::sim(), fastrand::Rng::with_seed(seed));
        let cache = rig.cache(Config::new());
        let (mut queue, mut peak) = (std::collections::VecDeque::new(), 0);
        for _ in 0..2000 {
            // About log-normal: most sizes are within a factor of 1.6 of 6 MiB.
            let exponent: f64 = (0..3).map(|_| random.f64() - 0.5).sum();
            let len = (exponent.exp() * 6.0 * MIB as f64) as usize;
            queue.push_back(cache.alloc::<u8>(len).unwrap());
            peak = cache.stats().live_bytes.max(peak);
            if queue.len() == depth {
                queue.pop_front();
            }
        }
        let ratio = cache.stats().pinned_bytes as f64 / peak as f64;
        assert!(ratio <= bound, "a queue of {depth}, seed {seed}: {ratio}");
    }
}

#[test]
fn a_few_lasting_blocks_get_no_spare_room_for_one_that_was_freed() {
    for (freed, is_trimmed) in [(2 * MIB, false), (200 * MIB, true)] {
        let rig = Rig::sim();
        let cache = rig.cache(Config::new());
        drop(cache.alloc::<u8>(freed).unwrap());
        if is_trimmed {
            cache.trim().unwrap();
        }
        let _lasting = [4, 8, 16, 70, 64].map(|mib| cache.alloc::<u8>(mib * MIB).unwrap());
        assert!(cache.stats().pinned_bytes <= 166 * MIB, "{:?}", cache.stats());
    }
}

#[test]
fn the_driver_allocates_when_numa_is_off_or_it_cannot_register() {
    let rig = Rig::sim();
    let by_driver = |config| {
        let buffer = rig.cache(config).alloc::<u8>(1);
        let count = rig.simulator().ledger().pinned_allocations;
        let outcome = buffer.map(|_| count == 1);
        rig.device.synchronize().unwrap();
        outcome
    };
    let has_numa = numa_host::Topology::from_sysfs().unwrap().is_numa();
    assert_eq!(by_driver(Config::new()), Ok(!has_numa));
    assert_eq!(by_driver(Config::new().placement(Placement::None)), Ok(true));
    assert_eq!(
        by_driver(Config::new().placement(Placement::None).backing(Backing::Mapped)),
        Ok(false)
    );

    rig.simulator().inject(
        Fault::after(0).of(Call::Register).with(gpu_sys::ErrorKind::NotSupported).lasting(),
    );
    assert_eq!(by_driver(Config::new()), Ok(true));
    let error = by_driver(Config::new().backing(Backing::Mapped)).unwrap_err();
    assert!(error.to_string().contains("use `Backing::Driver`"), "{error}");
}
