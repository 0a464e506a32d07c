//! Ordering the streams that touch a typed buffer.
//!
//! Nothing is recorded after an access. A later one that conflicts makes its stream wait for the
//! present end of the earlier stream, and the borrow rules see that the earlier work is queued by then.

use std::mem::ManuallyDrop;
use std::sync::OnceLock;
use std::time::Duration;

use gpu_sys::lock::{Mutex, rank};
use gpu_sys::sync::{Access, Accesses, SyncPoint};
use gpu_sys::{Device, Mark, OpenCapture, Stream, UntilSynchronized};

use crate::buffer::{Buffer, Fence};
use crate::error::{CaptureError, ErrorKind, Result};
use crate::instance::Instance;

/// A buffer, and who has touched it besides its own stream.
///
/// Its drop moves both fields out. Dropping them in place would keep a short-lived buffer out of registers.
pub(crate) struct Tracked {
    buffer: ManuallyDrop<Buffer>,
    /// Unset while only its own stream has, outside any capture.
    sharing: ManuallyDrop<OnceLock<Box<Sharing>>>,
}

type Sharing = Mutex<rank::TypedAccesses, Users>;

/// A stream, or `None` for the buffer's own.
pub(crate) struct User(pub Option<Instance>);

struct Users {
    accesses: Accesses<User>,
    /// Other devices, on which some stream has read since.
    peers: Vec<Device>,
    /// Whether the buffer has been told of all these users' last work.
    are_declared: bool,
}

impl Users {
    fn declare_to(&mut self, buffer: &mut Buffer) {
        if !std::mem::replace(&mut self.are_declared, true) {
            for user in self.accesses.streams().flat_map(|user| &user.0) {
                // That fails only for another device or in a forked child, and neither gets here.
                let _ = buffer.record_last_eager_use(user);
            }
        }
    }
}

impl Default for Users {
    /// The memory's last owner counts as a writer on the own stream.
    fn default() -> Self {
        Self { accesses: Accesses::written_by(User(None)), peers: Vec::new(), are_declared: false }
    }
}

impl PartialEq for User {
    fn eq(&self, other: &Self) -> bool {
        let id = |user: &User| user.0.as_ref().map(|instance| instance.stream().id());
        id(self) == id(other)
    }
}

/// Orders `later`, which is `None` if it cannot wait on the GPU, after the present end of `earlier`.
fn order(earlier: &Stream, later: Option<&Stream>, is_captured: bool) -> bool {
    // An event that a capture takes in would pull `later` into that, so the stream is marked.
    match earlier.mark() {
        Ok(Mark::Finished) => true,
        Ok(Mark::Pending(end)) => {
            later.is_some_and(|later| later.wait_event(&end).is_ok())
                || end.wait_timeout(Duration::MAX) == Ok(true)
        }
        _ => match earlier.is_capturing() {
            // The work that came before a capture cannot be named.
            Ok(true) => is_captured,
            Ok(false) => earlier.synchronize().is_ok(),
            Err(_) => false,
        },
    }
}

/// Makes `later` wait on the GPU for all of a device's work, if the driver can.
fn follow_device(later: &Stream, device: &Device) -> bool {
    device.record_event().and_then(|event| later.wait_event(&event)).is_ok()
}

/// As `order`, after all of a device's work.
fn order_after_device(device: &Device, later: Option<&Stream>) -> bool {
    later.is_some_and(|later| follow_device(later, device)) || device.synchronize().is_ok()
}

impl Tracked {
    #[inline(always)]
    pub fn new(buffer: Buffer) -> Self {
        let sharing = match buffer.existing_keep_alive() {
            Some(_) => OnceLock::from(Box::default()),
            None => OnceLock::new(),
        };
        Self { buffer: ManuallyDrop::new(buffer), sharing: ManuallyDrop::new(sharing) }
    }

    #[inline]
    pub fn buffer(&self) -> &Buffer {
        &self.buffer
    }

    pub fn buffer_mut(&mut self) -> &mut Buffer {
        &mut self.buffer
    }

