//! The one owner of every driver resource, and the count that changes with it.

use std::any::Any;
use std::sync::Arc;

use crate::backend::{Backend, Handle};
use crate::{Call, Deferred, Device, Result};

/// How many resources of each kind are alive.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Resources {
    /// Owned streams.
    pub streams: usize,
    /// Events.
    pub events: usize,
    /// Graphs, and their executables.
    pub graphs: usize,
    /// Allocations of plain memory.
    pub plain_allocations: usize,
    /// Reserved address ranges.
    pub address_ranges: usize,
    /// Physical pages.
    pub pages: usize,
    /// Mappings of pages.
    pub mappings: usize,
    /// Memory pools of the driver.
    pub driver_pools: usize,
    /// Allocations from those.
    pub pool_allocations: usize,
    /// Plain memory of other processes, opened by a legacy handle.
    pub opened_handles: usize,
    /// Pinned host memory that the driver allocated.
    pub pinned_allocations: usize,
    /// Registered ranges of host memory.
    pub registrations: usize,
}

impl Resources {
    /// The sum over all kinds.
    pub fn total(&self) -> usize {
        let mapped = self.address_ranges + self.pages + self.mappings;
        let pooled = self.driver_pools + self.pool_allocations;
        let plain = self.plain_allocations + self.opened_handles;
        let pinned = self.pinned_allocations + self.registrations;
        self.streams + self.events + self.graphs + plain + mapped + pooled + pinned
    }

    fn count_of(&mut self, handle: Handle) -> &mut usize {
        match handle {
            Handle::Stream(_) => &mut self.streams,
            Handle::Event(_) => &mut self.events,
            Handle::Graph(_) | Handle::GraphExec(_) => &mut self.graphs,
            Handle::Plain(_) => &mut self.plain_allocations,
            Handle::Addresses { .. } => &mut self.address_ranges,
            Handle::Page(_) => &mut self.pages,
            Handle::Mapping { .. } => &mut self.mappings,
            Handle::Pool(_) => &mut self.driver_pools,
            Handle::PoolMemory(_) => &mut self.pool_allocations,
            Handle::Opened(_) => &mut self.opened_handles,
            Handle::Pinned(_) => &mut self.pinned_allocations,
            Handle::Registration(_) => &mut self.registrations,
        }
    }
}

#[derive(Debug)]
pub(crate) struct Owned {
    device: Device,
    /// `None` once released.
    handle: Option<Handle>,
    /// What must be released after this: a mapping's address range, an allocation's pool, or the
    /// memory under a registration.
    parent: Option<Arc<dyn Any + Send + Sync>>,
}

impl Owned {
    /// Takes over a handle that `device` has just made.
    pub fn new(
        device: &Device,
        handle: Handle,
        parent: Option<Arc<dyn Any + Send + Sync>>,
    ) -> Self {
        *device.0.resources.lock().count_of(handle) += 1;
        Self { device: device.clone(), handle: Some(handle), parent }
    }

    pub fn device(&self) -> &Device {
        &self.device
    }

    pub fn is_live(&self) -> bool {
        self.handle.is_some()
    }

    /// Moves the resource to a new owner.
    pub fn take(&mut self) -> Self {
        Self { device: self.device.clone(), handle: self.handle.take(), parent: self.parent.take() }
    }

    /// Does nothing the second time. After a failure the resource is still owned.
    pub fn release(&mut self) -> Result<()> {
        let device = self.device.clone();
        self.release_by(|backend, handle| {
            // SAFETY: this is the handle's only owner, and forgets it after a success.
            let release = || unsafe { backend.release(handle) };
            match handle.release_call() {
                call if call.is_stalling_free() => {
                    let _hold = device.hold_off_captures()?;
                    device.0.frees.unless_held_off(release)
                }
                Call::ReleasePage | Call::Unmap | Call::FreeAddresses => {
                    let mut directory = device.directory();
                    release().map(|()| directory.forget(handle))
                }
                _ => release(),
            }
        })
    }

    pub fn release_by(
        &mut self,
        release: impl FnOnce(&dyn Backend, Handle) -> Result<()>,
    ) -> Result<()> {
        let Some(handle) = self.handle else { return Ok(()) };
        release(&*self.device.backend()?, handle)?;
        *self.device.0.resources.lock().count_of(handle) -= 1;
        (self.handle, self.parent) = (None, None);
        Ok(())
    }
}

impl Deferred for Owned {
    fn try_release(&mut self, after_synchronize: bool) -> bool {
        (after_synchronize || !self.needs_synchronize())
            && self
                .release()
                .inspect_err(|error| tracing::warn!(%error, "a release is deferred"))
                .is_ok()
    }

    /// Freeing plain or pinned memory waits for the GPU, and unmapping pulls memory from under it.
    fn needs_synchronize(&self) -> bool {
        let call = self.handle.map(Handle::release_call);
        call.is_some_and(|it| it.is_stalling_free() || it == Call::Unmap)
    }
}

/// A resource that no work has used, so that releasing it never needs a wait.
pub(crate) struct Unused(pub Owned);

impl Deferred for Unused {
    fn try_release(&mut self, _after_synchronize: bool) -> bool {
        self.0.try_release(true)
    }
}

impl Drop for Owned {
    fn drop(&mut self) {
        if self.is_live() {
            let resource = self.take();
            self.device.defer(resource);
        }
    }
}
