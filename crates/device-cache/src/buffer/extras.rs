//! What a buffer needs beyond one block on one stream, and giving that back after all work on it.

use std::sync::{Arc, OnceLock};

use gpu_sys::Stream;
use gpu_sys::sync::{Scope, SyncPoint};

use super::fence::Fence;
use crate::captures::{KeepAlive, PoolBlock};
use crate::forecast::ColdCount;
use crate::lease::Lease;
use crate::placement::Pieces;
use crate::pool::Growth;
use crate::tracking::SiteCount;

/// The byte that [poisoning](crate::Config::poison) writes. As `f16`, `bf16`, `f32` or `f64` it is a NaN.
pub const POISON: u8 = 0xff;

pub(crate) struct Extras {
    pub pieces: Pieces,
    /// Set if the memory is not the pool's. Its bytes then do not count in the shard.
    pub owner: Option<Owner>,
    /// Other streams that may use it until the drop.
    pub users: Vec<Arc<Lease>>,
    /// Other streams' last work on it.
    pub past_uses: Vec<SyncPoint>,
    pub site_count: Option<SiteCount>,
    pub cold_count: Option<ColdCount>,
    /// Set if a graph or another device may use it after the drop.
    pub keep_alive: OnceLock<Arc<KeepAlive>>,
    /// Set if it can be resized in place.
    pub growth: Option<Arc<Growth>>,
}

pub(crate) enum Owner {
    GraphPool(Box<dyn PoolBlock>),
    /// Other code, with what gives the memory back to it.
    External(Box<dyn FnOnce(Fence) + Send + Sync>),
}

impl Extras {
    pub fn new(pieces: Pieces, owner: Option<Owner>) -> Self {
        let (users, past_uses, site_count, cold_count, keep_alive, growth) = Default::default();
        Self { pieces, owner, users, past_uses, site_count, cold_count, keep_alive, growth }
    }

    /// The work of other streams that may still use the buffer.
    pub fn other_uses(&self) -> impl Iterator<Item = SyncPoint> {
        self.users.iter().map(|user| user.now()).chain(self.past_uses.iter().cloned())
    }

    /// Queues what must follow the work on the buffer, and returns what its blocks must then wait for.
    pub fn prepare_free(&mut self, lease: &Lease) -> Vec<SyncPoint> {
        match self.owner.take() {
            Some(Owner::GraphPool(block)) => {
                let users = self.users.iter().map(|user| &**user).chain([lease]);
                block.free(
                    &Vec::from_iter(users.map(|it| (&it.stream, it.timeline()))),
                    &self.past_uses,
                );
            }
            Some(Owner::External(give_back)) => {
                give_back(Fence::new(self.other_uses().chain([lease.now()])))
            }
            None => {}
        }
        let mut until: Vec<_> =
            self.other_uses().filter(|it| !it.precedes(lease.timeline())).collect();
        let poisoning = lease.pool.config.poison.then(|| lease.pool.poisoning.read());
        let is_poisoned = poisoning.is_some() && self.pieces.size > 0 && !lease.pool.is_asleep();
        if is_poisoned || self.pieces.of_driver.is_some() {
            queue_last_work(&mut self.pieces, lease, is_poisoned, &mut until);
        }
        drop(poisoning);
        if let Some(alias) = self.pieces.alias.take() {
            alias.record(until.iter().cloned().chain([lease.now()]));
        }
        until
    }
}

/// Queues the poison and the driver's free behind every use. A stream of their own keeps the
/// users' streams from waiting for each other. Neither may become part of a captured graph.
fn queue_last_work(
    pieces: &mut Pieces,
    lease: &Lease,
    is_poisoned: bool,
    until: &mut Vec<SyncPoint>,
) {
    let no_capture_begins = lease.stream.device().hold_off_captures();
    let own_stream_will_do = until.is_empty()
        // With hidden waits, the stream does not follow all uses yet.
        && lease.timeline().scope() == Scope::Stream
        && no_capture_begins.is_ok()
        && lease.stream.is_in_reach()
        && lease.stream.is_capturing() == Ok(false);
    let stream = match own_stream_will_do {
        true => Some(lease.stream.clone()),
        false => stream_behind(lease, until),
    };
    if let Some(stream) = stream.as_ref().filter(|_| is_poisoned) {
        // SAFETY: the buffer still owns these bytes, and the stream follows all work on them.
        if let Err(error) = unsafe { stream.fill(pieces.ptr, pieces.capacity as usize, POISON) } {
            tracing::warn!(%error, "a freed buffer was not poisoned");
        }
        until.extend((!own_stream_will_do).then(|| SyncPoint::end_of(stream)));
    }
    if let Some(block) = pieces.of_driver.take() {
        block.release(stream.as_ref());
    }
}

/// A new stream that waits for the lease's stream and for `others`.
fn stream_behind(lease: &Lease, others: &[SyncPoint]) -> Option<Stream> {
    let stream = lease.stream.device().new_stream().ok()?;
    let is_ordered = |SyncPoint { timeline, stamp }: &SyncPoint| {
        timeline.order_before(&stream, *stamp).is_ok_and(|passed| passed >= *stamp)
    };
    others.iter().chain([&lease.now()]).all(is_ordered).then(|| stream.clone())
}
