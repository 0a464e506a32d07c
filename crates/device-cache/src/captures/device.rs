//! What all caches of one device share, since a capture may allocate from any of them.

use std::any::Any;
use std::sync::{Arc, OnceLock, Weak};

use gpu_sys::lock::rank;
use gpu_sys::{Device, OpenCapture, ProcessMutex, Stream, StreamId};

use super::routing::{CaptureRouter, CaptureSession};
use super::submit_lock::SubmitLock;
use crate::error::Result;

/// One device's submit lock, and its routes from captures to graph pools.
pub struct DeviceCaptures {
    /// The device.
    pub device: Device,
    /// Its submit lock.
    pub submit_lock: SubmitLock,
    /// Unset until a graph pool is made.
    router: OnceLock<Arc<dyn CaptureRouter>>,
}

impl DeviceCaptures {
    /// The same one for all callers that are alive together.
    pub fn of(device: &Device) -> Arc<Self> {
        static ALL: ProcessMutex<rank::Leaf, Vec<Weak<DeviceCaptures>>> = ProcessMutex::new();
        // Declared first, so that no last count is dropped under the lock.
        let mut alive = Vec::new();
        let mut all = ALL.lock();
        alive.extend(all.iter().filter_map(Weak::upgrade));
        alive.iter().find(|it| it.device == *device).cloned().unwrap_or_else(|| {
            let (submit_lock, router) = Default::default();
            let new = Arc::new(Self { device: device.clone(), submit_lock, router });
            all.retain(|it| it.strong_count() > 0);
            all.push(Arc::downgrade(&new));
            new
        })
    }

    /// Its router, which is made on first use. `None` if it has one of another type.
    pub fn router<R: CaptureRouter + Default>(&self) -> Option<&R> {
        (&**self.router.get_or_init(|| Arc::new(R::default())) as &dyn Any).downcast_ref()
    }

    /// As [`CaptureRouter::routed_streams`].
    pub fn routed_streams(&self) -> Vec<StreamId> {
        self.router.get().map(|router| router.routed_streams()).unwrap_or_default()
    }

    pub(crate) fn session_of(
        &self,
        capture: &OpenCapture,
    ) -> Result<Option<Arc<dyn CaptureSession>>> {
        self.router.get().map_or(Ok(None), |router| router.session_of(capture))
    }

    /// Makes `later` wait for `earlier`, which belongs to `capture`, and tells the capture's pool.
    pub(crate) fn wait_in(
        &self,
        capture: &OpenCapture,
        later: &Stream,
        earlier: &Stream,
    ) -> Result<()> {
        match self.session_of(capture)? {
            Some(session) => session.wait(later, earlier),
            None => Ok(later.wait_stream(earlier)?),
        }
    }
}

impl std::fmt::Debug for DeviceCaptures {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("DeviceCaptures").field(&self.device).finish()
    }
}
