//! The device's free memory, without a driver call at every miss.

use std::cell::Cell;

use gpu_sys::{Device, Result};

use crate::budget::Budget;

/// After so many estimates the driver is asked again, since others allocate too.
const ESTIMATES_PER_ANSWER: u32 = 15;

/// What is left of the driver's last answer.
#[derive(Debug, Default)]
pub(crate) struct FreeMemory {
    /// The bytes that were free then, together with those of the budget's pools.
    for_pools: Cell<u64>,
    estimates_left: Cell<u32>,
}

impl FreeMemory {
    /// The free bytes, by the driver's count.
    pub fn ask(&self, device: &Device, budget: &Budget) -> Result<u64> {
        let free = device.memory_info()?.free as u64;
        self.for_pools.set(free + budget.spent_on_device());
        self.estimates_left.set(ESTIMATES_PER_ANSWER);
        Ok(free)
    }

    /// The free bytes if only the budget's pools have changed since. `None` if it is time to ask.
    pub fn estimate(&self, budget: &Budget) -> Option<u64> {
        self.estimates_left.set(self.estimates_left.get().checked_sub(1)?);
        Some(self.for_pools.get().saturating_sub(budget.spent_on_device()))
    }
}
