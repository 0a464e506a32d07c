//! What every backend must do with captures and graphs.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use gpu_sys::sync::SyncPoint;
use gpu_sys::{
    Ancestors, Attachment, CaptureMode, Device, Driver, ErrorKind, Frontier, FrontierProbe,
    GraphExec, Mark, Result, Stream,
};

use crate::contract::{LONG, kind, read};

contract![
    captured_work_runs_at_each_launch_and_not_before,
    a_forked_stream_is_part_of_the_capture,
    a_capture_tells_which_streams_work_another_follows,
    misuse_is_named_and_leaves_the_streams_usable,
    calls_that_a_capture_forbids_break_it,
    our_calls_on_other_streams_leave_a_global_capture_whole,
    calls_on_the_whole_device_are_refused_during_a_capture,
    a_capture_waits_for_a_hold,
    marks_never_touch_a_capture,
    marks_in_passing_keep_away_from_a_capture_that_may_end_unseen,
    captures_end_safely_beside_another_threads_calls_on_their_streams,
    a_stream_borrowed_during_its_capture_gets_an_id_of_its_own,
    launches_of_one_executable_are_ordered,
    what_is_retained_outlives_the_last_launch,
    retained_values_are_not_dropped_during_a_capture,
    an_attachment_is_told_of_launches_and_can_refuse_them,
    a_captured_stream_cannot_be_held,
    a_wait_for_queued_work_covers_dead_streams_and_breaks_no_capture,
    where_captures_are_hidden_no_call_covers_the_whole_device,
    a_tag_tells_streams_apart_in_a_capture_whatever_their_handles,
];

fn streams<const N: usize>(device: &Device) -> [Stream; N] {
    std::array::from_fn(|_| device.new_stream().unwrap())
}

fn captured(stream: &Stream, work: impl FnOnce()) -> GraphExec {
    let capture = stream.begin_capture(CaptureMode::Global).unwrap();
    work();
    capture.end().unwrap().instantiate().unwrap()
}

fn captured_work_runs_at_each_launch_and_not_before(_: &Driver, device: &Device) {
    let ([stream, other], memory) = (streams(device), device.alloc(8).unwrap());
    let ptr = memory.ptr();
    unsafe { stream.fill(ptr, 8, 1) }.unwrap();
    let mut exec = captured(&stream, || unsafe { stream.copy(ptr + 4, ptr, 4) }.unwrap());
    for value in [2, 3] {
        unsafe { stream.fill(ptr, 4, value) }.unwrap();
        assert_eq!(read(&stream, ptr + 3, 2), [value, value - 1]);
        unsafe { exec.launch(&other) }.unwrap();
        assert_eq!(read(&other, ptr + 3, 2), [value, value]);
    }
}

fn a_capture_tells_which_streams_work_another_follows(_: &Driver, device: &Device) {
    let ([main, side, apart], memory) = (streams(device), device.alloc(2).unwrap());
    let work = |stream: &Stream, at| unsafe { stream.fill(memory.ptr() + at, 1, 1) }.unwrap();
    let (mut by_frontiers, mut by_edges) = (Ancestors::default(), Ancestors::default());
    let mut kept = None;
    let mut exec = captured(&main, || {
        let capture = main.capture_id().unwrap().unwrap();
        let probe = kept.insert(FrontierProbe::new(device, capture).unwrap());
        let mut read = |stream: &Stream| unsafe { probe.read(stream) }.unwrap();
        let mut follows = |own: Option<Frontier>, other: &Frontier| {
            let own = own.unwrap();
            by_frontiers.add(&own);
            unsafe { by_edges.add_with_edges(device, &own) }.unwrap();
            [by_frontiers.include(other), by_edges.include(other)]
        };
        work(&main, 0);
        side.wait_stream(&main).unwrap();
        work(&side, 1);
        let first = read(&side).unwrap();
        work(&main, 0);
        assert_eq!(follows(read(&main), &first), [false, false]);
        main.wait_stream(&side).unwrap();
        (0..3).for_each(|_| work(&main, 0));
        work(&side, 1);
        let second = read(&side).unwrap();
        assert_eq!(follows(read(&main), &first), [false, true]);
        assert_eq!(follows(read(&main), &second), [false, false]);
        assert_eq!(read(&apart), None);
        main.wait_stream(&side).unwrap();
        assert_eq!(follows(read(&main), &second), [true, true]);
    });
    unsafe { exec.launch(&apart) }.unwrap();
    assert_eq!(read(&apart, memory.ptr(), 2), [1, 1]);
}

