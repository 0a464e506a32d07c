//! PyTorch's segments at one moment.

use std::ops::Range;
use std::sync::Arc;

use rangemap::RangeMap;

use super::parse::{Entry, Segment};
use crate::Cause;

/// Equal neighbours merge, as the pieces of an expandable segment should.
#[derive(Clone, PartialEq, Eq)]
pub(super) struct Owner {
    pub stream: u64,
    pub pool: Option<Arc<str>>,
    /// Keeps segments apart that are not expandable.
    start: Option<u64>,
}

/// The memory that PyTorch has from the driver.
#[derive(Clone, Default)]
pub(super) struct Reserved {
    pub ranges: RangeMap<u64, Owner>,
    pub bytes: u64,
}

impl Reserved {
    pub fn of(segments: &[Segment]) -> Result<Self, Cause> {
        let mut reserved = Self::default();
        for Segment { addresses, stream, is_expandable, region, .. } in segments {
            reserved.add(addresses, *stream, region.pool.clone(), *is_expandable)?;
        }
        Ok(reserved)
    }

    pub fn add(
        &mut self,
        addresses: &Range<u64>,
        stream: u64,
        pool: Option<Arc<str>>,
        is_expandable: bool,
    ) -> Result<(), Cause> {
        if addresses.is_empty() {
            return Ok(());
        }
        if self.ranges.overlaps(addresses) {
            return Err(Cause::Contradiction("two segments overlap"));
        }
        let start = (!is_expandable).then_some(addresses.start);
        self.ranges.insert(addresses.clone(), Owner { stream, pool, start });
        self.bytes += addresses.end - addresses.start;
        Ok(())
    }

    pub fn remove(&mut self, addresses: &Range<u64>) -> Result<(), Cause> {
        if addresses.is_empty() {
            return Ok(());
        }
        if self.ranges.gaps(addresses).next().is_some() {
            return Err(Cause::Contradiction(
                "a segment is neither freed later nor there at the end",
            ));
        }
        self.ranges.remove(addresses.clone());
        self.bytes -= addresses.end - addresses.start;
        Ok(())
    }

    pub fn pool_of(&self, entry: &Entry) -> Option<Arc<str>> {
        self.ranges.get(&entry.addresses.start)?.pool.clone()
    }
}
