//! Capturing streams into a graph.

use std::marker::PhantomData;
use std::sync::Arc;

use crate::device::{Collected, Retained};
use crate::lock::Mutex;
use crate::{
    Attachment, CaptureId, CaptureMode, CaptureNotice, Deferred, Error, ErrorKind, Graph, Result,
    Stream, unless_it_panics,
};

/// A capture that this crate has begun. Dropping it ends the capture and discards the graph.
#[derive(Debug)]
#[must_use = "dropping it discards the capture"]
pub struct Capture {
    open: OpenCapture,
    /// `None` once ended.
    unended: Option<Unended>,
    /// The driver wants it ended by the thread that began it.
    stays_on_its_thread: PhantomData<*const ()>,
}

/// The capture that a stream belongs to, whoever began it.
#[derive(Clone, Debug)]
pub struct OpenCapture {
    stream: Stream,
    id: CaptureId,
    /// `None` if other code began it.
    kept: Option<Collected>,
}

#[derive(Debug)]
struct Unended {
    stream: Stream,
    _notice: Option<CaptureNotice>,
}

impl Stream {
    /// Begins to capture this stream: its work is recorded, and not run, until the capture ends.
    ///
    /// Another stream joins by waiting for this one, and must be waited for before the end.
    pub fn begin_capture(&self, mode: CaptureMode) -> Result<Capture> {
        let mut notice = Some(self.announce_own_capture()?);
        // Locked until the capture is listed, or another thread could take it for a foreign one.
        let mut own = self.device().own_captures().lock();
        let (id, unended) = match self.begin(mode, &mut notice) {
            Ok(begun) => begun,
            Err(error) => {
                drop(own);
                self.device().poll_deferred();
                return Err(error);
            }
        };
        let kept = Arc::new(Mutex::new(Some(Retained::new(self.device()))));
        own.push((id, kept.clone()));
        Ok(Capture::new(OpenCapture { stream: self.clone(), id, kept: Some(kept) }, unended))
    }

    /// Begins a capture as other code would, of which this crate is told nothing.
    #[cfg(feature = "sim")]
    pub(crate) fn begin_foreign_capture(&self, mode: CaptureMode) -> Result<Capture> {
        let (id, unended) =
            self.begin(mode, &mut None).inspect_err(|_| _ = self.device().poll_deferred())?;
        Ok(Capture::new(OpenCapture { stream: self.clone(), id, kept: None }, unended))
    }

    /// The capture that it belongs to. It is an error if that is broken, and `None` if the stream
    /// is out of reach.
    pub fn capture(&self) -> Result<Option<OpenCapture>> {
        Ok(self.capture_id()?.map(|id| {
            let own = self.device().own_captures().lock();
            let kept = own.iter().find(|(known, _)| *known == id).map(|(_, kept)| kept.clone());
            OpenCapture { stream: self.clone(), id, kept }
        }))
    }

    fn begin(
        &self,
        mode: CaptureMode,
        notice: &mut Option<CaptureNotice>,
    ) -> Result<(CaptureId, Unended)> {
        self.refuse_capture()?;
        // SAFETY: `self` keeps the stream alive.
        unsafe { self.device().strict_backend()?.begin_capture(self.handle()?, mode) }?;
        let unended = Unended { stream: self.clone(), _notice: notice.take() };
        match self.capture_id().and_then(|id| id.ok_or_else(Error::broken_capture)) {
            Ok(id) => Ok((id, unended)),
            Err(error) => {
                // It stays announced until it has ended. The caller tries that with no lock held,
                // since the notice's drop runs other code.
                self.device().defer_untried(unended);
                Err(error)
            }
        }
    }
}

impl Capture {
    fn new(open: OpenCapture, unended: Unended) -> Self {
        Self { open, unended: Some(unended), stays_on_its_thread: PhantomData }
    }

    /// The capture as any of its streams sees it.
    pub fn as_open(&self) -> &OpenCapture {
        &self.open
    }

    /// Ends the capture. Whatever the result, its streams run work again afterwards.
    pub fn end(self) -> Result<Graph> {
        self.end_holding(())
    }

    /// As [`end`](Self::end), and drops `guard` before anything that the graph would have kept.
    pub fn end_holding(mut self, guard: impl Sized) -> Result<Graph> {
        let graph = match self.abandon_if_ended_by_others() {
            true => Err(Error::new(ErrorKind::CaptureBroken, "other code has ended the capture")),
            false => Graph::from_capture(&self.open.stream).inspect(|_| self.unended = None),
        };
        self.discard();
        drop(guard);
        Ok(graph?.keeping(self.take_kept()))
    }

    /// Such code may launch its graph for as long as it likes, or have begun another capture.
    fn abandon_if_ended_by_others(&mut self) -> bool {
        let is_ended = self.unended.is_some()
            && self.open.stream.capture_id().is_ok_and(|id| id != Some(self.open.id));
        if is_ended {
            std::mem::forget(self.take_kept());
            self.unended = None;
        }
        is_ended
    }

    fn discard(&mut self) {
        if let Some(unended) = self.unended.take() {
            self.open.stream.device().defer(unended);
        }
    }

    fn take_kept(&self) -> Option<Retained> {
        let kept = self.open.kept.as_ref()?;
        self.open.stream.device().own_captures().lock().retain(|(id, _)| *id != self.open.id);
        kept.lock().take()
    }
}

