//! Bare pointers.

use std::time::Duration;

use device_cache::{Config, DeviceCache, ErrorKind};
use gpu_sys::{DevicePtr, Stream};

use crate::rig::*;

on_both_backends![
    a_use_recorded_on_an_inner_pointer_protects_the_whole_block,
    default_streams_of_threads_do_not_share_busy_memory
];

fn first_byte(stream: &Stream, ptr: DevicePtr) -> u8 {
    let mut byte = [0];
    unsafe { stream.download(ptr, &mut byte) }.unwrap();
    byte[0]
}

fn a_use_recorded_on_an_inner_pointer_protects_the_whole_block(rig: &Rig) {
    let (cache, [a, b]) = rig.cache(Config::new());
    let (_current, gate) = (a.make_current(), hold(&b));
    let old = cache.raw_alloc(16 * MIB).unwrap();
    unsafe { b.stream().fill(old, 16 * MIB, 1) }.unwrap();
    cache.raw_record_use(old + 4 * MIB as u64, &b).unwrap();
    cache.raw_delete(old).unwrap();
    assert_eq!(cache.raw_record_use(old, &b), Err(ErrorKind::UnknownPointer(old).into()));

    let new = cache.raw_alloc(16 * MIB).unwrap();
    unsafe { a.stream().fill(new, 16 * MIB, 2) }.and_then(|()| a.stream().synchronize()).unwrap();
    gate.open();
    b.stream().synchronize().unwrap();
    assert_eq!(first_byte(a.stream(), new), 2);
}

fn default_streams_of_threads_do_not_share_busy_memory(rig: &Rig) {
    fn on_new_thread<T: Send>(work: impl FnOnce() -> T + Send) -> T {
        std::thread::scope(|scope| scope.spawn(work).join().unwrap())
    }
    let alloc_here = |cache: &DeviceCache| {
        let stream = rig.device.per_thread_stream().unwrap();
        let _current = cache.instance(&stream).unwrap().make_current();
        (cache.raw_alloc(4 * MIB).unwrap(), stream)
    };
    for frees_itself in [true, false] {
        let (cache, []) = rig.cache(Config::new());
        let (old, gate) = on_new_thread(|| {
            let (ptr, stream) = alloc_here(&cache);
            let gate = stream.hold(Duration::from_secs(20)).unwrap();
            unsafe { stream.fill(ptr, 4 * MIB, 1) }.unwrap();
            cache.raw_delete(if frees_itself { ptr } else { 0 }).unwrap();
            (ptr, gate)
        });
        on_new_thread(|| cache.raw_delete(if frees_itself { 0 } else { old }).unwrap());
        on_new_thread(|| {
            let (new, stream) = alloc_here(&cache);
            unsafe { stream.fill(new, 4 * MIB, 2) }.unwrap();
            assert_ne!(new, old);
            gate.open();
            rig.device.synchronize().unwrap();
            assert_eq!(first_byte(&stream, new), 2);
        });
    }
}

#[test]
fn null_double_frees_and_unknown_pointers_corrupt_nothing() {
    let rig = Rig::sim();
    let (cache, [a]) = rig.cache(Config::new());
    assert_eq!((cache.raw_alloc(0), cache.raw_delete(0)), (Ok(0), Ok(())));
    let (ptr, owned) = (cache.raw_alloc(1000).unwrap(), a.alloc(1000).unwrap());
    let block = cache.raw_block(ptr + 999).unwrap();
    assert_eq!((block.base, block.len), (ptr, 1000));
    for unknown in [ptr - 1, ptr + 1000, owned.ptr(), u64::MAX] {
        assert_eq!(cache.raw_block(unknown), Err(ErrorKind::UnknownPointer(unknown).into()));
        assert_eq!(cache.raw_delete(unknown), Err(ErrorKind::UnknownPointer(unknown).into()));
    }
    assert_eq!(cache.raw_delete(ptr + 1), Err(ErrorKind::UnknownPointer(ptr + 1).into()));
    assert_eq!(
        [(); 2].map(|()| cache.raw_delete(ptr)),
        [Ok(()), Err(ErrorKind::UnknownPointer(ptr).into())]
    );
    assert_eq!(cache.stats().live_buffers, 1);
    cache.check_invariants().unwrap();
}

#[test]
fn the_current_stream_follows_the_guards_of_this_thread_in_any_pool() {
    let rig = Rig::sim();
    let (cache, [a, b]) = rig.cache(Config::new());
    let pool = cache.create_pool("other", Config::new()).unwrap();
    // A block that is still busy comes back only on its own stream.
    let busy = [&a, &b, &cache.default_instance().unwrap()]
        .map(|it| filled(it, 32 * MIB, 1))
        .map(|it| it.ptr());
    let current = || {
        let ptr = cache.raw_alloc(32 * MIB).unwrap();
        pool.raw_delete(ptr).unwrap();
        busy.iter().position(|&it| it == ptr).unwrap()
    };
    let (outer, inner) = (a.make_current(), b.make_current());
    assert_eq!(
        (current(), std::thread::scope(|scope| scope.spawn(current).join().unwrap())),
        (1, 2)
    );
    drop(inner);
    assert_eq!(current(), 0);
    pool.raw_alloc(100).unwrap();
    assert_eq!(pool.stats().requested_bytes, 100);
    drop(outer);
    assert_eq!(current(), 2);
}

#[test]
fn the_largest_free_block_is_reported() {
    let rig = Rig::sim();
    let (cache, [a]) = rig.cache(Config::new());
    assert_eq!(cache.largest_free_block(), 0);
    let [short, _wall, long, _end] =
        [64 * MIB, 32 * MIB, 64 * MIB + 256, 32 * MIB].map(|len| a.alloc(len).unwrap());
    drop((long, short));
    assert_eq!(cache.largest_free_block(), 64 * MIB + 256);
}
