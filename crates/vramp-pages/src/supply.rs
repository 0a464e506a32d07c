//! Where a table's memory comes from.

use std::sync::Arc;

use gpu_sys::{Device, Result, SegmentSource, SuppliedMemory};
use vramp_placement::Class;

use crate::budget::Charge;

/// What makes a table's pages or segments.
#[derive(Clone, Debug)]
pub enum Supply {
    /// `cuMemCreate`.
    Pages,
    /// `cuMemAlloc`.
    Plain,
    /// Other code. Its addresses may have no memory behind them, so the device's free memory does
    /// not bound them, and they count against limits alone.
    Source(Arc<dyn SegmentSource>),
}

/// A segment that a table needs from its source. It counts against the limit already.
///
/// A framework's source may run Python, which can wait for other threads and free tensors. So a
/// graph pool's table never calls it. The pool does, without its lock.
#[derive(Debug)]
pub struct Order {
    pub(crate) source: Arc<dyn SegmentSource>,
    pub(crate) class: Class,
    pub(crate) len: u64,
    pub(crate) charge: Charge,
}

/// The source's answer to an [`Order`].
#[derive(Debug)]
pub struct Delivery {
    pub(crate) order: Order,
    pub(crate) memory: SuppliedMemory,
}

impl Order {
    /// Calls the source.
    pub fn fetch(self, device: &Device) -> Result<Delivery> {
        Ok(Delivery { memory: device.alloc_from(&self.source, self.len as usize)?, order: self })
    }
}
