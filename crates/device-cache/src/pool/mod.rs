//! What the streams of a cache share. Only misses, trims and statistics come here.
//!
//! The pool's lock is taken before a shard's. It is not held while waiting for queued work, though
//! a free of plain memory waits for any that was queued since the device was seen idle.

mod check;
mod exchange;
mod gather;
mod holes;
mod large;
mod pressure;
mod report;
mod small;
mod trim;
mod turns;
mod waiting;
mod whole;

use std::sync::{Arc, Mutex, MutexGuard};

use gpu_sys::{Device, Stream};
use vramp_placement::{Heap, Search};

use crate::backing::{Attempt, Purpose, Store, Views};
use crate::error::check_not_forked;
use crate::family::Family;
use crate::graphs::Arena;
use crate::holding::Holding;
use crate::instance::Lease;
use crate::lock::lock;
use crate::request::{ByClass, Request};
use crate::shard::Shard;
use crate::stats::Usage;
use crate::strategy::{Placer, placer_for};
use crate::tracking::Tracker;
use crate::{Config, Instance, Result, Reuse, Strategy};
pub(crate) use trim::{Deadline, unless_held_off};
use turns::Turns;

/// Whether a request may wait.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Patience {
    None,
    Bounded,
}

/// How hard an attempt looks for room.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd)]
enum Effort {
    /// It overlooks scraps, and leaves small blocks their own pages.
    Usual,
    /// It uses every idle byte.
    Utmost,
    /// It even pins a segment for a small block, since a trim has not helped.
    LastResort,
}

/// A request for which its shard has no room at hand.
#[derive(Clone, Copy)]
pub(crate) struct Miss<'a> {
    pub lease: &'a Lease,
    pub len: usize,
    pub request: Request,
    patience: Patience,
    effort: Effort,
}

impl Miss<'_> {
    /// Whether everything else has been tried.
    pub fn is_last_resort(&self) -> bool {
        self.effort == Effort::LastResort
    }

    fn shard(&self) -> &Shard {
        &self.lease.shard
    }

    fn search(&self) -> Search {
        if self.effort == Effort::Usual { Search::Quick } else { Search::Full }
    }

    /// Whether its stream may be made to wait for others. During a collective their present end
    /// may be a kernel that waits for this stream.
    fn can_wait_on_gpu(&self) -> gpu_sys::Result<bool> {
        let stream = &self.lease.stream;
        Ok(self.patience == Patience::Bounded
            && stream.is_in_reach()
            && !stream.device().frees_are_held_off()
            && !stream.is_capturing()?)
    }
}

pub(crate) struct Pool {
    pub device: Device,
    /// With the strategy that is really in use.
    pub config: Config,
    pub fallback_reason: Option<gpu_sys::Error>,
    pub placer: Box<dyn Placer>,
    pub family: Arc<Family>,
    pub tracker: Tracker,
    /// Shared only with the release that the drop defers.
    state: Arc<Mutex<State>>,
}

pub(crate) struct State {
    shards: Vec<Arc<Shard>>,
    /// Finished memory that no shard holds.
    unowned: ByClass<Heap>,
    store: Store,
    views: Views,
    turns: Turns,
    reuse: Reuse,
    /// Exact if the shards update it. Otherwise only its peaks count, as sampled on misses.
    usage: Arc<Usage>,
    exact_peaks: bool,
    /// The most bytes seen allocated since the last trim. The slack is measured from it.
    demand: u64,
    /// Whether small blocks have taken memory from large ones.
    lent_to_small: bool,
    placed_by_retired: u64,
    refusals: u64,
}

