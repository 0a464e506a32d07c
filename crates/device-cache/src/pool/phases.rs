//! Telling streams that run in phases, one after another, from streams that run side by side.
//!
//! A stream whose phase begins should get all idle memory: it then lays out its blocks as a lone
//! stream would, tightly and the same way each time. Streams that run side by side would only keep
//! emptying each other, so they take one range at a time, which soon leaves each what it needs.

use std::thread::ThreadId;

use gpu_sys::StreamId;

/// A phase is at least this many allocations.
const SHORTEST_PHASE: u64 = 32;
/// After a sign of streams side by side, it takes this many allocations to assume phases again.
const DISTRUST: u64 = 4096;

#[derive(Default)]
pub(super) struct PhaseDetector {
    /// Who last took memory from another stream, and when.
    last: Option<(StreamId, ThreadId, u64)>,
    distrust_until: u64,
}

impl PhaseDetector {
    /// Whether `stream` should take all idle memory. `now` counts the pool's allocations.
    pub fn is_phase_of(&mut self, stream: StreamId, now: u64) -> bool {
        if let Some((last_stream, thread, then)) = self.last
            && last_stream != stream
            && (thread != std::thread::current().id() || now < then + SHORTEST_PHASE)
        {
            self.distrust_until = now + DISTRUST;
        }
        now >= self.distrust_until
    }

    pub fn note_taking(&mut self, stream: StreamId, now: u64) {
        self.last = Some((stream, std::thread::current().id(), now));
    }
}
