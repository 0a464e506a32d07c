//! Getting pinned memory from the kernel and the driver.

use std::any::Any;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use gpu_sys::lock::{Mutex, rank};
use gpu_sys::{Device, HostCaching, PinnedMemory};

use crate::kernel::page_size;
use crate::plan::{PlacementRequest, Plan};
use crate::{Backing, Binding, Config, Host, IdSet, NumaMemory, Obstacle, Placement, Result};

pub(crate) struct Source {
    pub device: Device,
    pub host: Host,
    request: PlacementRequest,
    /// `Auto` stands for mapping until the driver has refused that.
    backing: Mutex<rank::Leaf, Backing>,
    /// That of the latest memory.
    binding: Mutex<rank::Leaf, Binding>,
    cpus: IdSet,
    is_shared_with_forks: bool,
}

impl Source {
    /// Tries the placement on one page, so that a mistake shows at once.
    pub fn new(device: &Device, config: &Config) -> Result<Self> {
        let host = config.host.clone().map_or_else(Host::new, Ok)?;
        let Config { placement, strictness, .. } = *config;
        let request = PlacementRequest {
            placement,
            strictness,
            device_node: host.topology().node_of_gpu(device),
        };
        let is_numa_off = placement == Placement::None || !host.topology().is_numa();
        let backing = match config.backing {
            Backing::Auto if is_numa_off => Backing::Driver,
            backing => backing,
        };
        let binding = match backing {
            Backing::Auto | Backing::Mapped => {
                NumaMemory::new(&host, request, 1)?.binding().clone()
            }
            Backing::Driver | Backing::WriteCombined => binding_by_driver(&host, request, 1)?,
        };
        let cpus = Plan::new(&host, request, 1)?.cpus;
        let (backing, binding) = (Mutex::new(backing), Mutex::new(binding));
        let (device, is_shared_with_forks) = (device.clone(), config.shared_with_forks);
        Ok(Self { device, host, request, backing, binding, cpus, is_shared_with_forks })
    }

    pub fn binding(&self) -> Binding {
        self.binding.lock().clone()
    }

    /// The allowed CPUs that are nearest its memory, or none if any will do.
    pub fn cpus(&self) -> &IdSet {
        &self.cpus
    }

    /// Pins `len` new bytes, which is a whole number of pages.
    pub fn pin(&self, len: usize) -> Result<PinnedMemory> {
        let backing = *self.backing.lock();
        let (memory, binding) = match backing {
            Backing::Driver => self.allocate(len, HostCaching::Cached),
            Backing::WriteCombined => self.allocate(len, HostCaching::WriteCombined),
            Backing::Mapped => self.map(len),
            Backing::Auto => match self.map(len) {
                Err(error) if error.driver_kind() == Some(gpu_sys::ErrorKind::NotSupported) => self
                    .allocate(len, HostCaching::Cached)
                    .inspect(|_| *self.backing.lock() = Backing::Driver),
                outcome => outcome,
            },
        }?;
        *self.binding.lock() = binding;
        Ok(memory)
    }

    /// Pins memory that is there already.
    ///
    /// # Safety
    /// As for [`Device::register_host`].
    pub unsafe fn register(
        &self,
        memory: NonNull<[u8]>,
        owner: Arc<dyn Any + Send + Sync>,
    ) -> Result<PinnedMemory> {
        let addresses = memory.addr().get()..memory.addr().get().saturating_add(memory.len());
        let kept = Arc::new(RegisteredOwner {
            addresses,
            is_hidden: AtomicBool::new(false),
            owner: Some(owner),
        });
        // SAFETY: `kept` holds the owner, and the rest is the caller's.
        let pinned = unsafe { self.device.register_host(memory, kept.clone()) }?;
        kept.is_hidden.store(true, Relaxed);
        set_inherited(&kept.addresses, false);
        Ok(pinned)
    }

    fn map(&self, len: usize) -> Result<(PinnedMemory, Binding)> {
        let mut memory = match self.is_shared_with_forks {
            // SAFETY: the caller of `share_with_forks` has promised that.
            true => unsafe { NumaMemory::shared(&self.host, self.request, len) },
            false => NumaMemory::new(&self.host, self.request, len),
        }?;
        let (bytes, binding) = (NonNull::from(&mut *memory), memory.binding().clone());
        // SAFETY: the mapping does not move with its owner, which nothing else can reach.
        let pinned = unsafe {
            match self.is_shared_with_forks {
                true => self.device.register_host(bytes, Arc::new(memory))?,
                false => self.register(bytes, Arc::new(memory))?,
            }
        };
        Ok((pinned, binding))
    }

    fn allocate(&self, len: usize, caching: HostCaching) -> Result<(PinnedMemory, Binding)> {
        let binding = binding_by_driver(&self.host, self.request, len)?;
        let memory = self.device.alloc_pinned(len, caching)?;
        let start = memory.as_ptr().addr();
        set_inherited(&(start..start + len), self.is_shared_with_forks);
        Ok((memory, binding))
    }
}

fn binding_by_driver(host: &Host, request: PlacementRequest, len: usize) -> Result<Binding> {
    let mut plan = Plan::new(host, request, len)?;
    // A sandbox may hide the nodes from sysfs, and still name them here.
    let allowed = host.kernel().allowed_nodes().unwrap_or_default();
    if request.placement != Placement::None
        && host.topology().with_memory().len().max(allowed.len()) > 1
    {
        plan.give_up(Obstacle::DriverAllocated)?;
    }
    Ok(Binding { obstacle: plan.binding.obstacle, ..Binding::default() })
}

/// What a registration holds until it has ended.
struct RegisteredOwner {
    addresses: Range<usize>,
    is_hidden: AtomicBool,
    owner: Option<Arc<dyn Any + Send + Sync>>,
}

impl Drop for RegisteredOwner {
    fn drop(&mut self) {
        if *self.is_hidden.get_mut() {
            set_inherited(&self.addresses, true);
        }
        // This may run in any trim, allocation or synchronisation, which must not panic for it.
        if catch_unwind(AssertUnwindSafe(|| drop(self.owner.take()))).is_err() {
            tracing::warn!("the drop of registered memory's owner has panicked");
        }
    }
}

/// A forked child gets no pinned pages. It could write to shared ones, and on older kernels a
/// write by the parent would move private ones from under the GPU. A page that also holds other
/// data is left alone.
fn set_inherited(addresses: &Range<usize>, is_inherited: bool) {
    let start = addresses.start.next_multiple_of(page_size());
    let len = addresses.end.saturating_sub(start) / page_size() * page_size();
    let advice = if is_inherited { libc::MADV_DOFORK } else { libc::MADV_DONTFORK };
    // SAFETY: this advice changes nothing in this process.
    if len > 0 && unsafe { libc::madvise(start as _, len, advice) } != 0 {
        tracing::warn!(error = %std::io::Error::last_os_error(), "cannot set what a fork inherits");
    }
}
