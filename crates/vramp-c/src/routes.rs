//! Which allocations go to which pool.

use std::ffi::c_void;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use gpu_sys::{CaptureId, RawStream, Stream};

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
        origin: Mutex<Origin>,
        /// Its origin was being captured already, so it is for the body of a conditional node.
        is_inner: bool,
    },
    Filter(Filter),
}

struct Origin {
    /// `None` once the route is closed, since the caller may then destroy the stream.
    stream: Option<Stream>,
    /// The capture that the stream was last seen in.
    capture: Option<CaptureId>,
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
    fn with_origin(&self, test: impl FnOnce(&mut Origin) -> bool) -> bool {
        matches!(&self.rule, Rule::Capture { origin, .. } if test(&mut lock(origin)))
    }
}

/// The route of `capture`, which `stream` belongs to.
///
/// Asking the driver about a stream can crash it if another thread is ending that stream's capture.
/// So only the origins of routes that have served no allocation yet are asked about, and those last.
fn route_of<'a>(
    open: &'a [Arc<Route>],
    stream: &Stream,
    capture: CaptureId,
) -> Option<&'a Arc<Route>> {
    let is_same = |it: &Stream| it.as_raw() == stream.as_raw() && it.is_in_reach();
    let is_in_capture = |it: &Stream| it.capture_id() == Ok(Some(capture));
    let tests: [&dyn Fn(&Origin) -> bool; 3] = [
        &|origin| origin.stream.as_ref().is_some_and(is_same),
        &|origin| origin.capture == Some(capture),
        &|origin| origin.capture.is_none() && origin.stream.as_ref().is_some_and(is_in_capture),
    ];
    let find =
        |test: &dyn Fn(&Origin) -> bool| open.iter().rfind(|it| it.with_origin(|it| test(it)));
    let route = tests.into_iter().find_map(find)?;
    route.with_origin(|origin| origin.capture.replace(capture).is_some());
    Some(route)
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
        let has_captures = open.iter().any(|it| matches!(it.rule, Rule::Capture { .. }));
        let capture = has_captures.then(|| stream.capture_id().ok().flatten()).flatten();
        let own = capture.and_then(|capture| route_of(&open, stream, capture));
        let accepts = |route: &&Arc<Route>| match &route.rule {
            // SAFETY: whoever opened the route vouches for the filter.
            Rule::Filter(it) => it.accepts.is_some_and(|accepts| unsafe {
                accepts(it.data, stream.as_raw().as_ptr().cast())
            }),
            Rule::Capture { is_inner, .. } => match own {
                Some(own) => Arc::ptr_eq(own, route),
                None => *is_inner && capture.is_some(),
            },
        };
        open.iter().rev().find(accepts).map(|route| route.pool)
    }
}

impl Memory {
    /// # Safety
    /// `origin` must be live until the route is closed.
    pub unsafe fn route_capture(&self, pool: PoolId, origin: RawStream) -> Result<()> {
        self.parts_of(pool)?;
        // SAFETY: `close_route` drops the borrow.
        let stream = unsafe { self.device().borrow_stream(origin) }?;
        let is_inner = stream.is_capturing()?;
        // SAFETY: `close_route` ends the announcement.
        unsafe { self.begin_capture(origin) }?;
        let rule = Rule::Capture {
            origin: Mutex::new(Origin { stream: Some(stream), capture: None }),
            is_inner,
        };
        self.open_route(pool, rule).inspect_err(|_| drop(self.end_capture(origin)))
    }

    /// # Safety
    /// `origin` must be live until [`end_capture`](Self::end_capture).
    pub unsafe fn begin_capture(&self, origin: RawStream) -> Result<()> {
        // Once the stream is being captured, no event can be recorded on it for earlier frees.
        self.recycle_finished();
        self.note_capture();
        // SAFETY: passed on to the caller.
        unsafe { self.announcements.add(&self.cache, origin, self.is_registered(origin)) }
    }

    pub fn end_capture(&self, origin: RawStream) -> Result<()> {
        self.announcements.withdraw(origin)?;
        self.note_capture();
        // Blocks that were freed during the capture get their events now.
        self.recycle_finished();
        Ok(())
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
        let origin = match &route.rule {
            Rule::Capture { origin, .. } => lock(origin).stream.take(),
            Rule::Filter(_) => None,
        };
        drop(route);
        self.parts_of(pool)?
            .iter()
            .for_each(|part| part.trace_capture(&self.default_instance, false));
        origin.map_or(Ok(()), |origin| self.end_capture(origin.as_raw()))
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
