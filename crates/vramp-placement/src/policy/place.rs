//! A block by its addresses.

use std::ops::Range;

use crate::holes::Hole;

/// Where a block is.
#[derive(Clone, Debug)]
pub struct Place<A> {
    /// Its first address.
    pub ptr: u64,
    /// Its bytes, by their primary addresses.
    pub pieces: Vec<Range<u64>>,
    /// The [data](crate::Alias::data) of the alias that joins them, if there are several.
    pub alias: Option<A>,
}

impl<A> Place<A> {
    /// The bytes that it occupies.
    pub fn size(&self) -> u64 {
        self.pieces.iter().map(Hole::size).sum()
    }
}
