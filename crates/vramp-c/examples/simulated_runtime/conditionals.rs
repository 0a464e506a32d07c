//! Conditional nodes of graphs. No kernel can set a condition here, so each body runs exactly once.
//!
//! The simulator has no nested graphs. So a body's stream forks from the enclosing capture and
//! joins it again, and the runtime reports a capture id of its own for it meanwhile, as CUDA does.

use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::ptr::null_mut;
use std::sync::Mutex;

use gpu_sys::{Result, Stream};

use crate::streams::stream;
use crate::{export, lock};

/// Where `cudaGraphNodeParams` has `conditional.phGraph_out`.
const BODY_GRAPHS_AT: usize = 32;

/// Stands for the graph of every body, which no call here looks into.
static BODY_GRAPHS: [usize; 1] = [1];
static BODIES: Mutex<Vec<Body>> = Mutex::new(Vec::new());

// The stream on which this thread has added its latest node.
thread_local!(static ENCLOSING: Cell<*mut c_void> = const { Cell::new(null_mut()) });

/// It stays listed until the enclosing capture is over, which keeps its stream alive that long.
struct Body {
    stream: Stream,
    enclosing: Stream,
    is_open: bool,
}

/// A number for the body that is being captured on this stream, if there is one.
pub fn body_of(handle: *mut c_void) -> Option<usize> {
    lock(&BODIES).iter().position(|body| body.is_open && body.stream.as_raw().as_ptr() == handle)
}

/// Ends the body that is being captured on this stream, and says whether there was one.
pub fn end_body(handle: *mut c_void) -> Result<bool> {
    let Some(index) = body_of(handle) else { return Ok(false) };
    let body = &mut lock(&BODIES)[index];
    body.is_open = false;
    body.enclosing.wait_event(&body.stream.record_event()?)?;
    Ok(true)
}

fn begin_body(stream: Stream, enclosing: Stream) -> Result<()> {
    let mut bodies = lock(&BODIES);
    if !bodies.iter().any(|body| body.stream.is_capturing().unwrap_or(false)) {
        bodies.clear();
    }
    stream.wait_event(&enclosing.record_event()?)?;
    bodies.push(Body { stream, enclosing, is_open: true });
    Ok(())
}

export! {
    fn cudaGraphConditionalHandleCreate(condition: *mut u64, _: *mut c_void, _: u32, _: u32) {
        *condition = 1
    }
    // CUDA 13's arguments. CUDA 12 has them under the names that end in `_v2`.
    fn cudaGraphAddNode(
        _: *mut c_void, _: *mut c_void, _: *const c_void, _: *const c_void, _: usize, params: *mut u8,
    ) {
        params.add(BODY_GRAPHS_AT).cast::<*const usize>().write(BODY_GRAPHS.as_ptr())
    }
    fn cudaGraphAddNode_v2(
        node: *mut c_void, graph: *mut c_void, after: *const c_void, edges: *const c_void,
        count: usize, params: *mut u8,
    ) {
        return Ok(cudaGraphAddNode(node, graph, after, edges, count, params))
    }
    fn cudaStreamUpdateCaptureDependencies(handle: *mut c_void) { ENCLOSING.set(handle) }
    fn cudaStreamUpdateCaptureDependencies_v2(handle: *mut c_void) { ENCLOSING.set(handle) }
    fn cudaStreamBeginCaptureToGraph(handle: *mut c_void) {
        begin_body(stream(handle)?, stream(ENCLOSING.get())?)?
    }
}
