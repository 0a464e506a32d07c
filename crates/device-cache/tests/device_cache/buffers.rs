//! What a buffer offers, and what bad input gets.

use device_cache::{ALIGNMENT, Config, DeviceCache, Error, ErrorKind};
use gpu_sys::sim;

use crate::rig::*;

on_both_backends![
    buffers_are_aligned_as_asked,
    bad_sizes_and_alignments_are_typed_errors,
    bytes_go_up_and_come_down_within_bounds,
    a_copy_between_streams_is_ordered_with_both,
    a_buffer_may_outlive_every_handle_and_drop_on_another_thread,
];

fn buffers_are_aligned_as_asked(rig: &Rig) {
    let (cache, [a]) = rig.cache(Config::new());
    let mut kept = Vec::new();
    for align in [1, 256, 512, 4096, 2 * MIB, 64 * MIB] {
        for len in [1, 1000, MIB + 1, 40 * MIB] {
            let mut buffer = a.alloc_aligned(len, align).unwrap();
            assert_eq!(buffer.ptr() % align.max(ALIGNMENT) as u64, 0);
            assert_eq!((buffer.len(), buffer.capacity()), (len, len.next_multiple_of(256)));
            buffer.fill(kept.len() as u8).unwrap();
            kept.push(buffer);
        }
    }
    kept.iter().zip(0..).for_each(|(buffer, value)| assert_holds(buffer, value));
    cache.check_invariants().unwrap();

    let (_, [exact]) = rig.cache(limited(GIB));
    assert_eq!(exact.alloc_aligned(GIB, 4096).unwrap().ptr() % 4096, 0);
}

fn bad_sizes_and_alignments_are_typed_errors(rig: &Rig) {
    let (cache, [a]) = rig.cache(Config::new());
    for len in [usize::MAX, usize::MAX - 255, 1 << 63] {
        assert_eq!(a.alloc(len).unwrap_err().into_kind(), ErrorKind::SizeOverflow(len));
    }
    assert_eq!(a.alloc_aligned(1, 1 << 63).unwrap_err().into_kind(), ErrorKind::SizeOverflow(1));
    for align in [0, 3, 768] {
        assert_eq!(
            a.alloc_aligned(1, align).unwrap_err().into_kind(),
            ErrorKind::BadAlignment(align)
        );
    }
    assert_eq!(refusal(a.alloc(1 << 59)).requested, 1 << 59);
    assert_eq!(refusal(a.alloc_aligned(1, 1 << 59)).requested, 1);
    assert_eq!(cache.stats().reserved_bytes, 0);
    assert_holds(&filled(&a, 100, 1), 1);
}

fn bytes_go_up_and_come_down_within_bounds(rig: &Rig) {
    let (_, [a]) = rig.cache(Config::new());
    let (mut buffer, mut bytes) = (filled(&a, 6, 9), [0; 5]);
    buffer.upload(2, &[1, 2, 3]).unwrap();
    buffer.download(1, &mut bytes).unwrap();
    assert_eq!(bytes, [9, 1, 2, 3, 9]);
    let too_long = filled(&a, 7, 0);
    for outcome in [
        buffer.download(2, &mut bytes),
        buffer.upload(usize::MAX, &[0]),
        buffer.copy_from(&too_long),
    ] {
        assert!(matches!(
            outcome.map_err(Error::into_kind),
            Err(ErrorKind::OutOfBounds { buffer_len: 6, .. })
        ));
    }
}

fn a_copy_between_streams_is_ordered_with_both(rig: &Rig) {
    let (_, [a, b]) = rig.cache(Config::new());
    let (source, mut copy) = (filled(&a, 4 * MIB, 1), filled(&b, 4 * MIB, 2));
    let gate = hold(&b);
    copy.copy_from(&source).unwrap();
    drop(source);
    let next_owner = filled(&a, 4 * MIB, 3);
    gate.open();
    assert_holds(&next_owner, 3);
    assert_holds(&copy, 1);
}

