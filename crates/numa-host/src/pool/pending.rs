//! Dropped buffers that copies or graphs may still use.

use std::sync::Arc;

use gpu_sys::sync::{Deadline, Pending, Scope, SyncPoint, Timeline, warn_if_long};

use super::shelf::SLOTS;
use super::{MissGuard, Piece, Pool, State};
use crate::Result;
use crate::order::Usage;

/// Beyond this many bytes behind unnamed streams, `wait_if_crowded` waits.
const MAX_UNNAMED_BYTES: u64 = 1 << 30;

impl State {
    /// Files a dropped buffer by what `Usage::outstanding` has said of it.
    fn defer_free(&mut self, piece: Piece, until: Vec<SyncPoint>, in_graph: Option<Arc<Usage>>) {
        let size = piece.size();
        match (piece, in_graph) {
            (piece, Some(usage)) => self.in_graphs.push((piece, usage)),
            (piece, None) if !until.is_empty() => self.pending.push(piece, size as u64, until),
            (piece, None) => return self.put(piece),
        }
        self.counts.pending_bytes += size;
    }
}

impl Pool {
    /// Takes back a buffer's memory, which is reused once the work in `usage` has finished.
    pub fn take_back(&self, piece: Piece, usage: Option<&Arc<Usage>>) {
        let (until, is_in_graph) = usage.map(|it| it.outstanding()).unwrap_or_default();
        let mut state = self.state();
        state.end_loan(piece.size());
        match piece {
            Piece::Block(block) if until.is_empty() && !is_in_graph => {
                state.shelve(&self.shelf, block);
            }
            piece => state.defer_free(piece, until, usage.filter(|_| is_in_graph).cloned()),
        }
    }

    /// Returns shelved blocks, and those whose copies have finished, to the heap. Never waits.
    pub(super) fn collect(&self, _missing: &MissGuard<'_>) {
        let in_graphs = std::mem::take(&mut self.state().in_graphs);
        for (piece, usage) in in_graphs {
            let (until, is_in_graph) = usage.outstanding();
            let mut state = self.state();
            state.counts.pending_bytes -= piece.size();
            state.defer_free(piece, until, is_in_graph.then(|| usage.clone()));
        }
        let awaited = self.state().pending.awaited().to_vec();
        for point in &awaited {
            // After a failure its buffers stay pending.
            let _ = point.is_done();
        }
        let mut state = self.state();
        for Pending { value, .. } in state.pending.take_passed(Timeline::finished) {
            state.counts.pending_bytes -= value.size();
            state.put(value);
        }
        for index in 0..SLOTS {
            state.evict(&self.shelf, index);
        }
    }

    /// Lets graphs that have ended drop their references. That runs other code's drops, so no lock
    /// is held.
    pub(super) fn poll_graphs(&self) {
        let mut devices = Vec::new();
        let usages = self.usages_in_graphs(&self.lock_for_miss());
        for device in usages.iter().flat_map(|usage| usage.graph_devices()) {
            if !devices.contains(&device) {
                device.poll_deferred();
                devices.push(device);
            }
        }
    }

    /// The work behind each dropped buffer, oldest first. One that only a graph keeps has nothing to
    /// wait for, and is left out.
    pub(super) fn pending_work(&self) -> Vec<Vec<SyncPoint>> {
        let missing = self.lock_for_miss();
        let mut work: Vec<_> =
            self.state().pending.iter().map(|it| (it.serial, it.until.clone())).collect();
        work.sort_unstable_by_key(|&(serial, _)| serial);
        let in_graphs = self.usages_in_graphs(&missing).into_iter().filter_map(|usage| {
            let (until, is_in_graph) = usage.outstanding();
            (!until.is_empty() || !is_in_graph).then_some(until)
        });
        work.into_iter().map(|(_, until)| until).chain(in_graphs).collect()
    }

    /// Waits for the pending work of unnamed streams, which may take a wait for the whole device.
    /// Says whether any of it has finished meanwhile.
    pub(super) fn wait_for_unnamed(&self, deadline: Deadline) -> Result<bool> {
        let mut points = self.pending_work().concat();
        points.retain(|point| is_unnamed(point) && !point.is_known_done());
        let Some(first) = points.first() else { return Ok(false) };
        warn_if_long(first.timeline.device().ordinal(), || {
            let mut unfinished = points.iter().filter(|point| !point.is_known_done());
            unfinished.try_for_each(|it| it.timeline.wait(it.stamp, deadline.left()).map(drop))
        })?;
        Ok(points.iter().any(SyncPoint::is_known_done))
    }

    pub fn wait_if_crowded(&self) -> Result<()> {
        if self.state().pending.bytes() <= MAX_UNNAMED_BYTES {
            return Ok(());
        }
        self.collect(&self.lock_for_miss());
        let bytes_of = |it: &Pending<Piece>| it.until.iter().any(is_unnamed).then_some(it.bytes);
        let bytes: u64 = self.state().pending.iter().filter_map(bytes_of).sum();
        if bytes > MAX_UNNAMED_BYTES {
            self.wait_for_unnamed(Deadline::after(self.config.max_wait))?;
            self.collect(&self.lock_for_miss());
        }
        Ok(())
    }

    /// Without the guard, `collect` on another thread might have taken the list.
    fn usages_in_graphs(&self, _missing: &MissGuard<'_>) -> Vec<Arc<Usage>> {
        self.state().in_graphs.iter().map(|(_, usage)| usage.clone()).collect()
    }
}

fn is_unnamed(point: &SyncPoint) -> bool {
    point.timeline.scope() == Scope::UnnamedStream
}
