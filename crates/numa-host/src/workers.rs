//! Sharing one job among short-lived threads.

use std::num::NonZero;
use std::thread;

use crate::IdSet;
use crate::kernel::{Kernel, Linux, run_on};

/// How many threads can run at once on `cpus`, or anywhere if that is empty.
pub(crate) fn capacity(cpus: &IdSet) -> usize {
    let allowed = thread::available_parallelism().map_or(1, NonZero::get);
    if cpus.is_empty() { allowed } else { allowed.min(cpus.len()) }
}

/// Runs `work` on up to `threads` new threads, which stay on `cpus` unless that is empty. If none
/// is asked for or none can be started, it runs on the caller's. Each run must take its tasks from
/// a shared queue until that is empty.
pub(crate) fn run<T: Send>(threads: usize, cpus: &IdSet, work: impl Fn() -> T + Sync) -> Vec<T> {
    let placed_work = || {
        // It starts with the caller's CPUs, which may have become fewer since `cpus` were chosen.
        let cpus = cpus.intersection(&Linux.allowed_cpus().unwrap_or_default());
        if !cpus.is_empty() {
            run_on(&cpus);
        }
        work()
    };
    thread::scope(|scope| {
        let start = |_| {
            thread::Builder::new().name("numa-host".into()).spawn_scoped(scope, placed_work).ok()
        };
        let started: Vec<_> = (0..threads).map_while(start).collect();
        if started.is_empty() {
            return vec![work()];
        }
        let outcomes = started.into_iter().map(|thread| thread.join());
        outcomes
            .map(|outcome| outcome.unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
            .collect()
    })
}
