//! A cache's figures of spilled memory, and moving that back.

use crate::cache::DeviceCache;
use crate::error::Result;

/// Which spilled buffers to move to the device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unspill {
    /// All, and the [cold](crate::cold) ones last.
    All,
    /// All but the cold ones, whose room on the device the program's next peak may need.
    LeaveCold,
}

impl DeviceCache {
    /// How many bytes the cache and all its pools may [spill](crate::Config::spill).
    pub fn spill_limit(&self) -> usize {
        self.pool().group.spill.as_ref().map_or(0, |spill| spill.budget.limit() as usize)
    }

    /// The host pages that they hold now, in bytes.
    pub fn spilled_by_all_pools(&self) -> usize {
        self.pool().group.spill.as_ref().map_or(0, |spill| spill.budget.spent() as usize)
    }

    /// The most that they have held together, since the first cache's peaks were reset.
    pub fn peak_spilled_by_all_pools(&self) -> usize {
        self.pool().group.spill.as_ref().map_or(0, |spill| spill.budget.peak() as usize)
    }

    /// Moves spilled memory of the cache and all its pools to the device, as far as there is room, and
    /// returns how many bytes that was. Addresses and contents stay, so graphs go on working.
    ///
    /// If anything is spilled, it waits for the device and trims first. It fails during a capture.
    /// Pools that sleep are left as they are.
    ///
    /// # Safety
    /// Each page is unmapped for a moment. So during the call no thread may queue work on memory of the
    /// cache or its pools, or put one to sleep, and no work of another device may be using that memory.
    /// After [`ErrorKind::Unmapped`](crate::ErrorKind::Unmapped) that holds until a later call succeeds.
    pub unsafe fn unspill(&self, which: Unspill) -> Result<usize> {
        self.check_not_forked()?;
        // SAFETY: passed on to the caller.
        Ok(unsafe { self.pool().unspill(which == Unspill::All) }? as usize)
    }
}
