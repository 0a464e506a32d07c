//! Captured copies, and everything else during a capture.

use std::sync::{Arc, Barrier};
use std::time::Duration;

use gpu_sys::{Attachment, Capture, CaptureMode, GraphExec, Stream};
use numa_host::{Backing, Config, ErrorKind};

use crate::rig::{Rig, download, fetch, filled, hold, kind, opening, upload};
use crate::{KIB, MIB};

on_both_backends![
    a_captured_copy_keeps_its_block_until_the_graph_dies,
    the_host_waits_for_launches_and_a_guard_refuses_them,
    a_launch_follows_the_buffers_other_copies,
    what_conflicts_with_another_threads_launch_follows_it,
    a_launch_elsewhere_is_refused_while_a_use_is_being_recorded,
    the_streams_of_one_capture_follow_the_copies_that_conflict,
    a_full_cache_waits_for_the_last_launch_of_a_dropped_graph,
    a_discarded_capture_lets_go,
    nothing_breaks_a_capture_on_another_stream,
];

fn finish(capture: Capture) -> GraphExec {
    capture.end().unwrap().instantiate().unwrap()
}

fn captured(stream: &Stream, work: impl FnOnce()) -> GraphExec {
    let capture = stream.begin_capture(CaptureMode::Global).unwrap();
    work();
    finish(capture)
}

fn launch(exec: &mut GraphExec, stream: &Stream) -> Result<(), gpu_sys::ErrorKind> {
    unsafe { exec.launch(stream) }.map_err(|error| error.kind())
}

fn keeps_blocks(rig: &Rig, begin: impl Fn(&Stream) -> Capture) {
    let (cache, [stream], dst) = (rig.cache(Config::new()), rig.streams(), rig.on_device(192, 0));
    let capture = begin(&stream);
    upload(&filled(&cache, 64, 1), &stream, dst);
    upload(&filled(&cache, 64, 2), &stream, dst + 64);
    let raw = cache.raw_alloc(64).unwrap();
    unsafe { raw.write_bytes(3, 64) };
    unsafe { stream.upload_pinned(dst + 128, raw, 64) }.unwrap();
    cache
        .raw_record_use(raw.wrapping_add(5), &stream)
        .and_then(|()| cache.raw_delete(raw))
        .unwrap();
    let mut exec = finish(capture);

    for _ in 0..100 {
        drop([64, 64, 64, KIB].map(|len| filled(&cache, len, 0xff)));
        assert_eq!(cache.trim(), Ok(0));
        unsafe { stream.fill(dst, 192, 0) }.unwrap();
        launch(&mut exec, &stream).unwrap();
        assert_eq!(fetch(&stream, dst, 192), [[1; 64], [2; 64], [3; 64]].concat());
    }
    assert_eq!(cache.stats().pending_bytes, 3 * numa_host::ALIGNMENT);
    drop(exec);
    assert_eq!(cache.trim(), Ok(2 * MIB));
}

fn a_captured_copy_keeps_its_block_until_the_graph_dies(rig: &Rig) {
    keeps_blocks(rig, |stream| stream.begin_capture(CaptureMode::Global).unwrap());
}

#[test]
fn a_foreign_graph_keeps_its_blocks_too() {
    let rig = Rig::sim();
    keeps_blocks(&rig, |stream| {
        rig.simulator().begin_foreign_capture(stream, CaptureMode::Global).unwrap()
    });
}

fn the_host_waits_for_launches_and_a_guard_refuses_them(rig: &Rig) {
    let (cache, [stream, other], ptr) =
        (rig.cache(Config::new()), rig.streams(), rig.on_device(4, 0));
    let [mut input, mut output] = [0; 2].map(|value| filled(&cache, 4, value));
    let mut exec = captured(&stream, || {
        upload(&input, &stream, ptr);
        download(&mut output, &stream, ptr);
    });
    for value in [1, 3] {
        input.write().unwrap().fill(value);
        let gate = hold(&other);
        launch(&mut exec, &other).unwrap();
        opening(gate, || input.write().unwrap().fill(value + 1));
        assert_eq!(output.read().unwrap().to_vec(), [value; 4]);
    }

    let refused = Err(gpu_sys::ErrorKind::LaunchRefused);
    assert_eq!(input.write().map(|_guard| launch(&mut exec, &other)), Ok(refused));
    assert_eq!(output.read().map(|_guard| launch(&mut exec, &other)), Ok(refused));
    assert_eq!(input.read().map(|_guard| launch(&mut exec, &other)), Ok(Ok(())));

    std::mem::forget(input.write());
    assert_eq!(launch(&mut exec, &other), refused);
    drop(input.write());
    assert_eq!(launch(&mut exec, &other), Ok(()));
}

