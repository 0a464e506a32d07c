//! What is known of a stream handle: that it is registered, or only which stream it is just now.

use std::mem::ManuallyDrop;
use std::sync::Arc;

use device_cache::Instance;
use gpu_sys::{RawStream, Stream, StreamId};

use crate::Status;
use crate::books::{Block, Books};
use crate::memory::Memory;
use crate::status::Result;
use crate::unregistered::{Bequest, Seen, Unregistered};
use crate::users::{GraphToken, Sightings, User};

pub(crate) struct Registration {
    instance: Instance,
    /// Whatever may pass the handle to the driver holds a count of it.
    holders: Arc<()>,
}

impl Registration {
    /// For a stream that is never unregistered, so that its holders need no count.
    pub fn for_good(instance: &Instance) -> Self {
        Self { instance: instance.clone(), holders: Arc::default() }
    }
}

/// A stream during one call.
pub(crate) enum Lane {
    Registered(Instance),
    /// With a borrow that must not outlive the call.
    Unregistered(Unregistered, Stream),
    /// An unregistered stream under capture, borrowed too. It is not known if it cannot be tagged.
    Captured(Option<Unregistered>, Stream),
}

impl Lane {
    /// The stream, which only a registered lane lets the caller keep.
    pub fn stream(&self) -> &Stream {
        match self {
            Self::Registered(instance) => instance.stream(),
            Self::Unregistered(_, stream) | Self::Captured(_, stream) => stream,
        }
    }

    /// The id of the instance whose memory the stream uses.
    pub fn id(&self) -> Option<StreamId> {
        match self {
            Self::Registered(instance) => Some(instance.stream().id()),
            Self::Unregistered(known, _) | Self::Captured(Some(known), _) => {
                Some(known.instance.stream().id())
            }
            Self::Captured(None, _) => None,
        }
    }

    pub fn as_user(&self) -> Result<User> {
        Ok(match self {
            Self::Registered(instance) => User::Registered(instance.clone()),
            Self::Unregistered(known, _) => User::Unregistered(known.sightings.clone()),
            Self::Captured(known, stream) => match stream.capture()? {
                Some(capture) if !stream.device().has_open_capture() => {
                    let token = Arc::new(GraphToken);
                    capture.attach(token.clone())?;
                    User::Graph(Arc::downgrade(&token))
                }
                _ => User::Unregistered(
                    known
                        .as_ref()
                        .map_or_else(|| Sightings::new(stream.device()), |it| it.sightings.clone()),
                ),
            },
        })
    }
}

impl Memory {
    /// The instance of a registered stream, without the count that would add a sixth to a pair.
    ///
    /// # Safety
    /// The stream must not be unregistered while the result is in use.
    #[inline(always)]
    pub unsafe fn peek_registered(&self, raw: RawStream) -> Option<ManuallyDrop<Instance>> {
        // SAFETY: `self` or the registration keeps what the copy points to, and it is never dropped.
        let copy = |instance: &Instance| ManuallyDrop::new(unsafe { std::ptr::read(instance) });
        if raw == RawStream::DEFAULT {
            return Some(copy(&self.default_instance));
        }
        self.books.with(|books| Some(copy(&books.registered.get(&raw)?.instance)))
    }

    /// Whether the caller means by `raw` a default stream whose work the cache cannot see.
    #[inline(always)]
    pub fn is_foreign_default(&self, raw: RawStream) -> bool {
        matches!(raw, RawStream::DEFAULT | RawStream::PER_THREAD_DEFAULT)
            && self.device().has_foreign_context()
    }

    pub fn is_registered(&self, raw: RawStream) -> bool {
        self.books.with(|books| books.registered.contains_key(&raw))
    }

    fn registered(&self, raw: RawStream) -> Option<Instance> {
        self.books.with(|books| Some(books.registered.get(&raw)?.instance.clone()))
    }

    /// # Safety
    /// `raw` must be live until the lane is dropped.
    pub unsafe fn lane(&self, raw: RawStream) -> Result<Lane> {
        if self.is_foreign_default(raw) {
            let message = "this thread's default stream is not of the device's primary context";
            return Err(Status::InvalidArgument.because(message));
        }
        if let Some(instance) = self.registered(raw) {
            return Ok(Lane::Registered(instance));
        }
        // SAFETY: passed on to the caller.
        let borrowed = unsafe { self.device().borrow_stream(raw) }?;
        let is_captured = borrowed.is_capturing()?;
        let Seen { known, has_abandoned } =
            self.unregistered.see(&self.cache, &borrowed, is_captured)?;
        if has_abandoned {
            self.collect_if_crowded()?;
        }
        Ok(match known {
            Some(known) if !is_captured => Lane::Unregistered(known, borrowed),
            known => Lane::Captured(known, borrowed),
        })
    }

