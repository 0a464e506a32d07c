//! Two processes that map each other's memory, for a channel in each direction.

mod listener;
mod setup;
mod side;
mod transfer;

use std::fmt;
use std::path::Path;
use std::sync::Arc;

use device_cache::Instance;
use gpu_sys::sync::Deadline;

use crate::error::check_not_forked;
use crate::segment::Segment;
use crate::wire::{self, Channel, Message, Role};
use crate::{Config, Error, ErrorKind, Result};
pub use listener::Listener;
pub use setup::Stage;
pub use side::{Region, Side};

/// A channel in each direction between two processes, on one stream of each.
///
/// | Side | Its local memory | Its remote mapping |
/// |---|---|---|
/// | [Send](Self::send_side) | One page, for the program's own flags | The peer's inbox |
/// | [Receive](Self::receive_side) | The inbox, of [`Config::segment_size`] | The peer's page of flags |
///
/// It can be [destroyed](Self::destroy) or [aborted](Self::abort) at any [`Stage`]. A drop aborts.
pub struct Connection {
    channel: Channel,
    instance: Instance,
    config: Config,
    stage: Stage,
    send: Side,
    receive: Side,
    /// What lies behind the local memory of the receive side.
    inbox: Option<Arc<Segment>>,
    /// Whether the peer's inbox holds a message that it has not taken.
    is_sent: bool,
    /// The length of the message in our inbox.
    inbound: Option<usize>,
    /// Why nothing more can be sent.
    failure: Option<Error>,
}

impl Connection {
    /// Reaches the [`Listener`] at `path`. Both sides then [`establish`](Self::establish) it.
    pub fn connect(path: impl AsRef<Path>, instance: &Instance, config: Config) -> Result<Self> {
        check_not_forked(instance.stream().device())?;
        Ok(Self::new(wire::connect(path.as_ref(), &config)?, instance, config))
    }

    fn new(channel: Channel, instance: &Instance, config: Config) -> Self {
        let device = instance.stream().device().uuid();
        channel.send(Message::Hello { role: Role::Connection, id: 0, device }, None);
        Self {
            channel,
            instance: instance.clone(),
            config,
            stage: Stage::Connected,
            send: Side::UNMAPPED,
            receive: Side::UNMAPPED,
            inbox: None,
            is_sent: false,
            inbound: None,
            failure: None,
        }
    }

    /// Whether the peer is still there. Never waits.
    pub fn is_connected(&self) -> bool {
        self.check().is_ok() && !self.channel.has_ended()
    }

    /// The side from which this process sends.
    pub fn send_side(&self) -> &Side {
        &self.send
    }

    /// The side on which it receives.
    pub fn receive_side(&self) -> &Side {
        &self.receive
    }

    /// Waits for the stream's work, for at most the timeout, then frees all four mappings and tells
    /// the peer. It never waits for the peer. After an error it has aborted instead.
    pub fn destroy(mut self) -> Result<()> {
        check_not_forked(self.instance.stream().device())?;
        let deadline = self.deadline();
        self.send.finish(deadline).and_then(|()| self.receive.finish(deadline))?;
        (self.send, self.receive, self.inbox) = (Side::UNMAPPED, Side::UNMAPPED, None);
        self.channel.send(Message::Goodbye, None);
        Ok(())
    }

    /// Hangs up at once. Each mapping is freed as soon as the work queued so far has finished.
    pub fn abort(self) {}

    fn deadline(&self) -> Deadline {
        Deadline::after(self.config.timeout)
    }

    fn check(&self) -> Result<()> {
        check_not_forked(self.instance.stream().device())?;
        self.failure.clone().map_or(Ok(()), Err)
    }

    /// Ends the connection for good, so that the peer does not wait for this side.
    fn fail(&mut self, error: Error) -> Error {
        self.channel.hang_up();
        if error.kind() == &ErrorKind::Timeout {
            // A timeout invites a retry, so later calls get another error.
            self.failure.get_or_insert(ErrorKind::Closed.into());
            return error;
        }
        self.failure.get_or_insert(error).clone()
    }

    /// As `fail`, but after a timeout the call can be repeated.
    fn fail_unless_late(&mut self, error: Error) -> Error {
        if error.kind() == &ErrorKind::Timeout { error } else { self.fail(error) }
    }
}

impl fmt::Debug for Connection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Connection({:?} with process {})", self.stage, self.channel.pid)
    }
}
