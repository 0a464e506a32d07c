//! Finding what serves one of the program's streams.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use gpu_sys::RawStream;

use crate::device::DeviceState;
use crate::driver::{Handle, SUCCESS, Status, fetch, real};
use crate::process::{self, Process, ServedStream, StreamKeeper, StreamKey};
use crate::{captures, contexts, late_frees, threads};

/// Runs `body` with what serves the stream, if anything does.
pub fn with_stream<T>(
    handle: Handle,
    body: impl FnOnce(&Process, Option<&ServedStream>) -> Option<T>,
) -> Option<T> {
    let key = threads::key_of(handle)?;
    let mut process = process::read()?;
    if !process.streams.contains_key(&key) {
        drop(process);
        add_stream(key, handle);
        process = process::read()?;
    }
    late_frees::collect(&process);
    body(&process, process.streams.get(&key).and_then(Option::as_deref))
}

/// `cuStreamDestroy`, which also ends a capture of the stream.
pub fn destroy(handle: Handle, real: impl FnOnce() -> Status) -> Status {
    let key = StreamKey::Created(handle);
    let is_known = |it: &Process| it.streams.contains_key(&key) || it.captures.contains_key(&key);
    let is_known = process::read_if_used().is_some_and(|process| is_known(&process));
    let Some(mut process) = is_known.then(process::write).flatten() else { return real() };
    let served = process.streams.remove(&key).flatten();
    if let Some(capture) = process.captures.get(&key).filter(|_| served.is_some()) {
        captures::abandon(handle, capture);
    }
    let status = served.map_or_else(real, |stream| {
        stream.keeper.is_destroyed.store(true, Relaxed);
        SUCCESS
    });
    process.end_captures(|it| *it == key);
    status
}

#[cold]
fn add_stream(key: StreamKey, handle: Handle) -> Option<()> {
    let mut process = process::write()?;
    let is_ending = matches!(key, StreamKey::OfThread { thread: 0, .. });
    if is_ending || process.streams.contains_key(&key) || captures::is_captured(handle) {
        return None;
    }
    // SAFETY: it writes a context, and the driver checks the handle.
    let context = fetch(|out| unsafe { real!(cuStreamGetCtx(handle, out)) })?;
    contexts::open(&mut process, context);
    let serve = |device: &DeviceState| {
        let keeper = Arc::new(StreamKeeper { handle, is_destroyed: false.into() });
        let raw = RawStream::from_ptr(handle as _);
        // SAFETY: the keeper puts off its destruction, and a context's end drops all that is made of it.
        let stream = unsafe { device.device().borrow_stream_from(raw, keeper.clone()) }.ok()?;
        Some(Box::new(ServedStream {
            instance: device.ordered.instance(&stream).ok()?,
            ordinal: device.ordinal,
            keeper,
        }))
    };
    let stream = process.device_of(context).and_then(serve);
    // During a capture no device is opened, so the answer may yet change.
    if stream.is_some() || !process.has_captures() {
        process.streams.insert(key, stream);
    }
    Some(())
}
