//! Host code that takes a kernel's place on the simulator.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use crate::DevicePtr;

type Body = dyn Fn(&[Vec<u8>], &mut [Vec<u8>]) + Send + Sync;

/// What a kernel reads and writes, and host code that computes the same. Clones are cheap.
///
/// The simulator checks its accesses for races as it does those of a copy, and a capture records it.
#[derive(Clone)]
pub struct StandInKernel {
    pub(crate) operands: Arc<dyn Fn() -> Operands + Send + Sync>,
    #[cfg_attr(not(feature = "sim"), allow(dead_code))]
    pub(crate) body: Arc<Body>,
}

/// The memory that a [`StandInKernel`] touches.
#[derive(Clone, Debug, Default)]
pub struct Operands {
    /// What it only reads.
    pub reads: Vec<Range<DevicePtr>>,
    /// What it writes, and may read too.
    pub writes: Vec<Range<DevicePtr>>,
}

impl StandInKernel {
    /// `operands` is asked each time that it is queued, and so at each launch of a graph. When the stream gets
    /// there, `body` is given the bytes of the reads, and those of the writes to change. Neither may call the simulator.
    pub fn new(
        operands: impl Fn() -> Operands + Send + Sync + 'static,
        body: impl Fn(&[Vec<u8>], &mut [Vec<u8>]) + Send + Sync + 'static,
    ) -> Self {
        Self { operands: Arc::new(operands), body: Arc::new(body) }
    }
}

impl fmt::Debug for StandInKernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("StandInKernel").field(&(self.operands)()).finish()
    }
}
