//! Passing typed buffers to kernels, real or simulated.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use gpu_sys::{DevicePtr, Operands, StandInKernel};

use crate::buffer::Buffer;
use crate::error::Result;
use crate::instance::Instance;

/// A pointer for one kernel launch. Keep it until the launch, which must be on the stream named.
///
/// cudarc does not tell an argument its stream, so buffers are passed in this form.
#[derive(Debug)]
#[must_use = "pass it to the launch with `arg`"]
pub struct KernelArg<'a> {
    buffer: &'a Buffer,
    pub(crate) ptr: DevicePtr,
    bytes: usize,
    /// Waits for the launch, if its stream is one that cannot be named later.
    #[cfg(feature = "cuda")]
    pub(crate) wait: Option<cudarc::driver::SyncOnDrop<'a>>,
}

impl<'a> KernelArg<'a> {
    #[inline(always)]
    pub(super) fn new(buffer: &'a Buffer, ptr: DevicePtr, bytes: usize) -> Self {
        Self {
            buffer,
            ptr,
            bytes,
            #[cfg(feature = "cuda")]
            wait: None,
        }
    }

    /// The address of the first element.
    pub fn ptr(&self) -> DevicePtr {
        self.ptr
    }

    /// Its addresses at any later time. All of a growable buffer means what that has by then.
    fn addresses(&self) -> impl Fn() -> Range<DevicePtr> + Send + Sync + use<> {
        let (ptr, bytes) = (self.ptr, self.bytes);
        let growth = self.buffer.growth().filter(|_| bytes == self.buffer.len()).map(Arc::clone);
        move || ptr..ptr + growth.as_ref().map_or(bytes, |it| it.len.load(Relaxed)) as u64
    }
}

impl Instance {
    /// Queues host code in a kernel's place, on the simulator. A real GPU refuses it.
    ///
    /// When the stream gets there, `body` is given the bytes of each of `reads`, and those of `writes` to change.
    /// The simulator reports any race of those accesses, and a graph replays it. See [`StandInKernel`].
    ///
    /// # Safety
    /// What it writes must be valid elements of each buffer's type.
    pub unsafe fn launch_stand_in(
        &self,
        reads: &[&KernelArg<'_>],
        writes: &[&KernelArg<'_>],
        body: impl Fn(&[Vec<u8>], &mut [Vec<u8>]) + Send + Sync + 'static,
    ) -> Result<()> {
        let both = [reads, writes].map(|args| Vec::from_iter(args.iter().map(|it| it.addresses())));
        let operands = move || {
            let [reads, writes] = both.each_ref().map(|all| all.iter().map(|it| it()).collect());
            Operands { reads, writes }
        };
        // SAFETY: passed on to the caller.
        Ok(unsafe { self.stream().launch_stand_in(StandInKernel::new(operands, body)) }?)
    }
}