fn a_forked_stream_is_part_of_the_capture(_: &Driver, device: &Device) {
    let ([main, side, apart], memory) = (streams(device), device.alloc(3).unwrap());
    let ptr = memory.ptr();
    let mut exec = captured(&main, || unsafe {
        main.fill(ptr, 1, 7).unwrap();
        assert_eq!(side.capture_id(), Ok(None));
        side.wait_stream(&main).unwrap();
        assert_eq!(side.capture_id(), main.capture_id());
        assert!(side.capture_id().unwrap().is_some() && apart.capture_id().unwrap().is_none());
        side.copy(ptr + 1, ptr, 1).unwrap();
        main.wait_stream(&side).unwrap();
        main.copy(ptr + 2, ptr + 1, 1).unwrap();
    });
    assert_eq!(side.is_capturing(), Ok(false));
    unsafe { exec.launch(&apart) }.unwrap();
    assert_eq!(read(&apart, ptr, 3), [7; 3]);
}

fn misuse_is_named_and_leaves_the_streams_usable(_: &Driver, device: &Device) {
    let ([main, side], mode) = (streams(device), CaptureMode::default());
    let default = device.default_stream().unwrap();
    assert_eq!(kind(default.begin_capture(mode)), ErrorKind::DefaultStreamCapture);

    let mut exec = captured(&main, || main.delay(Duration::ZERO).unwrap());
    let capture = main.begin_capture(mode).unwrap();
    side.wait_stream(&main).unwrap();
    assert_eq!(kind(main.begin_capture(mode)), ErrorKind::Capturing);
    assert_eq!(kind(side.begin_capture(mode)), ErrorKind::Capturing);
    assert_eq!(kind(unsafe { exec.launch(&main) }), ErrorKind::Capturing);
    side.delay(Duration::ZERO).unwrap();
    assert_eq!(kind(capture.end()), ErrorKind::CaptureUnjoined);

    let capture = main.begin_capture(mode).unwrap();
    side.wait_stream(&main).unwrap();
    side.delay(Duration::ZERO).unwrap();
    drop(capture);
    assert!(!device.has_open_capture());
    main.synchronize().and(side.synchronize()).unwrap();
}

fn calls_that_a_capture_forbids_break_it(_: &Driver, device: &Device) {
    let [main, other] = streams(device);
    let (earlier, default) = (other.record_event().unwrap(), device.default_stream().unwrap());
    let calls: [&dyn Fn() -> Result<()>; 5] = [
        &|| main.synchronize(),
        &|| main.is_idle().map(drop),
        &|| main.record_event()?.is_done().map(drop),
        &|| main.wait_event(&earlier),
        &|| default.wait_stream(&main),
    ];
    for call in calls {
        let capture = main.begin_capture(CaptureMode::Relaxed).unwrap();
        assert_eq!(kind(call()), ErrorKind::CaptureBroken);
        assert_eq!(kind(main.capture()), ErrorKind::CaptureBroken);
        assert_eq!(kind(main.delay(Duration::ZERO)), ErrorKind::CaptureBroken);
        assert_eq!(kind(capture.end()), ErrorKind::CaptureBroken);
        main.synchronize().unwrap();
    }
}

fn our_calls_on_other_streams_leave_a_global_capture_whole(_: &Driver, device: &Device) {
    let [main, other] = streams(device);
    let earlier = other.record_event().unwrap();
    let carry_on = || {
        let memory = device.alloc(4).unwrap();
        unsafe { other.upload(memory.ptr(), &[1; 4]) }.unwrap();
        assert!(earlier.is_done().unwrap() && other.is_idle().unwrap());
        let pool = device.new_driver_pool(gpu_sys::PoolSharing::Freely, None).unwrap();
        pool.alloc(&other, 4).unwrap().free_on(&other).unwrap();
        pool.trim().unwrap();
        let mut exec = captured(&other, || other.delay(Duration::ZERO).unwrap());
        unsafe { exec.launch(&other) }.unwrap();
    };
    captured(&main, || {
        carry_on();
        std::thread::scope(|scope| scope.spawn(carry_on).join().unwrap());
    });
}