fn a_launch_follows_the_buffers_other_copies(rig: &Rig) {
    let (cache, [stream, other]) = (rig.cache(Config::new()), rig.streams());
    let ([src, dst], mut buffer) =
        ([7, 0].map(|value| rig.on_device(4, value)), filled(&cache, 4, 1));
    let gate = hold(&other);
    download(&mut buffer, &other, src);
    let mut exec = captured(&stream, || drop(upload(&buffer, &stream, dst)));
    launch(&mut exec, &stream).unwrap();
    assert!(gate.is_holding());
    assert_eq!(opening(gate, || fetch(&stream, dst, 4)), [7; 4]);
}

fn what_conflicts_with_another_threads_launch_follows_it(rig: &Rig) {
    /// Holds up a launch that the buffer has allowed already.
    struct Slow(Barrier);

    impl Attachment for Slow {
        fn before_launch(&self, _: &Stream) -> gpu_sys::Result<()> {
            self.0.wait();
            std::thread::sleep(Duration::from_millis(30));
            Ok(())
        }
    }

    let (cache, [stream, other]) = (rig.cache(Config::new()), rig.streams());
    for way in ["copy", "recorded use", "launch"] {
        let [src, dst] = [7, 0].map(|value| rig.on_device(4, value));
        let (mut buffer, slow) = (filled(&cache, 4, 1), Arc::new(Slow(Barrier::new(2))));
        let mut writer = captured(&other, || drop(download(&mut buffer, &other, src)));
        let mut reader = captured(&stream, || {
            upload(&buffer, &stream, dst);
            stream.capture().unwrap().unwrap().attach(slow.clone()).unwrap();
        });
        std::thread::scope(|scope| {
            scope.spawn(|| launch(&mut reader, &stream).unwrap());
            slow.0.wait();
            let write = |ptr| unsafe { other.download_pinned(src, ptr, 4) }.unwrap();
            match way {
                "copy" => drop(download(&mut buffer, &other, src)),
                "recorded use" => buffer.record_use(&other, write).unwrap(),
                _ => launch(&mut writer, &other).unwrap(),
            }
        });
        other.synchronize().unwrap();
        assert_eq!(fetch(&stream, dst, 4), [1; 4], "{way}");
        assert_eq!(buffer.read().unwrap().to_vec(), [7; 4]);
    }
}

fn a_launch_elsewhere_is_refused_while_a_use_is_being_recorded(rig: &Rig) {
    let (cache, [stream, other]) = (rig.cache(Config::new()), rig.streams());
    let (mut buffer, dst) = (filled(&cache, 4, 1), rig.on_device(4, 0));
    let mut exec = captured(&stream, || drop(upload(&buffer, &stream, dst)));
    let outcomes =
        buffer.record_use(&stream, |_| [&other, &stream].map(|on| launch(&mut exec, on)));
    assert_eq!(outcomes, Ok([Err(gpu_sys::ErrorKind::LaunchRefused), Ok(())]));
    assert_eq!(launch(&mut exec, &other), Ok(()));
}

fn the_streams_of_one_capture_follow_the_copies_that_conflict(rig: &Rig) {
    let (cache, [stream, side]) = (rig.cache(Config::new()), rig.streams());
    for is_recorded in [false, true] {
        let [five, dst, six] = [5, 0, 6].map(|value| rig.on_device(MIB, value));
        let mut buffer = filled(&cache, MIB, 1);
        let mut exec = captured(&stream, || {
            side.wait_stream(&stream).unwrap();
            let write = |ptr| unsafe { side.download_pinned(five, ptr, MIB) }.unwrap();
            match is_recorded {
                true => buffer.record_use(&side, write).unwrap(),
                false => drop(download(&mut buffer, &side, five)),
            }
            upload(&buffer, &stream, dst);
            download(&mut buffer, &side, six);
            stream.wait_stream(&side).unwrap();
        });
        launch(&mut exec, &stream).unwrap();
        assert!(fetch(&stream, dst, MIB) == vec![5; MIB]);
        assert!(buffer.read().unwrap().iter().all(|byte| byte == 6));
    }
}

fn a_full_cache_waits_for_the_last_launch_of_a_dropped_graph(rig: &Rig) {
    let (cache, [stream]) = (rig.cache(Config::new().limit(MIB)), rig.streams());
    let dst = rig.on_device(MIB, 0);
    let mut exec = captured(&stream, || drop(upload(&filled(&cache, MIB, 1), &stream, dst)));
    assert!(matches!(kind(cache.alloc::<u8>(MIB)), ErrorKind::LimitReached { .. }));
    let gate = hold(&stream);
    launch(&mut exec, &stream).unwrap();
    drop(exec);
    opening(gate, || filled(&cache, MIB, 2));
    assert_eq!(fetch(&stream, dst, 4), [1; 4]);
}

