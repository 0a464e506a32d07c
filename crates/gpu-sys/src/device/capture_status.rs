//! Asking whether a stream is being captured.

use super::Stream;
use crate::backend::CaptureStatus;
use crate::{Error, Result};

/// Tells a process's captures apart. It is never reused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct CaptureId(pub(crate) u64);

impl Stream {
    /// The id of its [capture](Self::capture).
    pub fn capture_id(&self) -> Result<Option<CaptureId>> {
        let Ok(raw) = self.handle() else { return Ok(None) };
        // SAFETY: `self` keeps the stream alive.
        match unsafe { self.device().strict_backend()?.capture_status(raw) }? {
            CaptureStatus::Absent | CaptureStatus::Blocked => Ok(None),
            CaptureStatus::Active(id) => Ok(Some(CaptureId(id))),
            CaptureStatus::Broken => Err(Error::broken_capture()),
        }
    }

    /// Whether it is in reach and being captured, or is the default stream while a stream that
    /// synchronises with it is. Any other query would break that capture.
    pub fn is_capturing(&self) -> Result<bool> {
        let Ok(raw) = self.handle() else { return Ok(false) };
        // SAFETY: `self` keeps the stream alive.
        unsafe { self.device().strict_backend()?.is_capturing(raw) }
    }

    /// An error if it [is being captured](Self::is_capturing).
    pub fn refuse_capture(&self) -> Result<()> {
        match self.is_capturing()? {
            true => Err(Error::capturing()),
            false => Ok(()),
        }
    }
}
