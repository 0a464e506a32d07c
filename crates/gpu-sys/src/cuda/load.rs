//! Starting the driver.

use super::functions;
use super::status::check;
use crate::{Call, Error, ErrorKind, Result};

/// Starts the driver and counts its devices.
pub(super) fn start_driver(library: &str) -> Result<usize> {
    let cu = functions::load(library)?;
    // SAFETY: this call may come first, and takes no pointer.
    check(Call::OpenDevice, unsafe { (cu.cuInit)(0) }).map_err(|error| match error.kind() {
        ErrorKind::NoDevice => Error::new(ErrorKind::NoDevice, "the CUDA driver sees no device"),
        _ => Error::new(ErrorKind::NoDriver, format!("the CUDA driver did not start: {error}")),
    })?;
    let mut count = 0;
    // SAFETY: the driver has started, and `count` outlives the call.
    check(Call::OpenDevice, unsafe { (cu.cuDeviceGetCount)(&mut count) })?;
    Ok(usize::try_from(count).unwrap_or(0))
}

pub(super) fn version() -> Result<i32> {
    let (cu, mut version) = (functions::load(functions::LIBRARY)?, 0);
    // SAFETY: this call needs no started driver, and `version` outlives it.
    check(Call::OpenDevice, unsafe { (cu.cuDriverGetVersion)(&mut version) }).map(|()| version)
}
