//! Keeping a buffer alive for a graph that cudarc captures, or for a device that reads it.

use std::ffi::c_void;
use std::ptr::{null, null_mut};
use std::sync::{Arc, Mutex};

use cudarc::driver::{CudaStream, DriverError, sys};
use gpu_sys::{Deferred, Device};

use crate::Buffer;
use crate::lock::lock;

const NONE: sys::CUstreamCaptureStatus = sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;

/// Receives a buffer when its owner drops it, and is held by whatever may still use it.
pub(super) struct Keep {
    device: Device,
    pub buffer: Mutex<Option<Buffer>>,
    /// The capture that took a count last, so that it does not take one for each access.
    last_capture: Mutex<Option<u64>>,
}

/// An open capture.
pub(super) struct Capture {
    id: u64,
    /// Null if the capture is broken already, and will give no graph.
    graph: sys::CUgraph,
}

impl Capture {
    /// Whether the stream is known not to be captured.
    #[inline]
    pub fn is_absent(stream: &CudaStream) -> bool {
        let mut status = NONE;
        // SAFETY: the stream is borrowed from its owner, and `status` outlives the call.
        let outcome = unsafe { sys::cuStreamIsCapturing(stream.cu_stream(), &mut status) };
        outcome == sys::CUresult::CUDA_SUCCESS && status == NONE
    }

    /// The stream's context must be current.
    pub fn of(stream: &CudaStream) -> Result<Option<Self>, DriverError> {
        let (raw, mut status) = (stream.cu_stream(), NONE);
        let mut capture = Self { id: 0, graph: null_mut() };
        // SAFETY: the stream is borrowed from its owner, and the pointers outlive the call.
        unsafe {
            let (mut nodes, mut count) = (null(), 0);
            let Self { id, graph } = &mut capture;
            sys::cuStreamGetCaptureInfo_v3(
                raw,
                &mut status,
                id,
                graph,
                &mut nodes,
                null_mut(),
                &mut count,
            )
            .result()?;
        }
        Ok((status != NONE).then_some(capture))
    }
}

impl Keep {
    pub fn new(device: &Device) -> Arc<Self> {
        Arc::new(Self {
            device: device.clone(),
            buffer: Mutex::default(),
            last_capture: Mutex::default(),
        })
    }

    /// Gives `device` a count, until all that it has queued so far is known to have finished.
    pub fn hold_until_synchronized(self: &Arc<Self>, device: &Device) {
        device.defer_untried(Unfinished { _keep: self.clone() });
    }

    /// Gives the graph a count, until it and its executables are destroyed and their launches have
    /// finished. If that fails the count is never returned, which is safe.
    pub fn tie_to(self: &Arc<Self>, capture: &Capture) {
        let is_tied = lock(&self.last_capture).replace(capture.id) == Some(capture.id);
        if capture.graph.is_null() || is_tied {
            return;
        }
        let count = Arc::into_raw(self.clone()).cast_mut().cast();
        let no_sync = sys::CUuserObject_flags::CU_USER_OBJECT_NO_DESTRUCTOR_SYNC as u32;
        let moved = sys::CUuserObjectRetain_flags::CU_GRAPH_USER_OBJECT_MOVE as u32;
        let mut object = null_mut();
        // SAFETY: the object takes over the count, and the graph takes over the object.
        let tied = unsafe {
            (sys::cuUserObjectCreate(&mut object, count, Some(graph_has_gone), 1, no_sync).result())
                .and_then(|()| {
                    sys::cuGraphRetainUserObject(capture.graph, object, 1, moved).result()
                })
        };
        if tied.is_err() {
            tracing::warn!("a captured buffer could not be tied to its graph, and is never freed");
        }
    }
}

/// Runs on a thread of the driver, which must not call it. A buffer's drop might.
unsafe extern "C" fn graph_has_gone(count: *mut c_void) {
    // SAFETY: this is the count that `tie_to` gave away.
    let keep = unsafe { Arc::from_raw(count.cast_const().cast::<Keep>()) };
    keep.device.clone().defer_untried(Untied { _keep: keep });
}

struct Untied {
    _keep: Arc<Keep>,
}

impl Deferred for Untied {
    fn try_release(&mut self, _after_synchronize: bool) -> bool {
        true
    }
}

struct Unfinished {
    _keep: Arc<Keep>,
}

impl Deferred for Unfinished {
    fn try_release(&mut self, after_synchronize: bool) -> bool {
        after_synchronize
    }
}

/// Lets this thread wait for other streams without breaking a capture in global mode.
pub(super) fn relaxed<T>(body: impl FnOnce() -> T) -> T {
    let mut mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
    // SAFETY: the call only swaps `mode` with the thread's.
    let mut swap = || unsafe { sys::cuThreadExchangeStreamCaptureMode(&mut mode) };
    swap();
    let result = body();
    swap();
    result
}
