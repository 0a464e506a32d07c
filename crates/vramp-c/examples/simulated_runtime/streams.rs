//! Streams and events.

use std::ffi::{c_int, c_void};
use std::sync::Mutex;
use std::time::Duration;

use gpu_sys::{Event, RawStream, Result, Stream};

use crate::{NOT_READY, device, export, lock};

static STREAMS: Mutex<Vec<Stream>> = Mutex::new(Vec::new());

pub fn stream(handle: *mut c_void) -> Result<Stream> {
    // One is the default stream by another name.
    let raw = if handle.addr() == 1 { RawStream::DEFAULT } else { RawStream::from_ptr(handle) };
    let raw = device()?.stream_as_meant(raw);
    let known = lock(&STREAMS).iter().find(|stream| stream.as_raw() == raw).cloned();
    known.map_or_else(|| unsafe { device()?.borrow_stream_of_any_context(raw, None) }, Ok)
}

export! {
    fn cudaStreamCreate(handle: *mut *mut c_void) {
        // A real handle is an aligned pointer, and PyTorch takes an odd one for an id of its own.
        loop {
            let stream = device()?.new_stream()?;
            *handle = stream.as_raw().as_ptr();
            lock(&STREAMS).push(stream);
            if (*handle).addr().is_multiple_of(2) { break }
        }
    }
    fn cudaStreamCreateWithPriority(handle: *mut *mut c_void, _: u32, _: c_int) {
        return Ok(cudaStreamCreate(handle))
    }
    fn cudaStreamDestroy(handle: *mut c_void) {
        lock(&STREAMS).retain(|stream| stream.as_raw().as_ptr() != handle)
    }
    fn cudaStreamSynchronize(handle: *mut c_void) { stream(handle)?.synchronize()? }
    fn cudaStreamQuery(handle: *mut c_void) {
        return Ok(if stream(handle)?.is_idle()? { 0 } else { NOT_READY })
    }
    fn cudaStreamWaitEvent(handle: *mut c_void, event: *const Event, _: u32) {
        stream(handle)?.wait_event(&*event)?
    }
    fn simulated_stall(handle: *mut c_void, milliseconds: u32) {
        std::mem::forget(stream(handle)?.hold(Duration::from_millis(milliseconds.into()))?)
    }

    fn cudaEventCreateWithFlags(event: *mut *mut Event, _: u32) {
        *event = Box::into_raw(Box::new(device()?.new_event()?))
    }
    fn cudaEventDestroy(event: *mut Event) { drop(Box::from_raw(event)) }
    fn cudaEventRecord(event: *const Event, handle: *mut c_void) { (*event).record(&stream(handle)?)? }
    fn cudaEventRecordWithFlags(event: *const Event, handle: *mut c_void, _: u32) {
        return Ok(cudaEventRecord(event, handle))
    }
    fn cudaEventQuery(event: *const Event) {
        return Ok(if (*event).is_done()? { 0 } else { NOT_READY })
    }
    fn cudaEventSynchronize(event: *const Event) { (*event).wait_timeout(Duration::MAX)?; }
    // Events do not cross simulated machines, so one has finished before it is sent.
    fn cudaIpcGetEventHandle(_: *mut c_void, event: *const Event) {
        return Ok(cudaEventSynchronize(event))
    }
    fn cudaIpcOpenEventHandle(event: *mut *mut Event) { return Ok(cudaEventCreateWithFlags(event, 0)) }
}
