//! Keeping threads out of each other's sequences of waits.
//!
//! A launch or a copy across streams is three steps: wait, work, and make the others wait. Work that
//! another thread queued between them would race with it, and a capture that a stream joined there
//! would break.

use std::sync::{Arc, Mutex, PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard, Weak};

use super::order::Order;
use crate::lock::lock;

/// One device's turns. A turn lasts for a few driver calls, and is taken before any mutex.
#[derive(Default)]
pub(crate) struct Turns {
    turn: RwLock<()>,
    /// The orders that may launch without taking a turn.
    settled: Mutex<Vec<Weak<Order>>>,
}

impl Turns {
    /// For work that is one step on one stream.
    pub fn shared(&self) -> RwLockReadGuard<'_, ()> {
        self.turn.read().unwrap_or_else(PoisonError::into_inner)
    }

    /// Keeps out all other turns, and all launches.
    pub fn exclusive(&self) -> RwLockWriteGuard<'_, ()> {
        let turn = self.turn.write().unwrap_or_else(PoisonError::into_inner);
        let settled = std::mem::take(&mut *lock(&self.settled));
        settled.iter().filter_map(Weak::upgrade).for_each(|order| order.unsettle());
        turn
    }

    /// Lets `order` launch without a turn until the next exclusive one. The caller has a shared turn.
    pub(super) fn list_as_settled(&self, order: &Arc<Order>) {
        let mut settled = lock(&self.settled);
        settled.retain(|order| order.strong_count() > 0);
        settled.push(Arc::downgrade(order));
    }
}