fn a_buffer_may_outlive_every_handle_and_drop_on_another_thread(rig: &Rig) {
    let before = rig.device.resources();
    let buffer =
        filled(&DeviceCache::new(&rig.device).unwrap().new_instance().unwrap(), 3 * MIB, 5);
    std::thread::spawn(move || assert_holds(&buffer, 5)).join().unwrap();
    assert_eq!(rig.device.resources(), before);
}

#[test]
fn zero_bytes_need_no_driver_call() {
    let rig = Rig::sim();
    let (cache, [a, b]) = rig.cache(limited(0));
    let calls = rig.simulator().total_calls();
    let mut empty = a.alloc(0).unwrap();
    assert_eq!((empty.ptr(), empty.len(), empty.is_empty()), (0, 0, true));
    empty.fill(1).unwrap();
    empty.record_use(&b).unwrap();
    assert_eq!(cache.stats().live_buffers, 1);
    drop((empty, a.alloc_aligned(0, MIB).unwrap()));
    assert_eq!(rig.simulator().total_calls(), calls);
    cache.check_invariants().unwrap();
}

#[test]
fn devices_have_separate_caches_and_refuse_each_others_streams() {
    let rig = Rig::sim_with(sim::Config::new().devices(2).capacity(GIB));
    let other_device = rig.simulator().driver().device(1).unwrap();
    let ((_, [a]), other) = (rig.cache(Config::new()), DeviceCache::new(&other_device).unwrap());
    let b = other.new_instance().unwrap();
    let (mut here, there) = (filled(&a, GIB, 1), filled(&b, GIB, 2));
    assert_eq!(other.instance(a.stream()).unwrap_err().into_kind(), ErrorKind::WrongDevice);
    assert_eq!(here.record_use(&b), Err(ErrorKind::WrongDevice.into()));
    assert_eq!(here.copy_from(&there), Err(ErrorKind::WrongDevice.into()));
    assert_holds(&here, 1);
    assert_holds(&there, 2);
}

#[test]
fn statistics_follow_the_buffers_and_the_driver() {
    use gpu_sys::Call::*;
    let rig = Rig::sim();
    let (cache, [a]) = rig.cache(Config::new());
    let memory_calls = || -> u64 {
        let kinds = [ReserveAddresses, CreatePage, Map, SetAccess, Unmap, ReleasePage];
        kinds.iter().map(|&call| rig.simulator().calls(call)).sum()
    };
    let before = memory_calls();
    let (small, large) = (a.alloc(1).unwrap(), a.alloc(20 * MIB + 1).unwrap());
    drop(large);
    let stats = cache.stats();
    assert_eq!((stats.requested_bytes, stats.peak_requested_bytes), (1, 20 * MIB + 2));
    assert_eq!((stats.allocated_bytes, stats.peak_allocated_bytes), (256, 20 * MIB + 512));
    assert_eq!((stats.live_buffers, stats.allocations), (1, 2));
    assert_eq!(stats.reserved_bytes, GIB * 80 - rig.device.memory_info().unwrap().free);
    assert_eq!(stats.driver_allocations, rig.simulator().ledger().pages);

    drop((small, every_second(&a, 8, 64 * MIB), every_second(&a, 2, 400 * MIB)));
    let peak = cache.stats().reserved_bytes;
    assert_eq!(cache.trim().unwrap(), peak);
    let stats = cache.stats();
    assert_eq!(
        (stats.reserved_bytes, stats.peak_reserved_bytes),
        (0, rig.simulator().peak_memory(0))
    );
    assert!(stats.pages_moved > 0);
    assert_eq!(stats.driver_calls, memory_calls() - before);
    cache.reset_peaks();
    let stats = cache.stats();
    assert_eq!(
        (stats.peak_requested_bytes, stats.peak_allocated_bytes, stats.peak_reserved_bytes),
        (0, 0, 0)
    );
}

#[test]
fn exact_peaks_see_what_no_miss_saw() {
    for (exact, expected) in [(true, 2000), (false, 1000)] {
        let rig = Rig::sim();
        let (cache, [a, b]) = rig.cache(Config::new().exact_peaks(exact));
        drop(a.alloc(1000));
        drop(b.alloc(1000));
        drop((a.alloc(1000), b.alloc(1000)));
        assert_eq!(cache.stats().peak_requested_bytes, expected);
    }
}