impl Pool {
    pub fn new(device: &Device, family: Arc<Family>, mut config: Config) -> Result<Arc<Self>> {
        config.validate()?;
        check_not_forked(device.origin())?;
        device.poll_deferred();
        let wants_pages = config.strategy == Strategy::Paged;
        let fallback_reason = wants_pages.then(|| device.probe_mapping().err()).flatten();
        if let Some(error) = &fallback_reason {
            if matches!(error.kind(), gpu_sys::ErrorKind::DeviceLost | gpu_sys::ErrorKind::Exiting)
            {
                return Err(error.clone().into());
            }
            tracing::warn!(%error, "mapped memory does not work, so the cache uses segments");
            config.strategy = Strategy::Segments;
        }
        let state = State {
            shards: Vec::new(),
            unowned: ByClass::default(),
            store: Store::new(device, &config, family.budget.clone(), Purpose::General),
            views: Views::new(device, Purpose::General),
            turns: Turns::default(),
            reuse: config.reuse,
            usage: Arc::default(),
            exact_peaks: config.exact_peaks,
            demand: 0,
            lent_to_small: false,
            placed_by_retired: 0,
            refusals: 0,
        };
        let pool = Arc::new(Self {
            device: device.clone(),
            placer: placer_for(device, &config)?,
            config,
            fallback_reason,
            family,
            tracker: Tracker::default(),
            state: Arc::new(Mutex::new(state)),
        });
        pool.family.add(&pool);
        Ok(pool)
    }

    pub fn instance(self: &Arc<Self>, stream: &Stream) -> Instance {
        let mut state = self.state();
        // What can be done with a stream depends on how it is known, not only on which it is.
        let key = (stream.id(), stream.is_in_reach());
        if let Some(shard) = state.shards.iter().find(|shard| shard.key == key) {
            return Instance::new(self, shard, stream);
        }
        // A program that makes streams and never misses would otherwise pile up shards. If this
        // fails they stay, and the next miss reports why.
        let _ = state.retire_closed_shards();
        let shared_usage = state.exact_peaks.then(|| state.usage.clone());
        let shard = Arc::new(Shard::new(stream, shared_usage));
        state.shards.push(shard.clone());
        Instance::new(self, &shard, stream)
    }

    /// Places and counts a buffer for which its shard has no room at hand.
    pub fn alloc(
        &self,
        lease: &Lease,
        len: usize,
        request: Request,
        patience: Patience,
    ) -> Result<Holding> {
        let miss = Miss { lease, len, request, patience, effort: Effort::Usual };
        // It may hold a dropped cache's pages, a graph's buffers, or a half-made mapping that is in
        // our way. It runs other code, and so not under the lock.
        self.device.poll_deferred();
        if let Some(holding) = self.attempt(&mut self.state(), &miss)? {
            return Ok(holding);
        }
        tracing::debug!(len, "memory is short");
        let miss = Miss { effort: Effort::Utmost, ..miss };
        self.relieve(len, patience, || self.reclaim(&miss), || self.describe_shortage(&miss))
    }

    /// The private pools that were made from it.
    pub fn private_pools(&self) -> Vec<Arc<Arena>> {
        let mut pools = self.family.private_pools();
        pools.retain(|pool| std::ptr::eq(&*pool.parent, self));
        pools
    }

    fn attempt(&self, state: &mut State, miss: &Miss<'_>) -> Attempt<Holding> {
        if state.is_beyond_limit(miss) {
            return Ok(None);
        }
        state.retire_closed_shards()?;
        state.free_finished_lingering()?;
        let holding = self.placer.place(state, miss)?;
        if let Some(holding) = &holding {
            let (shard, size) = (miss.shard(), holding.size(miss.len));
            shard.state.with(|state| shard.count_alloc(state, miss.len, size));
            state.sample_usage();
        }
        Ok(holding)
    }

    fn state(&self) -> MutexGuard<'_, State> {
        lock(&self.state)
    }
}

impl State {
    /// Whether live buffers alone leave the request no room.
    fn is_beyond_limit(&self, miss: &Miss<'_>) -> bool {
        self.allocated() + miss.len as u64 > self.store.capacity()
    }
}
