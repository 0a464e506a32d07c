//! What the streams of a cache share. Only misses, trims and statistics come here.
//!
//! The pool's lock is taken before a shard's, and is not held while waiting for queued work.

mod addresses;
mod check;
mod exchange;
mod holes;
mod large;
mod pressure;
mod report;
mod sizing;
mod small;
mod stitch;
mod store;
mod trim;
mod turns;
mod views;

use std::sync::{Arc, Mutex, MutexGuard};

use gpu_sys::{Device, DevicePtr, Stream};
use vramp_placement::{Block, BlockId, Heap};

use crate::instance::Lease;
use crate::lock::lock;
use crate::request::{ByClass, Class, Request};
use crate::shard::Shard;
use crate::stats::Usage;
use crate::{Backing, Config, Instance, Result};
use large::Stitching;
use store::Store;
use turns::Turns;
pub(crate) use views::ViewUses;
use views::Views;

/// Where a buffer lies.
pub(crate) enum Placement {
    Block(Block),
    /// In several blocks, which a view shows side by side from `ptr` on.
    Stitched {
        ptr: DevicePtr,
        blocks: Vec<BlockId>,
        view: Arc<ViewUses>,
    },
}

/// `None` means that memory is short, which more effort may mend.
type Attempt<T> = gpu_sys::Result<Option<T>>;

/// How hard an attempt looks for room.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Effort {
    /// It overlooks scraps, and leaves small blocks their own pages.
    Usual,
    /// It uses every idle byte.
    Utmost,
}

pub(crate) struct Pool {
    pub device: Device,
    /// With the backing that is really in use.
    pub config: Config,
    pub fallback_reason: Option<gpu_sys::Error>,
    /// Shared only with the release that the drop defers.
    state: Arc<Mutex<State>>,
}

struct State {
    shards: Vec<Arc<Shard>>,
    /// Finished memory that no shard holds.
    unowned: ByClass<Heap>,
    store: Store,
    views: Views,
    turns: Turns,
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
    pub fn new(device: &Device, mut config: Config) -> Self {
        device.poll_deferred();
        let wants_pages = config.backing == Backing::Pages;
        let fallback_reason = wants_pages.then(|| device.probe_mapping().err()).flatten();
        if let Some(error) = &fallback_reason {
            tracing::warn!(%error, "mapped memory does not work, so the cache uses segments");
            config.backing = Backing::Segments;
        }
        let state = State {
            shards: Vec::new(),
            unowned: ByClass::default(),
            store: Store::new(device, &config),
            views: Views::new(device),
            turns: Turns::default(),
            placed_by_retired: 0,
            usage: Arc::default(),
            exact_peaks: config.exact_peaks,
            demand: 0,
            lent_to_small: false,
            refusals: 0,
        };
        Self { device: device.clone(), config, fallback_reason, state: Arc::new(Mutex::new(state)) }
    }

    pub fn instance(self: &Arc<Self>, stream: &Stream) -> Instance {
        let mut state = self.state();
        if let Some(shard) = state.shards.iter().find(|shard| shard.stream == stream.id()) {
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
    pub fn alloc(&self, lease: &Lease, len: usize, request: Request) -> Result<Placement> {
        let attempt = |state: &mut State, effort| state.attempt(&lease.shard, len, request, effort);
        let mut state = self.state();
        if state.allocated() + request.size > state.store.capacity() {
            return Err(self.refuse(&mut state, &lease.shard, len));
        }
        if let Some(placement) = attempt(&mut state, Effort::Usual)? {
            return Ok(placement);
        }
        drop(state);
        tracing::debug!(len, "memory is short");
        match self.alloc_under_pressure(lease, request, |state| attempt(state, Effort::Utmost))? {
            Some(placement) => Ok(placement),
            None => Err(self.refuse(&mut self.state(), &lease.shard, len)),
        }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        lock(&self.state)
    }
}

impl State {
    fn attempt(
        &mut self,
        shard: &Shard,
        len: usize,
        request: Request,
        effort: Effort,
    ) -> Attempt<Placement> {
        self.retire_closed_shards()?;
        self.free_finished_lingering()?;
        let placement = match request.class() {
            Class::Small => self.place_small(shard, request, effort)?.map(Placement::Block),
            Class::Large => self.place_large(shard, request, effort, Stitching::Allowed)?,
        };
        if placement.is_some() {
            shard.state.with(|state| shard.count_alloc(state, len));
            self.sample_usage();
        }
        Ok(placement)
    }
}
