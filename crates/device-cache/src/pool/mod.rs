//! What the streams of a cache share. Only misses, trims and statistics come here.
//!
//! The pool's lock is not held while waiting for queued work, with two exceptions. A free of plain
//! memory waits for any work that was queued since the device was seen idle, and `driver-pool` waits
//! for a moment to see an allocation happen.

mod abandoned;
mod check;
mod exchange;
mod fixed;
mod gather;
mod gpu_waits;
mod graph_pool_list;
mod group;
mod growable;
mod host_waits;
mod members;
mod miss;
mod phases;
mod pressure;
mod report;
mod shards;
mod shortage;
mod sleep;
mod snapshot;
mod spill;
mod strategy;
mod sweep;
mod teardown;
mod throttle;
mod trim;
mod usage;
mod whole;

use std::any::Any;
use std::panic::Location;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use gpu_sys::lock::{Mutex, MutexGuard, RwLock, rank};
use gpu_sys::sync::Scope;
use gpu_sys::{Device, HiddenCaptures, Stream};
use vramp_pages::{AliasUses, Memory, PageTable, Settings, Supply};
use vramp_placement::policy::Backing;
use vramp_placement::{ByClass, Heap, PageMap, Purpose};

use crate::config::{Config, Reuse, Strategy};
use crate::error::{Result, check_not_forked};
use crate::events::{Event, Events};
use crate::record::Recording;
use crate::request::{BlockRequest, MayBlock, shape_of};
use crate::shard::SharedShard;
use crate::spill_scope::SpillScope;
use crate::stats::Usage;
use crate::tracking::Tracker;
use crate::weak_list::WeakList;
pub use graph_pool_list::GraphPoolList;
pub use group::{Awaiter, Awaiters, DeferredFree, PoolGroup};
pub(crate) use growable::Growth;
use members::Members;
pub(crate) use members::stats_of_undeleted;
pub use members::{GroupMember, Membership};
use phases::PhaseDetector;
use shards::Shards;
pub use sleep::TableRef;
use snapshot::OomFile;
pub use snapshot::Streams;
use spill::{Review, Spill};
use strategy::{Placer, placer_for};
use sweep::Sweeps;
pub(crate) use trim::HostPages;
pub use trim::unless_held_off;

/// The cache's first pool, or a named one.
pub struct Pool {
    /// Whose memory it holds.
    pub device: Device,
    /// What it shares with the cache's other pools.
    pub group: Arc<PoolGroup>,
    /// Set in a named pool.
    pub(crate) name: Option<Box<str>>,
    /// With the strategy that is really in use.
    pub(crate) config: Config,
    pub(crate) fallback_reason: Option<gpu_sys::Error>,
    pub(crate) tracker: Tracker,
    pub(crate) events: Events,
    placer: Box<dyn Placer>,
    recording: Option<Recording>,
    oom_file: Option<Arc<OomFile>>,
    /// Set if the settings let it spare the captures that nobody announces.
    hidden_captures: Option<HiddenCaptures>,
    /// Whether it and its graph pools sleep, or are on their way in or out.
    is_asleep: AtomicBool,
    /// Until it is set, a shortage or a sleep need not ask each instance for its scratch.
    pub(crate) has_had_scratch: AtomicBool,
    /// Shared while poison is queued on a freed block, which a sleep must not overtake.
    pub(crate) poisoning: RwLock<rank::Poisoning>,
    /// The `KeepAlive` of each of its buffers that has one.
    keep_alives: WeakList<dyn Any + Send + Sync>,
    members: Members,
    /// Shared only with the release that the drop defers.
    state: Arc<Mutex<rank::Pool, State>>,
}

struct State {
    shards: Shards,
    /// Finished memory that no shard holds.
    unowned: ByClass<Heap>,
    table: PageTable,
    phases: PhaseDetector,
    sweeps: Sweeps,
    review: Review,
    growable: Vec<growable::Reserved>,
    reuse: Reuse,
    keeps_addresses: bool,
    /// Exact if events update it. Otherwise only its peaks count, as sampled on misses.
    usage: Arc<Usage>,
    is_usage_exact: bool,
    /// The most bytes seen allocated since the last trim. The slack is measured from it.
    demand: u64,
    /// What may be pending beyond `max_pending`, since waits for it have run out.
    tolerated: u64,
    placed_by_retired: u64,
    refusals: u64,
}

