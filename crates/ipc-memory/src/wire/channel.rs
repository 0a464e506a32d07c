//! Messages to and from one peer. Only `receive_by` waits.

use std::collections::VecDeque;
use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::time::{Duration, Instant};

use gpu_sys::lock::{Mutex, rank};
use gpu_sys::sync::Deadline;
use rustix::event::{PollFd, PollFlags};
use rustix::io::Errno;
use rustix::net::{
    self, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, Shutdown,
};
use rustix::process::{Pid, PidfdFlags, pidfd_open};

use super::message::MAX_LEN;
use super::{Message, Role};
use crate::error::failed_to;
use crate::pacing::{SPIN, time_left, wait_for};
use crate::{ErrorKind, Result};

/// A peer that lets more messages than this pile up is taken to be gone.
const MAX_BACKLOG: usize = 1 << 16;

/// An encoded message, and the descriptor to send with it.
type Unsent = (Vec<u8>, Option<OwnedFd>);

/// A message, and the descriptor that came with it.
pub(crate) type Received = (Message, Option<OwnedFd>);

pub(crate) struct Channel {
    socket: OwnedFd,
    /// Zero if the peer is in a namespace that this process cannot see into.
    pub pid: i32,
    pub uid: u32,
    /// Ready once the peer's process has ended. A child that it forked may keep its socket open.
    peer_process: Option<OwnedFd>,
    /// Whether the peer's process had ended before its pidfd could be opened.
    was_dead: bool,
    own_process: u32,
    /// What the socket has had no room for.
    backlog: Mutex<rank::Leaf, VecDeque<Unsent>>,
}

impl Channel {
    pub(super) fn new(socket: OwnedFd) -> Result<Self> {
        // Not through rustix, whose type for the process cannot hold a zero.
        let mut peer = libc::ucred { pid: 0, uid: u32::MAX, gid: u32::MAX };
        let (raw, mut len) = (socket.as_raw_fd(), size_of_val(&peer) as libc::socklen_t);
        // SAFETY: the option is a `ucred`, and both pointers outlive the call.
        if unsafe {
            libc::getsockopt(
                raw,
                libc::SOL_SOCKET,
                libc::SO_PEERCRED,
                (&raw mut peer).cast(),
                &mut len,
            )
        } != 0
        {
            return Err(failed_to("identify the peer")(std::io::Error::last_os_error()));
        }
        let opened = Pid::from_raw(peer.pid).map(|pid| pidfd_open(pid, PidfdFlags::empty()));
        let was_dead = matches!(opened, Some(Err(Errno::SRCH)));
        let channel = Self {
            socket,
            pid: peer.pid,
            uid: peer.uid,
            peer_process: opened.and_then(Result::ok),
            was_dead,
            own_process: std::process::id(),
            backlog: Mutex::default(),
        };
        if was_dead {
            channel.hang_up();
        }
        Ok(channel)
    }

    /// Whether the peer's process is known to have ended. Never waits.
    pub(super) fn is_peer_dead(&self) -> bool {
        self.was_dead
            || self.peer_process.as_ref().is_some_and(|process| {
                let mut interests = [PollFd::new(process, PollFlags::IN)];
                wait_for(&mut interests, Some(Duration::ZERO));
                !interests[0].revents().is_empty()
            })
    }

    /// Waits for the peer's greeting, and returns its id and the UUID of its device.
    pub fn await_greeting(&self, role: Role, deadline: Deadline) -> Result<(u64, [u8; 16])> {
        match self.receive_by(deadline)?.0 {
            Message::Hello { role: theirs, id, device } if theirs == role => Ok((id, device)),
            Message::Hello { .. } => Err(ErrorKind::WrongService.into()),
            other => Err(other.out_of_place()),
        }
    }

    /// Sends it now or, if the socket is full, in a later `flush`. A failure shows as a hang-up.
    pub fn send(&self, message: Message, descriptor: Option<OwnedFd>) {
        let mut backlog = self.backlog.lock();
        if backlog.len() == MAX_BACKLOG {
            self.hang_up();
        }
        backlog.push_back((message.encode(), descriptor));
        drop(backlog);
        self.flush();
    }