fn calls_on_the_whole_device_are_refused_during_a_capture(_: &Driver, device: &Device) {
    let ([main], mut memory) = (streams(device), device.alloc(4).unwrap());
    captured(&main, || {
        assert_eq!(kind(device.synchronize()), ErrorKind::CaptureOpen);
        assert_eq!(kind(device.record_event()), ErrorKind::CaptureOpen);
        assert_eq!(kind(memory.free()), ErrorKind::CaptureOpen);
        assert_eq!((device.is_idle(), device.synchronize_timeout(LONG)), (Ok(false), Ok(false)));
        assert!(!device.captures_end_within(LONG) && !device.origin().is_undisturbed());
    });
    memory.free().unwrap();
}

fn a_capture_waits_for_a_hold(_: &Driver, device: &Device) {
    let ([main], has_begun) = (streams(device), AtomicBool::new(false));
    std::thread::scope(|scope| {
        let _hold = device.hold_off_captures().unwrap();
        scope.spawn(|| captured(&main, || has_begun.store(true, Relaxed)));
        while !device.has_open_capture() {
            std::thread::yield_now();
        }
        std::thread::sleep(Duration::from_millis(20));
        assert!(!has_begun.load(Relaxed));
    });
    assert!(has_begun.load(Relaxed));
}

fn marks_never_touch_a_capture(_: &Driver, device: &Device) {
    let [main, side, busy, idle] = streams(device);
    let foreign = unsafe { device.foreign_stream(idle.as_raw()) }.unwrap();
    let (default, own) = (device.default_stream().unwrap(), device.per_thread_stream().unwrap());
    let _gate = busy.hold(LONG).unwrap();
    let is_unknown = |stream: &Stream| matches!(stream.mark().unwrap(), Mark::Unknown);
    captured(&main, || {
        side.wait_stream(&main).unwrap();
        assert_eq!([&main, &side, &foreign].map(is_unknown), [true; 3]);
        assert!(matches!(busy.mark(), Ok(Mark::Pending(_))));
        assert!(!is_unknown(&idle) && !is_unknown(&default));
    });
    // A thread's default stream synchronises with the legacy one.
    captured(&own, || assert!(is_unknown(&default) && default.is_capturing().unwrap()));
}

fn marks_in_passing_keep_away_from_a_capture_that_may_end_unseen(_: &Driver, device: &Device) {
    let [main, other] = streams(device);
    let is_known = |mark: Result<Mark>| !matches!(mark.unwrap(), Mark::Unknown);
    let here = || [other.mark_in_passing(), other.mark()].map(is_known);
    let elsewhere = || std::thread::scope(|scope| scope.spawn(here).join().unwrap());
    let notice = main.announce_capture().unwrap();
    assert_eq!([here(), elsewhere()], [[true, true], [false, true]]);
    drop(notice);
    let _notice = main.announce_own_capture().unwrap();
    captured(&main, || assert_eq!(elsewhere(), [true, true]));
}

/// Without a lock of ours, the driver crashes within a few hundred rounds.
fn captures_end_safely_beside_another_threads_calls_on_their_streams(_: &Driver, device: &Device) {
    let (streams, memory) = (streams::<2>(device), device.alloc(4).unwrap());
    let [main, side] = &streams;
    let capture_often = || {
        let start = Instant::now();
        for _ in (0..5000).take_while(|_| start.elapsed() < Duration::from_secs(2)) {
            let capture = main.begin_capture(CaptureMode::ThreadLocal).unwrap();
            side.wait_stream(main).and(main.wait_stream(side)).unwrap();
            capture.end().unwrap();
        }
    };
    type Call<'a> = &'a dyn Fn(&Stream) -> Result<()>;
    let calls: [Call<'_>; 4] = [
        &|stream| stream.mark().map(drop),
        &|stream| stream.capture().map(drop),
        &|stream| stream.record_event().map(drop),
        // On a forked stream, it could come too late to be joined.
        &|_| unsafe { main.fill(memory.ptr(), 4, 1) },
    ];
    for call in calls {
        std::thread::scope(|scope| {
            let capturer = scope.spawn(capture_often);
            while !capturer.is_finished() {
                streams.iter().try_for_each(call).unwrap();
                std::thread::yield_now();
            }
        });
    }
    device.synchronize().unwrap();
}

fn a_stream_borrowed_during_its_capture_gets_an_id_of_its_own(_: &Driver, device: &Device) {
    let [main] = streams(device);
    captured(&main, || {
        let borrowed = unsafe { device.borrow_stream(main.as_raw()) }.unwrap();
        drop(borrowed.announce_capture().unwrap());
        assert!(borrowed.id() != main.id() && borrowed.capture_id() == main.capture_id());
        assert_eq!(kind(unsafe { device.foreign_stream(main.as_raw()) }), ErrorKind::Capturing);
    });
}

