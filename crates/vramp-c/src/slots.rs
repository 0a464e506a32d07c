//! A table by address, in which a removal leaves its slot for the next value at that address.
//!
//! A cache hands the same addresses out again and again. Taking their keys out of a hash table and
//! putting them back cost over a quarter of an alloc and its free.

use gpu_sys::DevicePtr;
use rustc_hash::FxHashMap;

/// Room for the idle addresses of a program that has few live blocks.
const MIN_SPARE: usize = 256;

pub(crate) struct Slots<T>(FxHashMap<DevicePtr, Option<T>>);

impl<T> Default for Slots<T> {
    fn default() -> Self {
        Self(FxHashMap::default())
    }
}

impl<T> Slots<T> {
    #[inline(always)]
    pub fn insert(&mut self, ptr: DevicePtr, value: T) {
        let slot = match self.0.get_mut(&ptr) {
            Some(slot) => slot,
            None => self.new_slot(ptr),
        };
        // Dropping what was there first would take `value` out of the registers.
        drop(slot.replace(value));
    }

    /// Empty slots go before the table grows, so its size follows the most values that it has held.
    #[cold]
    fn new_slot(&mut self, ptr: DevicePtr) -> &mut Option<T> {
        if self.0.len() == self.0.capacity() {
            self.0.retain(|_, slot| slot.is_some());
            // That many insertions pay for the next sweep.
            self.0.reserve(self.0.len().max(MIN_SPARE));
        }
        self.0.entry(ptr).or_default()
    }

    #[inline(always)]
    pub fn remove(&mut self, ptr: DevicePtr) -> Option<T> {
        self.0.get_mut(&ptr)?.take()
    }

    pub fn get(&self, ptr: DevicePtr) -> Option<&T> {
        self.0.get(&ptr)?.as_ref()
    }

    pub fn get_mut(&mut self, ptr: DevicePtr) -> Option<&mut T> {
        self.0.get_mut(&ptr)?.as_mut()
    }

    pub fn values(&self) -> impl Iterator<Item = &T> {
        self.0.values().flatten()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_emptied_slot_shows_nothing_until_it_is_filled_again() {
        let mut slots = Slots::default();
        slots.insert(512, 'a');
        assert_eq!([slots.remove(512), slots.remove(512)], [Some('a'), None]);
        assert!(slots.get(512).is_none() && slots.get_mut(512).is_none());
        assert_eq!(slots.values().count(), 0);
        slots.insert(512, 'b');
        assert_eq!(slots.get(512), Some(&'b'));
    }

    #[test]
    fn addresses_that_never_recur_neither_grow_it_nor_lose_a_value() {
        for live in [1, 300, 5_000] {
            let mut slots = Slots::default();
            for index in 0..200_000 {
                slots.insert(index * 512, index);
                if let Some(oldest) = index.checked_sub(live) {
                    assert_eq!(slots.remove(oldest * 512), Some(oldest));
                }
            }
            assert_eq!(slots.values().count(), live as usize);
            assert!(slots.0.capacity() <= 8 * MIN_SPARE.max(live as usize), "with {live} live");
        }
    }
}
