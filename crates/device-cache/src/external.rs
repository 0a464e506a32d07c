//! Buffers over memory that other code owns, and telling it when their work has finished.

use std::fmt;

use gpu_sys::DevicePtr;

use crate::holding::Holding;
use crate::timeline::Moment;
use crate::{Buffer, Instance, Result};

/// The work that had been queued on a buffer at some moment, on all its streams.
#[derive(Clone)]
pub struct Fence(Vec<Moment>);

pub(crate) type GiveBack = Box<dyn FnOnce(Fence) + Send + Sync>;

impl Fence {
    pub(crate) fn new(moments: impl Iterator<Item = Moment>) -> Self {
        let moments: Vec<_> = moments.collect();
        // Marked now, or it would also cover what the streams are given before the first question.
        moments.iter().for_each(|moment| drop(moment.timeline.poll(moment.stamp)));
        Self(moments)
    }

    /// Whether that work has finished. Never waits, and breaks no announced capture.
    pub fn is_done(&self) -> Result<bool> {
        self.0.iter().try_fold(true, |is_done, Moment { timeline, stamp }| {
            timeline.check_not_forked()?;
            Ok(is_done && timeline.poll(*stamp)?)
        })
    }
}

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
        let lease = self.lease();
        lease.check_not_forked()?;
        lease.shard.state.with(|state| lease.shard.count_live(state, 0, 0));
        // SAFETY: the shard has just counted it.
        Ok(unsafe {
            Buffer::new(lease, len, Holding::external(ptr, len as u64, Box::new(give_back)))
        })
    }
}

impl Buffer {
    /// The work queued so far on its own stream, and on those that are declared to use it.
    pub fn fence(&self) -> Result<Fence> {
        self.lease().check_not_forked()?;
        Ok(Fence::new(self.all_uses()))
    }
}

impl fmt::Debug for Fence {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Fence({} streams)", self.0.len())
    }
}
