//! A graph that is ready to launch.

use std::sync::Arc;

use device_cache::{Fence, Instance, Result};
use gpu_sys::GraphExec;

use crate::pool::GraphPool;
use crate::sequencer::LaunchSequencer;

/// Captured work. It keeps alive its pool, the earlier buffers that it uses, and what was retained.
///
/// Dropping it in flight is safe and does not wait.
#[derive(Debug)]
pub struct Graph {
    exec: GraphExec,
    sequencer: Arc<LaunchSequencer>,
}

impl Graph {
    pub(crate) fn new(exec: GraphExec, pool: &GraphPool) -> Self {
        Self { exec, sequencer: pool.arena().sequencer.clone() }
    }

    /// Queues the work on the stream of `instance`, which need not be the one that was captured.
    ///
    /// The launch follows the last one in its pool. For each buffer in the pool or kept by its
    /// graphs, it also follows the earlier work of the buffer's streams and precedes the later. The
    /// host does not wait. It is refused if one of those streams is being captured.
    #[inline]
    pub fn launch(&mut self, instance: &Instance) -> Result<()> {
        // SAFETY: the graph keeps the buffers that our safe calls named, and the sequencer covers the
        // work on those. Any other call that can be captured vouches for its own memory.
        self.sequencer.launch(instance, || unsafe { self.exec.launch(instance.stream()) })
    }

    /// Launches it, and gives the end of that launch, to await or wait for. Dropping that changes nothing.
    pub fn launch_fenced(&mut self, instance: &Instance) -> Result<Fence> {
        self.launch(instance).and_then(|()| instance.fence())
    }

    /// The driver's `CUgraphExec`. Launches made with it are not ordered, and must have finished
    /// before the drop.
    pub fn as_raw(&self) -> *mut std::ffi::c_void {
        self.exec.as_raw()
    }
}
