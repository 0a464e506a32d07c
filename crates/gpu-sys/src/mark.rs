//! Asking how far a stream has come, without breaking a capture.

use crate::{Device, ErrorKind, Event, Result, Stream};

/// The work that a stream had been given when it was [marked](Stream::mark).
#[derive(Debug)]
#[non_exhaustive]
pub enum Mark {
    /// It has finished.
    Finished,
    /// This event follows it.
    Pending(Event),
    /// A capture is in the way, or the stream is out of this driver's reach. Ask again later.
    Unknown,
}

impl Stream {
    /// Marks the present end of the stream. Never waits.
    ///
    /// Unlike [`is_idle`](Self::is_idle) and [`record_event`](Self::record_event), this is safe
    /// for a stream that another thread may begin to capture, or fork into a capture, at any time.
    /// If other code may do so, use [`mark_in_passing`](Self::mark_in_passing).
    pub fn mark(&self) -> Result<Mark> {
        let gate = self.device().capture_gate();
        let _hold = gate.hold();
        let is_blocked = self.as_raw().is_legacy_default() && gate.blocks_default_stream();
        if is_blocked || self.is_capturing()? {
            return Ok(Mark::Unknown);
        }
        let outcome = match gate.is_open() && !self.device().expects_hidden_captures() {
            true if self.is_idle()? => return Ok(Mark::Finished),
            true => self.record_event().map(Mark::Pending),
            false => self.mark_beside_capture(),
        };
        unknown_if_refused(outcome)
    }

    /// As [`mark`](Self::mark), for a stream that the caller knows nothing about.
    ///
    /// It is unknown while another thread has announced a capture that other code ends. The stream
    /// might join that, and the driver can crash if the end meets a call on the stream.
    pub fn mark_in_passing(&self) -> Result<Mark> {
        let gate = self.device().capture_gate();
        let _hold = gate.hold();
        let is_at_risk = !self.device().origin().is_forked() && gate.may_end_unseen();
        if is_at_risk { Ok(Mark::Unknown) } else { self.mark() }
    }

    /// The stream may join a capture at any moment. A query would then break that, whereas an
    /// event is only captured, which harms nothing if it is thrown away.
    fn mark_beside_capture(&self) -> Result<Mark> {
        let event = self.record_event()?;
        if self.is_capturing()? {
            return Ok(Mark::Unknown);
        }
        match event.is_done() {
            Ok(true) => Ok(Mark::Finished),
            Ok(false) => Ok(Mark::Pending(event)),
            // It was captured after all, and that capture has ended.
            Err(error) if error.kind() == ErrorKind::InvalidArgument => Ok(Mark::Unknown),
            Err(error) => Err(error),
        }
    }
}

impl Device {
    /// Marks the present end of all streams, dead ones too. Never waits.
    ///
    /// It is unknown during an announced capture and without [device events](Self::has_device_events),
    /// and breaks a capture that was not announced.
    pub fn mark(&self) -> Result<Mark> {
        if !self.has_device_events() {
            return Ok(Mark::Unknown);
        }
        let mark =
            |event: Event| Ok(if event.is_done()? { Mark::Finished } else { Mark::Pending(event) });
        unknown_if_refused(
            self.hold_off_captures().and_then(|_hold| self.record_event()).and_then(mark),
        )
    }
}

fn unknown_if_refused(outcome: Result<Mark>) -> Result<Mark> {
    use ErrorKind::{CaptureBroken, CaptureOpen, NotSupported};
    match outcome {
        Err(error) if matches!(error.kind(), NotSupported | CaptureOpen | CaptureBroken) => {
            Ok(Mark::Unknown)
        }
        outcome => outcome,
    }
}
