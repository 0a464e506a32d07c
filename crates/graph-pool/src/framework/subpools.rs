//! The subpools of one pool, and what becomes of those whose streams may have been destroyed.
//!
//! Nothing reports that an unregistered stream has been destroyed. That shows only when a new stream
//! gets its handle, and many handles are never given out again. So once a pool has seen one such
//! stream go, each new one makes it *set aside* the subpools of all its other unregistered streams.
//! A trim or a shortage may release the idle memory of those, and new streams may take them over. A
//! stream that is alive after all gets its subpool back with its next request.

use std::sync::Arc;

use gpu_sys::sync::{SyncPoint, Timeline};
use gpu_sys::{CaptureId, StreamId};

use super::subpool::{Owner, Subpool};

#[derive(Default)]
pub(super) struct Subpools {
    serving: Vec<Subpool>,
    set_aside: Vec<SetAside>,
    has_seen_destroyed_stream: bool,
    /// The highest id of an unregistered stream so far. Those ids rise in the order of first use.
    newest_stream: Option<StreamId>,
}

struct SetAside {
    subpool: Subpool,
    /// The end of all work on its memory. `None` until it is seen to have no live block.
    end: Option<SyncPoint>,
}

impl Subpools {
    pub fn all(&self) -> impl Iterator<Item = &Subpool> {
        self.serving.iter().chain(self.those_set_aside())
    }

    pub fn those_set_aside(&self) -> impl Iterator<Item = &Subpool> {
        self.set_aside.iter().map(|it| &it.subpool)
    }

    /// Those that a new stream could take over, but for work that may still run on them.
    pub fn pending(&self) -> impl Iterator<Item = &Subpool> {
        let is_pending = |it: &&SetAside| it.end_if_vacant().is_some_and(|it| !it.is_known_done());
        self.set_aside.iter().filter(is_pending).map(|it| &it.subpool)
    }

    pub fn add(&mut self, subpool: Subpool) -> Subpool {
        subpool.begin_reservation();
        self.serving.push(subpool.clone());
        subpool
    }

    /// The stream's own or, in a capture, one that a destroyed stream with its handle has left.
    pub fn find(&mut self, owner: &Owner, capture: Option<CaptureId>) -> Option<Subpool> {
        if let Some(own) = self.serving.iter().find(|it| it.owner.is(owner)) {
            return Some(own.clone());
        }
        if let Some(index) = self.set_aside.iter().position(|it| it.subpool.owner.is(owner)) {
            let own = self.set_aside.remove(index).subpool;
            return Some(self.add(own));
        }
        let capture = capture?;
        let is_left =
            |it: &&mut Subpool| it.owner.has_lost_handle_to(owner) && it.is_free_for(capture);
        let left = self.serving.iter_mut().find(is_left)?;
        left.owner = owner.clone();
        Some(left.clone())
    }

    /// Gives `owner` the largest subpool that has no live block, and no work that may still run.
    pub fn take_over(&mut self, owner: &Owner) -> Option<Subpool> {
        let ready = self.set_aside.iter().enumerate().filter(|(_, it)| {
            it.end_if_vacant().is_some_and(SyncPoint::is_known_done)
                && it.subpool.owner.kind == owner.kind
        });
        let (index, _) = ready.max_by_key(|(_, it)| it.subpool.idle_bytes())?;
        let mut subpool = self.set_aside.remove(index).subpool;
        subpool.owner = owner.clone();
        Some(self.add(subpool))
    }

    /// Notes an unregistered stream that has no subpool, and says whether it is new. An older one may
    /// have lost its subpool to another stream, and the two must not take it from each other for ever.
    pub fn note_arrival(&mut self, owner: &Owner) -> bool {
        let is_new = owner.id() > self.newest_stream;
        self.newest_stream = self.newest_stream.max(owner.id());
        is_new
    }

    /// Follows the arrival of a new unregistered stream.
    pub fn set_aside_others(&mut self, all_streams: &Arc<Timeline>, may_release: bool) {
        self.has_seen_destroyed_stream |= self.serving.iter().any(|it| it.owner.is_destroyed());
        let is_chosen = |it: &mut Subpool| {
            self.has_seen_destroyed_stream
                && it.owner.is_unregistered()
                // In this order, since a request that is under way may yet give a graph its block.
                && !it.is_held_elsewhere()
                && !it.is_named_by_graph()
        };
        for subpool in self.serving.extract_if(.., is_chosen) {
            if may_release {
                subpool.end_reservation(SyncPoint::now(all_streams));
            }
            self.set_aside.push(SetAside { subpool, end: None });
        }
        for SetAside { subpool, end } in self.set_aside.iter_mut().filter(|it| it.end.is_none()) {
            let is_vacant = !subpool.is_held_elsewhere() && !subpool.has_live_blocks();
            // Read only now, since another thread may just have used and freed the last block.
            *end = is_vacant.then(|| SyncPoint::now(all_streams));
        }
    }

    /// Notes that a capture is open. Its graph may name any live block, whose memory must then stay.
    pub fn note_capture(&mut self) {
        let with_blocks = self.set_aside.extract_if(.., |it| it.subpool.has_live_blocks());
        for SetAside { subpool, .. } in Vec::from_iter(with_blocks) {
            self.add(subpool);
        }
        self.serving.iter().for_each(Subpool::note_capture);
    }

    /// Removes those that were set aside and have no memory left, for the caller to drop.
    pub fn take_emptied(&mut self) -> impl Iterator<Item = Subpool> {
        let is_emptied = |it: &mut SetAside| {
            !it.subpool.is_held_elsewhere() && it.subpool.memory.stats().driver_allocations == 0
        };
        self.set_aside.extract_if(.., is_emptied).map(|it| it.subpool)
    }
}

impl SetAside {
    /// A saved layout could bring blocks back to life in it, so it is not vacant while one holds it.
    fn end_if_vacant(&self) -> Option<&SyncPoint> {
        self.end.as_ref().filter(|_| !self.subpool.is_held_elsewhere())
    }
}
