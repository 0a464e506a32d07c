//! Following the program's captures. While one is open, all allocations go to the driver.

use std::ffi::c_int;

use crate::driver::{Handle, SUCCESS, Status, fetch, real};
use crate::process::{self, Capture};
use crate::{contexts, threads};

/// `cuStreamBeginCapture` and `cuStreamBeginCaptureToGraph`.
pub fn begin(stream: Handle, has_new_graph: bool, real: impl FnOnce() -> Status) -> Status {
    // What the stream has freed cannot be released during its capture. Too little to matter may stay.
    if let Some(process) = process::read_if_used().filter(|it| !it.has_captures()) {
        for device in &process.devices {
            let free = device.device().memory_info().map_or(0, |info| info.free);
            if device.reserved_and_idle().1 > free / 16 && device.is_idle() {
                device.trim();
            }
        }
    }
    let Some(mut process) = contexts::write_if_started(0) else {
        return real();
    };
    // SAFETY: it writes a context, and the driver checks the handle.
    let context = fetch(|out| unsafe { real!(cuStreamGetCtx(stream, out)) }).unwrap_or(0);
    let status = real();
    if let Some(key) = threads::key_of(stream).filter(|_| status == SUCCESS) {
        process.begin_capture(key, Capture { context, has_new_graph });
    }
    status
}

/// `cuStreamEndCapture`, which also ends a capture that it reports as broken. Says whether its graph is new.
pub fn end(stream: Handle, real: impl FnOnce() -> Status) -> (Status, bool) {
    let Some(mut process) = contexts::write_if_started(0) else {
        return (real(), true);
    };
    let (key, status) = (threads::key_of(stream), real());
    let has_new_graph =
        key.and_then(|key| process.captures.get(&key)).is_none_or(|it| it.has_new_graph);
    if !is_captured(stream) {
        process.end_captures(|it| Some(*it) == key);
    }
    (status, has_new_graph)
}

/// Ends the capture of a stream whose destruction is put off.
pub fn abandon(stream: Handle, capture: &Capture) {
    // SAFETY: it writes a graph, and nothing else knows of a new one.
    unsafe {
        let graph = fetch::<Handle>(|out| real!(cuStreamEndCapture(stream, out)));
        if let Some(graph) = graph.filter(|_| capture.has_new_graph) {
            real!(cuGraphDestroy(graph));
        }
    }
}

/// A stream that cannot be asked counts as captured, so that the driver gives the error.
pub fn is_captured(stream: Handle) -> bool {
    // SAFETY: it writes a status, and the driver checks the handle.
    fetch::<c_int>(|out| unsafe { real!(cuStreamIsCapturing(stream, out)) }) != Some(0)
}
