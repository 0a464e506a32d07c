//! Noticing a program that puts short blocks between long ones, as a layer does with the statistics of an activation.
//!
//! Pages that end with a long block leave it a tail of less than a granule. A short block that begins in that
//! tail lies in two pages, and keeps both from the driver when the long ones around it are freed.

use crate::sizing::OWN_PAGE;

/// After so many short blocks in such tails, the program is taken to go on like that.
const TAILS_OF_A_PATTERN: u32 = 4;

/// What a pool has seen of the large requests that it grew for.
#[derive(Debug, Default)]
pub(crate) struct MixedSizes {
    last_was_short: bool,
    tails_used: u32,
}

impl MixedSizes {
    /// Notes growth for a `request`, of which a hole holds all but the `missing` bytes.
    pub fn note_growth(&mut self, request: u64, missing: u64) {
        let is_short = request < OWN_PAGE;
        let follows_long = !std::mem::replace(&mut self.last_was_short, is_short);
        let uses_tail = is_short && follows_long && missing < request;
        self.tails_used = self.tails_used.saturating_add(uses_tail.into());
    }

    pub fn is_pattern(&self) -> bool {
        self.tails_used >= TAILS_OF_A_PATTERN
    }
}
