//! What the streams of a cache share. Only misses, trims and statistics come here.
//!
//! The pool's lock is taken before a shard's. It is not held while waiting for queued work, though
//! a free of plain memory waits for any that was queued since the device was seen idle, and
//! `driver-pool` waits for a moment to see an allocation happen.

mod abandoned;
mod alternation;
mod check;
mod deadline;
mod exchange;
mod gather;
mod holes;
mod large;
mod pressure;
mod report;
mod small;
mod snapshot;
mod teardown;
mod throttle;
mod trim;
mod usage;
mod waiting;
mod whole;

use std::panic::Location;
use std::sync::{Arc, Mutex, MutexGuard};

use gpu_sys::{Device, HiddenCaptures, Stream};
use vramp_placement::{Heap, Search};

use crate::backing::{Attempt, Purpose, Store, Views};
use crate::error::check_not_forked;
use crate::family::Family;
use crate::graphs::Arena;
use crate::holding::Holding;
use crate::instance::Lease;
use crate::lock::lock;
use crate::observer::Observer;
use crate::record::{Event, Recording};
use crate::request::{ByClass, Request};
use crate::shard::Shard;
use crate::snapshot::{OomFile, Refused};
use crate::stats::Usage;
use crate::strategy::{Placer, placer_for};
use crate::tracking::{CallSite, Tracker};
use crate::{Config, Instance, Result, Reuse, Strategy};
use alternation::Alternation;
pub(crate) use deadline::Deadline;
pub(crate) use trim::unless_held_off;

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
    /// A trim has not helped. So it even pins a segment for a small block, and takes other streams'
    /// holes under [`Reuse::Never`].
    LastResort,
}

/// A request for which its shard has no room at hand.
#[derive(Clone, Copy)]
pub(crate) struct Miss<'a> {
    pub lease: &'a Lease,
    pub len: usize,
    pub request: Request,
    site: Option<&'a Arc<CallSite>>,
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
    /// may be a kernel that waits for this stream. With hidden waits it may be so at any time.
    fn can_wait_on_gpu(&self, reuse: Reuse) -> gpu_sys::Result<bool> {
        let stream = &self.lease.stream;
        Ok(self.patience == Patience::Bounded
            && (reuse == Reuse::Wait || !self.shard().timeline.covers_device)
            && stream.is_in_reach()
            && !stream.device().frees_are_held_off()
            && !stream.is_capturing()?)
    }
}

pub(crate) struct Pool {
    pub device: Device,
    /// Set in a named pool.
    pub name: Option<Box<str>>,
    /// With the strategy that is really in use.
    pub config: Config,
    pub fallback_reason: Option<gpu_sys::Error>,
    pub placer: Box<dyn Placer>,
    pub family: Arc<Family>,
    pub tracker: Tracker,
    pub recording: Option<Recording>,
    pub oom_file: Option<Arc<OomFile>>,
    /// Set if the settings let it spare the captures that nobody announces.
    hidden_captures: Option<HiddenCaptures>,
    /// Shared only with the release that the drop defers.
    state: Arc<Mutex<State>>,
}

pub(crate) struct State {
    shards: Vec<Arc<Shard>>,
    /// Finished memory that no shard holds.
    unowned: ByClass<Heap>,
    pub store: Store,
    views: Views,
    alternation: Alternation,
    reuse: Reuse,
    keeps_addresses: bool,
    /// Exact if the shards update it. Otherwise only its peaks count, as sampled on misses.
    usage: Arc<Usage>,
    exact_peaks: bool,
    /// The most bytes seen allocated since the last trim. The slack is measured from it.
    demand: u64,
    /// What may be pending beyond `max_pending`, since waits for it have run out.
    tolerated: u64,
    /// Whether small blocks have taken memory from large ones.
    lent_to_small: bool,
    placed_by_retired: u64,
    refusals: u64,
}