fn a_discarded_capture_lets_go(rig: &Rig) {
    let (cache, [stream], dst) = (rig.cache(Config::new()), rig.streams(), rig.on_device(4, 0));
    let (capture, buffer) =
        (stream.begin_capture(CaptureMode::Global), cache.register(vec![0; 4]).unwrap());
    upload(&buffer, &stream, dst);
    let refused = buffer.unregister::<Vec<u8>>().unwrap_err();
    assert_eq!(refused.error().kind(), &ErrorKind::HeldByGraph);
    drop(capture);
    refused.into_inner().unregister::<Vec<u8>>().unwrap();
}

/// Says whether idle memory could be unpinned.
fn do_everything_beside(rig: &Rig, begin: impl Fn(&Stream) -> Capture) -> bool {
    let ([captured, other], ptr) = (rig.streams(), rig.on_device(9 * MIB, 0));
    let [first, second] =
        [Backing::Mapped, Backing::Driver].map(|it| rig.cache(Config::new().backing(it)));
    let (mut earlier, raw) = (filled(&first, MIB, 1), first.raw_alloc(8).unwrap());
    upload(&earlier, &captured, ptr);
    first.raw_record_use(raw, &captured).unwrap();

    let capture = begin(&captured);
    earlier.write().unwrap().fill(2);
    first.raw_delete(raw).unwrap();
    let trims = [first, second].map(|cache| {
        let mut buffer = filled(&cache, MIB, 3);
        download(&mut buffer, &other, ptr).wait().unwrap();
        upload(&buffer, &other, ptr);
        drop((buffer, cache.register(vec![0_u8; 8]).unwrap()));
        unsafe { cache.download(&other, ptr, &mut vec![0_u8; 9 * MIB]) }.unwrap();
        cache.trim().is_ok()
    });
    drop(earlier);
    capture.end().unwrap();
    trims == [true; 2]
}

fn nothing_breaks_a_capture_on_another_stream(rig: &Rig) {
    assert!(!do_everything_beside(rig, |stream| stream
        .begin_capture(CaptureMode::Global)
        .unwrap()));
}

#[test]
fn nothing_breaks_a_capture_that_was_not_announced() {
    let rig = Rig::sim();
    let begin = |stream: &Stream| {
        rig.simulator().begin_foreign_capture(stream, CaptureMode::Global).unwrap()
    };
    assert!(do_everything_beside(&rig, begin));
}

#[test]
fn the_host_keeps_off_what_a_foreign_graph_may_use() {
    let rig = Rig::sim();
    let (cache, [stream, other]) = (rig.cache(Config::new()), rig.streams());
    let [src, dst] = [5, 0].map(|value| rig.on_device(4, value));
    let [mut input, mut output] = [0; 2].map(|value| filled(&cache, 4, value));
    download(&mut input, &other, src);
    let capture = rig.simulator().begin_foreign_capture(&stream, CaptureMode::Global).unwrap();
    upload(&input, &stream, dst);
    download(&mut output, &stream, dst);
    let mut exec = finish(capture);
    launch(&mut exec, &stream).unwrap();

    assert_eq!(input.read().unwrap().get(0), Some(5));
    assert_eq!(kind(input.write()), ErrorKind::HeldByGraph);
    drop(exec);
    assert_eq!(kind(output.read()), ErrorKind::HeldByGraph, "its launch has not finished");
    stream.synchronize().unwrap();
    assert_eq!(output.read().unwrap().to_vec(), [5; 4]);
}

#[test]
fn a_borrowed_stream_is_not_kept_past_a_free_during_its_capture() {
    let rig = Rig::sim();
    let (cache, [owner], dst) = (rig.cache(Config::new()), rig.streams(), rig.on_device(MIB, 0));
    let borrowed = unsafe { rig.device.borrow_stream(owner.as_raw()) }.unwrap();
    let raw = cache.raw_alloc(MIB).unwrap();
    cache.raw_record_use(raw, &borrowed).unwrap();
    unsafe { borrowed.upload_pinned(dst, raw, MIB) }.unwrap();
    captured(&owner, || cache.raw_delete(raw).unwrap());
    drop((borrowed, owner));

    assert_eq!((cache.trim(), cache.stats().pending_bytes), (Ok(0), MIB));
    rig.device.synchronize().unwrap();
    assert_eq!(cache.trim(), Ok(MIB));
}
