//! The whole simulated machine, and the checks that span its parts.

use std::collections::HashMap;
use std::thread::ThreadId;

use super::captures::Captures;
use super::contents::Pieces;
use super::faults::Faults;
use super::graphs::Graphs;
use super::hazard::Hazards;
use super::memory::{Memory, Outcome};
use super::order::{Access, Clock, History};
use super::pinned::Pins;
use super::pools::Pools;
use super::queues::{Mark, Queues, Work};
use super::sharing::Sharing;
use super::{Config, Hazard};
use crate::backend::{Handle, RawEvent};
use crate::{Call, DevicePtr, Error, ErrorKind, RawStream, Result, StreamId};

pub(super) struct Machine {
    pub config: Config,
    pub captures: Captures,
    pub faults: Faults,
    /// The device of each thread's foreign context, and that context's address.
    pub foreign_contexts: HashMap<ThreadId, (usize, usize)>,
    /// The id of each such context's default stream and per-thread one.
    default_streams: HashMap<RawStream, u64>,
    pub graphs: Graphs,
    pub hazards: Hazards,
    pub memory: Memory,
    pub pins: Pins,
    pub pools: Pools,
    pub queues: Queues,
    pub sharing: Sharing,
    history: History,
    current_call: Call,
}

impl Machine {
    pub fn new(config: Config) -> Self {
        Self {
            captures: Captures::default(),
            faults: Faults::default(),
            foreign_contexts: HashMap::new(),
            default_streams: HashMap::new(),
            graphs: Graphs::new(),
            hazards: Hazards::default(),
            memory: Memory::new(config.devices, config.capacity),
            queues: Queues::new(config.devices, config.progress),
            pins: Pins::default(),
            pools: Pools::new(),
            sharing: Sharing::default(),
            history: History::default(),
            current_call: Call::OpenDevice,
            config,
        }
    }

    /// Runs one driver call, unless a fault is due or a capture forbids it.
    pub fn call<T>(&mut self, call: Call, body: impl FnOnce(&mut Self) -> Outcome<T>) -> Result<T> {
        self.faults.admit(call)?;
        self.resume(call, |machine| machine.captures.admit(call).and_then(|()| body(machine)))
    }

    /// Runs the rest of a call that had to let go of the machine.
    pub fn resume<T>(
        &mut self,
        call: Call,
        body: impl FnOnce(&mut Self) -> Outcome<T>,
    ) -> Result<T> {
        self.current_call = call;
        self.queues.make_progress();
        self.sweep_shared();
        body(self).map_err(|kind| Error::in_call(call, kind, format_args!("{kind:?}")))
    }

    /// The id of a stream of `device`.
    pub fn stream(&mut self, device: usize, raw: RawStream) -> Outcome<u64> {
        if raw.is_legacy_default() {
            return Ok(device as u64);
        }
        if raw == RawStream::PER_THREAD_DEFAULT {
            return Ok(self.queues.stream_of_thread(device));
        }
        if raw.context().is_some() {
            let new = || self.queues.add_queue(device);
            return Ok(*self.default_streams.entry(raw).or_insert_with(new));
        }
        let found = self.queues.identify(raw.as_ptr().addr() as u64);
        let (stream, owner) = self.alive(found)?;
        if owner == device { Ok(stream) } else { Err(ErrorKind::InvalidArgument) }
    }

    /// As `stream`, for a call that breaks the stream's capture.
    pub fn uncaptured(&mut self, device: usize, raw: RawStream) -> Outcome<u64> {
        let stream = self.stream(device, raw)?;
        self.captures.forbid_stream(stream).map(|()| stream)
    }

    pub fn end_of(&mut self, device: usize, raw: RawStream) -> Outcome<Mark> {
        let stream = self.uncaptured(device, raw)?;
        Ok(self.queues.end_of(stream))
    }

    pub fn end_of_device(&mut self, device: usize) -> Outcome<Mark> {
        self.captures.forbid_device(device).map(|()| self.queues.end_of_device(device))
    }

    /// The work behind an event, unless it was never recorded.
    pub fn recorded(&mut self, event: RawEvent) -> Outcome<&mut Option<Mark>> {
        let is_live = self.queues.event(event).is_some();
        self.alive(is_live.then_some(()))?;
        self.queues.event(event).ok_or(ErrorKind::InvalidArgument)
    }

    /// The work behind an event, for a query.
    pub fn event(&mut self, event: RawEvent) -> Outcome<Mark> {
        self.captures.forbid_event(event)?;
        Ok(self.recorded(event)?.clone().unwrap_or_default())
    }