impl Drop for Capture {
    fn drop(&mut self) {
        if self.open.stream.device().origin().is_usable() {
            self.abandon_if_ended_by_others();
            self.discard();
            drop(self.take_kept());
            self.open.stream.device().drop_unretained();
        } else {
            std::mem::forget((self.unended.take(), self.open.kept.take()));
        }
    }
}

impl Deferred for Unended {
    fn try_release(&mut self, _after_synchronize: bool) -> bool {
        // The driver ends a capture even when it reports an error, unless the call itself failed.
        let has_ended = || match self.stream.is_capturing() {
            Ok(is_capturing) => !is_capturing,
            Err(error) => error.kind() == ErrorKind::DeviceLost,
        };
        (0..2).any(|_| has_ended() || Graph::from_capture(&self.stream).is_ok()) || has_ended()
    }
}

impl OpenCapture {
    /// Its identity, the same on all its streams.
    pub fn id(&self) -> CaptureId {
        self.id
    }

    /// The stream that was asked for it.
    pub fn stream(&self) -> &Stream {
        &self.stream
    }

    /// Whether other code began it, and so will launch its graph without telling any [`Attachment`].
    pub fn is_foreign(&self) -> bool {
        self.kept.is_none()
    }

    /// Keeps `value` until the graph and its executables are gone and their launches have finished.
    ///
    /// It is then dropped, on any thread and while no capture is open, by the device's next drop of
    /// an executable, end of a capture, or [`synchronize`](crate::Device::synchronize) with or
    /// without a timeout. After an error it is never dropped.
    pub fn retain(&self, value: impl Send + 'static) -> Result<()> {
        self.keep(|kept| kept.retain(Box::new(value)))
    }

    /// As [`retain`](Self::retain), for a value that is told of launches, and whose drop is safe
    /// during a capture.
    pub fn attach(&self, attachment: Arc<dyn Attachment>) -> Result<()> {
        // Not under the lock, since it runs other code.
        let watches_launches = unless_it_panics(|| attachment.watches_launches()).unwrap_or(true);
        self.keep(|kept| kept.attach(attachment, watches_launches))
    }

    fn keep(&self, add: impl FnOnce(&mut Retained)) -> Result<()> {
        let device = self.stream.device();
        let backend = device.backend();
        if let (Some(own), Ok(_)) = (&self.kept, &backend)
            && let Some(kept) = &mut *own.lock()
        {
            add(kept);
            return Ok(());
        }
        let mut kept = Retained::new(device);
        add(&mut kept);
        // Work that was captured earlier may use it, so no failure may drop it.
        let kept = std::mem::ManuallyDrop::new(kept.into_user_object());
        let (backend, raw) = (backend?, self.stream.handle()?);
        // SAFETY: the stream is borrowed from its owner.
        unsafe { backend.give_to_capture(raw, self.id.0, kept) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Device;

    /// Whether a query that is not exempt breaks the capture: on the capturing thread, and on another.
    fn modes_restrict_the_right_threads(device: &Device) {
        let stream = device.new_stream().unwrap();
        let event = stream.record_event().unwrap();
        // SAFETY: the event is live.
        let query = || unsafe { device.strict_backend()?.event_is_done(event.as_raw()) };
        let elsewhere = || std::thread::scope(|scope| scope.spawn(query).join().unwrap());
        for (mode, expected) in [
            (CaptureMode::Global, [true, true]),
            (CaptureMode::ThreadLocal, [true, false]),
            (CaptureMode::Relaxed, [false, false]),
        ] {
            let breaks = [&query as &dyn Fn() -> Result<bool>, &elsewhere].map(|call| {
                let capture = stream.begin_capture(mode).unwrap();
                let is_refused = call().is_err();
                assert_eq!(capture.end().is_err(), is_refused);
                is_refused
            });
            assert_eq!(breaks, expected, "{mode:?}");
        }
    }

    #[test]
    #[cfg(feature = "sim")]
    fn simulated_modes_restrict_the_right_threads() {
        modes_restrict_the_right_threads(&crate::sim::Simulator::new().driver().device(0).unwrap());
    }

    #[test]
    #[cfg(feature = "sim")]
    fn a_capture_that_other_code_has_ended_keeps_what_it_retained_and_spares_the_next() {
        let device = crate::sim::Simulator::new().driver().device(0).unwrap();
        let (stream, value) = (device.new_stream().unwrap(), Arc::new(()));
        let ours = stream.begin_capture(CaptureMode::Relaxed).unwrap();
        ours.as_open().retain(value.clone()).unwrap();
        let _theirs = Graph::from_capture(&stream).unwrap();
        let next = stream.begin_foreign_capture(CaptureMode::Relaxed).unwrap();
        drop(ours);
        next.end().unwrap();
        assert_eq!(Arc::strong_count(&value), 2);
    }

    #[test]
    #[cfg(feature = "sim")]
    fn a_captured_event_is_destroyed_only_after_its_capture() {
        let device = crate::sim::Simulator::new().driver().device(0).unwrap();
        let [captured, other] = [(); 2].map(|()| device.new_stream().unwrap());
        let capture = captured.begin_capture(CaptureMode::Relaxed).unwrap();
        drop((captured.record_event().unwrap(), other.record_event().unwrap()));
        assert_eq!(device.resources().events, 1);
        capture.end().unwrap();
        assert_eq!(device.resources().events, 0);
    }

    #[test]
    #[cfg(feature = "cuda")]
    #[ignore = "needs a GPU"]
    fn real_modes_restrict_the_right_threads() {
        modes_restrict_the_right_threads(&crate::Driver::cuda().unwrap().device(0).unwrap());
    }
}
