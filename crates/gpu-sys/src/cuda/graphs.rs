//! Captures and graphs.

use std::ffi::c_void;
use std::mem::ManuallyDrop;
use std::ptr::{null, null_mut, with_exposed_provenance_mut};

use cudarc::driver::sys::{self, CUresult, CUstreamCaptureMode as Mode};

use super::context::Context;
use super::functions::cu;
use super::status::check;
use crate::backend::{CaptureStatus, RawExec, RawGraph, RawNode, UserObject};
use crate::lock::rank;
use crate::{Call, CaptureMode, Error, ProcessMutex, Result};

pub(super) fn cu_graph(graph: RawGraph) -> sys::CUgraph {
    with_exposed_provenance_mut(graph as usize)
}

pub(super) fn cu_exec(exec: RawExec) -> sys::CUgraphExec {
    with_exposed_provenance_mut(exec as usize)
}

pub(super) fn cu_mode(mode: CaptureMode) -> Mode {
    match mode {
        CaptureMode::Global => Mode::CU_STREAM_CAPTURE_MODE_GLOBAL,
        CaptureMode::ThreadLocal => Mode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL,
        CaptureMode::Relaxed => Mode::CU_STREAM_CAPTURE_MODE_RELAXED,
    }
}

pub(super) fn exchange_mode(mode: CaptureMode) -> CaptureMode {
    let mut mode = cu_mode(mode);
    // SAFETY: the call only swaps `mode` with the thread's, and needs no context.
    unsafe { (cu().cuThreadExchangeStreamCaptureMode)(&mut mode) };
    match mode {
        Mode::CU_STREAM_CAPTURE_MODE_GLOBAL => CaptureMode::Global,
        Mode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL => CaptureMode::ThreadLocal,
        Mode::CU_STREAM_CAPTURE_MODE_RELAXED => CaptureMode::Relaxed,
    }
}

/// # Safety
/// The stream must be live.
pub(super) unsafe fn is_capturing(context: &Context, stream: sys::CUstream) -> Result<bool> {
    let none = sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
    let mut status = none;
    // SAFETY: passed on to the caller.
    let query = || unsafe { (cu().cuStreamIsCapturing)(stream, &mut status) };
    match context.enter(Call::QueryCapture, query)? {
        CUresult::CUDA_ERROR_STREAM_CAPTURE_IMPLICIT => Ok(true),
        outcome => check(Call::QueryCapture, outcome).map(|()| status != none),
    }
}

/// The status, and the graph under construction if the capture is active.
///
/// # Safety
/// The stream must be live.
pub(super) unsafe fn status(
    context: &Context,
    stream: sys::CUstream,
) -> Result<(CaptureStatus, sys::CUgraph)> {
    use sys::CUstreamCaptureStatus::*;
    let get = cu().cuStreamGetCaptureInfo_v2;
    let (mut status, mut id, mut graph) = (CU_STREAM_CAPTURE_STATUS_NONE, 0, null_mut());
    // SAFETY: the pointers outlive the call, and the last two may be null.
    let query = || unsafe { get(stream, &mut status, &mut id, &mut graph, null_mut(), null_mut()) };
    match context.enter(Call::QueryCapture, query)? {
        CUresult::CUDA_ERROR_STREAM_CAPTURE_IMPLICIT => return Ok((CaptureStatus::Blocked, graph)),
        outcome => check(Call::QueryCapture, outcome)?,
    }
    let status = match status {
        CU_STREAM_CAPTURE_STATUS_NONE => CaptureStatus::Absent,
        CU_STREAM_CAPTURE_STATUS_ACTIVE => CaptureStatus::Active(id),
        CU_STREAM_CAPTURE_STATUS_INVALIDATED => CaptureStatus::Broken,
    };
    Ok((status, graph))
}

/// `CUDA_ERROR_LOSSY_QUERY`: one of the edges is programmatic, and so does not wait for completion.
const LOSSY_QUERY: u32 = 402;

