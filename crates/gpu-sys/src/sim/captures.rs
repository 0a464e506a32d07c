//! Open captures, and the driver's rules for them.

use std::cell::Cell;
use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::thread::ThreadId;

use super::graphs::{Recording, Step};
use super::memory::Outcome;
use super::operation::Operation;
use super::order::{Clock, Point};
use crate::backend::{CaptureStatus, RawEvent, RawNode, UserObject};
use crate::{Call, CaptureMode, ErrorKind};

thread_local!(pub(super) static THREAD_MODE: Cell<CaptureMode> = const { Cell::new(CaptureMode::Global) });

struct Open {
    device: usize,
    mode: CaptureMode,
    thread: ThreadId,
    is_broken: bool,
    /// The streams, the origin first.
    branches: Vec<Branch>,
    recording: Recording,
    /// What each operation depends on.
    nodes: HashMap<RawNode, Vec<RawNode>>,
}

struct Branch {
    stream: u64,
    is_blocking: bool,
    operations: u64,
    /// The operations that its end follows, by branch.
    follows: Clock,
    /// The last of them.
    frontier: Vec<RawNode>,
}

/// Where in a capture an event was recorded.
#[derive(Clone)]
struct Recorded {
    capture: u64,
    step: usize,
    follows: Clock,
    frontier: Vec<RawNode>,
}

#[derive(Default)]
pub(super) struct Captures {
    open: BTreeMap<u64, Open>,
    begun: u64,
    nodes_made: u64,
    events: HashMap<RawEvent, Recorded>,
}

/// Whether a capture's mode decides if the call may be made.
fn might_wait(call: Call) -> bool {
    use Call::*;
    matches!(call, Alloc | Free | QueryEvent | SynchronizeEvent | QueryStream | SynchronizeStream)
        || matches!(
            call,
            OpenLegacy | CloseLegacy | AllocPinned | FreePinned | Register | Unregister
        )
        || matches!(call, CreatePool | DestroyPool | QueryPool | TrimPool)
        || matches!(call, AllocFromPool | FreeToPool | Instantiate | DestroyGraphExec)
}

impl Captures {
    /// Refuses a call that the mode of some capture forbids, and breaks that capture.
    pub fn admit(&mut self, call: Call) -> Outcome<()> {
        if self.open.is_empty() || !might_wait(call) {
            return Ok(());
        }
        let (own_mode, thread) = (THREAD_MODE.get(), std::thread::current().id());
        self.break_where(|open| match (own_mode, open.mode) {
            (CaptureMode::Relaxed, _) | (_, CaptureMode::Relaxed) => false,
            (CaptureMode::Global, CaptureMode::Global) => true,
            _ => open.thread == thread,
        })
    }

    /// For a call that covers the whole device.
    pub fn forbid_device(&mut self, device: usize) -> Outcome<()> {
        self.break_where(|open| open.device == device)
    }

    /// For a call that a captured stream does not allow.
    pub fn forbid_stream(&mut self, stream: u64) -> Outcome<()> {
        self.break_where(|open| open.branch_of(stream).is_some() || open.blocks(stream))
    }

    /// For a query of an event.
    pub fn forbid_event(&mut self, event: RawEvent) -> Outcome<()> {
        let Some(capture) = self.events.get(&event).map(|it| it.capture) else { return Ok(()) };
        self.open.get_mut(&capture).ok_or(ErrorKind::InvalidArgument)?.is_broken = true;
        Err(ErrorKind::CaptureBroken)
    }

    pub fn forget_event(&mut self, event: RawEvent) {
        self.events.remove(&event);
    }

    pub fn status(&self, stream: u64) -> CaptureStatus {
        match self.open.iter().find(|(_, open)| open.branch_of(stream).is_some()) {
            Some((_, open)) if open.is_broken => CaptureStatus::Broken,
            Some((&id, _)) => CaptureStatus::Active(id),
            None if self.open.values().any(|open| open.blocks(stream)) => CaptureStatus::Blocked,
            None => CaptureStatus::Absent,
        }
    }

    pub fn frontier(&self, stream: u64) -> Option<(u64, Vec<RawNode>)> {
        let mut active = self.open.iter().filter(|(_, open)| !open.is_broken);
        active.find_map(|(&id, it)| Some((id, it.branches[it.branch_of(stream)?].frontier.clone())))
    }

    /// Work that the stream gets afterwards is still replayed behind all that it has waited for.
    pub fn clear_frontier(&mut self, stream: u64) -> Outcome<()> {
        let (_, open, index) = self.active(stream)?.ok_or(ErrorKind::InvalidArgument)?;
        open.branches[index].frontier.clear();
        Ok(())
    }

    pub fn dependencies(&self, node: RawNode) -> Outcome<Vec<RawNode>> {
        let found = self.open.values().find_map(|open| open.nodes.get(&node));
        found.cloned().ok_or(ErrorKind::InvalidArgument)
    }

    pub fn begin(
        &mut self,
        (device, stream): (usize, u64),
        is_blocking: bool,
        mode: CaptureMode,
    ) -> Outcome<()> {
        if stream == device as u64 {
            return Err(ErrorKind::DefaultStreamCapture);
        }
        if self.status(stream) != CaptureStatus::Absent {
            return Err(ErrorKind::Capturing);
        }
        let (thread, branches) =
            (std::thread::current().id(), vec![Branch::new(stream, is_blocking)]);
        let recording = Recording::default();
        self.begun += 1;
        self.open.insert(
            self.begun,
            Open {
                device,
                mode,
                thread,
                is_broken: false,
                branches,
                recording,
                nodes: HashMap::new(),
            },
        );
        Ok(())
    }

