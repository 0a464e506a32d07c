//! Counting memory by tag and call site.

use std::collections::HashMap;
use std::panic::Location;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use crate::lock::lock;
use crate::scoped::{self, Scope, Stack};
use crate::stats::Gauge;

thread_local!(static TAGS: Stack<Arc<str>> = const { Stack::new() });

/// Tags what this thread allocates while the guard lives, in caches that [track](crate::Config::track).
pub fn tag(name: impl Into<Arc<str>>) -> TagGuard {
    TagGuard { _scope: scoped::push(&TAGS, name.into()) }
}

/// Keeps a [`tag`] in force.
#[derive(Debug)]
#[must_use = "the tag ends with the guard"]
pub struct TagGuard {
    _scope: Scope<Arc<str>>,
}

/// What one line of code has allocated on one device under one tag.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Site {
    /// The device's ordinal.
    pub device: usize,
    /// The innermost [`tag`].
    pub tag: Option<Arc<str>>,
    /// Where the allocation was called.
    pub location: &'static Location<'static>,
    /// The lengths of its live buffers.
    pub live_bytes: usize,
    /// The highest `live_bytes`.
    pub peak_bytes: usize,
    /// Its live buffers.
    pub live_buffers: u64,
    /// All its buffers, live or not.
    pub allocations: u64,
}

#[derive(Default)]
struct Counts {
    bytes: Gauge,
    live: AtomicU64,
    total: AtomicU64,
}

type Key = (Option<Arc<str>>, &'static Location<'static>);

#[derive(Default)]
pub(crate) struct Tracker(Mutex<HashMap<Key, Arc<Counts>>>);

/// Counts one buffer as live until it is dropped.
pub(crate) struct Ticket {
    counts: Arc<Counts>,
    len: u64,
}

impl Tracker {
    pub fn ticket(&self, location: &'static Location<'static>, len: usize) -> Ticket {
        let key = (scoped::latest(&TAGS, |_| true), location);
        let counts = lock(&self.0).entry(key).or_default().clone();
        counts.bytes.add_shared(len as u64);
        counts.live.fetch_add(1, Relaxed);
        counts.total.fetch_add(1, Relaxed);
        Ticket { counts, len: len as u64 }
    }

    /// Those with the most live bytes first.
    pub fn sites(&self, device: usize) -> Vec<Site> {
        let site = |((tag, location), counts): (&Key, &Arc<Counts>)| Site {
            device,
            tag: tag.clone(),
            location,
            live_bytes: counts.bytes.now() as usize,
            peak_bytes: counts.bytes.peak() as usize,
            live_buffers: counts.live.load(Relaxed),
            allocations: counts.total.load(Relaxed),
        };
        let mut sites: Vec<_> = lock(&self.0).iter().map(site).collect();
        sites.sort_by_key(|site| {
            (std::cmp::Reverse(site.live_bytes), site.location, site.tag.clone())
        });
        sites
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        self.counts.bytes.sub_shared(self.len);
        self.counts.live.fetch_sub(1, Relaxed);
    }
}