    /// Whether an access on its own stream, outside any capture, needs nothing done.
    #[inline(always)]
    pub fn is_unshared(&self) -> bool {
        self.sharing.get().is_none() && self.buffer.lease().origin.is_usable()
    }

    /// Has every access noted from now on, also those on its own stream.
    pub fn share(&self) {
        self.sharing.get_or_init(Box::default);
    }

    /// Notes that some stream of another device reads it.
    #[cfg(feature = "cuda")]
    pub fn note_peer(&self, device: Device) {
        let peers = &mut self.sharing.get_or_init(Box::default).lock().peers;
        peers.extend((!peers.contains(&device)).then_some(device));
    }

    /// Makes `stream` safe for one access, which is to be queued while the buffer is still borrowed.
    #[inline]
    pub fn begin(&self, stream: &Stream, access: Access) -> Result<()> {
        let is_own = stream.is_same_as(self.buffer.stream());
        if is_own && self.is_unshared() && stream.is_in_reach() && !stream.is_capturing()? {
            return Ok(());
        }
        self.begin_in_full(stream, is_own, access)
    }

    #[cold]
    fn begin_in_full(&self, stream: &Stream, is_own: bool, access: Access) -> Result<()> {
        let lease = self.buffer.lease();
        lease.check_not_forked()?;
        if stream.device() != lease.stream.device() {
            return Err(ErrorKind::WrongDevice.into());
        }
        if !stream.is_in_reach() || !is_own && !stream.may_be_kept() {
            return Err(ErrorKind::Unordered.into());
        }
        let instance =
            || lease.pool.with_shard(stream, |it| Instance::new(&lease.pool, it, stream));
        let (user, capture) = (User((!is_own).then(instance)), stream.capture()?);
        self.share();
        match &capture {
            Some(capture) => self.buffer.access_in(capture, stream.into(), access),
            None => self.buffer.catch_up(),
        }?;
        self.order_access(Some(user), capture.as_ref(), access).ok_or(ErrorKind::Unordered)?;
        Ok(())
    }

    /// Orders an access by `user`, or by a stream that cannot be named later, after the earlier ones. The
    /// `capture` of that stream has been told of it.
    ///
    /// Says whether later accesses and the free will be ordered after this one without a host wait.
    /// `None` means that it could not be ordered.
    pub fn order_access(
        &self,
        user: Option<User>,
        capture: Option<&OpenCapture>,
        access: Access,
    ) -> Option<bool> {
        let (sharing, named) =
            (self.sharing.get_or_init(Box::default), user.as_ref().map(|it| self.stream_of(it)));
        let later = named.filter(|_| capture.is_none());

        let mut users = sharing.lock();
        users.are_declared = false;
        if let Some(keep_alive) = self.buffer.existing_keep_alive() {
            let earlier = users.accesses.streams().map(|it| self.stream_of(it));
            earlier.chain(later).for_each(|stream| keep_alive.add_stream(stream));
        }
        if access != Access::Read {
            users.peers.iter().all(|peer| order_after_device(peer, later)).then_some(())?;
        }
        // Our own launches wait for the streams that the keep-alive knows.
        if capture.is_some_and(|capture| !capture.is_foreign()) {
            return Some(true);
        }
        for earlier in users.accesses.conflicts(user.as_ref(), access) {
            order(self.stream_of(earlier), later, capture.is_some()).then_some(())?;
        }
        // A captured access happens only at a launch, and has ordered nothing that runs now.
        if capture.is_some() {
            return Some(true);
        }
        let Some(user) = user else { return Some(false) };
        let id = self.stream_of(&user).id();
        let superseded = users.accesses.note(user, access);
        if access == Access::Write {
            users.peers.clear();
        }
        // A launch that follows the new writer follows these too.
        if let Some(keep_alive) = self.buffer.existing_keep_alive() {
            let done = superseded.streams().flat_map(|it| &it.0).map(|it| it.stream().id());
            done.filter(|&other| other != id)
                .for_each(|other| keep_alive.remove_stream(other, &[]));
        }
        Some(true)
    }

