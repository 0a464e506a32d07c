//! Finding the driver before cudarc does, since cudarc panics on a missing library or symbol.

use cudarc::driver::sys;
use libloading::Library;

use super::status::check;
use crate::{Call, Error, ErrorKind, Result};

const LIBRARY: &str = "libcuda.so.1";
/// The newest call in use. A driver that has it has all the others.
const NEWEST_SYMBOL: &str = "cuStreamGetId";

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
    // Unloading the driver between here and cudarc's first call would gain nothing.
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
