//! Messages of device memory. Each inbox holds one at a time.

use device_cache::Buffer;
use gpu_sys::sync::Deadline;

use super::side::finish;
use super::{Connection, Stage};
use crate::error::{check_not_forked, require};
use crate::wire::Message;
use crate::{ErrorKind, Result};

impl Connection {
    /// Copies `message` into the peer's inbox, after the work queued on it so far.
    ///
    /// It first waits for the peer to take the last message, and after a timeout there can be
    /// repeated. It then waits for the copy, and a failure there ends the connection.
    pub fn send(&mut self, message: &Buffer) -> Result<()> {
        self.check().and_then(|()| self.check_usable(message))?;
        let room = self.send.remote().map_or(0, |inbox| inbox.len);
        require(
            message.len() <= room,
            ErrorKind::InvalidArgument("the message is longer than the peer's inbox"),
        )?;
        self.listen_until(self.deadline(), |it| !it.is_sent && !it.channel.has_ended())?;
        self.check_usable(message)?;
        let (deadline, inbox) =
            (self.deadline(), self.send.remote.as_mut().expect("the connection is ready"));
        let copied = inbox.copy_from(message).map_err(Into::into);
        let copied = copied.and_then(|()| finish_copy(inbox, deadline));
        copied.map_err(|error| self.fail(error))?;
        self.channel.send(Message::Sent { len: message.len() as u64 }, None);
        self.is_sent = true;
        Ok(())
    }

    /// Waits for a message, copies it to the start of `buffer`, and returns its length.
    ///
    /// A message that has arrived can be received after the peer has gone. After a timeout, or if
    /// `buffer` is too short, the call can be repeated.
    pub fn receive(&mut self, buffer: &mut Buffer) -> Result<usize> {
        check_not_forked(self.instance.stream().device())?;
        self.check_usable(buffer)?;
        self.listen_until(self.deadline(), |it| it.inbound.is_some())?;
        // Another thread may have begun a capture during the wait.
        self.check_usable(buffer)?;
        let len = self.inbound.unwrap_or_default();
        let inbox = self.inbox.clone().expect("the connection is ready");
        let ptr = inbox.ptr;
        // SAFETY: the message lies in the inbox, whose stream this is, and the peer writes no other
        // before it is told.
        let message = unsafe { inbox.into_buffer(&self.instance, ptr, len) }?;
        buffer.copy_from(&message)?;
        finish_copy(&message, self.deadline())?;
        self.inbound = None;
        self.channel.send(Message::Taken, None);
        Ok(len)
    }

    /// Receives into a new buffer of the connection's instance, if a message arrives by `deadline`.
    #[cfg(feature = "async")]
    pub(crate) fn receive_by(&mut self, deadline: Deadline) -> Result<Buffer> {
        self.check_usable(&self.instance.alloc(0)?)?;
        self.listen_until(deadline, |it| it.inbound.is_some())?;
        let mut buffer = self.instance.alloc(self.inbound.unwrap_or_default())?;
        self.receive(&mut buffer).map(|_| buffer)
    }

    fn check_usable(&self, buffer: &Buffer) -> Result<()> {
        if self.stage != Stage::Ready {
            self.check()?;
            return Err(ErrorKind::InvalidArgument("the connection is not established yet").into());
        }
        let (own, theirs) = (self.instance.stream(), buffer.stream());
        require(
            own.device() == theirs.device(),
            ErrorKind::InvalidArgument("the buffer is of another device"),
        )?;
        Ok(own.refuse_capture().and_then(|()| theirs.refuse_capture())?)
    }

    fn listen_until(&mut self, deadline: Deadline, is_done: impl Fn(&Self) -> bool) -> Result<()> {
        let room = self.receive.local().map_or(0, |inbox| inbox.len);
        while !is_done(self) {
            self.check()?;
            match self.channel.receive_by(deadline).map_err(|error| self.fail_unless_late(error))?.0
            {
                Message::Sent { len } if self.inbound.is_none() && len <= room as u64 => {
                    self.inbound = Some(len as usize)
                }
                Message::Taken if self.is_sent => self.is_sent = false,
                other => return Err(self.fail(other.out_of_place())),
            }
        }
        Ok(())
    }
}

/// Another thread may have begun a capture at the last moment. The copy has then not run.
fn finish_copy(inbox: &Buffer, deadline: Deadline) -> Result<()> {
    let why = "another thread's capture of the stream has taken the copy";
    require(!inbox.is_kept_by_graph(), ErrorKind::InvalidArgument(why))?;
    finish(inbox, deadline)
}
