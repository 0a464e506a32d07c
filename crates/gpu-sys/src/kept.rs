//! What a graph keeps alive.

use std::fmt;
use std::sync::{Arc, Mutex};

use crate::{Deferred, Device, Error, Result, Stream, lock, unless_it_panics};

/// Something that a graph [keeps](crate::OpenCapture::attach), and tells of its launches.
///
/// Its drop must be safe during a capture, and must not wait for the GPU.
pub trait Attachment: Send + Sync {
    /// Whether to make the two calls below, which take a little of each launch. It is asked once.
    fn watches_launches(&self) -> bool {
        true
    }

    /// Called before the graph is launched on `stream`. An error or a panic refuses the launch.
    fn before_launch(&self, stream: &Stream) -> Result<()> {
        let _ = stream;
        Ok(())
    }

    /// Follows each successful `before_launch`, and says whether the launch was queued.
    fn after_launch(&self, stream: &Stream, was_queued: bool) {
        let _ = (stream, was_queued);
    }
}

/// Dropping it lets go of everything, so no launch may be running by then.
pub(crate) struct Kept {
    device: Device,
    /// The lock only makes them `Sync`.
    values: Mutex<Vec<Box<dyn Send>>>,
    /// Those of the attachments that are told of launches.
    watchers: Vec<Arc<dyn Attachment>>,
    attachments: Vec<Arc<dyn Attachment>>,
}

/// Hands what it holds to the deferred queue. The driver drops it on a thread that must not call it.
pub(crate) struct DroppedLater(Option<Kept>);

/// Values that no graph needs any more, waiting for a safe place to be dropped.
pub(crate) type Unretained = Mutex<Vec<Box<dyn Send>>>;

impl Kept {
    pub fn new(device: &Device) -> Self {
        let (values, watchers, attachments) = Default::default();
        Self { device: device.clone(), values, watchers, attachments }
    }

    pub fn retain(&mut self, value: Box<dyn Send>) {
        lock(&self.values).push(value);
    }

    pub fn attach(&mut self, attachment: Arc<dyn Attachment>, is_watcher: bool) {
        self.watchers.extend(is_watcher.then(|| attachment.clone()));
        self.attachments.push(attachment);
    }

    pub fn dropped_later(self) -> DroppedLater {
        DroppedLater(Some(self))
    }

    #[inline]
    pub fn has_watchers(&self) -> bool {
        !self.watchers.is_empty()
    }

    #[inline(never)]
    pub fn around_launch(
        &self,
        stream: &Stream,
        launch: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let mut told = 0;
        let panicked = || Err(Error::launch_refused("an attachment has panicked"));
        let tell = |it: &Arc<dyn Attachment>| {
            unless_it_panics(|| it.before_launch(stream))
                .unwrap_or_else(panicked)
                .map(|()| told += 1)
        };
        let outcome = self.watchers.iter().try_for_each(tell).and_then(|()| launch());
        for attachment in &self.watchers[..told] {
            unless_it_panics(|| attachment.after_launch(stream, outcome.is_ok()));
        }
        outcome
    }
}

impl Drop for Kept {
    fn drop(&mut self) {
        if !self.device.origin().is_usable() {
            let everything =
                (std::mem::take(&mut self.values), std::mem::take(&mut self.attachments));
            return std::mem::forget(everything);
        }
        lock(self.device.unretained()).append(&mut lock(&self.values));
    }
}

impl Deferred for Kept {
    fn try_release(&mut self, _after_synchronize: bool) -> bool {
        true
    }
}

impl Drop for DroppedLater {
    fn drop(&mut self) {
        if let Some(kept) = self.0.take() {
            kept.device.clone().defer_untried(kept);
        }
    }
}

impl Device {
    /// Drops the values that graphs have let go of, unless that might break a capture.
    ///
    /// They run other code, so only calls that say so may do this, and with no lock held.
    pub(crate) fn drop_unretained(&self) {
        while self.origin().is_usable() && !self.has_open_capture() {
            let Some(value) = lock(self.unretained()).pop() else { return };
            unless_it_panics(|| drop(value));
        }
    }
}

impl fmt::Debug for Kept {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Kept")
    }
}
