//! A list that keeps nothing alive, and from which nothing has to remove itself.

use std::sync::{Arc, Weak};

use gpu_sys::lock::{Mutex, rank};

/// Oldest first.
pub(crate) struct WeakList<T: ?Sized>(Mutex<rank::Leaf, Vec<Weak<T>>>);

impl<T: ?Sized> WeakList<T> {
    /// Dead entries go only when the list would have to grow, so that this takes constant time on average.
    pub fn push(&self, new: Weak<T>) {
        let mut list = self.0.lock();
        if list.len() == list.capacity() {
            list.retain(|it| it.strong_count() > 0);
            let live = list.len();
            list.reserve(live);
        }
        list.push(new);
    }

    /// Takes entries off the list as it yields them, latest first.
    pub fn drain(&self) -> impl Iterator<Item = Arc<T>> {
        std::iter::from_fn(|| self.0.lock().pop()).filter_map(|it| it.upgrade())
    }

    pub fn to_vec(&self) -> Vec<Arc<T>> {
        self.0.lock().iter().filter_map(Weak::upgrade).collect()
    }
}

impl<T: ?Sized> Default for WeakList<T> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}
