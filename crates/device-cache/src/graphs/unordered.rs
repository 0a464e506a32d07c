//! Private pools for a framework that routes allocations, and orders all work, by itself.
//!
//! All of this is for the crate `vramp-c` alone, and may change with any version.

use std::panic::Location;

use gpu_sys::{CaptureNotice, Stream};

use super::PrivatePool;
use super::arena::Claim;
use super::lanes::Lanes;
use super::order::Follower;
use crate::pool::Patience;
use crate::record::Event;
use crate::request::{ALIGNMENT, Request};
use crate::timeline::Moment;
use crate::{Buffer, DeviceCache, Instance, Result};

impl PrivatePool {
    /// Allocates any free bytes of the pool, in a capture or outside one. Their address stays mapped
    /// until this handle is dropped or [disclaims](Self::disclaim) it.
    ///
    /// # Safety
    /// The caller orders all work on the buffer after all work on the pool's freed buffers, and keeps
    /// the handle's claim until the last launch of any graph that uses them is queued.
    #[doc(hidden)]
    #[track_caller]
    pub unsafe fn alloc_unordered(&self, instance: &Instance, len: usize) -> Result<Buffer> {
        let (arena, lease, location) = (self.arena(), instance.lease(), Location::caller());
        lease.check_not_forked()?;
        let (request, site) = (Request::new(len, ALIGNMENT)?, lease.pool.site_at(location));
        let attempt = || {
            let (mut state, origin) = (arena.state(), (instance.stream(), location, site.as_ref()));
            let place = state.place_beside(&Lanes::default(), (len, request), origin)?;
            if let (Some(place), Some(claim)) = (&place, state.claims.get_mut(&self.claim())) {
                claim.add(place);
            }
            Ok(place)
        };
        let place = match attempt()? {
            Some(place) => place,
            None => arena.relieve(instance, (len, site.as_ref()), Patience::Bounded, attempt)?,
        };
        let mut buffer = arena.buffer_at(lease, (len, &place), None, Follower::new(&arena.order));
        buffer.track(site);
        Ok(buffer)
    }

    /// Lets a trim or a shortage release the idle memory, after the work that `instance` stands for.
    /// Nothing is released before that, for as long as this handle lives.
    #[doc(hidden)]
    pub fn disclaim(&self, instance: &Instance) {
        let state = &mut *self.arena().state();
        state.claims.insert(self.claim(), Claim::default());
        Moment::now(instance.timeline()).merge_into(&mut state.freed_work);
    }

    /// Writes to the trace that a capture on `stream` begins or ends to allocate from the pool.
    #[doc(hidden)]
    pub fn trace_capture(&self, stream: &Stream, begins: bool) {
        let stream = stream.id();
        self.arena().note(|pool| match begins {
            true => Event::Begin { stream, pool },
            false => Event::Finish { stream, pool },
        });
    }
}

impl DeviceCache {
    /// As [`Stream::announce_capture`], and keeps the memory freed so far usable during the capture.
    #[doc(hidden)]
    pub fn announce_capture(&self, stream: &Stream) -> Result<CaptureNotice> {
        self.check_not_forked()?;
        self.pool().family.mark_freed_memory();
        Ok(stream.announce_capture()?)
    }

    /// The idle bytes of streams that have no instance any more.
    #[doc(hidden)]
    pub fn abandoned_bytes(&self) -> usize {
        self.check_not_forked().map_or(0, |()| self.pool().abandoned_bytes() as usize)
    }

    /// As [`trim`](Self::trim), for those bytes alone.
    #[doc(hidden)]
    pub fn trim_abandoned(&self) -> Result<()> {
        self.check_not_forked()?;
        Ok(self.pool().trim_abandoned(self.pool().deadline())?)
    }
}

impl Instance {
    /// Whether any of the cache's memory, live or idle, is this stream's.
    #[doc(hidden)]
    pub fn holds_memory(&self) -> bool {
        !self.lease().shard.is_empty()
    }

    /// Takes over all idle memory of `other`.
    ///
    /// # Safety
    /// Both must be of one cache, and this stream must follow all work on that memory.
    #[doc(hidden)]
    pub unsafe fn inherit_idle_memory(&self, other: &Instance) {
        self.lease().pool.bequeath(&other.lease().shard, &self.lease().shard);
    }
}

impl Buffer {
    /// Writes to the trace that `stream` uses it, and does nothing else.
    #[doc(hidden)]
    pub fn trace_use(&self, stream: &Stream) {
        self.lease().pool.note(|_| Event::Share { key: self.general().key, stream: stream.id() });
    }
}
