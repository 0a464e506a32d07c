//! Finding the driver before cudarc does, since cudarc panics on a missing library or symbol.

use std::sync::OnceLock;

use cudarc::driver::sys;
use libloading::Library;

use super::status::check;
use crate::{Call, Error, ErrorKind, Result};

const LIBRARY: &str = "libcuda.so.1";
/// The newest call that is required. A driver that has it has all the others.
const NEWEST_SYMBOL: &str = "cuStreamGetId";

type RecordContextEvent = unsafe extern "C" fn(sys::CUcontext, sys::CUevent) -> sys::CUresult;

/// `cuCtxRecordEvent`, which drivers and bindings before CUDA 12.5 lack.
pub(super) static RECORD_CONTEXT_EVENT: OnceLock<RecordContextEvent> = OnceLock::new();

type GetCaptureInfo = unsafe extern "C" fn(
    sys::CUstream,
    *mut sys::CUstreamCaptureStatus,
    *mut u64,
    *mut sys::CUgraph,
    *mut *const sys::CUgraphNode,
    *mut usize,
) -> sys::CUresult;

/// `cuStreamGetCaptureInfo_v2`, which every supported driver has and newer bindings lack.
pub(super) static GET_CAPTURE_INFO: OnceLock<GetCaptureInfo> = OnceLock::new();

/// Starts the driver and counts its devices.
pub(super) fn start_driver() -> Result<usize> {
    let no_driver = |message: String| Error::new(ErrorKind::NoDriver, message);
    // cudarc tries the unversioned name first, which a toolkit's stubs also provide.
    // SAFETY: loading the driver runs only its own initialisers.
    let library = unsafe { Library::new("libcuda.so").or_else(|_| Library::new(LIBRARY)) }
        .map_err(|_| no_driver(format!("no CUDA driver: cannot load {LIBRARY}")))?;
    // SAFETY: the symbol is looked up and never called.
    unsafe { library.get::<*const ()>(NEWEST_SYMBOL) }
        .map_err(|_| no_driver("the CUDA driver is too old: 12.0 or later is needed".into()))?;
    // SAFETY: this is the function's signature, and the library is never unloaded.
    if let Ok(function) = unsafe { library.get::<RecordContextEvent>("cuCtxRecordEvent") } {
        RECORD_CONTEXT_EVENT.get_or_init(|| *function);
    }
    // SAFETY: as above.
    let function = unsafe { library.get::<GetCaptureInfo>("cuStreamGetCaptureInfo_v2") }
        .map_err(|error| no_driver(format!("the CUDA driver lacks a call: {error}")))?;
    GET_CAPTURE_INFO.get_or_init(|| *function);
    std::mem::forget(library);

    // SAFETY: the library and the symbol are present.
    check(Call::OpenDevice, unsafe { sys::cuInit(0) }).map_err(|error| match error.kind() {
        ErrorKind::NoDevice => Error::new(ErrorKind::NoDevice, "the CUDA driver sees no device"),
        _ => no_driver(format!("the CUDA driver did not start: {error}")),
    })?;
    let mut count = 0;
    // SAFETY: the driver has started, and `count` outlives the call.
    check(Call::OpenDevice, unsafe { sys::cuDeviceGetCount(&mut count) })?;
    Ok(usize::try_from(count).unwrap_or(0))
}
