//! What must hold in a snapshot, so that its readers need not doubt it.

use crate::model::len;
use crate::{Error, Pool, Snapshot};

/// PyTorch's format has a list for each ordinal up to the device's.
const MAX_ORDINAL: usize = 4095;

impl Snapshot {
    /// Checks that each pool's ranges cover its memory exactly, and that each stream is listed.
    ///
    /// That holds for a snapshot which was taken or read, and not changed since.
    pub fn check(&self) -> Result<(), Error> {
        let whole =
            |cause: &str| Error::Inconsistent { place: "the file".into(), cause: cause.into() };
        if self.device.ordinal > MAX_ORDINAL {
            return Err(whole("the device's ordinal is too high"));
        }
        if self.refusal.as_ref().is_some_and(|it| it.stream >= self.streams.len()) {
            return Err(whole("the refusal's stream is not listed"));
        }
        let mut reserved = self.pools.iter().flat_map(|it| [it.reserved_bytes, it.sleeping_bytes]);
        reserved.try_fold(0, u64::checked_add).ok_or_else(|| whole("reserved bytes overflow"))?;
        self.pools.iter().try_for_each(|pool| {
            let checked = check_tiling(pool).and_then(|()| check_figures(pool, self.streams.len()));
            checked.map_err(|cause| Error::Inconsistent { place: pool.kind.to_string(), cause })
        })
    }
}

fn check_tiling(pool: &Pool) -> Result<(), String> {
    let (runs, parts) = (pool.runs(), pool.parts());
    let mut at = 0;
    for range in runs.iter().flat_map(|run| &run.backing).map(|it| &it.range) {
        if range.is_empty() || range.start < at {
            return Err(format!("the memory at {:#x} is empty or listed twice", range.start));
        }
        at = range.end;
    }
    for run in &runs {
        let mut at = run.range.start;
        for range in run.parts.iter().map(|part| &part.range) {
            if range.start > at {
                break;
            }
            if range.is_empty() || range.start < at || range.end > run.range.end {
                let start = range.start;
                return Err(format!("the range at {start:#x} is empty, overlaps or has no memory"));
            }
            at = range.end;
        }
        if at != run.range.end {
            return Err(format!("the memory at {at:#x} is neither live, pending nor free"));
        }
    }
    match parts.get(runs.iter().map(|run| run.parts.len()).sum::<usize>()) {
        Some(part) => Err(format!("the range at {:#x} has no memory", part.range.start)),
        None => Ok(()),
    }
}

/// No sum overflows, since the ranges are known not to overlap.
fn check_figures(pool: &Pool, streams: usize) -> Result<(), String> {
    for block in &pool.blocks {
        if block.requested_bytes.unwrap_or(0) > block.size() || block.pieces.is_empty() {
            return Err(format!("the block at {:#x} is smaller than its request", block.ptr));
        }
    }
    let mut named = (pool.blocks.iter().map(|it| &it.stream))
        .chain(pool.pending.iter().flat_map(|it| it.awaited.iter().chain([&it.stream])))
        .chain(pool.free.iter().flat_map(|it| &it.stream));
    if let Some(stream) = named.find(|&&stream| stream >= streams) {
        return Err(format!("stream {stream} is not listed"));
    }
    if pool.requested_bytes > pool.live_bytes() {
        return Err("more is requested than its blocks hold".into());
    }
    if pool.backing.iter().filter(|it| !it.is_on_host).map(|it| len(&it.range)).sum::<u64>()
        > pool.reserved_bytes + pool.sleeping_bytes
    {
        return Err("it has more memory than it has reserved".into());
    }
    Ok(())
}