/// # Safety
/// The stream must be live, and get no work meanwhile.
pub(super) unsafe fn frontier(
    context: &Context,
    stream: sys::CUstream,
) -> Result<Option<(u64, Vec<RawNode>)>> {
    use sys::CUstreamCaptureStatus::*;
    let get = cu().cuStreamGetCaptureInfo_v2;
    let (mut status, mut id, mut nodes, mut count) = (CU_STREAM_CAPTURE_STATUS_NONE, 0, null(), 0);
    // SAFETY: the pointers outlive the call, and that for the graph may be null.
    let query = || unsafe { get(stream, &mut status, &mut id, null_mut(), &mut nodes, &mut count) };
    match context.enter(Call::QueryCapture, query)? {
        CUresult::CUDA_ERROR_STREAM_CAPTURE_IMPLICIT => return Ok(None),
        outcome if outcome as u32 == LOSSY_QUERY => return Ok(None),
        outcome => check(Call::QueryCapture, outcome)?,
    }
    // SAFETY: the driver's list has `count` nodes, and lasts until the stream's next work.
    let node = |index| unsafe { nodes.add(index).read() }.expose_provenance() as RawNode;
    Ok((status == CU_STREAM_CAPTURE_STATUS_ACTIVE).then(|| (id, (0..count).map(node).collect())))
}

/// # Safety
/// The node must be live.
pub(super) unsafe fn dependencies(context: &Context, node: RawNode) -> Result<Vec<RawNode>> {
    let (get, node) = (cu().cuGraphNodeGetDependencies, with_exposed_provenance_mut(node as usize));
    let ask = |nodes, count: &mut usize| {
        // SAFETY: `nodes` is null, or has room for `count`.
        match context.enter(Call::ReadGraph, || unsafe { get(node, nodes, count) })? {
            outcome if outcome as u32 == LOSSY_QUERY => *count = 0,
            outcome => check(Call::ReadGraph, outcome)?,
        }
        Ok::<_, Error>(())
    };
    let mut count = 0;
    ask(null_mut(), &mut count)?;
    let mut nodes = vec![null_mut(); count];
    if count > 0 {
        ask(nodes.as_mut_ptr(), &mut count)?;
    }
    Ok(nodes.into_iter().take(count).map(|node| node.expose_provenance() as RawNode).collect())
}

/// Hands `kept` to the graph as a user object, which the driver destroys after the graph, its
/// executables and their launches.
///
/// # Safety
/// The stream must be live.
pub(super) unsafe fn give(
    context: &Context,
    stream: sys::CUstream,
    capture: u64,
    kept: ManuallyDrop<UserObject>,
) -> Result<()> {
    unsafe extern "C" fn destroy(kept: *mut c_void) {
        // SAFETY: this is the box below, which the driver passes back once.
        drop(unsafe { Box::from_raw(kept.cast::<UserObject>()) });
    }
    // SAFETY: passed on to the caller.
    let graph = match unsafe { status(context, stream) }? {
        (CaptureStatus::Active(id), graph) if id == capture => graph,
        _ => return Err(Error::broken_capture()),
    };
    let kept = Box::into_raw(Box::new(ManuallyDrop::into_inner(kept))).cast();
    let no_sync = sys::CUuserObject_flags::CU_USER_OBJECT_NO_DESTRUCTOR_SYNC as u32;
    let moved = sys::CUuserObjectRetain_flags::CU_GRAPH_USER_OBJECT_MOVE as u32;
    // SAFETY: the object takes over the box.
    let create =
        |object| unsafe { (cu().cuUserObjectCreate)(object, kept, Some(destroy), 1, no_sync) };
    let object = context.fetch(Call::RetainInGraph, null_mut(), create)?;
    // SAFETY: the graph of an open capture is live, and takes over the object.
    context.call(Call::RetainInGraph, || unsafe {
        (cu().cuGraphRetainUserObject)(graph, object, 1, moved)
    })
}

/// # Safety
/// The graph must be live.
pub(super) unsafe fn instantiate(context: &Context, graph: RawGraph) -> Result<RawExec> {
    // The driver does not lock a graph, and `Graph::instantiate` only borrows it.
    static ONE_AT_A_TIME: ProcessMutex<rank::SerialCall, ()> = ProcessMutex::new();
    let _alone = ONE_AT_A_TIME.lock();
    // SAFETY: passed on to the caller.
    let make = |exec| unsafe { (cu().cuGraphInstantiateWithFlags)(exec, cu_graph(graph), 0) };
    Ok(context.fetch(Call::Instantiate, null_mut(), make)?.expose_provenance() as RawExec)
}
