//! Streams, their work, events and graphs.

use std::ffi::c_int;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::time::Duration;

use gpu_sys::CaptureMode;

use crate::machine::*;

/// A host function holds its stream for this long, and is then called beside it.
const HOST_FUNCTION: Duration = Duration::from_millis(100);
const ILLEGAL_STATE: Status = Status(401);
const INVALIDATED: Status = Status(901);

/// As `CUstreamCaptureStatus`.
fn capture_status(machine: &Machine, handle: Handle) -> Result<c_int> {
    let is_broken = machine.captures.get(&handle).is_some_and(|open| open.is_broken);
    Ok(if is_broken { 2 } else { machine.stream(handle)?.is_capturing()?.into() })
}

fn done(is_done: bool) -> Result {
    if is_done { Ok(()) } else { Err(NOT_READY) }
}

fn is_pinned(machine: &Machine, ptr: *const u8) -> bool {
    machine.around(ptr as u64).is_some()
}

export! { machine;
    fn cuStreamCreate(out: *mut Handle, _: u32) {
        let stream = (machine.gpu.device.new_stream()?, current_context()?);
        put(out, machine.new_handle())?;
        machine.streams.insert(*out, stream)
    }
    fn cuStreamDestroy_v2(stream: Handle) {
        OWN_CAPTURES.with_borrow_mut(|own| own.remove(&stream));
        machine.captures.remove(&stream);
        machine.streams.remove(&stream).ok_or(INVALID_HANDLE)?
    }
    fn cuStreamGetCtx(stream: Handle, out: *mut Handle) {
        put(out, machine.streams.get(&stream).map_or_else(current_context, |it| Ok(it.1))?)?
    }
    fn cuStreamGetFlags(stream: Handle, out: *mut u32) { put(out, (stream > 2).into())? }
    fn cuStreamGetId(stream: Handle, out: *mut u64) {
        put(out, BuildHasherDefault::<DefaultHasher>::new().hash_one(machine.stream(stream)?.id()) >> 1)?
    }
    fn cuStreamQuery(stream: Handle) { done(machine.stream(stream)?.is_idle()?)? }
    fn cuStreamSynchronize | cuStreamSynchronize_ptsz(stream: Handle) { machine.stream(stream)?.synchronize()? }
    fn cuStreamWaitEvent | cuStreamWaitEvent_ptsz(stream: Handle, event: Handle, _: u32) {
        machine.stream(stream)?.wait_event(machine.events.get(&event).ok_or(INVALID_HANDLE)?)?
    }
    fn cuLaunchHostFunc | cuLaunchHostFunc_ptsz(stream: Handle, function: extern "C" fn(Handle), data: Handle) {
        let stream = machine.stream(stream)?;
        std::mem::forget(stream.hold(HOST_FUNCTION)?);
        let end = stream.record_event()?;
        std::thread::spawn(move || {
            while end.is_done() == Ok(false) {
                std::thread::sleep(HOST_FUNCTION / 10);
            }
            function(data);
        })
    }
    fn cuMemsetD8Async | cuMemsetD8Async_ptsz(ptr: u64, value: u8, len: usize, stream: Handle) {
        machine.stream(stream)?.fill(ptr, len, value)?
    }
    fn cuMemcpyDtoDAsync_v2(to: u64, from: u64, len: usize, stream: Handle) { machine.stream(stream)?.copy(to, from, len)? }
    fn cuMemcpyHtoDAsync_v2(to: u64, from: *const u8, len: usize, stream: Handle) {
        machine.stream(stream)?.upload(to, std::slice::from_raw_parts(from, len))?
    }
    fn cuMemcpyDtoHAsync_v2 | cuMemcpyDtoHAsync_v2_ptsz(to: *mut u8, from: u64, len: usize, stream: Handle) {
        match is_pinned(machine, to) {
            true => machine.stream(stream)?.download_pinned(from, to, len)?,
            false => machine.stream(stream)?.download(from, std::slice::from_raw_parts_mut(to, len))?,
        }
    }

    fn cuEventCreate(out: *mut Handle, _: u32) {
        put(out, machine.new_handle())?;
        machine.events.insert(*out, machine.gpu.device.new_event()?)
    }
    fn cuEventDestroy_v2(event: Handle) { machine.events.remove(&event).expect("the event is live") }
    fn cuEventRecord | cuEventRecord_ptsz(event: Handle, stream: Handle) {
        machine.events.get(&event).expect("the event is live").record(&machine.stream(stream)?)?
    }
    fn cuEventQuery(event: Handle) { done(machine.events.get(&event).expect("the event is live").is_done()?)? }

    fn cuStreamIsCapturing(stream: Handle, out: *mut c_int) { put(out, capture_status(machine, stream)?)? }
    fn cuStreamGetCaptureInfo_v2(stream: Handle, out: *mut c_int) { put(out, capture_status(machine, stream)?)? }
    fn cuStreamBeginCapture_v2 | cuStreamBeginCapture_v2_ptsz(stream: Handle, mode: c_int) {
        let capture = machine.gpu.simulator.begin_foreign_capture(&machine.stream(stream)?, CaptureMode::Relaxed)?;
        OWN_CAPTURES.with_borrow_mut(|own| own.insert(stream, capture));
        machine.captures.insert(stream, OpenCapture { mode, is_broken: false })
    }
    fn cuStreamEndCapture | cuStreamEndCapture_ptsz(stream: Handle, out: *mut Handle) {
        let capture = OWN_CAPTURES.with_borrow_mut(|own| own.remove(&stream)).ok_or(ILLEGAL_STATE)?;
        let (open, graph) = (machine.captures.remove(&stream), capture.end()?);
        if open.is_some_and(|open| open.is_broken) {
            return Err(INVALIDATED);
        }
        put(out, machine.new_handle())?;
        machine.graphs.insert(*out, Some(graph))
    }
    fn cuGraphCreate(out: *mut Handle, _: u32) {
        put(out, machine.new_handle())?;
        machine.graphs.insert(*out, None)
    }
    fn cuGraphDestroy(graph: Handle) { machine.graphs.remove(&graph).ok_or(INVALID_VALUE)? }
    fn cuGraphInstantiateWithFlags(out: *mut Handle, graph: Handle, _: u64) {
        let executable = machine.graphs.get(&graph).and_then(Option::as_ref).ok_or(INVALID_VALUE)?.instantiate()?;
        put(out, machine.new_handle())?;
        machine.executables.insert(*out, executable)
    }
    fn cuGraphExecDestroy(graph: Handle) { machine.executables.remove(&graph).ok_or(INVALID_VALUE)? }
    fn cuGraphLaunch | cuGraphLaunch_ptsz(graph: Handle, stream: Handle) {
        let stream = machine.stream(stream)?;
        machine.executables.get_mut(&graph).ok_or(INVALID_VALUE)?.launch(&stream)?
    }
}
