//! Which allocations go to which pool.

use std::ffi::c_void;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use gpu_sys::{CaptureId, CaptureNotice, RawStream, Stream};

use crate::memory::Memory;
use crate::status::Result;
use crate::streams::Lane;
use crate::{Destructor, PoolId, Status, StreamFilter, lock};

#[derive(Default)]
pub(crate) struct Routes {
    count: AtomicUsize,
    /// The latest is last, and is asked first.
    open: Mutex<Vec<Arc<Route>>>,
}

struct Route {
    pool: PoolId,
    rule: Rule,
}

enum Rule {
    Capture {
        /// `None` once the route is closed, since the caller may then destroy the stream.
        origin: Mutex<Option<Stream>>,
        /// Its origin was being captured already, so it is for the body of a conditional node.
        is_inner: bool,
        _notice: CaptureNotice,
    },
    Filter(Filter),
}

/// The caller's test of a stream, with what it needs.
pub(crate) struct Filter {
    pub accepts: StreamFilter,
    pub destroy: Destructor,
    pub data: *mut c_void,
}

// SAFETY: the header says that the filter is called and destroyed on any thread.
unsafe impl Send for Filter {}
// SAFETY: as above.
unsafe impl Sync for Filter {}

impl Route {
    fn capture(&self) -> Option<CaptureId> {
        let Rule::Capture { origin, .. } = &self.rule else { return None };
        lock(origin).as_ref()?.capture_id().ok()?
    }
}

impl Routes {
    #[inline(always)]
    pub fn are_closed(&self) -> bool {
        self.count.load(Ordering::Acquire) == 0
    }

    pub fn lead_to(&self, pool: PoolId) -> bool {
        lock(&self.open).iter().any(|route| route.pool == pool)
    }

    pub fn pool_for(&self, lane: &Lane) -> Option<PoolId> {
        if self.are_closed() {
            return None;
        }
        let (stream, open) = (lane.stream(), lock(&self.open).clone());
        let capture = stream.capture_id().ok().flatten();
        let is_of = |route: &Route| capture.is_some() && route.capture() == capture;
        let accepts = |route: &&Arc<Route>| match &route.rule {
            // SAFETY: whoever opened the route vouches for the filter.
            Rule::Filter(it) => it.accepts.is_some_and(|accepts| unsafe {
                accepts(it.data, stream.as_raw().as_ptr().cast())
            }),
            Rule::Capture { is_inner, .. } => {
                is_of(route) || *is_inner && capture.is_some() && !open.iter().any(|it| is_of(it))
            }
        };
        open.iter().rev().find(accepts).map(|route| route.pool)
    }
}

impl Memory {
    /// # Safety
    /// `origin` must be live until the route is closed.
    pub unsafe fn route_capture(&self, pool: PoolId, origin: RawStream) -> Result<()> {
        // SAFETY: `close_route` drops the borrow.
        let origin = unsafe { self.device().borrow_stream(origin) }?;
        self.recycle_finished();
        // The graph may use any of them by its pointer, also after it is freed.
        self.parts_of(pool)?.iter().for_each(|part| part.memory.keep_live_blocks_mapped());
        let (is_inner, _notice) = (origin.is_capturing()?, self.cache.announce_capture(&origin)?);
        self.open_route(pool, Rule::Capture { origin: Mutex::new(Some(origin)), is_inner, _notice })
    }

    pub fn route_filtered(&self, pool: PoolId, filter: Filter) -> Result<()> {
        self.parts_of(pool)?;
        self.open_route(pool, Rule::Filter(filter))
    }

    /// A pool has one route at a time.
    pub fn close_route(&self, pool: PoolId) -> Result<()> {
        let mut open = lock(&self.routes.open);
        let index = open.iter().rposition(|route| route.pool == pool);
        let none = || Status::InvalidArgument.because("no allocations are routed to the pool");
        let route = open.remove(index.ok_or_else(none)?);
        self.routes.count.store(open.len(), Ordering::Release);
        drop(open);
        if let Rule::Capture { origin, .. } = &route.rule {
            lock(origin).take();
        }
        drop(route);
        self.parts_of(pool)?.iter().for_each(|part| part.trace_capture(false));
        // Blocks that were freed during a capture get their events now.
        self.recycle_finished();
        Ok(())
    }

    fn open_route(&self, pool: PoolId, rule: Rule) -> Result<()> {
        let mut open = lock(&self.routes.open);
        // Two captures, or two threads on one stream, would take each other's scratch.
        if open.iter().any(|route| route.pool == pool) {
            return Err(Status::InUse.because("allocations are routed to the pool already"));
        }
        open.push(Arc::new(Route { pool, rule }));
        self.routes.count.store(open.len(), Ordering::Release);
        Ok(())
    }
}

impl Drop for Filter {
    fn drop(&mut self) {
        // SAFETY: whoever opened the route vouches for it, and it is called once.
        self.destroy.into_iter().for_each(|destroy| unsafe { destroy(self.data) });
    }
}
