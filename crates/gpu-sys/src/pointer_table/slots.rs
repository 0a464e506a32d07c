//! A hash table by address, in which a removal leaves its slot for the next value at that address.
//!
//! A cache hands the same addresses out again and again. Taking their keys out of a hash table and
//! putting them back would cost over a quarter of an alloc and its free.

use rustc_hash::FxHashMap;

/// Room for the idle addresses of a program that has few live blocks.
const MIN_SPARE: usize = 16;

/// What happens to the keys, for an index that mirrors them.
pub(super) enum KeyChange {
    Added(u64),
    Removed(u64),
}

#[derive(Debug)]
pub(super) struct Slots<T>(pub FxHashMap<u64, Option<T>>);

impl<T> Default for Slots<T> {
    fn default() -> Self {
        Self(FxHashMap::default())
    }
}

impl<T> Slots<T> {
    #[inline(always)]
    pub fn insert(&mut self, ptr: u64, value: T, changed: impl FnMut(KeyChange)) -> Option<T> {
        match self.0.get_mut(&ptr) {
            Some(slot) => slot.replace(value),
            None => self.new_slot(ptr, changed).replace(value),
        }
    }

    /// Empty slots go before the table grows, so its size follows the most values that it has held.
    #[cold]
    fn new_slot(&mut self, ptr: u64, mut changed: impl FnMut(KeyChange)) -> &mut Option<T> {
        if self.0.len() == self.0.capacity() {
            let emptied = self.0.extract_if(|_, slot| slot.is_none());
            emptied.for_each(|(key, _)| changed(KeyChange::Removed(key)));
            // That many insertions pay for the next sweep.
            self.0.reserve(self.0.len().max(MIN_SPARE));
        }
        changed(KeyChange::Added(ptr));
        self.0.entry(ptr).or_default()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn addresses_that_never_recur_neither_grow_it_nor_lose_a_value() {
        for live in [1, 300, 5_000] {
            let mut slots = Slots::default();
            for index in 0..200_000 {
                slots.insert(index * 512, index, |_| ());
                if let Some(oldest) = index.checked_sub(live) {
                    assert_eq!(slots.0.get_mut(&(oldest * 512)).unwrap().take(), Some(oldest));
                }
            }
            assert_eq!(slots.0.values().flatten().count(), live as usize);
            assert!(slots.0.capacity() <= 8 * MIN_SPARE.max(live as usize), "with {live} live");
        }
    }
}