impl Pool {
    /// A named pool comes with the pool that it is made from, whose group and files it shares.
    pub(crate) fn new(
        device: &Device,
        mut config: Config,
        named: Option<(&str, &Pool)>,
    ) -> Result<Arc<Self>> {
        config.validate_for(device)?;
        check_not_forked(device.origin())?;
        device.poll_deferred();
        let group = named.map_or_else(|| PoolGroup::new(&config), |(_, it)| it.group.clone());
        if config.source.is_some() && config.strategy == Strategy::Paged {
            config.strategy = Strategy::Segments;
        }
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
        let shared = named.and_then(|(name, it)| {
            Some(it.recording.as_ref()?.add_named_pool(name, config.is_region))
        });
        let recording = match (shared, &config.record) {
            (None, Some(path)) => Some(Recording::start(path, device)?),
            (shared, _) => shared,
        };
        // A strategy without hits needs the sums at each request, and has no fast path to slow down.
        let is_usage_exact = config.exact_peaks || recording.is_some() || placer.largest_hit() == 0;
        let usage = Arc::<Usage>::default();
        let events = Events {
            tap: recording.as_ref().map(|recording| recording.tap.clone()),
            watcher: config.watcher.clone(),
            usage: is_usage_exact.then(|| usage.clone()),
            graph_pool: None,
        };
        let state = State {
            shards: Shards::new(group.dirty_for_captures.clone()),
            unowned: ByClass::default(),
            table: new_page_table(device, (&config, None), &group, &events, named.is_none()),
            phases: PhaseDetector::default(),
            sweeps: Sweeps::default(),
            review: Review::default(),
            growable: Vec::new(),
            reuse: config.reuse,
            keeps_addresses: config.keeps_addresses(),
            usage,
            is_usage_exact,
            demand: 0,
            tolerated: 0,
            placed_by_retired: 0,
            refusals: 0,
        };
        let pool = Arc::new(Self {
            device: device.clone(),
            group,
            name: named.map(|(name, _)| name.into()),
            hidden_captures: config
                .spares_hidden_captures()
                .then(|| device.expect_hidden_captures()),
            config,
            fallback_reason,
            tracker: Tracker::default(),
            events,
            placer,
            recording,
            oom_file,
            is_asleep: AtomicBool::new(false),
            has_had_scratch: AtomicBool::new(false),
            poisoning: RwLock::default(),
            keep_alives: WeakList::default(),
            members: Members::default(),
            state: Arc::new(Mutex::new(state)),
        });
        pool.group.add(&pool);
        Ok(pool)
    }

    /// Runs `body` on the shard of `stream`, which is not retired meanwhile.
    pub(crate) fn with_shard<T>(&self, stream: &Stream, body: impl FnOnce(&SharedShard) -> T) -> T {
        let mut state = self.state();
        if let Some(shard) = state.shards.find(stream) {
            return body(shard);
        }
        // A program that makes streams and never misses would otherwise pile up shards. If this
        // fails they stay, and the next miss reports why.
        let shards = state.shards.len();
        if state.sweeps.begin(shards) {
            let _ = state.tidy_closed_shards();
        }
        let scope = if self.config.hidden_waits { Scope::Device } else { Scope::Stream };
        let shard = state.shards.add(stream, scope, &self.events);
        shard.state.with(|state| state.is_asleep = self.is_asleep());
        body(&shard)
    }

    /// Its settings.
    pub fn config(&self) -> Config {
        self.config.clone()
    }

    /// Whether the settings ask for that, or for a trace.
    pub fn has_exact_peaks(&self) -> bool {
        self.config.exact_peaks || self.recording.is_some()
    }

    /// Requests up to this size are served from their stream's own heaps if there is room.
    pub(crate) fn largest_hit(&self) -> u64 {
        self.placer.largest_hit()
    }

    /// Checks a call's arguments, and notes where it comes from.
    #[track_caller]
    pub(crate) fn request<'a>(
        &self,
        stream: &'a Stream,
        len: usize,
        align: usize,
        may_block: MayBlock,
    ) -> Result<BlockRequest<'a>> {
        let (shape, location) = (shape_of(len, align)?, Location::caller());
        check_not_forked(self.device.origin())?;
        let site = self.config.track.then(|| self.tracker.site(location));
        let spill_scope =
            self.group.spill.as_ref().map_or(SpillScope::Usual, |_| SpillScope::current());
        Ok(BlockRequest {
            stream,
            len,
            traced_len: len,
            shape,
            location,
            site,
            may_block,
            spill_scope,
        })
    }

    fn state(&self) -> MutexGuard<'_, rank::Pool, State> {
        self.state.lock()
    }
}

impl State {
    fn pages(&self) -> &PageMap<Memory, Arc<AliasUses>> {
        self.table.map()
    }
}

/// For the pool that has these `events`, general or for graphs. A `supply` overrides the settings'.
fn new_page_table(
    device: &Device,
    (config, supply): (&Config, Option<Supply>),
    group: &PoolGroup,
    events: &Events,
    is_first: bool,
) -> PageTable {
    let is_for_graphs = events.graph_pool.is_some();
    let headroom_for_spill =
        group.spill.as_ref().map(|_| Spill::headroom(device.total_memory() as u64));
    let settings = Settings {
        purpose: match (is_for_graphs, config.is_region) {
            (true, _) => Purpose::Graphs,
            (false, true) => Purpose::Region,
            (false, false) => Purpose::General,
        },
        supply: supply.unwrap_or(match &config.source {
            Some(source) => Supply::Source(source.clone()),
            None if config.strategy == Strategy::Paged => Supply::Pages,
            None => Supply::Plain,
        }),
        is_exportable: config.exportable,
        // A framework's graph pool keeps all its aliases, whatever the settings for reuse.
        keeps_aliases: config.keeps_addresses() || config.hidden_captures && is_for_graphs,
        may_fill_device: is_first,
        limit: config.limit.map_or(u64::MAX, |limit| limit as u64),
        headroom: headroom_for_spill.unwrap_or(0).max(config.headroom as u64),
        host_budget: group.spill.as_ref().map(|spill| spill.budget.clone()),
    };
    let events = events.clone();
    let listener = Box::new(move |change, page: &_| events.emit(Event::Page(change, page)));
    PageTable::new(device, settings, &group.budget, listener)
}

impl std::fmt::Debug for Pool {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Pool").field(&self.name).field(&self.device).finish()
    }
}
