//! Pinned buffers in programs that use [cudarc](https://crates.io/crates/cudarc).
//!
//! There are two ways to copy between a buffer and any of cudarc's device slices:
//!
//! - [`upload_to`](crate::PinnedBuffer::upload_to) and
//!   [`download_from`](crate::PinnedBuffer::download_from) are safe, and track exactly that copy.
//! - Buffers and views are `HostSlice`s, for cudarc's own `memcpy_htod` and `memcpy_dtoh`. cudarc
//!   tells of those only beforehand, so all that the stream has been given by the buffer's next use
//!   counts. That needs the stream to be [adopted](PinnedCache::adopt).
//!
//! ```no_run
//! use cudarc::driver::CudaContext;
//! use numa_host::{PinnedCache, gpu_sys::Driver};
//!
//! let stream = CudaContext::new(0)?.new_stream()?;
//! let cache = PinnedCache::new(&Driver::cuda()?.device(0)?)?;
//! // SAFETY: nothing is captured.
//! unsafe { cache.adopt(&stream) }?;
//!
//! let mut host = cache.alloc_copy(&[1.0_f32, 2.0, 3.0])?;
//! let on_device = stream.clone_htod(&host)?;
//! host.write()?.fill(0.0); // Waits for the upload.
//! host.download_from(&stream, &on_device)?;
//! assert_eq!(host.read()?.to_vec(), [1.0, 2.0, 3.0]);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod host_slice;

use std::sync::Arc;

use cudarc::driver::CudaStream;
use gpu_sys::{Device, Stream};

use crate::error::check_not_forked;
use crate::{ErrorKind, PinnedCache, Result};

impl PinnedCache {
    /// Lets cudarc's copies on `stream` run in the background with this cache's buffers. The stream
    /// may be of any device, and is kept alive only while a buffer needs it.
    ///
    /// On a stream that is neither adopted nor the legacy default one, such a copy is refused.
    ///
    /// # Safety
    /// A capture of the stream that cudarc makes must not begin or end during another thread's call on this
    /// cache or its buffers. A slice of cudarc that a captured copy names must outlive the graph's launches. And `memcpy_dtoh` must have a source of the buffer's length, since it fills all of that.
    pub unsafe fn adopt(&self, stream: &Arc<CudaStream>) -> Result<()> {
        check_not_forked(self.pool().origin)?;
        if !device_of(stream)?.shares_driver_with(self.device()) {
            return Err(ErrorKind::WrongDriver.into());
        }
        self.pool().adopted.add(stream);
        Ok(())
    }
}

fn device_of(stream: &CudaStream) -> Result<Device> {
    Ok(Device::of_context(stream.context())?)
}

fn share(stream: &Arc<CudaStream>) -> Result<Stream> {
    // SAFETY: cudarc destroys the stream only with its last owner.
    Ok(unsafe { device_of(stream)?.borrow_stream_from((&**stream).into(), stream.clone()) }?)
}
