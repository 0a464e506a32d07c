//! One limit for several page tables.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// A limit, and the bytes that are reserved against it.
#[derive(Debug)]
pub struct Budget {
    configured: u64,
    limit: AtomicU64,
    headroom: AtomicU64,
    spent: AtomicU64,
    peak: AtomicU64,
    /// The part of that which other code has supplied, and may have taken the memory from.
    supplied: AtomicU64,
}

/// Reserved bytes, which count against a budget until this is dropped.
#[derive(Debug)]
pub struct Charge {
    budget: Arc<Budget>,
    bytes: u64,
    is_supplied: bool,
}

impl Budget {
    /// `headroom` is what to leave free on the device for other libraries.
    pub fn new(limit: u64, headroom: u64) -> Arc<Self> {
        Arc::new(Self {
            configured: limit,
            limit: limit.into(),
            headroom: headroom.into(),
            spent: 0.into(),
            peak: 0.into(),
            supplied: 0.into(),
        })
    }

    /// The present limit.
    pub fn limit(&self) -> u64 {
        self.limit.load(Relaxed)
    }

    /// Changes it, but never to more than it was made with. It may be below what is reserved.
    pub fn set_limit(&self, limit: u64) {
        self.limit.store(limit.min(self.configured), Relaxed);
    }

    /// Changes what to leave free on the device. What is reserved already stays.
    pub fn set_headroom(&self, headroom: u64) {
        self.headroom.store(headroom, Relaxed);
    }

    pub(crate) fn headroom(&self) -> u64 {
        self.headroom.load(Relaxed)
    }

    /// The bytes that its tables have reserved.
    pub fn spent(&self) -> u64 {
        self.spent.load(Relaxed)
    }

    /// The most that they have had together.
    pub fn peak(&self) -> u64 {
        self.peak.load(Relaxed)
    }

    /// Raises that to what they have now. A charge alone does not, since the driver may yet refuse.
    pub(crate) fn note_peak(&self) {
        self.peak.fetch_max(self.spent(), Relaxed);
    }

    /// Lowers it to what they have now.
    pub fn reset_peak(&self) {
        self.peak.store(self.spent(), Relaxed);
    }

    /// Those of the reserved bytes that are sure to take up the device's memory.
    pub(crate) fn spent_on_device(&self) -> u64 {
        self.spent().saturating_sub(self.supplied.load(Relaxed))
    }

    pub(crate) fn left(&self) -> u64 {
        self.limit().saturating_sub(self.spent())
    }

    pub(crate) fn charge(self: &Arc<Self>, bytes: u64) -> Option<Charge> {
        let add = |spent: u64| spent.checked_add(bytes).filter(|&sum| sum <= self.limit());
        self.spent.fetch_update(Relaxed, Relaxed, add).ok()?;
        Some(Charge { budget: self.clone(), bytes, is_supplied: false })
    }

    pub(crate) fn charge_supplied(self: &Arc<Self>, bytes: u64) -> Option<Charge> {
        let mut charge = self.charge(bytes)?;
        self.supplied.fetch_add(bytes, Relaxed);
        charge.is_supplied = true;
        Some(charge)
    }
}

impl Charge {
    /// Moves `bytes` of this charge into one of their own.
    pub(crate) fn split(&mut self, bytes: u64) -> Self {
        self.bytes -= bytes;
        Self { budget: self.budget.clone(), bytes, is_supplied: self.is_supplied }
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.budget.spent.fetch_sub(self.bytes, Relaxed);
        if self.is_supplied {
            self.budget.supplied.fetch_sub(self.bytes, Relaxed);
        }
    }
}