    /// Makes its own stream follow all the others' work so far, as an untyped buffer expects.
    pub fn gather(&mut self) -> Result<()> {
        let (own, Some(sharing)) = (self.buffer.stream(), self.sharing.get()) else {
            return Ok(());
        };
        self.buffer.lease().check_not_forked()?;
        let users = sharing.lock();
        let has_others =
            !users.peers.is_empty() || users.accesses.streams().any(|it| it.0.is_some());
        drop(users);
        if has_others && own.is_capturing()? {
            return Err(CaptureError::Capturing.into());
        }
        if has_others { self.begin(own, Access::Write) } else { Ok(()) }
    }

    pub fn fence(&self) -> Result<Fence> {
        self.buffer.lease().check_not_forked()?;
        let mut points = Vec::from_iter(self.buffer.all_uses());
        if let Some(users) = self.sharing.get().map(|it| it.lock()) {
            points.extend(users.accesses.streams().flat_map(|it| &it.0).map(|it| it.lease().now()));
            points.extend(users.peers.iter().map(SyncPoint::end_of_device));
        }
        Ok(Fence::new(points.into_iter()))
    }

    pub fn stream_of<'a>(&'a self, user: &'a User) -> &'a Stream {
        user.0.as_ref().map_or(self.buffer.stream(), Instance::stream)
    }

    pub fn record_last_uses(&mut self) {
        if let Some(sharing) =
            self.sharing.get().filter(|_| !self.buffer.lease().origin.is_forked())
        {
            sharing.lock().declare_to(&mut self.buffer);
            let own = self.buffer.stream().id();
            if let Some(block) = self.buffer.pool_block() {
                block.close_uses(&|user| user.id() != own);
            }
        }
    }

    /// Declares every user to the buffer.
    #[cold]
    fn declare_users(mut buffer: Buffer, sharing: Box<Sharing>) -> Buffer {
        if buffer.lease().origin.is_forked() {
            std::mem::forget(sharing);
            return buffer;
        }
        let mut users = sharing.lock();
        users.declare_to(&mut buffer);
        for peer in users.peers.iter().filter(|peer| !follow_device(buffer.stream(), peer)) {
            // It may still be reading, and a drop must not wait.
            peer.defer_untried(UntilSynchronized(buffer.keep_alive().clone()));
        }
        buffer
    }

    /// The buffer, with its users declared.
    #[inline]
    pub fn into_buffer(self) -> Buffer {
        // SAFETY: `self` is not dropped.
        unsafe { ManuallyDrop::new(self).take() }
    }

    /// # Safety
    /// `self` must not be used again.
    #[inline(always)]
    unsafe fn take(&mut self) -> Buffer {
        // SAFETY: passed on to the caller.
        let (buffer, sharing) = unsafe {
            (ManuallyDrop::take(&mut self.buffer), ManuallyDrop::take(&mut self.sharing))
        };
        match sharing.into_inner() {
            Some(sharing) => Self::declare_users(buffer, sharing),
            None => buffer,
        }
    }
}

impl Drop for Tracked {
    #[inline(always)]
    fn drop(&mut self) {
        // SAFETY: this is the last use.
        drop(unsafe { self.take() });
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use gpu_sys::sim::{self, Simulator};

    use super::*;
    use crate::{Config, DeviceCache};

    #[test]
    fn a_drop_does_not_wait_for_a_peer_that_has_no_device_events() {
        let config = sim::Config::new().devices(2).device_events(false);
        let simulator = Simulator::with_config(config.progress(sim::Progress::Lag(100)));
        let [own, peer] = [0, 1].map(|ordinal| simulator.driver().device(ordinal).unwrap());
        let cache = DeviceCache::with_config(&own, Config::new()).unwrap();
        let tracked = Tracked::new(cache.new_instance().unwrap().alloc(1024).unwrap());
        tracked.sharing.get_or_init(Box::default).lock().peers.push(peer.clone());
        let reader = peer.new_stream().unwrap();
        reader.delay(Duration::from_millis(1)).unwrap();

        drop(tracked);
        peer.poll_deferred();
        assert_eq!(reader.is_idle(), Ok(false));
        assert_eq!(cache.stats().live_buffers, 1);

        peer.synchronize().unwrap();
        assert_eq!(cache.stats().live_buffers, 0);
    }
}
