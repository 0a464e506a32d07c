//! Holding a stream back, so that tests can catch it with work still queued.

use std::sync::Arc;
use std::time::Duration;

use crate::backend::Latch;
use crate::error::require;
use crate::{Result, Stream};

/// Holds back a stream's later work until it is opened or dropped.
#[derive(Debug)]
#[must_use = "dropping a gate opens it"]
pub struct Gate(Arc<Latch>);

impl Stream {
    /// Queues a kernel of one thread that only takes `time`, at most ten seconds. This is for tests.
    pub fn delay(&self, time: Duration) -> Result<()> {
        require(time <= Duration::from_secs(10), "a delay is at most ten seconds")?;
        // SAFETY: `self` keeps the stream alive.
        unsafe { self.device().backend()?.delay_stream(self.handle()?, time) }
    }

    /// Holds back work queued from now on, until the gate opens or `timeout` has passed.
    ///
    /// This is for tests. On CUDA the wait occupies the driver's callback thread, so of several
    /// gates only the oldest is sure to let its stream go when opened. A stream under capture is
    /// refused.
    pub fn hold(&self, timeout: Duration) -> Result<Gate> {
        self.refuse_capture()?;
        let gate = Gate(Arc::new(Latch::new(timeout)));
        // SAFETY: `self` keeps the stream alive.
        unsafe { self.device().backend()?.hold_stream(self.handle()?, gate.0.clone()) }?;
        Ok(gate)
    }
}

impl Gate {
    /// Lets the stream go on.
    pub fn open(self) {}

    /// Whether the stream is still held, which it is not after the timeout.
    pub fn is_holding(&self) -> bool {
        !self.0.is_open()
    }
}

impl Drop for Gate {
    fn drop(&mut self) {
        self.0.open();
    }
}
