//! The real driver, through cudarc's bindings.

mod backend;
mod context;
mod functions;
mod graphs;
mod in_progress;
mod kernels;
mod latches;
mod load;
mod other_contexts;
mod pages;
mod pool;
mod sharing;
mod slices;
mod status;
mod stream_tags;
mod transfers;

use std::sync::OnceLock;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

use crate::{Driver, Origin, Result};

impl Driver {
    /// Loads and starts the CUDA driver, once for the process. This creates no context.
    ///
    /// Fails with [`NoDriver`](crate::ErrorKind::NoDriver) or
    /// [`NoDevice`](crate::ErrorKind::NoDevice) on a machine with no usable GPU.
    pub fn cuda() -> Result<Self> {
        static DRIVER: OnceLock<Result<Driver>> = OnceLock::new();
        // A child that was forked during `cuInit` would wait for its end for ever.
        static STARTED_BY: AtomicU32 = AtomicU32::new(0);
        let own = std::process::id();
        let first = STARTED_BY.compare_exchange(0, own, SeqCst, SeqCst).err().unwrap_or(own);
        if first != own && DRIVER.get().is_none() {
            return Err(crate::process::forked());
        }
        DRIVER.get_or_init(|| Self::cuda_in(functions::LIBRARY)).clone()
    }

    /// A driver of its own, which opens each device anew, as is needed after a reset. The first call in a
    /// process decides the `library`. For the crate `vramp-stand-in` alone, which has the usual name itself.
    #[doc(hidden)]
    pub fn cuda_in(library: &str) -> Result<Self> {
        let open = |ordinal| Ok(Box::new(backend::CudaDevice::open(ordinal)?) as _);
        let device_count = load::start_driver(library)?;
        Ok(Driver::new("cuda", Origin::of_new_driver(true), device_count, Box::new(open)))
    }

    /// The newest CUDA that the installed driver supports, as in 12050 for 12.5.
    pub fn cuda_version() -> Result<i32> {
        load::version()
    }
}
