//! A typed buffer's accesses on cudarc's streams.

use cudarc::driver::sys::CUresult;
use cudarc::driver::{CudaStream, SyncOnDrop};
use gpu_sys::sync::Access;
use gpu_sys::{DevicePtr, RawStream};

use super::adopt::{Current, device_of, find_adopted};
use super::capture;
use crate::error::{ErrorKind, Result};
use crate::typed::{Tracked, User};

fn refuse(stream: &CudaStream) -> (DevicePtr, SyncOnDrop<'_>) {
    stream.context().record_err(CUresult::CUDA_ERROR_ILLEGAL_STATE.result());
    (0, SyncOnDrop::Sync(None))
}

impl Tracked {
    /// Makes `stream` safe for one access at `ptr`, to be queued before the result is dropped.
    ///
    /// cudarc lets this report no error. If the access cannot be ordered, the error is left in the
    /// context and the pointer is null, so that the call fails instead of racing.
    #[inline(always)]
    pub(super) fn begin_on<'a>(
        &self,
        ptr: DevicePtr,
        stream: &'a CudaStream,
        access: Access,
    ) -> (DevicePtr, SyncOnDrop<'a>) {
        let lease = self.buffer().lease();
        let is_own = lease.adopted.get().is_some_and(|own| std::ptr::eq(stream, &**own));
        if is_own
            && self.is_unshared()
            && lease.stream.is_in_reach()
            && capture::is_uncaptured(stream)
        {
            return (ptr, SyncOnDrop::Sync(None));
        }
        match self.try_begin_on(stream, access) {
            Ok(wait) => (ptr, wait),
            Err(error) => {
                tracing::warn!(%error, "cudarc's access to a typed buffer is refused");
                refuse(stream)
            }
        }
    }

    /// As `begin_on` for a read by one of cudarc's own calls.
    ///
    /// For a copy to another context, cudarc names this buffer's stream and then queues the read on
    /// the destination's. Only the current context gives that away.
    pub(super) fn begin_read_on<'a>(
        &self,
        ptr: DevicePtr,
        stream: &'a CudaStream,
    ) -> (DevicePtr, SyncOnDrop<'a>) {
        let begun = self.begin_on(ptr, stream, Access::Read);
        if begun.0 == 0 {
            return begun;
        }
        match Current::beside(stream.context()) {
            Current::SameOrNone => {}
            Current::Primary(device) => self.note_peer(device),
            Current::Other => return refuse(stream),
        }
        begun
    }

    /// Who `stream` is to this buffer, if it is adopted.
    pub(crate) fn user_of(&self, stream: &CudaStream) -> Option<User> {
        let lease = self.buffer().lease();
        let is_same_device =
            device_of(stream.context()).is_ok_and(|it| &it == lease.stream.device());
        let is_own = RawStream::from(stream) == lease.stream.as_raw() && lease.stream.is_in_reach();
        let is_adopted = lease.adopted.get().is_some();
        match is_same_device {
            true if is_own && is_adopted => Some(User(None)),
            true => find_adopted(&lease.pool, stream)
                .map(|it| User((it.stream().id() != lease.stream.id()).then_some(it))),
            false => None,
        }
    }

    /// The result waits for the access, if nothing else can order what follows.
    #[cold]
    pub(crate) fn try_begin_on<'a>(
        &self,
        stream: &'a CudaStream,
        access: Access,
    ) -> Result<SyncOnDrop<'a>> {
        let (buffer, lease) = (self.buffer(), self.buffer().lease());
        if !lease.origin.is_usable() {
            return Err(ErrorKind::Forked.into());
        }
        stream.context().bind_to_thread().or(Err(ErrorKind::Unordered))?;
        let (user, is_adopted) = (self.user_of(stream), lease.adopted.get().is_some());
        // Otherwise no `unsafe` call has answered for what cudarc does with it.
        if user.is_none() && !is_adopted {
            return Err(ErrorKind::Unsupported(
                "neither that stream nor the buffer's own is adopted",
            )
            .into());
        }
        self.share();
        let capture = match capture::is_uncaptured(stream) {
            true => buffer.catch_up().map(|()| None),
            false => capture::declare(
                buffer,
                (stream, user.as_ref().map(|it| self.stream_of(it))),
                access,
            ),
        }?;
        let is_tracked =
            self.order_access(user, capture.as_ref(), access).ok_or(ErrorKind::Unordered)?;
        Ok(SyncOnDrop::Sync((!is_tracked).then_some(stream)))
    }
}
