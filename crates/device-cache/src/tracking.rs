//! Counting memory by tag and call site.

use std::collections::HashMap;
use std::panic::Location;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use gpu_sys::lock::{Mutex, rank};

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

/// A line of code under one tag, and what it has allocated.
#[derive(Debug)]
pub struct CallSite {
    pub(crate) tag: Option<Arc<str>>,
    pub(crate) location: &'static Location<'static>,
    bytes: Gauge,
    live: AtomicU64,
    total: AtomicU64,
}

type Key = (Option<Arc<str>>, &'static Location<'static>);

#[derive(Default)]
pub(crate) struct Tracker(Mutex<rank::Leaf, HashMap<Key, Arc<CallSite>>>);

/// Counts one buffer as live until it is dropped.
pub(crate) struct SiteCount {
    site: Arc<CallSite>,
    len: u64,
}

impl Tracker {
    /// The site at `location`, under this thread's present tag.
    pub fn site(&self, location: &'static Location<'static>) -> Arc<CallSite> {
        let new = |(tag, _): &Key| {
            let (bytes, live, total) = Default::default();
            Arc::new(CallSite { tag: tag.clone(), location, bytes, live, total })
        };
        let key = (scoped::latest(&TAGS, |_| true), location);
        self.0.lock().entry(key).or_insert_with_key(new).clone()
    }

    /// Those with the most live bytes first.
    pub fn sites(&self, device: usize) -> Vec<Site> {
        let site = |counts: &Arc<CallSite>| Site {
            device,
            tag: counts.tag.clone(),
            location: counts.location,
            live_bytes: counts.bytes.now() as usize,
            peak_bytes: counts.bytes.peak() as usize,
            live_buffers: counts.live.load(Relaxed),
            allocations: counts.total.load(Relaxed),
        };
        let mut sites: Vec<_> = self.0.lock().values().map(site).collect();
        // A site is made before its request is granted.
        sites.retain(|site| site.allocations > 0);
        sites.sort_by_key(|site| {
            (std::cmp::Reverse(site.live_bytes), site.location, site.tag.clone())
        });
        sites
    }
}

impl SiteCount {
    pub fn new(site: Arc<CallSite>, len: usize) -> Self {
        site.bytes.add_shared(len as u64);
        site.live.fetch_add(1, Relaxed);
        site.total.fetch_add(1, Relaxed);
        Self { site, len: len as u64 }
    }
}

impl Drop for SiteCount {
    fn drop(&mut self) {
        self.site.bytes.sub_shared(self.len);
        self.site.live.fetch_sub(1, Relaxed);
    }
}

impl From<&CallSite> for vramp_snapshot::Site {
    fn from(CallSite { tag, location, .. }: &CallSite) -> Self {
        let mut site = Self::new(location.file(), location.line(), location.column());
        site.tag = tag.as_deref().map(Into::into);
        site
    }
}
