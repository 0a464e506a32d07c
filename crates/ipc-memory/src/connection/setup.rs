//! Setting a connection up. Both sides take the same steps.

use std::sync::Arc;

use super::Connection;
use super::side::buffer_over;
use crate::pacing::poll_until;
use crate::segment::{Segment, granule};
use crate::wire::{Message, Role};
use crate::{Backing, ErrorKind, Result};

/// How far a [`Connection`] is set up.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Stage {
    /// The socket is open.
    Connected,
    /// The peer speaks this version of the protocol.
    Greeted,
    /// Both sides' local memory exists, and has been sent to the peer.
    Offered,
    /// The peer's memory is mapped here.
    Mapped,
    /// Ours is mapped there too.
    Ready,
}

impl Connection {
    /// How far it is set up.
    pub fn stage(&self) -> Stage {
        self.stage
    }

    /// Takes all steps up to [`Stage::Ready`], which the peer must be doing too.
    pub fn establish(&mut self) -> Result<()> {
        while self.advance()? < Stage::Ready {}
        Ok(())
    }

    /// Takes one step, and waits for at most the timeout if that needs the peer's last one.
    ///
    /// After a timeout it can be repeated. Any other error ends the connection.
    pub fn advance(&mut self) -> Result<Stage> {
        self.check()?;
        let outcome = match self.stage {
            Stage::Connected => self
                .channel
                .await_greeting(Role::Connection, self.deadline())
                .map(|_| Stage::Greeted),
            Stage::Greeted => self.offer().map(|()| Stage::Offered),
            Stage::Offered => self.map_offers().map(|()| Stage::Mapped),
            Stage::Mapped => self.await_mapping().map(|()| Stage::Ready),
            Stage::Ready => Ok(Stage::Ready),
        };
        self.stage = outcome.map_err(|error| self.fail_unless_late(error))?;
        Ok(self.stage)
    }

    fn offer(&mut self) -> Result<()> {
        let device = self.instance.stream().device();
        // The connection's own stream may be far behind.
        let (stream, granule) = (device.new_stream()?, granule(device, Backing::Pages));
        let inbox_len = self.config.segment_size.max(1).checked_next_multiple_of(granule);
        let create = |len| Segment::create(&stream, len, Backing::Pages);
        let segments = [create(granule)?, create(inbox_len.ok_or(ErrorKind::OutOfMemory)?)?];
        poll_until(self.deadline(), || Ok(segments[0].is_zeroed()? && segments[1].is_zeroed()?))?;
        let segments = segments.map(Arc::new);
        self.inbox = Some(segments[1].clone());
        for (segment, side) in segments.into_iter().zip([&mut self.send, &mut self.receive]) {
            self.channel.send(Message::Offer { len: segment.len as u64 }, segment.export()?.1);
            side.local = Some(buffer_over(segment, &self.instance)?);
        }
        Ok(())
    }

    fn map_offers(&mut self) -> Result<()> {
        let (device, deadline) = (self.instance.stream().device(), self.deadline());
        for side in [&mut self.receive, &mut self.send].into_iter().filter(|it| it.remote.is_none())
        {
            let segment = match self.channel.receive_by(deadline)? {
                (Message::Offer { len }, descriptor) => {
                    Segment::import(device, len, (None, descriptor))?
                }
                (other, _) => return Err(other.out_of_place()),
            };
            side.remote = Some(buffer_over(Arc::new(segment), &self.instance)?);
        }
        self.channel.send(Message::Mapped, None);
        Ok(())
    }

    fn await_mapping(&self) -> Result<()> {
        match self.channel.receive_by(self.deadline())?.0 {
            Message::Mapped => Ok(()),
            other => Err(other.out_of_place()),
        }
    }
}
