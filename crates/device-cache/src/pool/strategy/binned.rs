//! `binned` and `direct`: one driver allocation for each buffer. `direct` has no bins.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use vramp_pages::Attempt;

use super::{Miss, Placer, State};
use crate::config::Config;
use crate::placement::Placement;
use crate::request::ALIGNMENT;

pub(super) struct Binned {
    /// Rising.
    bins: Vec<u64>,
    max_cached: u64,
    /// Whether any request got no bin. The pool's lock guards it.
    has_uncached: AtomicBool,
}

impl Binned {
    pub fn new(config: &Config) -> Self {
        let bins =
            std::iter::successors(Some(config.min_bin), |bin| bin.checked_mul(config.bin_growth));
        let bins = bins.take_while(|&bin| bin <= config.max_bin).map(|bin| bin as u64).collect();
        Self {
            bins,
            max_cached: config.max_cached.map_or(u64::MAX, |it| it as u64),
            ..Self::without_bins()
        }
    }

    pub fn without_bins() -> Self {
        Self { bins: Vec::new(), max_cached: 0, has_uncached: AtomicBool::new(false) }
    }
}

impl Placer for Binned {
    fn largest_hit(&self) -> u64 {
        0
    }

    fn place(&self, state: &mut State, miss: &Miss<'_>) -> Attempt<Placement> {
        // A drop cannot free, since that waits for the GPU. So later requests do it.
        if self.has_uncached.load(Relaxed) || state.idle_bytes() > self.max_cached {
            state.shed(miss.asked.stream.device(), self.max_cached, |len| {
                self.bins.contains(&len)
            })?;
        }
        let len = miss.asked.len as u64 + (miss.need.request.align - ALIGNMENT as u64);
        if let Some(&bin) = self.bins.iter().find(|&&bin| bin >= len) {
            let placement = state.place_whole(miss, bin, Some(bin..=bin))?;
            // The exact size may fit where the bin does not.
            if placement.is_some() || !miss.is_last_resort() {
                return Ok(placement);
            }
        }
        self.has_uncached.store(true, Relaxed);
        state.place_whole(miss, len, None)
    }
}