    /// Checks and records an access by the next piece of work on `stream`.
    pub fn access(
        &mut self,
        (device, stream): (usize, u64),
        ptr: DevicePtr,
        len: usize,
        access: Access,
    ) -> Outcome<Pieces> {
        let now = self.queues.next_point(stream);
        let pieces = self.memory.resolve(device, ptr..ptr + len as u64, now).map_err(|ptr| {
            self.hazards.report(Hazard::BadAccess { ptr, stream: StreamId(stream) });
            ErrorKind::InvalidArgument
        })?;
        self.record_access(stream, ptr, &pieces, access);
        Ok(pieces)
    }

    /// Reports a race if the access conflicts with one that is not ordered before it.
    pub fn record_access(&mut self, stream: u64, ptr: u64, pieces: &Pieces, access: Access) {
        let now = self.queues.next_point(stream);
        let ordered = |point| self.queues.is_ordered_after(stream, point);
        let conflicts = pieces
            .iter()
            .filter_map(|piece| self.history.record(piece.clone(), access, now, ordered));
        if let Some(earlier) = conflicts.min_by_key(|point| point.stream) {
            let (earlier, later) = (StreamId(earlier.stream), StreamId(stream));
            self.hazards.report(Hazard::Race { ptr, earlier, later });
        }
    }

    /// Reports the first of the `accesses` to memory at `ptr` that the host has not seen finish.
    pub fn report_unmap_under(&mut self, accesses: &Clock, ptr: u64) {
        if let Some(work) = accesses.points().find(|&at| !self.queues.host_has_seen(at)) {
            self.hazards.report(Hazard::UnmapUnderWork { ptr, stream: StreamId(work.stream) });
        }
    }

    /// Frees pool memory in stream order. That conflicts with other work as a write does.
    pub fn free_to_pool(&mut self, by: (usize, u64), ptr: DevicePtr) -> Outcome<Work> {
        let found = self.pools.allocations.get(&ptr).copied();
        let (_, len) = self.alive(found)?;
        let pieces = self.access(by, ptr, len, Access::Write)?;
        self.pools.free(&mut self.memory, ptr)?;
        self.memory.returned.drain(..).for_each(|range| self.history.forget(range));
        Ok(Work::Forget(pieces))
    }

    pub fn release(&mut self, handle: Handle) -> Outcome<()> {
        let released = match handle {
            Handle::Stream(raw) => self.queues.destroy_stream(raw.as_ptr().addr() as u64),
            Handle::Event(event) => {
                self.captures.forget_event(event);
                self.queues.destroy_event(event)
            }
            Handle::Graph(graph) => self.graphs.graphs.remove(graph).map(drop),
            Handle::GraphExec(exec) => self.destroy_exec(exec),
            Handle::Plain(ptr) => self.memory.free(ptr).ok(),
            Handle::Addresses { start, len } => self.memory.unreserve(start, len as u64).ok(),
            Handle::Pool(pool) => self.pools.pools.remove(pool).map(drop),
            Handle::PoolMemory(ptr) => self.pools.free(&mut self.memory, ptr).ok(),
            Handle::Page(page) => {
                self.sharing.exportable.remove(&page);
                self.memory.release_page(page).ok()
            }
            Handle::Opened(ptr) => self.close_legacy(ptr),
            Handle::Mapping { start, len } => {
                let accesses = self.memory.unmap(start, len as u64).ok();
                accesses.map(|accesses| self.report_unmap_under(&accesses, start))
            }
            Handle::Pinned(start) | Handle::Registration(start) => self.unpin(start),
        };
        self.sweep_shared();
        self.alive(released)
    }

    pub fn forget_returned(&mut self) {
        for range in self.memory.returned.drain(..) {
            self.history.forget(range.clone());
            self.queues.contents.forget(range);
        }
    }

    /// The hazards, with those of the work that has run since the last call.
    pub fn all_hazards(&mut self) -> &Hazards {
        for stream in self.queues.failed_kernels.drain(..) {
            self.hazards.report(Hazard::KernelFailed { stream: StreamId(stream) });
        }
        &self.hazards
    }

    /// Reports a handle that was not found.
    pub fn alive<T>(&mut self, found: Option<T>) -> Outcome<T> {
        found.ok_or_else(|| {
            self.hazards.report(Hazard::DeadHandle { call: self.current_call });
            ErrorKind::InvalidArgument
        })
    }
}
