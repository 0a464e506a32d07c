//! Returning all memory of a pool that has been dropped.

use std::sync::Arc;

use gpu_sys::Deferred;
use gpu_sys::lock::{Mutex, rank};

use super::exchange::last_uses;
use super::{Pool, State};

/// What is left of a pool that has no user.
struct OrphanedPool(Arc<Mutex<rank::Pool, State>>);

impl Deferred for OrphanedPool {
    fn try_release(&mut self, after_synchronize: bool) -> bool {
        let mut state = self.0.lock();
        let needs_no_wait = || {
            state.pages().count() == 0
                || state.pages().has_pages()
                    && last_uses(&state.shards).iter().all(|it| it.is_done() == Ok(true))
        };
        (after_synchronize || needs_no_wait()) && state.table.release_all().is_ok()
    }

    /// Freeing a segment waits for all work on the device.
    fn needs_synchronize(&self) -> bool {
        let state = self.0.lock();
        state.pages().count() > 0 && !state.pages().has_pages()
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.device.defer(OrphanedPool(self.state.clone()));
    }
}
