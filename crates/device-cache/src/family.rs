//! What a cache and its named and private pools share.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, Weak};

use gpu_sys::Device;

use crate::Config;
use crate::graphs::{Arena, DeviceGraphs};
use crate::lock::lock;
use crate::pool::Pool;

pub(crate) struct Family {
    pub budget: Arc<Budget>,
    pub graphs: Arc<DeviceGraphs>,
    pools: Mutex<Vec<Weak<Pool>>>,
    private_pools: Mutex<Vec<Weak<Arena>>>,
    #[cfg(feature = "cuda")]
    pub adopted: crate::cudarc::AdoptedStreams,
}

/// The cache's limit, and the bytes that all its pools have reserved against it.
pub(crate) struct Budget {
    configured: u64,
    limit: AtomicU64,
    pub headroom: u64,
    spent: AtomicU64,
}

/// Reserved bytes, which count against the budget until this is dropped.
pub(crate) struct Charge {
    budget: Arc<Budget>,
    bytes: u64,
}

impl Family {
    pub fn new(device: &Device, config: &Config) -> Self {
        let (limit, headroom) =
            (config.limit.map_or(u64::MAX, |it| it as u64), config.headroom as u64);
        Self {
            budget: Arc::new(Budget {
                configured: limit,
                limit: limit.into(),
                headroom,
                spent: AtomicU64::new(0),
            }),
            graphs: DeviceGraphs::of(device),
            pools: Mutex::default(),
            private_pools: Mutex::default(),
            #[cfg(feature = "cuda")]
            adopted: Default::default(),
        }
    }

    pub fn add(&self, pool: &Arc<Pool>) {
        add_to(&self.pools, pool);
    }

    pub fn add_private(&self, pool: &Arc<Arena>) {
        add_to(&self.private_pools, pool);
    }

    /// Records events behind all freed memory, which cannot be done on a stream once it is captured.
    pub fn mark_freed_memory(&self) {
        self.pools().iter().for_each(|pool| pool.mark_freed_memory());
        self.private_pools().iter().for_each(|pool| pool.mark_awaited());
    }

    pub fn pools(&self) -> Vec<Arc<Pool>> {
        lock(&self.pools).iter().filter_map(Weak::upgrade).collect()
    }

    pub fn private_pools(&self) -> Vec<Arc<Arena>> {
        lock(&self.private_pools).iter().filter_map(Weak::upgrade).collect()
    }
}

fn add_to<T>(members: &Mutex<Vec<Weak<T>>>, member: &Arc<T>) {
    let mut members = lock(members);
    members.retain(|member| member.strong_count() > 0);
    members.push(Arc::downgrade(member));
}

impl Budget {
    pub fn limit(&self) -> u64 {
        self.limit.load(Relaxed)
    }

    pub fn set_limit(&self, limit: u64) {
        self.limit.store(limit.min(self.configured), Relaxed);
    }

    pub fn left(&self) -> u64 {
        self.limit().saturating_sub(self.spent.load(Relaxed))
    }

    pub fn charge(self: &Arc<Self>, bytes: u64) -> Option<Charge> {
        let add = |spent: u64| spent.checked_add(bytes).filter(|&sum| sum <= self.limit());
        self.spent.fetch_update(Relaxed, Relaxed, add).ok()?;
        Some(Charge { budget: self.clone(), bytes })
    }
}

impl Charge {
    /// Moves `bytes` of this charge into one of their own.
    pub fn split(&mut self, bytes: u64) -> Self {
        self.bytes -= bytes;
        Self { budget: self.budget.clone(), bytes }
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.budget.spent.fetch_sub(self.bytes, Relaxed);
    }
}
