//! The page tables of a pool and its graph pools, taken together.

use std::ops::Range;

use device_cache::DeviceCache;
use device_cache::graphs::internal::TableRef;
use gpu_sys::{DevicePtr, Stream, UntilSynchronized};
use rangemap::RangeSet;

use crate::error::Result;
use crate::internals::INTERNALS;

/// Each address at which an alias shows a page, with that page's primary addresses, in order.
pub(crate) type Aliases = Vec<(DevicePtr, Range<DevicePtr>)>;

#[derive(Clone)]
pub(crate) struct Tables(pub Vec<TableRef>);

/// While it lives, the pools release no page, even if another thread frees a block and trims.
struct Copies(Tables);

impl Tables {
    pub fn of(cache: &DeviceCache) -> Self {
        Self(INTERNALS.pool(cache).tables())
    }

    pub fn held_bytes(&self) -> u64 {
        self.0.iter().map(|it| it.with(|table| table.held_bytes())).sum()
    }

    pub fn sleeping_bytes(&self) -> u64 {
        self.0.iter().map(|it| it.with(|table| table.sleeping_bytes())).sum()
    }

    /// The primary addresses of all pages.
    pub fn pages(&self) -> Vec<Range<DevicePtr>> {
        self.0.iter().flat_map(|it| it.with(|table| table.runs(u64::MAX))).collect()
    }

    /// Those of the live blocks that are not `discarded`.
    pub fn live(&self, discarded: impl Fn(DevicePtr) -> bool) -> RangeSet<DevicePtr> {
        let blocks = self.0.iter().filter_map(TableRef::snapshot).flat_map(|pool| pool.blocks);
        blocks.filter(|block| !discarded(block.ptr)).flat_map(|block| block.pieces).collect()
    }

    pub fn aliases(&self) -> Aliases {
        let mut all =
            Vec::from_iter(self.0.iter().flat_map(|it| it.with(|table| table.aliased_pages())));
        all.sort_unstable_by_key(|&(at, _)| at);
        all
    }

    /// Returns every page to the driver, also after a failure. No work may use any.
    pub fn return_pages(&self) -> Result<()> {
        Ok(self.0.iter().map(|it| it.with(|table| table.sleep())).fold(Ok(()), Result::and)?)
    }

    /// Lets `queue` put copies on `stream`, and waits for them. Only if that wait fails is the result an
    /// error, and then the pages stay until the device is next synchronised.
    pub fn with_copies<T>(&self, stream: &Stream, queue: impl FnOnce() -> T) -> Result<T> {
        self.0.iter().for_each(|it| it.with(|table| table.begin_copies()));
        let (copies, queued) = (Copies(self.clone()), queue());
        stream
            .finish_unordered()
            .inspect_err(|_| stream.device().defer(UntilSynchronized(copies)))?;
        Ok(queued)
    }
}

impl Drop for Copies {
    fn drop(&mut self) {
        self.0.0.iter().for_each(|it| it.with(|table| table.end_copies()));
    }
}
