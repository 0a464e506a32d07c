//! Buffers over memory that other code owns.

use gpu_sys::DevicePtr;

use crate::buffer::{Buffer, Fence, Owner};
use crate::error::Result;
use crate::instance::Instance;
use crate::placement::Pieces;

impl Instance {
    /// Makes a buffer of `len` bytes at `ptr` that the cache does not own. Its bytes are not counted.
    ///
    /// Once it is dropped and no graph keeps it, `give_back` is called with the work that may still
    /// use it. That must not panic or wait for the GPU. It is not called in a forked child, and
    /// after an error it is dropped unused.
    ///
    /// # Safety
    /// The memory must be valid on this device, and the buffer's to use from now until that work
    /// has finished. If other code reads it meanwhile, nothing may write through the buffer.
    pub unsafe fn wrap(
        &self,
        ptr: DevicePtr,
        len: usize,
        give_back: impl FnOnce(Fence) + Send + Sync + 'static,
    ) -> Result<Buffer> {
        self.check_not_forked()?;
        let (pieces, owner) =
            (Pieces::uncounted(ptr, len as u64), Owner::External(Box::new(give_back)));
        // SAFETY: the shard holds the lease of a live instance.
        Ok(unsafe { Buffer::uncounted(self.lease(), len, pieces, owner) })
    }
}