fn launches_of_one_executable_are_ordered(_: &Driver, device: &Device) {
    let [first, second] = streams(device);
    let mut exec = captured(&first, || first.delay(Duration::ZERO).unwrap());
    let gate = first.hold(LONG).unwrap();
    unsafe { exec.launch(&first).and(exec.launch(&second)) }.unwrap();
    let end = second.record_event().unwrap();
    assert_eq!(end.wait_timeout(Duration::from_millis(50)), Ok(false));
    gate.open();
    assert_eq!(end.wait_timeout(LONG), Ok(true));
}

fn what_is_retained_outlives_the_last_launch(_: &Driver, device: &Device) {
    let ([main, other], value) = (streams(device), Arc::new(()));
    let retain = || main.capture().unwrap().unwrap().retain(value.clone()).unwrap();
    let capture = main.begin_capture(CaptureMode::default()).unwrap();
    retain();
    drop(capture);
    assert_eq!(Arc::strong_count(&value), 1, "a discarded capture keeps nothing");

    let mut exec = captured(&main, || {
        main.delay(Duration::ZERO).unwrap();
        retain();
    });
    let gate = other.hold(LONG).unwrap();
    unsafe { exec.launch(&other) }.unwrap();
    drop(exec);
    assert!(!device.poll_deferred() && gate.is_holding() && Arc::strong_count(&value) == 2);
    gate.open();
    other.synchronize().unwrap();
    assert!(!device.poll_deferred() && Arc::strong_count(&value) == 2, "a poll runs no other code");
    drop(captured(&main, || ()));
    assert!(device.poll_deferred() && Arc::strong_count(&value) == 1);
}

fn retained_values_are_not_dropped_during_a_capture(_: &Driver, device: &Device) {
    let ([main], value) = (streams(device), Arc::new(()));
    let exec = captured(&main, || main.capture().unwrap().unwrap().retain(value.clone()).unwrap());
    captured(&main, || {
        drop(exec);
        assert!(!device.poll_deferred() && Arc::strong_count(&value) == 2);
    });
    assert!(device.poll_deferred() && Arc::strong_count(&value) == 1);
}

#[derive(Default)]
struct Told {
    looks_away: bool,
    refuses: AtomicBool,
    launches: Mutex<Vec<bool>>,
}

impl Attachment for Told {
    fn watches_launches(&self) -> bool {
        !self.looks_away
    }

    fn before_launch(&self, _: &Stream) -> Result<()> {
        match self.refuses.load(Relaxed) {
            true => Err(gpu_sys::Error::launch_refused("the test says so")),
            false => Ok(()),
        }
    }

    fn after_launch(&self, _: &Stream, was_queued: bool) {
        self.launches.lock().unwrap().push(was_queued);
    }
}

fn an_attachment_is_told_of_launches_and_can_refuse_them(_: &Driver, device: &Device) {
    let [main] = streams(device);
    let told =
        [true, false, false].map(|looks_away| Arc::new(Told { looks_away, ..Told::default() }));
    let mut exec = captured(&main, || {
        let capture = main.capture().unwrap().unwrap();
        assert!(!capture.is_foreign());
        told.iter().for_each(|told| capture.attach(told.clone()).unwrap());
    });
    unsafe { exec.launch(&main) }.unwrap();
    told[2].refuses.store(true, Relaxed);
    assert_eq!(kind(unsafe { exec.launch(&main) }), ErrorKind::LaunchRefused);
    let launches = told.each_ref().map(|told| told.launches.lock().unwrap().clone());
    assert_eq!(launches, [vec![], vec![true, false], vec![true]]);
    assert_eq!(Arc::strong_count(&told[0]), 2, "the graph keeps it all the same");
}

#[cfg(feature = "sim")]
mod only_simulated {
    use gpu_sys::sim::{Hazard, Simulator};

    use super::*;

    #[test]
    fn a_replay_finds_racing_branches_and_memory_that_has_gone() {
        let simulator = Simulator::new();
        let device = simulator.driver().device(0).unwrap();
        let ([main, side], mut memory) = (streams(&device), device.alloc(4).unwrap());
        let mut exec = captured(&main, || unsafe {
            side.wait_stream(&main).unwrap();
            main.fill(memory.ptr(), 4, 1).and(side.fill(memory.ptr(), 4, 2)).unwrap();
            main.wait_stream(&side).unwrap();
        });
        assert_eq!(simulator.hazards(), []);
        unsafe { exec.launch(&main) }.unwrap();
        assert!(matches!(simulator.hazards()[..], [Hazard::Race { .. }]));
        memory.free().unwrap();
        unsafe { exec.launch(&main) }.unwrap();
        assert!(matches!(simulator.hazards()[1], Hazard::BadAccess { .. }));
    }

