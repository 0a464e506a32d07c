//! Raw blocks on streams that are known only by a timeline.

use std::sync::Arc;

use gpu_sys::sync::{Scope, Timeline};
use gpu_sys::{Gate, Stream};
use numa_host::{Backing, Config, ErrorKind, PinnedCache};

use crate::MIB;
use crate::rig::{Rig, hold, kind, opening};

on_both_backends!(a_block_is_reused_only_after_the_work, a_trim_and_a_shortage_wait_for_it);

/// Frees a block of `len` bytes from which the held `stream` has yet to upload.
fn free_in_use(
    rig: &Rig,
    cache: &PinnedCache,
    stream: &Stream,
    len: usize,
) -> (*mut u8, Gate, Arc<Timeline>) {
    let (ptr, dst) = (cache.raw_alloc(len).unwrap(), rig.on_device(64, 0));
    let (timeline, gate) = (Timeline::new(&rig.device, Scope::UnnamedStream), hold(stream));
    unsafe { stream.upload_pinned(dst, ptr, 64) }.unwrap();
    cache.raw_record_timeline(ptr.wrapping_add(len - 1), &timeline).unwrap();
    cache.raw_delete(ptr).unwrap();
    (ptr, gate, timeline)
}

fn a_block_is_reused_only_after_the_work(rig: &Rig) {
    // Without device events, only a sighting of the stream shows that its work has finished.
    let _hidden = rig.device.expect_hidden_captures();
    let (cache, [stream]) = (rig.cache(Config::new()), rig.streams());
    let (ptr, gate, timeline) = free_in_use(rig, &cache, &stream, MIB);
    assert_eq!(kind(cache.raw_delete(ptr)), ErrorKind::UnknownPointer(ptr.addr()));
    assert_eq!(
        kind(cache.raw_record_timeline(ptr, &timeline)),
        ErrorKind::UnknownPointer(ptr.addr())
    );
    assert_ne!(cache.raw_alloc(MIB).unwrap(), ptr);
    assert_eq!(cache.stats().pending_bytes, MIB);

    gate.open();
    stream.synchronize().unwrap();
    timeline.mark_if_asked(&stream).unwrap();
    assert_eq!(cache.raw_alloc(MIB).unwrap(), ptr);
}

fn a_trim_and_a_shortage_wait_for_it(rig: &Rig) {
    for has_hidden_captures in [false, true] {
        let _hidden = has_hidden_captures.then(|| rig.device.expect_hidden_captures());
        let (cache, [stream]) = (rig.cache(Config::new().limit(MIB)), rig.streams());
        let (ptr, gate, _) = free_in_use(rig, &cache, &stream, MIB);
        assert_eq!(opening(gate, || cache.raw_alloc(MIB)), Ok(ptr));
        assert!(stream.is_idle().unwrap());
        cache.raw_delete(ptr).unwrap();

        let (_, gate, _) = free_in_use(rig, &cache, &stream, MIB);
        assert_eq!(opening(gate, || cache.trim()), Ok(MIB));
    }
}

#[test]
fn only_more_than_a_gibibyte_counts_as_crowded() {
    let rig = Rig::sim();
    let _hidden = rig.device.expect_hidden_captures();
    // These pages are never touched.
    let (cache, [stream]) = (rig.cache(Config::new().backing(Backing::Driver)), rig.streams());
    let (_, gate, timeline) = free_in_use(&rig, &cache, &stream, 1024 * MIB);
    cache.wait_if_crowded().unwrap();
    assert!(gate.is_holding() && cache.stats().pending_bytes == 1024 * MIB);

    let one_more = cache.raw_alloc(1).unwrap();
    cache.raw_record_timeline(one_more, &timeline).unwrap();
    cache.raw_delete(one_more).unwrap();
    opening(gate, || cache.wait_if_crowded()).unwrap();
    assert!(stream.is_idle().unwrap());
    assert_eq!(cache.stats().pending_bytes, 0);
}
