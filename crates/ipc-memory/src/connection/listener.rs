//! Accepting connections.

use std::fmt;
use std::path::Path;

use device_cache::Instance;
use gpu_sys::sync::Deadline;
use rustix::event::{PollFd, PollFlags};

use super::Connection;
use crate::error::check_not_forked;
use crate::pacing::{time_left, wait_for};
use crate::wire::{Bound, Message, Refusal, SocketFile};
use crate::{Config, Result};

/// A socket at which [`Connection`]s are accepted. Its drop removes the file.
pub struct Listener {
    socket: Bound,
    file: SocketFile,
    pub(crate) config: Config,
}

impl Listener {
    /// Listens on a Unix socket at `path`. Its connections get these settings.
    pub fn bind(path: impl AsRef<Path>, config: Config) -> Result<Self> {
        let (socket, file) = Bound::new(path.as_ref(), &config)?;
        Ok(Self { socket, file, config })
    }

    /// Waits for the next peer of an allowed user, for at most the timeout.
    ///
    /// It returns before the peer has said anything, so a silent one holds up no other. If the peer
    /// leaves meanwhile, the set-up gives [`PeerGone`](crate::ErrorKind::PeerGone): accept again.
    pub fn accept(&self, instance: &Instance) -> Result<Connection> {
        check_not_forked(instance.stream().device())?;
        let deadline = Deadline::after(self.config.timeout);
        loop {
            match self.socket.accept()? {
                // The peer has left already, as another `bind` does after probing for a dead socket.
                Some(channel) if channel.has_ended() => {}
                Some(channel) if self.config.allows(channel.uid) => {
                    return Ok(Connection::new(channel, instance, self.config.clone()));
                }
                Some(channel) => channel
                    .send(Message::Refused { request: 0, reason: Refusal::AccessDenied }, None),
                None => {}
            }
            wait_for(&mut [PollFd::new(&self.socket, PollFlags::IN)], Some(time_left(deadline)?));
        }
    }
}

impl fmt::Debug for Listener {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Listener").field(&self.file).finish()
    }
}
