//! The one stream of events that leaves a pool. It feeds the trace, the [`Watcher`] and exact peaks.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use gpu_sys::StreamId;
use vramp_pages::{Change, Memory};
use vramp_placement::{Class, Location, Page};
use vramp_snapshot::shortage::Shortage;

use crate::placement::Key;
use crate::record::{Row, Tap};
use crate::request::BlockRequest;
use crate::stats::{PoolId, Usage};
use crate::tracking::CallSite;
use crate::watcher::{Reservation, Watcher};

/// Something that has happened in a pool.
///
/// The first two are emitted under the lock that guards the block, so no thread can see it earlier.
#[derive(Debug)]
#[allow(missing_docs, reason = "the fields are those of the trace's rows")]
pub enum Event<'a> {
    /// A buffer of `len` bytes now occupies `size`.
    Allocated {
        key: Key,
        len: usize,
        traced_len: usize,
        size: u64,
        stream: StreamId,
        site: Option<&'a Arc<CallSite>>,
    },
    /// It has been freed.
    Freed { key: Key, len: usize, size: u64 },
    /// Another stream uses it until its free.
    Shared { key: Key, stream: StreamId },
    /// Another stream has been given its last work on it.
    LastUsed { key: Key, stream: StreamId },
    /// One stream has been made to wait for another.
    Waited { stream: StreamId, awaited: StreamId },
    /// A request has found no room in its stream's heaps. No lock is held.
    Missed,
    /// A request has been refused.
    Refused(&'a BlockRequest<'a>, &'a Shortage),
    /// A trim has been asked for.
    Trimmed,
    /// The pool and its graph pools have gone to sleep.
    Slept,
    /// They are awake again.
    Woke,
    /// A capture on the stream begins to allocate from the pool.
    CaptureBegan(StreamId),
    /// It has ended.
    CaptureEnded(StreamId),
    /// A page has been got or returned. The pool's lock is held.
    Page(Change, &'a Page<Memory>),
}

/// Who listens to one pool.
#[derive(Clone, Debug)]
pub struct Events {
    pub(crate) tap: Option<Tap>,
    pub(crate) watcher: Option<Arc<dyn Watcher>>,
    /// The sums over all shards, if the pool keeps them exact at every allocation and free.
    pub(crate) usage: Option<Arc<Usage>>,
    pub(crate) graph_pool: Option<PoolId>,
}

impl<'a> Event<'a> {
    /// The allocation that answers `request`.
    pub fn allocated(request: &'a BlockRequest<'_>, key: Key, size: u64) -> Self {
        let BlockRequest { len, traced_len, stream, ref site, .. } = *request;
        Self::Allocated { key, len, traced_len, size, stream: stream.id(), site: site.as_ref() }
    }
}

impl Events {
    /// Tells every listener that cares.
    #[inline(always)]
    pub fn emit(&self, event: Event<'_>) {
        match (event, &self.watcher, &self.tap) {
            (Event::Missed, Some(watcher), _) => watcher.missed(),
            (Event::Page(change, page), Some(watcher), _) => self.tell(&**watcher, change, page),
            (event, _, Some(tap)) => self.record(tap, event),
            (Event::Allocated { len, size, .. }, ..) => self.count(|it| it.add_shared(len, size)),
            (Event::Freed { len, size, .. }, ..) => self.count(|it| it.sub_shared(len, size)),
            _ => {}
        }
    }

    /// Bytes are counted under the queue's lock, so that the trace has the very same peak.
    #[inline(always)]
    fn record(&self, tap: &Tap, event: Event<'_>) {
        let pool = tap.pool;
        match event {
            Event::Allocated { len: 0, .. } | Event::Freed { len: 0, .. } => {}
            Event::Allocated { key, len, traced_len, size, stream, site } => {
                let mut entry = tap.entry();
                self.count(|usage| usage.add_locked(len, size));
                entry.push_site(site);
                entry.push(Row::Alloc { key, len: traced_len as u64, stream, pool });
            }
            Event::Freed { key, len, size } => {
                let mut entry = tap.entry();
                self.count(|usage| usage.sub_locked(len, size));
                entry.push(Row::Free { key });
            }
            Event::Refused(BlockRequest { len, stream, site, .. }, shortage) => {
                let shortage = Box::new(*shortage);
                let mut entry = tap.entry();
                entry.push_site(site.as_ref());
                entry.push(Row::Refuse { len: *len as u64, stream: stream.id(), pool, shortage });
            }
            Event::Shared { key, stream } => tap.note(Row::Share { key, stream }),
            Event::LastUsed { key, stream } => tap.note(Row::Use { key, stream }),
            Event::Waited { stream, awaited } => tap.note(Row::Wait { stream, awaited }),
            Event::Trimmed => tap.note(Row::Trim { pool }),
            Event::Slept => tap.note(Row::Sleep { pool }),
            Event::Woke => tap.note(Row::Wake { pool }),
            Event::CaptureBegan(stream) => tap.note(Row::Begin { stream, pool }),
            Event::CaptureEnded(stream) => tap.note(Row::Finish { stream, pool }),
            Event::Missed | Event::Page(..) => {}
        }
    }

    #[inline(always)]
    fn count(&self, change: impl FnOnce(&Usage)) {
        if let Some(usage) = &self.usage {
            change(usage);
        }
    }

    fn tell(&self, watcher: &dyn Watcher, change: Change, page: &Page<Memory>) {
        let reservation = Reservation {
            ptr: page.range.start,
            len: (page.range.end - page.range.start) as usize,
            is_for_small_blocks: page.class == Class::Small,
            is_mapped: page.data.is_mapped(),
            is_on_host: page.location() == Location::Host,
            keeps_addresses: matches!(
                change,
                Change::FallingAsleep | Change::Slept | Change::Woke | Change::Moved
            ),
            private_pool: self.graph_pool,
        };
        // The pool is half-way through a change, so a panic must stop here.
        let _ = catch_unwind(AssertUnwindSafe(|| match change {
            Change::Reserved | Change::Woke => watcher.reserved(&reservation),
            Change::Releasing | Change::FallingAsleep => watcher.releasing(&reservation),
            Change::Released | Change::Slept => watcher.released(&reservation),
            Change::Forgotten => watcher.forgotten(&reservation),
            Change::Moved => {
                watcher.released(&Reservation { is_on_host: true, ..reservation });
                watcher.reserved(&reservation);
            }
        }));
    }
}
