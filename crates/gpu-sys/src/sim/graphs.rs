//! Graphs, and replaying them at their recorded addresses.

use std::collections::HashMap;
use std::sync::Arc;

use super::handles::Handles;
use super::machine::Machine;
use super::memory::Outcome;
use super::operation::Operation;
use super::queues::{Mark, Work};
use crate::backend::{RawExec, RawGraph, UserObject};

pub(super) enum Step {
    Perform(Operation),
    Record,
    /// Waits for the `Record` with this index.
    WaitFor(usize),
}

#[derive(Default)]
pub(super) struct Recording {
    /// How many streams took part. The first is the origin.
    pub branches: usize,
    /// In the order of the calls, each with its branch.
    pub steps: Vec<(usize, Step)>,
    pub kept: Vec<Arc<UserObject>>,
}

pub(super) struct Exec {
    recording: Arc<Recording>,
    /// The queues that run all branches but the first, so that branches can race as on a GPU.
    branches: Vec<u64>,
    last_launch: Mark,
}

pub(super) struct Graphs {
    pub graphs: Handles<Arc<Recording>>,
    pub execs: Handles<Exec>,
}

impl Graphs {
    pub fn new() -> Self {
        Self { graphs: Handles::new(), execs: Handles::new() }
    }
}

impl Machine {
    pub fn instantiate(&mut self, device: usize, graph: RawGraph) -> Outcome<RawExec> {
        let found = self.graphs.graphs.live.get(&graph).cloned();
        let recording = self.alive(found)?;
        let branches = (1..recording.branches).map(|_| self.queues.add_queue(device)).collect();
        Ok(self.graphs.execs.insert(Exec { recording, branches, last_launch: Mark::default() }))
    }

    pub fn destroy_exec(&mut self, exec: RawExec) -> Option<()> {
        let exec = self.graphs.execs.remove(exec)?;
        exec.branches.into_iter().try_for_each(|branch| self.queues.retire(branch))
    }

    pub fn launch(&mut self, (device, stream): (usize, u64), raw: RawExec) -> Outcome<()> {
        self.captures.forbid_stream(stream)?;
        let found = self.graphs.execs.live.get(&raw).map(|exec| {
            self.queues.push_wait(stream, &exec.last_launch);
            (exec.recording.clone(), [&[stream], &exec.branches[..]].concat())
        });
        let (recording, queues) = self.alive(found)?;
        let mut records = HashMap::new();
        for (index, (branch, step)) in recording.steps.iter().enumerate() {
            let queue = queues[*branch];
            match step {
                // A GPU would fault only later, so a bad access is a hazard and no error.
                Step::Perform(operation) => drop(self.perform((device, queue), operation)),
                Step::Record => drop(records.insert(index, self.queues.end_of(queue))),
                Step::WaitFor(record) => self.queues.push_wait(queue, &records[record]),
            }
        }
        self.queues.push(stream, Work::Keep { _graph: recording });
        let end = self.queues.end_of(stream);
        self.graphs.execs.live.entry(raw).and_modify(|exec| exec.last_launch = end);
        Ok(())
    }
}
