//! The real driver, through cudarc's bindings.

mod backend;
mod context;
mod functions;
mod graphs;
mod in_progress;
mod kernels;
mod latches;
mod load;
mod pool;
mod sharing;
mod status;
mod stream_tags;
mod transfers;

use std::sync::OnceLock;

use crate::{Driver, Origin, Result};

impl Driver {
    /// Loads and starts the CUDA driver, once for the process. This creates no context.
    ///
    /// Fails with [`NoDriver`](crate::ErrorKind::NoDriver) or
    /// [`NoDevice`](crate::ErrorKind::NoDevice) on a machine with no usable GPU.
    pub fn cuda() -> Result<Self> {
        static DRIVER: OnceLock<Result<Driver>> = OnceLock::new();
        let start = || {
            let open = |ordinal| Ok(Box::new(backend::CudaDevice::open(ordinal)?) as _);
            let device_count = load::start_driver()?;
            Ok(Driver::new("cuda", Origin::here(true), device_count, Box::new(open)))
        };
        DRIVER.get_or_init(start).clone()
    }

    /// The newest CUDA that the installed driver supports, as in 12050 for 12.5.
    pub fn cuda_version() -> Result<i32> {
        load::version()
    }
}
