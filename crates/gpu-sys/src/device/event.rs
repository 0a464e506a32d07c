//! A point in a stream's work.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use crate::backend::{Handle, RawEvent};
use crate::device::Owned;
use crate::error::require;
use crate::{Device, Error, ErrorKind, Result, Stream};

/// A point in a stream's work. It outlives that stream, and reads as done until recorded.
#[derive(Debug)]
pub struct Event {
    raw: RawEvent,
    owned: Owned,
    /// Whether it was last recorded in an announced capture.
    is_captured: AtomicBool,
}

impl Device {
    /// Creates an event, without timing.
    pub fn new_event(&self) -> Result<Event> {
        let raw = self.backend()?.create_event()?;
        Ok(Event {
            raw,
            owned: Owned::new(self, Handle::Event(raw), None),
            is_captured: false.into(),
        })
    }

    /// A new event that follows the work of all streams, dead ones too. It needs
    /// [device events](Self::has_device_events), is refused while a capture is open on the device, and breaks one that was not announced.
    pub fn record_event(&self) -> Result<Event> {
        let event = self.new_event()?;
        event.record_on_device().map(|()| event)
    }
}

impl Event {
    /// The device that made it.
    pub fn device(&self) -> &Device {
        self.owned.device()
    }

    /// Moves the event to the present end of `stream`, which must be of the same device.
    pub fn record(&self, stream: &Stream) -> Result<()> {
        require(stream.device() == self.device(), "the event and the stream differ in device")?;
        let Ok(raw) = stream.handle() else { return self.record_on_device() };
        self.device().check_ordered()?;
        // SAFETY: both handles are borrowed from their owners, and are of this device.
        let outcome = unsafe { self.device().strict_backend()?.record_event(self.raw, raw) };
        let may_be_captured =
            self.device().has_open_capture() && stream.is_capturing() != Ok(false);
        // After a failure it may still be in the capture of its last record.
        if outcome.is_ok() || may_be_captured {
            self.is_captured.store(may_be_captured, Relaxed);
        }
        outcome
    }

    /// Whether all work before the event has finished. Never waits.
    pub fn is_done(&self) -> Result<bool> {
        // SAFETY: `self` owns the handle.
        unsafe { self.device().backend()?.event_is_done(self.raw) }
    }

    /// Waits for the event for at most `timeout`, and says whether it is done.
    pub fn wait_timeout(&self, timeout: Duration) -> Result<bool> {
        // SAFETY: `self` owns the handle.
        unsafe { self.device().backend()?.wait_for_event(self.raw, timeout) }
    }

    fn record_on_device(&self) -> Result<()> {
        let (backend, _hold) = (self.device().backend()?, self.device().hold_off_captures()?);
        if self.device().expects_hidden_captures() {
            let message = "an event on the whole device would break an unannounced capture";
            return Err(Error::new(ErrorKind::NotSupported, message));
        }
        // SAFETY: `self` owns the handle.
        unsafe { backend.record_device_event(self.raw) }
    }

    pub(crate) fn is_captured(&self) -> bool {
        self.is_captured.load(Relaxed)
    }

    pub(crate) fn as_raw(&self) -> RawEvent {
        self.raw
    }
}

impl Drop for Event {
    /// Driver 580 can crash if an event is destroyed just as another thread breaks its capture. So one that a
    /// capture has recorded stays until no capture is open.
    fn drop(&mut self) {
        if self.is_captured()
            && self.device().origin().is_usable()
            && self.device().has_open_capture()
        {
            let owned = self.owned.take();
            self.device().0.unretained.push(Box::new(owned));
        }
    }
}
