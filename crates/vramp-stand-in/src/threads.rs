//! Telling the threads' default streams apart, which all have one handle.

use std::cell::Cell;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Mutex, PoisonError};

use crate::driver::{self, Handle, LEGACY_STREAM, PER_THREAD_STREAM};
use crate::process::{self, StreamKey};

/// Numbers a thread that has used its default stream, and forgets that stream when the thread ends.
struct Thread(Cell<usize>);

thread_local!(static THREAD: Thread = const { Thread(Cell::new(0)) });

/// The numbers of threads that have ended, and whose streams are not yet forgotten.
static ENDED: Mutex<Vec<usize>> = Mutex::new(Vec::new());

/// What a stream's handle means on this thread. A default stream means nothing without a current context.
#[inline(always)]
pub fn key_of(handle: Handle) -> Option<StreamKey> {
    Some(match handle {
        LEGACY_STREAM => StreamKey::Legacy { context: driver::current_context()? },
        PER_THREAD_STREAM => {
            let (context, thread) = (driver::current_context()?, THREAD.try_with(Thread::number));
            // A thread that is ending has no number any more, and no stream that we serve.
            StreamKey::OfThread { context, thread: thread.unwrap_or(0) }
        }
        _ => StreamKey::Created(handle),
    })
}

/// Does nothing if the lock is held. A thread must be able to end while another waits for the GPU in a
/// free, and a signal handler may call `exit` on that very thread.
pub fn forget_ended() {
    let has_any = ENDED.lock().is_ok_and(|ended| !ended.is_empty());
    let Some(mut process) = has_any.then(process::try_write).flatten() else { return };
    let ended = std::mem::take(&mut *ENDED.lock().unwrap_or_else(PoisonError::into_inner));
    let has_ended = |key: &StreamKey| matches!(key, StreamKey::OfThread { thread, .. } if ended.contains(thread));
    process.streams.retain(|key, _| !has_ended(key));
    process.end_captures(has_ended);
}

impl Thread {
    fn number(&self) -> usize {
        static NEXT: AtomicUsize = AtomicUsize::new(1);
        if self.0.get() == 0 {
            self.0.set(NEXT.fetch_add(1, Relaxed));
        }
        self.0.get()
    }
}

impl Drop for Thread {
    fn drop(&mut self) {
        if !process::is_forked() {
            ENDED.lock().unwrap_or_else(PoisonError::into_inner).push(self.0.get());
            forget_ended();
        }
    }
}
