//! Which of a framework's allocations go to which pool.

use std::sync::Arc;

use gpu_sys::{RawStream, Stream};

use super::{Error, Framework, PoolName, Result};
use crate::internals::INTERNALS;
use crate::routes::{OpenRoute, Serves, route_of};

/// Says whether an allocation on a stream, by the calling thread, goes to a pool.
pub type Filter = Box<dyn Fn(RawStream) -> bool + Send + Sync>;

pub(super) struct Target {
    pool: PoolName,
    rule: Rule,
}

enum Rule {
    /// The streams of the capture on the route's origin.
    Capture,
    /// The same, but the origin was being captured already, so it is for the body of a conditional
    /// node. It also takes any capture that has no route.
    InnerCapture,
    Filter(Filter),
}

impl Framework {
    /// Announces a capture on `origin`, and sends its allocations to the pool until
    /// [`close_route`](Self::close_route). The stream is kept until then.
    pub fn route_capture(&self, pool: PoolName, origin: Stream, is_registered: bool) -> Result<()> {
        self.subpools_of(pool)?;
        let rule = if origin.is_capturing()? { Rule::InnerCapture } else { Rule::Capture };
        let raw = origin.as_raw();
        self.begin_capture(origin.clone(), is_registered)?;
        self.open_route(pool, rule, Some(origin)).inspect_err(|_| drop(self.end_capture(raw)))
    }

    /// Sends to the pool what `filter` accepts. Of several routes, the latest is asked first.
    pub fn route_filtered(&self, pool: PoolName, filter: Filter) -> Result<()> {
        self.subpools_of(pool)?;
        self.open_route(pool, Rule::Filter(filter), None)
    }

    /// Ends either.
    pub fn close_route(&self, pool: PoolName) -> Result<()> {
        let none = || Error::Invalid("no allocations are routed to the pool".into());
        let origin = self.routes.close(|target| target.pool == pool).ok_or_else(none)?;
        for subpool in self.subpools_of(pool)? {
            subpool.trace_capture(&self.default_instance, false);
        }
        origin.map_or(Ok(()), |origin| self.end_capture(origin.as_raw()))
    }

    /// Announces a capture on `origin`, which is kept until [`end_capture`](Self::end_capture).
    pub fn begin_capture(&self, origin: Stream, is_registered: bool) -> Result<()> {
        // Once the stream is being captured, no event can be recorded on it for earlier frees.
        self.poll_deferred_frees();
        self.note_capture();
        self.mark_set_aside_memory();
        INTERNALS.pool(&self.cache).group.mark_freed_memory();
        self.announcements.add(origin, is_registered)
    }

    /// Ends that announcement.
    pub fn end_capture(&self, origin: RawStream) -> Result<()> {
        self.announcements.withdraw(origin)?;
        if !self.device().has_open_capture() {
            self.captured_frees.clear();
        }
        self.note_capture();
        // Blocks that were freed during the capture get their events now.
        self.poll_deferred_frees();
        Ok(())
    }

    pub(super) fn is_routed_to(&self, pool: PoolName) -> bool {
        self.routes.any(|target| target.pool == pool)
    }

    pub(super) fn pool_for(&self, stream: &Stream) -> Option<PoolName> {
        let open = (!self.routes.is_empty()).then(|| self.routes.all())?;
        let has_captures = open.iter().any(|it| !matches!(it.target.rule, Rule::Filter(_)));
        let capture = has_captures.then(|| stream.capture_id().ok().flatten()).flatten();
        let own = capture.and_then(|id| route_of(&open, (stream, id), Serves::One).ok().flatten());
        let accepts = |route: &&Arc<OpenRoute<Target>>| match (&route.target.rule, own) {
            (Rule::Filter(accepts), _) => accepts(stream.as_raw()),
            (_, Some(own)) => Arc::ptr_eq(own, route),
            (rule, None) => matches!(rule, Rule::InnerCapture) && capture.is_some(),
        };
        open.iter().rev().find(accepts).map(|route| route.target.pool)
    }

    /// A pool has one route at a time, or two captures would take each other's scratch.
    fn open_route(&self, pool: PoolName, rule: Rule, origin: Option<Stream>) -> Result<()> {
        let opened = self.routes.open(Target { pool, rule }, origin, |it| it.target.pool == pool);
        opened.map(drop).map_err(|_| Error::InUse("allocations are routed to the pool already"))
    }
}
