//! Reusing a block within the capture that made it, although other streams were recorded for it.
//!
//! No event of a capture ever finishes, so such a block would stay pending until the capture ends, and
//! the graph would hold every one of them. But the graph's own edges show when its stream has come to
//! follow all those others, and from then on it can be reused as any freed block is.

use std::collections::HashMap;
use std::sync::{Arc, Weak};
use std::thread::ThreadId;

use gpu_sys::lock::{Mutex, rank};
use gpu_sys::sync::Timeline;
use gpu_sys::{Ancestors, CaptureId, DevicePtr, Frontier, Result, Stream, StreamId};

#[derive(Default)]
pub(super) struct CapturedFrees(Mutex<rank::CapturedFrees, HashMap<CaptureId, OfCapture>>);

#[derive(Default)]
struct OfCapture {
    /// The stream of each block that it has allocated.
    owners: HashMap<DevicePtr, StreamId>,
    /// The frees since each thread's last allocation.
    new: Vec<NewFree>,
    by_owner: HashMap<StreamId, OfStream>,
}

struct NewFree {
    serial: u64,
    owner: StreamId,
    users: Vec<Weak<Timeline>>,
    thread: ThreadId,
}

#[derive(Default)]
struct OfStream {
    follows: Ancestors,
    /// The serial of each pending free, with the ends of its users' work.
    waiting: Vec<(u64, Vec<Frontier>)>,
}

impl CapturedFrees {
    pub fn note_alloc(&self, capture: CaptureId, ptr: DevicePtr, owner: StreamId) {
        self.0.lock().entry(capture).or_default().owners.insert(ptr, owner);
    }

    /// Notes the pending free with this serial. It asks the driver nothing, since another thread may be
    /// ending the capture. A block from before the capture may have eager work, and so is left out.
    pub fn note_free(&self, ptr: DevicePtr, serial: u64, users: &[Arc<Timeline>]) {
        for capture in self.0.lock().values_mut() {
            if let Some(owner) = capture.owners.remove(&ptr) {
                let (users, thread) =
                    (users.iter().map(Arc::downgrade), std::thread::current().id());
                capture.new.push(NewFree { serial, owner, users: users.collect(), thread });
            }
        }
    }

    /// The serials of the pending frees that `stream`, which is `owner`, may now reuse.
    ///
    /// # Safety
    /// It must be allocating in `capture`, which therefore does not end. No other thread may give work
    /// to a stream that was recorded for a block which this thread has freed.
    pub unsafe fn take_ordered(
        &self,
        capture: CaptureId,
        (stream, owner): (&Stream, StreamId),
    ) -> Result<Vec<u64>> {
        let (mut all, here) = (self.0.lock(), std::thread::current().id());
        let Some(OfCapture { new, by_owner, .. }) = all.get_mut(&capture) else {
            return Ok(Vec::new());
        };
        for free in new.extract_if(.., |free| free.thread == here) {
            // A user may have had more work since the free, which only delays the reuse.
            let end_of = |user: &Weak<Timeline>| {
                // SAFETY: passed on to the caller.
                let frontier = unsafe { user.upgrade()?.stream()?.frontier() };
                frontier.ok()?.filter(|it| it.capture() == capture)
            };
            // With a user outside the capture, the block stays pending in the usual way.
            if let Some(ends) = free.users.iter().map(end_of).collect() {
                by_owner.entry(free.owner).or_default().waiting.push((free.serial, ends));
            }
        }
        let own = by_owner.get_mut(&owner).filter(|it| !it.waiting.is_empty());
        let Some(OfStream { follows, waiting }) = own else { return Ok(Vec::new()) };
        // SAFETY: the caller is giving this stream its next work.
        unsafe { follows.update(stream) }?;
        let ordered =
            waiting.extract_if(.., |(_, ends)| ends.iter().all(|end| follows.include(end)));
        Ok(ordered.map(|(serial, _)| serial).collect())
    }

    /// Forgets all captures. Their remaining frees stay pending in the usual way.
    pub fn clear(&self) {
        self.0.lock().clear();
    }
}