    pub fn end(&mut self, stream: u64) -> Outcome<Recording> {
        let may_end = |open: &Open| {
            open.branches[0].stream == stream
                && (open.mode == CaptureMode::Relaxed || open.thread == std::thread::current().id())
        };
        let ended = self.open.extract_if(.., |_, open| may_end(open)).next();
        let (_, open) = ended.ok_or(ErrorKind::InvalidArgument)?;
        let is_joined = |(index, branch): (usize, &Branch)| {
            branch.operations == 0 || open.branches[0].follows.covers(branch.end(index))
        };
        match open.is_broken {
            true => Err(ErrorKind::CaptureBroken),
            false if !open.branches.iter().enumerate().all(is_joined) => {
                Err(ErrorKind::CaptureUnjoined)
            }
            false => Ok(Recording { branches: open.branches.len(), ..open.recording }),
        }
    }

    /// Records the operation if the stream is being captured, and says whether it is.
    pub fn record(&mut self, stream: u64, operation: &Operation) -> Outcome<bool> {
        self.nodes_made += 1;
        let node = self.nodes_made;
        let Some((_, open, index)) = self.active(stream)? else { return Ok(false) };
        let branch = &mut open.branches[index];
        open.nodes.insert(node, std::mem::replace(&mut branch.frontier, vec![node]));
        branch.operations += 1;
        branch.follows.include(branch.end(index));
        open.recording.steps.push((index, Step::Perform(operation.clone())));
        Ok(true)
    }

    /// As `record`, for an event.
    pub fn record_event(&mut self, event: RawEvent, stream: u64) -> Outcome<bool> {
        let Some((capture, open, index)) = self.active(stream)? else {
            self.forget_event(event);
            return Ok(false);
        };
        let (step, follows) = (open.recording.steps.len(), open.branches[index].follows.clone());
        let frontier = open.branches[index].frontier.clone();
        open.recording.steps.push((index, Step::Record));
        self.events.insert(event, Recorded { capture, step, follows, frontier });
        Ok(true)
    }

    /// As `record`, for a wait. A stream joins the capture of the event that it waits for.
    pub fn wait(
        &mut self,
        (device, stream): (usize, u64),
        is_blocking: bool,
        event: RawEvent,
        was_recorded: bool,
    ) -> Outcome<bool> {
        let own = self.active(stream)?.map(|(capture, ..)| capture);
        let Some(Recorded { capture, step, follows, frontier }) = self.events.get(&event).cloned()
        else {
            let outcome = if was_recorded { self.forbid_stream(stream) } else { Ok(()) };
            return outcome.map(|()| own.is_some());
        };
        let open = self.open.get_mut(&capture).ok_or(ErrorKind::InvalidArgument)?;
        if own.is_some_and(|own| own != capture) || stream == device as u64 || open.is_broken {
            open.is_broken = true;
            return self.forbid_stream(stream).and(Err(ErrorKind::CaptureBroken));
        }
        let index = open.branch_of(stream).unwrap_or_else(|| {
            open.branches.push(Branch::new(stream, is_blocking));
            open.branches.len() - 1
        });
        let branch = &mut open.branches[index];
        branch.follows.join(&follows);
        branch.frontier.retain(|node| !frontier.contains(node));
        branch.frontier.extend(frontier);
        open.recording.steps.push((index, Step::WaitFor(step)));
        Ok(true)
    }

    /// What the graph of an active capture keeps.
    pub fn kept_by(&mut self, capture: u64) -> Outcome<&mut Vec<Arc<UserObject>>> {
        let open = self.open.get_mut(&capture).filter(|open| !open.is_broken);
        Ok(&mut open.ok_or(ErrorKind::CaptureBroken)?.recording.kept)
    }

    /// The stream's capture and branch, for a call that adds to it.
    fn active(&mut self, stream: u64) -> Outcome<Option<(u64, &mut Open, usize)>> {
        self.break_where(|open| open.blocks(stream))?;
        let branch_in = |(&id, open): (&u64, &'_ Open)| Some((id, open.branch_of(stream)?));
        let Some((id, branch)) = self.open.iter().find_map(branch_in) else { return Ok(None) };
        let open = self.open.get_mut(&id).filter(|open| !open.is_broken);
        Ok(Some((id, open.ok_or(ErrorKind::CaptureBroken)?, branch)))
    }

    fn break_where(&mut self, is_hit: impl Fn(&Open) -> bool) -> Outcome<()> {
        let mut outcome = Ok(());
        for open in self.open.values_mut().filter(|open| is_hit(open)) {
            (open.is_broken, outcome) = (true, Err(ErrorKind::CaptureBroken));
        }
        outcome
    }
}

impl Open {
    fn branch_of(&self, stream: u64) -> Option<usize> {
        self.branches.iter().position(|branch| branch.stream == stream)
    }

    /// Whether `stream` is the default stream, and would have to wait for captured work.
    fn blocks(&self, stream: u64) -> bool {
        stream == self.device as u64 && self.branches.iter().any(|branch| branch.is_blocking)
    }
}

impl Branch {
    fn new(stream: u64, is_blocking: bool) -> Self {
        Self { stream, is_blocking, operations: 0, follows: Clock::default(), frontier: Vec::new() }
    }

    fn end(&self, index: usize) -> Point {
        Point { stream: index as u64, count: self.operations }
    }
}
