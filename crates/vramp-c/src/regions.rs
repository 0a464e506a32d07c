//! The process's regions, and which of them each thread allocates in.

use std::cell::RefCell;
use std::ffi::{CStr, CString};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, LazyLock, OnceLock};

use crossbeam_utils::atomic::AtomicCell;
use device_cache::DeviceCache;
use gpu_sleep::Backup;
use gpu_sys::Device;
use gpu_sys::lock::{Mutex, rank};
use graph_pool::framework::{Framework, Home};

use crate::handles::MAX_DEVICES;
use crate::status::{Result, Status};

/// A tag, with a pool on each device where it has been allocated in. It lasts as long as the process.
pub(crate) struct Region {
    pub tag: CString,
    pub backup: Backup,
    homes: [OnceLock<Arc<Home>>; MAX_DEVICES],
    /// Keeps it from getting a pool on another device. It changes under the table's lock.
    is_asleep: AtomicBool,
}

/// The memory of a pool and its graph pools.
#[derive(Clone, Copy, Default)]
pub(crate) struct Bytes {
    pub allocated: u64,
    pub reserved: u64,
    pub sleeping: u64,
}

/// The regions that a thread has entered, the innermost last. `None` stands for no region.
struct Entered(Vec<Option<&'static Region>>);

/// A child that is forked before any device is opened keeps the regions.
static TABLE: LazyLock<Mutex<rank::Regions, Vec<&'static Region>>> = LazyLock::new(Mutex::default);
/// How many entries all threads have together, and one for a default region. While it is zero, nobody needs
/// to look any further.
static DEPTH: AtomicUsize = AtomicUsize::new(0);
static DEFAULT: AtomicCell<Option<&'static Region>> = AtomicCell::new(None);
thread_local!(static ENTERED: RefCell<Entered> = const { RefCell::new(Entered(Vec::new())) });

/// Makes a region, unless it exists. With no `backup`, an existing one keeps its own.
pub(crate) fn create(tag: &CStr, backup: Option<Backup>) -> Result<()> {
    let mut table = TABLE.lock();
    match table.iter().find(|it| *it.tag == *tag) {
        Some(region) if backup.as_ref().is_some_and(|it| *it != region.backup) => {
            let message = format!("the region {tag:?} has another backup already: use another tag");
            Err(Status::InvalidArgument.because(message))
        }
        Some(_) => Ok(()),
        None => {
            let (backup, homes) =
                (backup.unwrap_or_default(), [const { OnceLock::new() }; MAX_DEVICES]);
            let region = Region { tag: tag.into(), backup, homes, is_asleep: false.into() };
            table.push(Box::leak(Box::new(region)));
            Ok(())
        }
    }
}

pub(crate) fn all() -> Vec<&'static Region> {
    TABLE.lock().clone()
}

pub(crate) fn find(tag: &CStr) -> Result<&'static Region> {
    let all = all();
    all.iter().copied().find(|it| *it.tag == *tag).ok_or_else(|| {
        let known = Vec::from_iter(all.iter().map(|it| &it.tag));
        Status::InvalidArgument.because(format_args!("there is no region {tag:?}, only {known:?}"))
    })
}

/// The region whose pool on that device has this name.
pub(crate) fn of_pool(device: &Device, name: &str) -> Option<&'static Region> {
    all().into_iter().find(|it| it.cache_on(device).is_some_and(|cache| cache.name() == Some(name)))
}

pub(crate) fn enter(region: Option<&'static Region>) {
    ENTERED.with_borrow_mut(|entered| entered.0.push(region));
    DEPTH.fetch_add(1, Relaxed);
}

pub(crate) fn leave() -> Result<()> {
    let left = ENTERED.with_borrow_mut(|entered| entered.0.pop());
    left.ok_or_else(|| Status::InvalidArgument.because("this thread is in no region"))?;
    DEPTH.fetch_sub(1, Relaxed);
    Ok(())
}

pub(crate) fn set_default(region: Option<&'static Region>) {
    DEPTH.fetch_add(region.is_some().into(), Relaxed);
    let before = DEFAULT.swap(region);
    DEPTH.fetch_sub(before.is_some().into(), Relaxed);
}

/// The region that the calling thread allocates in.
#[inline(always)]
pub(crate) fn current() -> Option<&'static Region> {
    #[inline(never)]
    fn look() -> Option<&'static Region> {
        let own = ENTERED.try_with(|entered| entered.borrow().0.last().copied());
        own.ok().flatten().unwrap_or_else(|| DEFAULT.load())
    }
    if DEPTH.load(Relaxed) == 0 { None } else { look() }
}

impl Region {
    /// Its memory on that device, which is made on first use.
    pub fn home_in(&self, framework: &Framework) -> Result<&Arc<Home>> {
        let slot = &self.homes[framework.device().ordinal()];
        if let Some(home) = slot.get() {
            return Ok(home);
        }
        let _one_at_a_time = TABLE.lock();
        if self.is_asleep() {
            let tag = &self.tag;
            return Err(
                Status::Asleep.because(format_args!("the region {tag:?} is asleep: wake it first"))
            );
        }
        let home = slot
            .get()
            .cloned()
            .map_or_else(|| framework.add_region(&self.tag.to_string_lossy()), Ok)?;
        Ok(slot.get_or_init(|| home))
    }

    pub fn cache_on(&self, device: &Device) -> Option<DeviceCache> {
        self.homes[device.ordinal()].get().map(|home| home.cache.clone())
    }

    pub fn is_asleep(&self) -> bool {
        self.is_asleep.load(Relaxed)
    }

    pub fn swap_asleep(&self, is_asleep: bool) -> bool {
        let _no_new_home = TABLE.lock();
        self.is_asleep.swap(is_asleep, Relaxed)
    }
}

impl Bytes {
    pub fn of(cache: &DeviceCache) -> Self {
        let own = cache.stats();
        let of_graphs = cache.private_pools().into_iter();
        let all = of_graphs.map(|it| [it.allocated_bytes, it.reserved_bytes, it.sleeping_bytes]);
        let add = |sum: Self, [allocated, reserved, sleeping]: [usize; 3]| Self {
            allocated: sum.allocated + allocated as u64,
            reserved: sum.reserved + reserved as u64,
            sleeping: sum.sleeping + sleeping as u64,
        };
        all.chain([[own.allocated_bytes, own.reserved_bytes, own.sleeping_bytes]])
            .fold(Self::default(), add)
    }
}

impl Drop for Entered {
    fn drop(&mut self) {
        DEPTH.fetch_sub(self.0.len(), Relaxed);
    }
}
