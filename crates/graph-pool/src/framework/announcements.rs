//! The graph captures that a framework has announced.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread::ThreadId;

use gpu_sys::lock::{Mutex, rank};
use gpu_sys::{CaptureNotice, Device, RawStream, Stream};

use super::{Error, Result};

#[derive(Default)]
pub(super) struct Announcements {
    all: Mutex<rank::Announcements, Vec<Announcement>>,
    /// It spares each miss the lock while there is none.
    has_any: AtomicBool,
}

struct Announcement {
    origin: Stream,
    thread: ThreadId,
    /// Only then is it sure to be alive after a failed capture, and can be asked about.
    is_registered: bool,
    /// `None` while it is [suspended](Announcements::review).
    notice: Option<CaptureNotice>,
}

impl Announcements {
    pub fn add(&self, origin: Stream, is_registered: bool) -> Result<()> {
        let (notice, thread) = (Some(origin.announce_capture()?), std::thread::current().id());
        let mut all = self.all.lock();
        all.push(Announcement { origin, thread, is_registered, notice });
        self.has_any.store(true, SeqCst);
        Ok(())
    }

    pub fn withdraw(&self, origin: RawStream) -> Result<()> {
        let (mut all, here) = (self.all.lock(), std::thread::current().id());
        let on_origin = (0..all.len()).filter(|&index| all[index].origin.as_raw() == origin);
        // The per-thread default stream has the same handle on every thread.
        let index = on_origin.max_by_key(|&index| all[index].thread == here);
        let none = || Error::Invalid("no capture is announced on the stream".into());
        let withdrawn = all.remove(index.ok_or_else(none)?);
        self.has_any.store(!all.is_empty(), SeqCst);
        drop((all, withdrawn));
        Ok(())
    }

    /// Whether a capture is announced on this very stream, which therefore cannot be destroyed.
    pub fn is_origin(&self, stream: RawStream) -> bool {
        self.all.lock().iter().any(|it| it.origin.as_raw() == stream)
    }

    /// Suspends other threads' announcements while their streams are not being captured.
    ///
    /// PyTorch does not say when a capture has failed, and an announcement that stayed would keep
    /// freed memory from all other threads. If the capture is only about to begin, it is as safe
    /// meanwhile as any that is not announced. So this is done only where those are safe.
    pub fn review(&self, device: &Device) {
        if !self.has_any.load(SeqCst) || !device.expects_hidden_captures() {
            return;
        }
        let (mut all, here) = (self.all.lock(), std::thread::current().id());
        let mut suspended = Vec::new();
        for Announcement { origin, thread, notice, .. } in
            all.iter_mut().filter(|it| it.is_registered)
        {
            if *thread != here && origin.is_capturing() == Ok(false) {
                suspended.extend(notice.take());
            } else if notice.is_none() {
                // Freed memory is not marked again, or what was freed since would pass for older than the capture.
                *notice = origin.announce_capture().ok();
            }
        }
        drop((all, suspended));
    }
}
