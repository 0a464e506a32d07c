//! Answering a pool's consumers.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::Core;
use super::block_table::{BlockTable, Retired};
use super::tickets::IssuedTicket;
use crate::segment::Segment;
use crate::server::{self, NextWait, PeerId, Peers, Service};
use crate::wire::{Channel, Message, Refusal};
use crate::{Backing, Result};

pub(super) struct PoolService {
    core: Arc<Core>,
    /// Tickets by peer and request, while the producer's work runs, with whether the peer has the segment.
    waiting: BTreeMap<(PeerId, u64), (IssuedTicket, bool)>,
    granted: BTreeMap<(PeerId, u64), IssuedTicket>,
}

impl PoolService {
    pub fn new(core: Arc<Core>) -> Self {
        Self { core, waiting: BTreeMap::new(), granted: BTreeMap::new() }
    }

    fn answer_waiting(&mut self, table: &mut BlockTable, peers: &Peers) {
        let has_news = |(peer, _): &(PeerId, u64),
                        (issued, has_segment): &mut (IssuedTicket, bool)| {
            issued.ready.wait_timeout(std::time::Duration::ZERO) != Ok(false)
                && (*has_segment || peers[peer].channel.is_drained())
        };
        for ((peer, request), (issued, has_segment)) in self.waiting.extract_if(.., has_news) {
            let (channel, (number, segment)) =
                (&peers[&peer].channel, table.segment_of(issued.block));
            let export = || -> Result<_> {
                crate::error::require(issued.ready.is_done()?, crate::ErrorKind::PeerFailed)?;
                if has_segment { Ok((None, None)) } else { segment.export() }
            };
            match export() {
                Ok((legacy, descriptor)) => {
                    channel.send(
                        Message::Granted { request, segment_len: segment.len as u64, legacy },
                        descriptor,
                    );
                    table.note_seen(number, peer);
                    self.granted.insert((peer, request), issued);
                }
                Err(error) => {
                    channel.send(Message::Refused { request, reason: error.into() }, None);
                    table.tickets.put(issued);
                }
            }
        }
    }

    /// Tells the peers of retired segments, and takes out those that they have all unmapped.
    fn take_unmapped(table: &mut BlockTable, peers: &Peers) -> Vec<Retired> {
        for retired in table.retired.iter_mut().filter(|retired| !retired.are_told) {
            let told = retired.mapped_by.iter().map(|peer| &peers[peer].channel);
            told.for_each(|channel| {
                channel.send(Message::Retire { segment: retired.number }, None)
            });
            retired.are_told = true;
        }
        table.retired.extract_if(.., |retired| retired.mapped_by.is_empty()).collect()
    }
}

impl Service for PoolService {
    fn handle(&mut self, peer: PeerId, channel: &Channel, message: Message) -> Result<(), Refusal> {
        let mut table = self.core.table();
        match message {
            Message::Open { request, ticket, has_segment } => {
                let key = (peer, request);
                if request == 0
                    || self.waiting.contains_key(&key)
                    || self.granted.contains_key(&key)
                {
                    return Err(Refusal::Malformed);
                }
                match table.tickets.take(&ticket) {
                    Some(issued) => drop(self.waiting.insert(key, (issued, has_segment))),
                    None => channel
                        .send(Message::Refused { request, reason: Refusal::StaleTicket }, None),
                }
            }
            Message::Cancelled { request } => {
                let waiting = self.waiting.remove(&(peer, request)).map(|(issued, _)| issued);
                // It is neither if it was refused meanwhile.
                if let Some(issued) = waiting.or_else(|| self.granted.remove(&(peer, request))) {
                    table.tickets.put(issued);
                }
            }
            Message::Released { request } => {
                let issued = self.granted.remove(&(peer, request)).ok_or(Refusal::Malformed)?;
                table.remove_ticket(issued.block, false);
            }
            Message::Unmapped { segment } => {
                let retired =
                    table.retired.iter_mut().find(|it| it.number == segment && it.are_told);
                if let Some(retired) = retired {
                    retired.mapped_by.remove(&peer);
                }
            }
            _ => return Err(Refusal::Malformed),
        }
        Ok(())
    }

    fn peer_left(&mut self, peer: PeerId, said_goodbye: bool) {
        let (mut table, its) = (self.core.table(), (peer, 0)..=(peer, u64::MAX));
        table.counts.lost_peers += u64::from(!said_goodbye && !self.core.signals.is_stopping());
        table.was_last_peer_lost = !said_goodbye;
        table.forget_peer(peer, said_goodbye);
        self.waiting
            .extract_if(its.clone(), |_, _| true)
            .for_each(|(_, (issued, _))| table.tickets.put(issued));
        for (_, issued) in self.granted.extract_if(its, |_, _| true) {
            table.remove_ticket(issued.block, !said_goodbye);
        }
    }

    fn tick(&mut self, peers: &Peers, is_stopping: bool) -> NextWait {
        let core = self.core.clone();
        let mut table = core.table();
        table.counts.peers = server::count(peers);
        self.answer_waiting(&mut table, peers);
        while let Some(issued) = table.tickets.take_expired(is_stopping) {
            table.counts.expired_tickets += 1;
            table.remove_ticket(issued.block, false);
        }
        let is_finishing = table.free_finished();
        if is_stopping {
            table.retire_idle();
        }
        let mut unmapped = Self::take_unmapped(&mut table, peers);
        if !unmapped.is_empty() {
            // A free of legacy memory may wait for the GPU, and drops take the lock.
            let bytes =
                unmapped.iter().flat_map(|retired| &retired.kept).map(|it| it.len).sum::<usize>();
            table.in_transit += bytes;
            drop(table);
            unmapped.retain_mut(|it| !Segment::try_release(&mut it.kept, false) && !is_stopping);
            table = core.table();
            table.in_transit -= bytes;
        }
        let awaits_idle = !unmapped.is_empty();
        table.retired.append(&mut unmapped);
        if table.waiters > 0 {
            core.released.notify_all();
        }
        let is_over = is_stopping && table.is_empty();
        NextWait {
            awaits_gpu: is_finishing || awaits_idle || !self.waiting.is_empty(),
            alarm: table.tickets.until_next_expiry(),
            // Legacy memory may not be freed under them, so they are served until they have let go.
            drops_peers: is_over || is_stopping && core.config.backing == Backing::Pages,
            is_over,
        }
    }
}