    #[test]
    fn a_foreign_graph_keeps_what_is_retained_until_its_launch_has_finished() {
        let simulator = Simulator::new();
        let device = simulator.driver().device(0).unwrap();
        let ([main], value) = (streams(&device), Arc::new(()));
        let capture = simulator.begin_foreign_capture(&main, CaptureMode::Global).unwrap();
        let open = main.capture().unwrap().unwrap();
        assert!(open.is_foreign() && !device.has_open_capture());
        open.retain(value.clone()).unwrap();
        main.delay(Duration::ZERO).unwrap();
        unsafe { capture.end().unwrap().instantiate().unwrap().launch(&main) }.unwrap();
        assert!(device.poll_deferred() && Arc::strong_count(&value) == 2);
        device.synchronize().unwrap();
        assert!(device.poll_deferred() && Arc::strong_count(&value) == 1);

        let capture = simulator.begin_foreign_capture(&main, CaptureMode::Relaxed).unwrap();
        assert_eq!(kind(device.synchronize()), ErrorKind::CaptureBroken);
        assert_eq!(kind(capture.end()), ErrorKind::CaptureBroken);
    }
}

fn a_captured_stream_cannot_be_held(_: &Driver, device: &Device) {
    let [stream] = streams(device);
    captured(&stream, || assert_eq!(kind(stream.hold(LONG)), ErrorKind::Capturing));
}

fn a_wait_for_queued_work_covers_dead_streams_and_breaks_no_capture(_: &Driver, device: &Device) {
    let [captured, dying] = streams(device);
    dying.delay(Duration::from_millis(50)).unwrap();
    let event = dying.record_event().unwrap();
    drop(dying);
    let end = SyncPoint::end_of_device(device);
    let capture = captured.begin_capture(CaptureMode::Global).unwrap();
    assert!(!end.is_over());
    device.wait_for_queued_work().unwrap();
    assert!(end.is_over() && event.is_done().unwrap());
    capture.end().unwrap();

    let _guard = device.hold_off_frees();
    assert_eq!(kind(device.wait_for_queued_work()), ErrorKind::HeldOff);
}

fn where_captures_are_hidden_no_call_covers_the_whole_device(_: &Driver, device: &Device) {
    let ([stream], hidden) = (streams(device), device.expect_hidden_captures());
    stream.delay(Duration::from_millis(20)).unwrap();
    let (event, end) = (stream.record_event().unwrap(), SyncPoint::end_of_device(device));
    assert_eq!(kind(device.record_event()), ErrorKind::NotSupported);
    assert!(matches!(device.mark(), Ok(Mark::Unknown)));
    assert!(device.synchronize_timeout(Duration::from_nanos(1)).unwrap());
    assert!(end.is_over() && event.is_done().unwrap() && !device.is_idle().unwrap());
    drop(hidden);
    assert!(device.has_device_events());
}

fn a_tag_tells_streams_apart_in_a_capture_whatever_their_handles(_: &Driver, device: &Device) {
    let ([origin], memory) = (streams(device), device.alloc(4).unwrap());
    let mut tags = vec![origin.tag().unwrap().unwrap()];
    let mut exec = captured(&origin, || {
        assert_eq!(origin.tag(), Ok(Some(tags[0])));
        for index in 0..4 {
            let [branch] = streams(device);
            branch.wait_stream(&origin).unwrap();
            let tag = branch.tag().unwrap().unwrap();
            assert_eq!(
                unsafe { device.borrow_stream(branch.as_raw()) }.unwrap().tag(),
                Ok(Some(tag))
            );
            assert!(!tags.contains(&tag));
            tags.push(tag);
            // A kernel, since it is to kernels that the window applies.
            branch.delay(Duration::from_micros(1)).unwrap();
            unsafe { branch.fill(memory.ptr() + index, 1, 7) }.unwrap();
            origin.wait_stream(&branch).unwrap();
        }
    });
    unsafe { exec.launch(&origin) }.unwrap();
    assert_eq!(read(&origin, memory.ptr(), 4), [7; 4]);
}
