//! Keeping calls on streams and events apart from a capture's beginning and end.
//!
//! Driver 580 crashes if one thread ends a capture during another's call on any of its streams or
//! events. Of such calls, only `cuStreamIsCapturing` and `cuStreamGetCtx` are known to be safe.

use std::time::{Duration, Instant};

use crate::RawStream;
use crate::lock::{Mutex, rank};

/// For how long new calls are kept out at a time. One in progress may be waiting for the GPU.
const MAX_EXCLUSION: Duration = Duration::from_millis(1);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Subject {
    /// An event, which may be captured, or a question about a stream.
    Unknown,
    /// Work on this stream alone, or a wait for it, which may take any time.
    Stream(RawStream),
}

/// One device's calls that are in the driver.
#[derive(Debug, Default)]
pub(super) struct InProgress {
    /// Held to keep new calls out.
    entry: Mutex<rank::CallEntry, ()>,
    calls: Mutex<rank::CallsInProgress, Vec<Subject>>,
}

impl InProgress {
    /// `call` must not panic, or use this device again.
    pub fn during<T>(&self, subject: Subject, call: impl FnOnce() -> T) -> T {
        let entry = self.entry.lock();
        self.calls.lock().push(subject);
        drop(entry);
        let result = call();
        let mut calls = self.calls.lock();
        let index = calls.iter().position(|&it| it == subject).expect("it was added above");
        calls.swap_remove(index);
        result
    }

    /// Runs `change` beside no call but those on streams that are not `affected`.
    pub fn exclusively<T>(
        &self,
        affected: impl Fn(RawStream) -> bool,
        change: impl FnOnce() -> T,
    ) -> T {
        let is_in_the_way = |subject: &Subject| match *subject {
            Subject::Unknown => true,
            Subject::Stream(stream) => affected(stream),
        };
        loop {
            let (entry, start) = (self.entry.lock(), Instant::now());
            while start.elapsed() < MAX_EXCLUSION {
                // The lock keeps each call from returning, and so its stream alive.
                if !self.calls.lock().iter().any(is_in_the_way) {
                    return change();
                }
                std::thread::yield_now();
            }
            drop(entry);
            std::thread::sleep(MAX_EXCLUSION);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
    use std::sync::mpsc::channel;

    use super::*;

    const CAPTURED: RawStream = RawStream::PER_THREAD_DEFAULT;

    #[test]
    fn a_change_waits_for_the_calls_that_it_affects_and_lets_others_pass_meanwhile() {
        for subject in [Subject::Unknown, Subject::Stream(CAPTURED)] {
            let (calls, has_changed) = (InProgress::default(), AtomicBool::new(false));
            let change =
                || calls.exclusively(|it| it == CAPTURED, || has_changed.store(true, SeqCst));
            std::thread::scope(|scope| {
                let saw_change = calls.during(subject, || {
                    scope.spawn(change);
                    std::thread::sleep(20 * MAX_EXCLUSION);
                    let other = || calls.during(Subject::Unknown, || has_changed.load(SeqCst));
                    scope.spawn(other).join().unwrap()
                });
                assert!(!saw_change, "{subject:?}");
            });
            assert!(has_changed.into_inner());
        }
    }

    #[test]
    fn a_change_passes_a_wait_for_another_stream_and_keeps_new_calls_out() {
        let (calls, (sender, receiver)) = (InProgress::default(), channel());
        let outcome = std::thread::scope(|scope| {
            calls.during(Subject::Stream(RawStream::DEFAULT), || {
                let change = || {
                    scope.spawn(|| calls.during(Subject::Unknown, || sender.send(())));
                    receiver.recv_timeout(20 * MAX_EXCLUSION)
                };
                calls.exclusively(|it| it == CAPTURED, change)
            })
        });
        assert!(outcome.is_err() && receiver.try_recv().is_ok());
    }
}
