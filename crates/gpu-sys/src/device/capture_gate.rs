//! Keeping calls that would break a graph capture apart from the captures.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::thread::ThreadId;
use std::time::Duration;

use crate::backend::poll_for;
use crate::lock::{Mutex, rank};
use crate::{Device, Error, ErrorKind, Result, Stream};

/// Says that a graph capture is open on a device, or about to be.
///
/// While it lives, this crate makes no call there that would break a capture. A wait for the whole
/// device, an event on it, or a free of plain or pinned memory fails with
/// [`ErrorKind::CaptureOpen`] instead.
#[derive(Debug)]
#[must_use = "the capture is protected only while the notice lives"]
pub struct CaptureNotice {
    device: Device,
    announced: Announced,
    is_blocking: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Announced {
    thread: ThreadId,
    /// Whether this crate begins and ends the capture.
    is_own: bool,
}

/// While it lives, no capture is announced on its device. Keep it for a few calls only.
#[derive(Debug)]
#[must_use = "captures are held off only while the guard lives"]
pub struct CaptureHold<'a>(&'a CaptureGate);

/// While it lives, other code may capture graphs on its device at any time without announcing them.
///
/// `cuCtxRecordEvent` and `cuCtxSynchronize` would break such a capture, so this crate calls neither.
/// The device then has [no device events](Device::has_device_events), and every wait for it is
/// made by [`Device::wait_for_queued_work`], which has no timeout.
#[derive(Debug)]
#[must_use = "unannounced captures are protected only while it lives"]
pub struct HiddenCaptures(Device);

#[derive(Debug, Default)]
pub(crate) struct CaptureGate {
    notices: AtomicUsize,
    /// How many [`HiddenCaptures`] are alive.
    hidden: AtomicUsize,
    /// Those for streams that synchronise with the default stream, which is then out of bounds.
    blocking: AtomicUsize,
    holds: AtomicUsize,
    announced: Mutex<rank::Leaf, Vec<Announced>>,
}

impl CaptureGate {
    /// Keeps new notices from taking effect, whether or not there are some already.
    pub fn hold(&self) -> CaptureHold<'_> {
        self.holds.fetch_add(1, SeqCst);
        CaptureHold(self)
    }

    #[inline]
    pub fn is_open(&self) -> bool {
        self.notices.load(SeqCst) == 0
    }

    pub fn blocks_default_stream(&self) -> bool {
        self.blocking.load(SeqCst) > 0
    }

    /// Whether other code, on another thread, may end a capture at any moment.
    pub fn may_end_unseen(&self) -> bool {
        if self.is_open() {
            return false;
        }
        let here = std::thread::current().id();
        self.announced.lock().iter().any(|it| it.thread != here && !it.is_own)
    }
}

impl Stream {
    /// Announces a capture that other code will begin and end on this stream and this thread. Keep
    /// the notice until it ends.
    ///
    /// This waits for any [`CaptureHold`], and so for another thread's wait for the whole device.
    pub fn announce_capture(&self) -> Result<CaptureNotice> {
        self.give_notice(false)
    }

    /// As [`announce_capture`](Self::announce_capture), for a capture that
    /// [`begin_capture`](Self::begin_capture) will begin.
    pub fn announce_own_capture(&self) -> Result<CaptureNotice> {
        self.give_notice(true)
    }

    fn give_notice(&self, is_own: bool) -> Result<CaptureNotice> {
        let (device, raw) = (self.device(), self.handle()?);
        if raw.is_legacy_default() {
            let message = "the legacy default stream cannot be captured: use another stream";
            return Err(Error::new(ErrorKind::DefaultStreamCapture, message));
        }
        // SAFETY: `self` keeps the stream alive.
        let ask = || unsafe { device.backend()?.stream_is_blocking(raw) };
        // Asking would break a capture that has begun already.
        let is_blocking =
            raw.is_per_thread() || !self.is_owned() && (self.is_capturing()? || ask()?);
        let _admission = device.origin().admit()?;
        let (gate, thread) = (device.capture_gate(), std::thread::current().id());
        let announced = Announced { thread, is_own };
        gate.announced.lock().push(announced);
        gate.blocking.fetch_add(is_blocking.into(), SeqCst);
        gate.notices.fetch_add(1, SeqCst);
        crate::process::count_capture();
        let notice = CaptureNotice { device: device.clone(), announced, is_blocking };
        poll_for(Duration::MAX, || Ok(gate.holds.load(SeqCst) == 0))?;
        Ok(notice)
    }
}

impl Device {
    /// Whether a capture is [announced](Stream::announce_capture) or [begun](Stream::begin_capture).
    #[inline]
    pub fn has_open_capture(&self) -> bool {
        !self.capture_gate().is_open()
    }

    /// Protects the captures that other code does not announce, at some cost.
    pub fn expect_hidden_captures(&self) -> HiddenCaptures {
        self.capture_gate().hidden.fetch_add(1, SeqCst);
        HiddenCaptures(self.clone())
    }

    /// Whether a [`HiddenCaptures`] is alive.
    #[inline]
    pub fn expects_hidden_captures(&self) -> bool {
        self.capture_gate().hidden.load(SeqCst) > 0
    }

    /// Holds off captures, or fails with [`ErrorKind::CaptureOpen`] if one is open. Never waits.
    pub fn hold_off_captures(&self) -> Result<CaptureHold<'_>> {
        let hold = self.capture_gate().hold();
        let message = "the call would break a graph capture that is open on the device";
        hold.0.is_open().then_some(hold).ok_or_else(|| Error::new(ErrorKind::CaptureOpen, message))
    }

    /// Waits for at most `timeout` until no capture is open, and says whether none is. It does not
    /// wait if this thread opened one of them.
    pub fn captures_end_within(&self, timeout: Duration) -> bool {
        let (gate, here) = (self.capture_gate(), std::thread::current().id());
        !self.origin().is_forked()
            && gate.announced.lock().iter().all(|it| it.thread != here)
            && poll_for(timeout, || Ok(gate.is_open())) == Ok(true)
    }
}

impl Drop for HiddenCaptures {
    fn drop(&mut self) {
        self.0.capture_gate().hidden.fetch_sub(1, SeqCst);
    }
}

impl Drop for CaptureHold<'_> {
    fn drop(&mut self) {
        self.0.holds.fetch_sub(1, SeqCst);
    }
}

impl Drop for CaptureNotice {
    fn drop(&mut self) {
        if self.device.origin().is_forked() {
            return;
        }
        let gate = self.device.capture_gate();
        crate::process::uncount_capture();
        gate.notices.fetch_sub(1, SeqCst);
        gate.blocking.fetch_sub(self.is_blocking.into(), SeqCst);
        let mut all = gate.announced.lock();
        if let Some(index) = all.iter().position(|&it| it == self.announced) {
            all.swap_remove(index);
        }
        drop(all);
        self.device.drop_unretained();
    }
}