    /// Whether the peer has read all that was sent. A descriptor on its way keeps its memory from
    /// the driver, so one that does not read gets no second.
    pub fn is_drained(&self) -> bool {
        let mut unread: libc::c_int = 0;
        // SAFETY: the request writes an `int`. After a failure it stays zero.
        unsafe { libc::ioctl(self.socket.as_raw_fd(), libc::TIOCOUTQ, &mut unread) };
        self.flush() && unread == 0
    }

    /// Whether the peer has hung up or died, whatever it has left to be received. Never waits.
    pub fn has_ended(&self) -> bool {
        let mut interests = self.interests(false);
        wait_for(&mut interests, Some(Duration::ZERO));
        self.note(&interests)
    }

    /// Says whether everything has been sent.
    pub fn flush(&self) -> bool {
        let mut backlog = self.backlog.lock();
        while let Some((bytes, descriptor)) = backlog.front() {
            let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
            let mut control = SendAncillaryBuffer::new(&mut space);
            let descriptor = descriptor.as_ref().map(AsFd::as_fd);
            if descriptor.is_some() {
                control.push(SendAncillaryMessage::ScmRights(descriptor.as_slice()));
            }
            match net::sendmsg(
                &self.socket,
                &[IoSlice::new(bytes)],
                &mut control,
                SendFlags::NOSIGNAL,
            ) {
                Ok(_) => drop(backlog.pop_front()),
                Err(Errno::INTR) => {}
                Err(Errno::AGAIN) => return false,
                Err(_) => {
                    backlog.clear();
                    self.hang_up();
                }
            }
        }
        true
    }

    /// The next message, if one has come. Those sent before a hang-up come before its error.
    pub fn receive(&self) -> Result<Option<Received>> {
        let mut bytes = [0; MAX_LEN + 1];
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let received = loop {
            let parts = &mut [IoSliceMut::new(&mut bytes)];
            match net::recvmsg(&self.socket, parts, &mut control, RecvFlags::CMSG_CLOEXEC) {
                // A reset is reported once, ahead of what the peer had sent.
                Err(Errno::INTR | Errno::CONNRESET) => {}
                Err(Errno::AGAIN) => return Ok(None),
                Ok(received) if received.bytes > 0 => break received,
                _ => return Err(ErrorKind::PeerGone.into()),
            }
        };
        let descriptor = control.drain().find_map(|message| match message {
            RecvAncillaryMessage::ScmRights(mut descriptors) => descriptors.next(),
            _ => None,
        });
        if received.flags.contains(ReturnFlags::CTRUNC) {
            tracing::warn!("a descriptor was lost: this process may have too many open");
        }
        Ok(Some((Message::decode(&bytes[..received.bytes])?, descriptor)))
    }

    /// Waits for the next message.
    pub fn receive_by(&self, deadline: Deadline) -> Result<Received> {
        let start = Instant::now();
        loop {
            if let Some(received) = self.receive()? {
                return Ok(received);
            }
            let left = time_left(deadline)?;
            if start.elapsed() < SPIN {
                std::thread::yield_now();
                continue;
            }
            let mut interests = self.interests(true);
            wait_for(&mut interests, Some(left));
            self.note(&interests);
        }
    }

    /// Sends what it can, and says what to wait for. A hang-up always ends the wait.
    pub fn interests(&self, wants_messages: bool) -> [PollFd<'_>; 2] {
        let mut flags = PollFlags::RDHUP;
        flags.set(PollFlags::IN, wants_messages);
        flags.set(PollFlags::OUT, !self.flush());
        let ended = match &self.peer_process {
            Some(process) => PollFd::new(process, PollFlags::IN),
            None => PollFd::new(&self.socket, PollFlags::empty()),
        };
        [PollFd::new(&self.socket, flags), ended]
    }

    /// Reads the result of a `poll` on its `interests`, and says whether there is anything to receive.
    pub fn note(&self, interests: &[PollFd<'_>]) -> bool {
        let has_ended = !interests[1].revents().is_empty();
        if has_ended {
            self.hang_up();
        }
        has_ended || !interests[0].revents().difference(PollFlags::OUT).is_empty()
    }

    /// Ends the connection, even if a forked child has a copy of the socket. The child cannot.
    pub fn hang_up(&self) {
        if self.own_process == std::process::id() {
            let _ = net::shutdown(&self.socket, Shutdown::Both);
        }
    }
}

impl Drop for Channel {
    fn drop(&mut self) {
        self.hang_up();
    }
}
