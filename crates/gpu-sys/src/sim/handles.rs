//! Handles that come back last freed first, as the driver's do.

use std::collections::BTreeMap;

pub(super) struct Handles<T> {
    pub live: BTreeMap<u64, T>,
    spare: Vec<u64>,
}

impl<T> Handles<T> {
    const FIRST: u64 = 0x1000;

    pub fn new() -> Self {
        Self { live: BTreeMap::new(), spare: Vec::new() }
    }

    pub fn insert(&mut self, value: T) -> u64 {
        let handle = self.spare.pop().unwrap_or(Self::FIRST + self.live.len() as u64);
        self.live.insert(handle, value);
        handle
    }

    pub fn remove(&mut self, handle: u64) -> Option<T> {
        self.live.remove(&handle).inspect(|_| self.spare.push(handle))
    }
}
