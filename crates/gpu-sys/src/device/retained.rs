//! What a graph keeps alive.

use std::fmt;
use std::sync::Arc;

use crate::backend::UserObject;
use crate::lock::{Mutex, rank};
use crate::{CaptureId, Deferred, Device, Error, Result, Stream, unless_it_panics};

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
pub(crate) struct Retained {
    device: Device,
    /// The lock only makes them `Sync`.
    values: Mutex<rank::Leaf, Vec<Box<dyn Send>>>,
    /// Those of the attachments that are told of launches.
    launch_hooks: Vec<Arc<dyn Attachment>>,
    attachments: Vec<Arc<dyn Attachment>>,
}

/// Hands what it holds to the deferred queue. The driver drops it on a thread that must not call it.
struct DroppedLater(Option<Retained>);

/// What an open capture's graph will retain. It is taken when the capture ends.
pub(crate) type Collected = Arc<Mutex<rank::Leaf, Option<Retained>>>;

/// The captures that this crate has begun on a device.
pub(crate) type OwnCaptures = Mutex<rank::OwnCaptures, Vec<(CaptureId, Collected)>>;

impl Retained {
    pub fn new(device: &Device) -> Self {
        let (values, launch_hooks, attachments) = Default::default();
        Self { device: device.clone(), values, launch_hooks, attachments }
    }

    pub fn retain(&mut self, value: Box<dyn Send>) {
        self.values.get_mut().push(value);
    }

    pub fn attach(&mut self, attachment: Arc<dyn Attachment>, watches_launches: bool) {
        self.launch_hooks.extend(watches_launches.then(|| attachment.clone()));
        self.attachments.push(attachment);
    }

    pub fn into_user_object(self) -> UserObject {
        Box::new(DroppedLater(Some(self)))
    }

    #[inline]
    pub fn has_launch_hooks(&self) -> bool {
        !self.launch_hooks.is_empty()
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
        let outcome = self.launch_hooks.iter().try_for_each(tell).and_then(|()| launch());
        for attachment in &self.launch_hooks[..told] {
            unless_it_panics(|| attachment.after_launch(stream, outcome.is_ok()));
        }
        outcome
    }
}

impl Drop for Retained {
    fn drop(&mut self) {
        if !self.device.origin().is_usable() {
            let everything =
                (std::mem::take(&mut self.values), std::mem::take(&mut self.attachments));
            return std::mem::forget(everything);
        }
        // Reversed, so that a value is dropped before those that were retained earlier.
        self.values.get_mut().drain(..).rev().for_each(|it| self.device.0.unretained.push(it));
    }
}

impl Deferred for Retained {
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
            let Some(value) = self.0.unretained.pop() else { return };
            unless_it_panics(|| drop(value));
        }
    }
}

impl fmt::Debug for Retained {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Retained")
    }
}
