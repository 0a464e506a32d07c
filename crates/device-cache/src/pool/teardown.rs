//! Returning all memory of a pool that has been dropped.

use std::sync::{Arc, Mutex};

use gpu_sys::Deferred;

use super::{Pool, State};
use crate::lock::lock;

/// What is left of a pool that has no user.
struct Remains(Arc<Mutex<State>>);

impl Deferred for Remains {
    fn try_release(&mut self, after_synchronize: bool) -> bool {
        let mut state = lock(&self.0);
        let needs_no_wait = || {
            state.store.outstanding() == 0
                || state.store.has_pages()
                    && state.last_uses().iter().all(|it| it.timeline.poll(it.stamp) == Ok(true))
        };
        (after_synchronize || needs_no_wait())
            && state.views.remove_all().and_then(|()| state.store.release_all()).is_ok()
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.device.defer(Remains(self.state.clone()));
    }
}
