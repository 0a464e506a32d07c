//! The host's access to a buffer that streams and graphs also use.

use std::time::{Duration, Instant};

use gpu_sys::sync::Access;

use super::graph::GraphUse;
use super::{BorrowKind, Usage, wait_by_event};
use crate::{ErrorKind, Result};

/// The driver reports a graph's end from a thread of its own, a moment after its destruction.
const GRAPH_END_DELAY: Duration = Duration::from_millis(50);

impl Usage {
    /// Refuses conflicting launches until `close_on_host`, and waits for conflicting work.
    pub fn open_on_host(&self, access: Access) -> Result<()> {
        self.wait_for_graphs(|graph| graph.is_foreign && graph.access.conflicts_with(access))?;
        let mut state = self.state();
        // The borrow rules allow no conflicting guard, so any that is counted was forgotten.
        state.host.retain(|guard| !guard.conflicts_with(access));
        state.host.push(access);
        drop(state);
        drop(self.between_launches(access));
        self.wait(access).inspect_err(|_| self.close_on_host())
    }

    /// Waits for all work, unless a graph may make more.
    pub fn wait_until_over(&self) -> Result<()> {
        self.wait(Access::Write)?;
        self.wait_for_graphs(|_| true)?;
        self.wait(Access::Write)
    }

    fn wait(&self, access: Access) -> Result<()> {
        let points = self.conflicts(access, BorrowKind::of(access));
        points.iter().try_for_each(|point| wait_by_event(point, Duration::MAX).map(drop))
    }

    /// An error if some graph that `is_in_the_way` is still alive.
    fn wait_for_graphs(&self, is_in_the_way: impl Fn(&GraphUse) -> bool) -> Result<()> {
        let find =
            || self.state().graphs.iter().find(|it| is_in_the_way(it)).map(|it| it.device.clone());
        let mut first_seen = None;
        while let Some(device) = find() {
            let waited = first_seen.get_or_insert_with(Instant::now).elapsed();
            device.poll_deferred();
            if waited > GRAPH_END_DELAY && find().is_some() {
                return Err(ErrorKind::HeldByGraph.into());
            }
            std::thread::sleep(waited / 8);
        }
        Ok(())
    }

    /// The open guards are one writer or only readers, so it does not matter which is counted off.
    pub fn close_on_host(&self) {
        self.state().host.pop();
    }
}
