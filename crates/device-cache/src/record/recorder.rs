//! The life of a trace file: its thread, and its end at the last drop or at exit.

use std::fs::File;
use std::io::{self, Write};
use std::mem::MaybeUninit;
use std::path::Path;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use gpu_sys::lock::rank;
use gpu_sys::{Device, ProcessMutex};

use super::queue::{Next, Queue};
use super::row::PoolNumber;
use super::writer::Writer;
use crate::error::FileError;
use crate::output;

/// For the exit hook, since statics and interpreters never drop their caches.
static QUEUES: ProcessMutex<rank::Leaf, Vec<Weak<Queue>>> = ProcessMutex::new();

pub(super) struct Recorder {
    pub queue: Arc<Queue>,
    pools: AtomicU32,
}

impl Recorder {
    /// A bad path is an error. A full disk is not, now or later.
    pub fn start(pattern: &Path, device: &Device) -> Result<Self, FileError> {
        use io::ErrorKind::{QuotaExceeded, StorageFull};
        let wanted = output::resolve(pattern, device)?;
        let queue = match output::create_unused(&wanted) {
            Ok((file, path)) => {
                if path != wanted {
                    tracing::warn!(?wanted, ?path, "the file exists, so the trace goes to another");
                }
                let queue = Arc::new(Queue::new(device.origin(), path));
                spawn_writer(queue.clone(), file, Writer::new(device))?;
                close_at_exit(&queue);
                // From here on, even a killed process leaves a header.
                let _ = queue.flush();
                queue
            }
            Err(error) if matches!(error.kind(), StorageFull | QuotaExceeded) => {
                let queue = Queue::new(device.origin(), wanted);
                queue.fail(error.kind().into());
                Arc::new(queue)
            }
            Err(error) => return Err(error),
        };
        Ok(Self { queue, pools: AtomicU32::new(1) })
    }

    pub fn next_pool(&self) -> PoolNumber {
        self.pools.fetch_add(1, Relaxed)
    }
}

impl Drop for Recorder {
    fn drop(&mut self) {
        self.queue.close();
    }
}

/// Only this thread writes, and a forked child does not have it.
fn spawn_writer(queue: Arc<Queue>, mut file: File, mut rows: Writer) -> Result<(), FileError> {
    let path = queue.path.clone();
    let write = move || {
        block_file_size_signal();
        let (mut batch, mut next, mut len) = (Vec::new(), Next::More, 0);
        while next == Next::More {
            next = queue.take(&mut batch);
            batch.drain(..).for_each(|row| rows.add(row));
            if next == Next::End {
                rows.end();
            }
            if let Err(error) = file.write_all(rows.text()) {
                // If this fails too, readers ignore the torn row.
                let _ = cut_torn_row(&file, len, rows.text());
                return queue.fail(error);
            }
            len += rows.text().len() as u64;
            rows.clear();
            queue.confirm(next);
        }
    };
    let spawned = std::thread::Builder::new().name("vramp-record".into()).spawn(write);
    spawned.map(drop).map_err(|error| FileError::new(&path, error))
}

/// Only a part of `text` was written, from `start` on.
fn cut_torn_row(file: &File, start: u64, text: &[u8]) -> io::Result<()> {
    let written = file.metadata()?.len().saturating_sub(start) as usize;
    let last_end = text.iter().take(written).rposition(|&byte| byte == b'\n');
    file.set_len(start + last_end.map_or(0, |at| at as u64 + 1))
}

/// A write beyond `ulimit -f` then fails, where it would kill the process.
fn block_file_size_signal() {
    let mut set = MaybeUninit::uninit();
    // SAFETY: the first call initialises the set, and the mask is this thread's own.
    unsafe {
        libc::sigemptyset(set.as_mut_ptr());
        libc::sigaddset(set.as_mut_ptr(), libc::SIGXFSZ);
        libc::pthread_sigmask(libc::SIG_BLOCK, set.as_ptr(), std::ptr::null_mut());
    }
}

fn close_at_exit(queue: &Arc<Queue>) {
    static HAS_HOOK: AtomicBool = AtomicBool::new(false);
    if !HAS_HOOK.swap(true, Relaxed) {
        // SAFETY: the hook does not unwind, and waits only for a bounded time.
        unsafe { libc::atexit(close_all) };
    }
    let mut queues = QUEUES.lock();
    queues.retain(|queue| queue.strong_count() > 0);
    queues.push(Arc::downgrade(queue));
}

extern "C" fn close_all() {
    let queues = QUEUES.lock().clone();
    queues.iter().filter_map(Weak::upgrade).for_each(|queue| queue.close());
}
