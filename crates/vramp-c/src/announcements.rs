//! The graph captures that the caller has announced.

use std::sync::Mutex;
use std::thread::ThreadId;

use device_cache::DeviceCache;
use gpu_sys::{CaptureNotice, Device, RawStream, Stream};

use crate::status::Result;
use crate::{Status, lock};

#[derive(Default)]
pub(crate) struct Announcements(Mutex<Vec<Announcement>>);

struct Announcement {
    origin: Stream,
    thread: ThreadId,
    /// Only then is it sure to be alive after a failed capture, and can be asked about.
    is_registered: bool,
    /// `None` while it is [suspended](Announcements::review).
    notice: Option<CaptureNotice>,
}

impl Announcements {
    /// # Safety
    /// `origin` must be live until the announcement is withdrawn.
    pub unsafe fn add(
        &self,
        cache: &DeviceCache,
        origin: RawStream,
        is_registered: bool,
    ) -> Result<()> {
        // SAFETY: `withdraw` drops the borrow.
        let origin = unsafe { cache.device().borrow_stream(origin) }?;
        let notice = Some(cache.announce_capture(&origin)?);
        lock(&self.0).push(Announcement {
            origin,
            thread: std::thread::current().id(),
            is_registered,
            notice,
        });
        Ok(())
    }

    pub fn withdraw(&self, origin: RawStream) -> Result<()> {
        let (mut all, here) = (lock(&self.0), std::thread::current().id());
        let on_origin = (0..all.len()).filter(|&index| all[index].origin.as_raw() == origin);
        // The per-thread default stream has the same handle on every thread.
        let index = on_origin.max_by_key(|&index| all[index].thread == here);
        let none = || Status::InvalidArgument.because("no capture is announced on the stream");
        let withdrawn = all.remove(index.ok_or_else(none)?);
        drop((all, withdrawn));
        Ok(())
    }

    /// Whether a capture is announced on this very stream, which therefore cannot be destroyed.
    pub fn is_origin(&self, stream: RawStream) -> bool {
        lock(&self.0).iter().any(|it| it.origin.as_raw() == stream)
    }

    /// Suspends other threads' announcements while their streams are not being captured.
    ///
    /// PyTorch does not say when a capture has failed, and an announcement that stayed would keep
    /// freed memory from all other threads. If the capture is only about to begin, it is as safe
    /// meanwhile as any that is not announced. So this is done only where those are safe.
    pub fn review(&self, device: &Device) {
        if !device.expects_hidden_captures() {
            return;
        }
        let (mut all, here) = (lock(&self.0), std::thread::current().id());
        let mut suspended = Vec::new();
        for Announcement { origin, thread, notice, .. } in
            all.iter_mut().filter(|it| it.is_registered)
        {
            if *thread != here && origin.is_capturing() == Ok(false) {
                suspended.extend(notice.take());
            } else if notice.is_none() {
                // Not through the cache, which would take what was freed since for older than the capture.
                *notice = origin.announce_capture().ok();
            }
        }
        drop((all, suspended));
    }
}
