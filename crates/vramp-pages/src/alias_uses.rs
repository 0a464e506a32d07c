//! Knowing when an alias mapping may be unmapped.

use std::sync::Arc;

use gpu_sys::Result;
use gpu_sys::lock::{Mutex, rank};
use gpu_sys::sync::SyncPoint;

/// The latest work of each stream that used an alias. Whatever needs the alias to stay mapped, such
/// as a block in it, holds a count of this.
#[derive(Debug, Default)]
pub struct AliasUses(Mutex<rank::AliasUses, Vec<SyncPoint>>);

impl AliasUses {
    /// Notes the last work on a block that is being freed.
    pub fn record(&self, work: impl Iterator<Item = SyncPoint>) {
        let mut uses = self.0.lock();
        work.for_each(|point| point.merge_into(&mut uses));
    }

    /// Whether only the page table holds it, and the work of its past blocks has finished.
    pub(crate) fn are_over(self: &mut Arc<Self>) -> Result<bool> {
        let Some(Self(uses)) = Arc::get_mut(self) else { return Ok(false) };
        uses.get_mut().iter().try_fold(true, |all, point| Ok(all && point.is_done()?))
    }
}
