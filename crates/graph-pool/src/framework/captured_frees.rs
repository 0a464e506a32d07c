//! Reusing a block within the capture that made it, although other streams were recorded for it.
//!
//! No event of a capture ever finishes, so such a block would stay pending until the capture ends, and
//! the graph would hold every one of them. Instead each allocation looks at the streams' *frontiers*,
//! their last nodes. Once the block's own stream has had another's frontier in its own, it follows
//! all that stream's earlier work.
//!
//! A wait shows in a frontier only until the stream's next kernel, so one that no allocation comes
//! after is missed, and the block waits for a later one. The graph's edges would show every wait, but
//! they must not be read while another thread adds to the graph, and so are read only on request.

use std::collections::{HashMap, VecDeque};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use gpu_sys::lock::{Mutex, rank};
use gpu_sys::sync::Timeline;
use gpu_sys::{Ancestors, CaptureId, DevicePtr, Frontier, FrontierProbe, Result, Stream, StreamId};

/// How many of a recorded stream's latest frontiers are kept. It bounds the work of an allocation.
const MAX_FRONTIERS: usize = 256;

#[derive(Default)]
pub(super) struct CapturedFrees {
    captures: Mutex<rank::CapturedFrees, HashMap<CaptureId, OfCapture>>,
    pub reads_edges: AtomicBool,
}

/// Counts the allocations that have looked at a capture's frontiers.
type Round = u64;

#[derive(Default)]
struct OfCapture {
    /// The stream of each block that it has allocated.
    owner_of: HashMap<DevicePtr, StreamId>,
    /// Made at the first allocation after a pending free.
    probe: Option<FrontierProbe>,
    round: Round,
    users: Vec<User>,
    owners: HashMap<StreamId, Owner>,
}

/// A stream that was recorded for a freed block.
struct User {
    timeline: Weak<Timeline>,
    /// Oldest first, each with the last round that saw it.
    frontiers: VecDeque<(Round, Frontier)>,
}

/// A stream that allocates.
#[derive(Default)]
struct Owner {
    ancestors: Ancestors,
    /// For each user, the last round whose frontier of that user it is known to follow.
    followed: Vec<Round>,
    waiting: Vec<PendingFree>,
}

struct PendingFree {
    serial: u64,
    /// The first round after the free.
    round: Round,
    /// Indices into the capture's users.
    users: Vec<usize>,
}

impl CapturedFrees {
    pub fn note_alloc(&self, capture: CaptureId, ptr: DevicePtr, owner: StreamId) {
        self.captures.lock().entry(capture).or_default().owner_of.insert(ptr, owner);
    }

    /// Notes the pending free with this serial. It asks the driver nothing, since another thread may be
    /// ending the capture. A block from before the capture may have eager work, and so is left out.
    pub fn note_free(&self, ptr: DevicePtr, serial: u64, users: &[Arc<Timeline>]) {
        for capture in self.captures.lock().values_mut() {
            if let Some(owner) = capture.owner_of.remove(&ptr) {
                let users = users.iter().map(|user| capture.index_of(user)).collect();
                let free = PendingFree { serial, round: capture.round + 1, users };
                capture.owners.entry(owner).or_default().waiting.push(free);
            }
        }
    }

    /// The serials of the pending frees that `stream`, which is `owner`, may now reuse.
    ///
    /// # Safety
    /// It must be allocating in `capture`, which therefore does not end. If edges are read, no other
    /// thread may give the capture work meanwhile.
    pub unsafe fn take_ordered(
        &self,
        capture: CaptureId,
        (stream, owner): (&Stream, StreamId),
    ) -> Result<Vec<u64>> {
        let mut captures = self.captures.lock();
        let with_frees = captures.get_mut(&capture).filter(|it| !it.users.is_empty());
        let Some(OfCapture { probe, round, users, owners, .. }) = with_frees else {
            return Ok(Vec::new());
        };
        let probe = match probe {
            Some(probe) => probe,
            None => probe.insert(FrontierProbe::new(stream.device(), capture)?),
        };
        // SAFETY: passed on to the caller.
        let mut read = |stream: &Stream| unsafe { probe.read(stream) };
        *round += 1;
        for user in users.iter_mut() {
            let stream = user.timeline.upgrade().and_then(|it| it.stream());
            if let Some(frontier) = stream.as_ref().map(&mut read).transpose()?.flatten() {
                user.note(*round, frontier);
            }
        }
        owners.values_mut().for_each(|owner| owner.leave_out_eager_uses(users, *round));
        let owner = owners.entry(owner).or_default();
        match read(stream)? {
            // SAFETY: passed on to the caller.
            Some(frontier) if self.reads_edges.load(Relaxed) => unsafe {
                owner.ancestors.add_with_edges(stream.device(), &frontier)?
            },
            Some(frontier) => owner.ancestors.add(&frontier),
            None => {}
        }
        Ok(owner.take_ordered(users))
    }

    /// Forgets all captures. Their remaining frees stay pending in the usual way.
    pub fn clear(&self) {
        let ended = std::mem::take(&mut *self.captures.lock());
        drop(ended);
    }
}

impl OfCapture {
    fn index_of(&mut self, user: &Arc<Timeline>) -> usize {
        let timeline = Arc::downgrade(user);
        self.users.iter().position(|it| it.timeline.ptr_eq(&timeline)).unwrap_or_else(|| {
            self.users.push(User { timeline, frontiers: VecDeque::new() });
            self.users.len() - 1
        })
    }
}

impl User {
    fn note(&mut self, round: Round, frontier: Frontier) {
        self.frontiers.pop_back_if(|(_, last)| *last == frontier);
        if self.frontiers.len() == MAX_FRONTIERS {
            self.frontiers.pop_front();
        }
        self.frontiers.push_back((round, frontier));
    }
}

impl Owner {
    /// A new free with a user outside the capture stays pending in the usual way.
    fn leave_out_eager_uses(&mut self, users: &[User], round: Round) {
        let is_outside = |&it: &usize| users[it].frontiers.back().is_none_or(|it| it.0 < round);
        let first_new = self.waiting.partition_point(|free| free.round < round);
        self.waiting.extract_if(first_new.., |it| it.users.iter().any(is_outside)).for_each(drop);
    }

    fn take_ordered(&mut self, users: &[User]) -> Vec<u64> {
        self.followed.resize(users.len(), 0);
        let mut has_gained = false;
        for (followed, user) in self.followed.iter_mut().zip(users) {
            let mut newer = user.frontiers.iter().rev().take_while(|(round, _)| round > followed);
            if let Some(&(round, _)) = newer.find(|(_, it)| self.ancestors.include(it)) {
                (*followed, has_gained) = (round, true);
            }
        }
        if !has_gained {
            return Vec::new();
        }
        let is_ordered =
            |free: &mut PendingFree| free.users.iter().all(|&it| self.followed[it] >= free.round);
        self.waiting.extract_if(.., is_ordered).map(|free| free.serial).collect()
    }
}
