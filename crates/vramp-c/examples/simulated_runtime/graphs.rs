//! Captures, and their graphs.

use std::cell::RefCell;
use std::ffi::{c_int, c_void};
use std::hash::{DefaultHasher, Hash, Hasher};

use gpu_sys::{Capture, CaptureMode, ErrorKind, Graph, GraphExec};

use crate::streams::stream;
use crate::{SIMULATOR, export};

thread_local!(static CAPTURES: RefCell<Vec<Capture>> = const { RefCell::new(Vec::new()) });

export! {
    fn cudaStreamBeginCapture(handle: *mut c_void, mode: c_int) {
        // The runtime's own calls go through the simulator's safe layer, which no mode restricts.
        let mode = [CaptureMode::Global, CaptureMode::ThreadLocal, CaptureMode::Relaxed][mode as usize];
        let capture = SIMULATOR.begin_foreign_capture(&stream(handle)?, mode)?;
        CAPTURES.with_borrow_mut(|captures| captures.push(capture))
    }
    fn cudaStreamEndCapture(handle: *mut c_void, graph: *mut *mut Graph) {
        if crate::conditionals::end_body(handle)? { return Ok(0) }
        let began_here = |it: &mut Capture| it.as_open().stream().as_raw().as_ptr() == handle;
        let found = CAPTURES.with_borrow_mut(|captures| captures.extract_if(.., began_here).next());
        let Some(capture) = found else { return Ok(401) };
        *graph = Box::into_raw(Box::new(capture.end()?))
    }
    fn cudaStreamGetCaptureInfo(handle: *mut c_void, status: *mut c_int, id: *mut u64) {
        *status = match stream(handle)?.capture_id() {
            Ok(None) => 0,
            Ok(Some(found)) => {
                let mut hasher = DefaultHasher::new();
                (found, crate::conditionals::body_of(handle)).hash(&mut hasher);
                id.as_mut().into_iter().for_each(|id| *id = hasher.finish());
                1
            }
            Err(error) if error.kind() == ErrorKind::CaptureBroken => 2,
            Err(error) => return Err(error),
        }
    }
    fn cudaStreamIsCapturing(handle: *mut c_void, status: *mut c_int) {
        return Ok(cudaStreamGetCaptureInfo(handle, status, std::ptr::null_mut()))
    }
    fn cudaGraphGetNodes(_: *const Graph, _: *mut c_void, count: *mut usize) { *count = 1 }
    fn cudaGraphInstantiateWithFlags(exec: *mut *mut GraphExec, graph: *const Graph, _: u64) {
        *exec = Box::into_raw(Box::new((*graph).instantiate()?))
    }
    fn cudaGraphLaunch(exec: *mut GraphExec, handle: *mut c_void) { (*exec).launch(&stream(handle)?)? }
    fn cudaGraphDestroy(graph: *mut Graph) { drop(Box::from_raw(graph)) }
    fn cudaGraphExecDestroy(exec: *mut GraphExec) { drop(Box::from_raw(exec)) }
}