    /// Notes that a stream gets no more work, so that a later one may take over its memory.
    ///
    /// # Safety
    /// `raw` must be live during the call.
    pub unsafe fn end_stream(&self, raw: RawStream) -> Result<()> {
        if !self.unregistered.has_handle(raw) {
            return Ok(());
        }
        // SAFETY: passed on to the caller.
        let stream = unsafe { self.device().borrow_stream(raw) }?;
        let known = self.known_outside_capture(&stream)?;
        known.map_or(Ok(()), |known| self.unregistered.end(known, &stream))
    }

    /// # Safety
    /// `raw` must be live until it has been unregistered.
    pub unsafe fn register(&self, raw: RawStream) -> Result<()> {
        if raw == RawStream::PER_THREAD_DEFAULT {
            let message = "the per-thread default stream cannot be registered";
            return Err(Status::InvalidArgument.because(message));
        }
        match self.registered(raw) {
            Some(_) => Ok(()),
            // SAFETY: passed on to the caller.
            None => unsafe { self.register_with(raw, self.take_leaving(raw).unwrap_or_default()) }
                .map(|instance| self.unregistered.inherit(&instance)),
        }
    }

    /// # Safety
    /// If it is registered, `raw` must be live.
    pub unsafe fn unregister(&self, raw: RawStream) -> Result<()> {
        let remove = |books: &mut Books| books.registered.remove(&raw);
        let found = (raw != RawStream::DEFAULT).then(|| self.books.with(remove)).flatten();
        let (instance, holders) = found.map(|it| (it.instance, it.holders)).unzip();
        let Some(holders) = holders.or_else(|| self.take_leaving(raw)) else { return Ok(()) };
        let (bequest, mut collected) = match instance.map_or(Ok(None), |it| self.retire(it)) {
            Ok(bequest) => (bequest, Ok(())),
            Err(failure) => (None, Err(failure)),
        };
        // Graphs that have gone may still hold it.
        if Arc::strong_count(&holders) > 1 {
            collected = collected.and_then(|()| self.release_deferred());
        }
        if Arc::strong_count(&holders) == 1 {
            if let Some(bequest) = bequest {
                self.unregistered.give_up(bequest);
            }
            return Ok(());
        }
        // SAFETY: it stays registered, so the caller keeps it alive.
        let instance = unsafe { self.register_with(raw, holders) }?;
        if let Some(bequest) = bequest {
            bequest.give_back(&instance);
        }
        collected?;
        Err(Status::InUse
            .because("the stream stays registered: a block, a pool or a capture uses it"))
    }

    /// Waits for the freed blocks that need the stream, and takes its idle memory.
    fn retire(&self, instance: Instance) -> Result<Option<Bequest>> {
        let (stream, user) = (instance.stream(), User::Registered(instance.clone()));
        self.outlast_pending(|it: &Block| {
            it.stream == stream.as_raw() || it.users().contains(&user)
        })?;
        Bequest::take_from(&self.cache, &instance)
    }

    fn known_outside_capture(&self, stream: &Stream) -> Result<Option<Unregistered>> {
        if stream.is_capturing()? {
            return Ok(None);
        }
        Ok(self.unregistered.see(&self.cache, stream, false)?.known)
    }

    fn take_leaving(&self, raw: RawStream) -> Option<Arc<()>> {
        self.books.with(|books| books.leaving.remove(&raw))
    }

    unsafe fn register_with(&self, raw: RawStream, holders: Arc<()>) -> Result<Instance> {
        // SAFETY: the stream is not unregistered while anything holds that count.
        let stream = unsafe { self.device().borrow_stream_from(raw, holders.clone()) };
        let instance = stream.map_err(Into::into).and_then(|stream| self.cache.instance(&stream));
        if instance.is_err() && Arc::strong_count(&holders) > 1 {
            self.books.with(|books| books.leaving.insert(raw, holders.clone()));
        }
        let instance = instance?;
        // After a failure that memory only stays idle until a trim.
        if self.unregistered.has_handle(raw)
            && let Ok(Some(known)) = self.known_outside_capture(instance.stream())
        {
            // SAFETY: both stand for the same stream.
            unsafe { instance.inherit_idle_memory(&known.instance) };
        }
        let registration = Registration { instance: instance.clone(), holders };
        // Another thread may have been first. What is left over is dropped outside the lock.
        drop(self.books.with(|books| match books.registered.contains_key(&raw) {
            true => Some(registration),
            false => books.registered.insert(raw, registration),
        }));
        Ok(instance)
    }
}