impl Pool {
    /// A named pool comes with the pool that it is made from, whose files it shares.
    pub fn new(
        device: &Device,
        family: Arc<Family>,
        mut config: Config,
        named: Option<(&str, &Pool)>,
    ) -> Result<Arc<Self>> {
        config.validate_for(device)?;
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
        config.exportable =
            config.exportable && config.strategy == Strategy::Paged && device.can_export_pages();
        let placer = placer_for(device, &config)?;
        let oom_file = match (named.and_then(|(_, it)| it.oom_file.clone()), &config.oom_snapshot) {
            (None, Some(path)) => Some(Arc::new(OomFile::new(path, device)?)),
            (shared, _) => shared,
        };
        let shared = named.and_then(|(name, it)| Some(it.recording.as_ref()?.add_named_pool(name)));
        let recording = match (shared, &config.record) {
            (None, Some(path)) => Some(Recording::start(path, device)?),
            (shared, _) => shared,
        };
        let state = State {
            shards: Vec::new(),
            unowned: ByClass::default(),
            store: Store::new(device, &config, family.budget.clone(), Purpose::General),
            views: Views::new(device, &config, Purpose::General),
            alternation: Alternation::default(),
            reuse: config.reuse,
            keeps_addresses: config.keeps_addresses(),
            usage: Arc::default(),
            exact_peaks: config.exact_peaks || recording.is_some(),
            demand: 0,
            tolerated: 0,
            lent_to_small: false,
            placed_by_retired: 0,
            refusals: 0,
        };
        let pool = Arc::new(Self {
            device: device.clone(),
            name: named.map(|(name, _)| name.into()),
            placer,
            hidden_captures: config
                .spares_hidden_captures()
                .then(|| device.expect_hidden_captures()),
            config,
            fallback_reason,
            family,
            tracker: Tracker::default(),
            recording,
            oom_file,
            state: Arc::new(Mutex::new(state)),
        });
        pool.family.add(&pool);
        Ok(pool)
    }

    pub fn instance(self: &Arc<Self>, stream: &Stream) -> Instance {
        let mut state = self.state();
        let key = Shard::key_of(stream);
        if let Some(shard) = state.shards.iter().find(|shard| shard.key == key) {
            return Instance::new(self, shard, stream);
        }
        // A program that makes streams and never misses would otherwise pile up shards. If this
        // fails they stay, and the next miss reports why.
        let _ = state.tidy_closed_shards();
        let observer = state.exact_peaks.then(|| Observer {
            usage: state.usage.clone(),
            stream: stream.id(),
            tap: self.recording.as_ref().map(|recording| recording.tap.clone()),
        });
        let shard = Arc::new(Shard::new(stream, self.config.hidden_waits, observer));
        state.shards.push(shard.clone());
        Instance::new(self, &shard, stream)
    }

    /// Places and counts a buffer for which its shard has no room at hand.
    pub fn alloc(
        &self,
        lease: &Lease,
        (len, request): (usize, Request),
        patience: Patience,
        site: Option<&Arc<CallSite>>,
    ) -> Result<Holding> {
        let miss = Miss { lease, len, request, site, patience, effort: Effort::Usual };
        // It may hold a dropped cache's pages, a graph's buffers, or a half-made mapping that is in
        // our way. It runs other code, and so not under the lock.
        self.device.poll_deferred();
        self.config.watcher.iter().for_each(|watcher| watcher.missed());
        if let Some(holding) = self.attempt_throttled(&miss)? {
            return Ok(holding);
        }
        if let Some(holding) = self.attempt(&mut self.state(), &miss)? {
            return Ok(holding);
        }
        tracing::debug!(len, "memory is short");
        let miss = Miss { effort: Effort::Utmost, ..miss };
        let refused = Refused { stream: &lease.stream, site, patience, arena: None };
        let reclaim = |deadline| self.reclaim(&miss, deadline);
        self.relieve(len, patience, reclaim, || self.describe_shortage(&miss))
            .map_err(|error| self.report_refusal(error, &refused))
    }

    /// What an allocation at `location` counts under, if the pool tracks.
    pub fn site_at(&self, location: &'static Location<'static>) -> Option<Arc<CallSite>> {
        self.config.track.then(|| self.tracker.site(location))
    }

    /// Records an event, which is made from the pool's number in the trace.
    #[inline]
    pub fn note(&self, event: impl FnOnce(u32) -> Event) {
        if let Some(Recording { tap, .. }) = &self.recording {
            tap.note(event(tap.pool));
        }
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
        state.tidy_closed_shards()?;
        state.free_finished_lingering()?;
        let holding = self.placer.place(state, miss)?;
        if let Some(holding) = &holding {
            let shard = miss.shard();
            shard.state.with(|state| shard.admit(state, holding, miss.len, miss.site));
            state.sample_usage();
        }
        Ok(holding)
    }

    fn state(&self) -> MutexGuard<'_, State> {
        lock(&self.state)
    }
}

impl State {
    /// Whether all idle memory and the room to grow add up to the request.
    fn could_hold(&self, miss: &Miss<'_>) -> gpu_sys::Result<bool> {
        Ok(self.idle_bytes() + self.store.room(true)? >= miss.request.size)
    }

    /// Whether live buffers alone leave the request no room.
    fn is_beyond_limit(&self, miss: &Miss<'_>) -> bool {
        self.allocated() + miss.len as u64 > self.store.capacity()
    }
}
