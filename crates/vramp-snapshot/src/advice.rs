//! What the cache's errors and the report both advise.

/// The setting `spill` for a job that lacks `missing` bytes. Holes on both sides take a quarter more at most.
#[doc(hidden)]
pub fn spill_gib(missing: u64) -> u64 {
    missing.saturating_add(missing / 4).div_ceil(1 << 30)
}
