//! The settings of a cache.

mod parse;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use gpu_sys::SegmentSource;

use crate::error::OutOfMemory;
use crate::watcher::Watcher;

pub(crate) const DEFAULT_MAX_WAIT: Duration = Duration::from_secs(10);

/// How a cache gets memory from the driver and hands it out.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Strategy {
    /// Mapped pages. Idle ones can be joined at new addresses, so holes are not wasted.
    #[default]
    Paged,
    /// Plain allocations that are split and merged. One returns to the driver only when wholly
    /// idle. [`Paged`](Self::Paged) falls back to this where virtual memory does not work.
    Segments,
    /// One plain allocation for each buffer, cached by sizes that rise geometrically.
    Binned,
    /// One plain allocation for each buffer, reused for a request of nearly the same size. Idle ones
    /// are released, if the device is idle, rather than let the pool grow beyond its highest demand.
    Fitted,
    /// The driver's own stream-ordered pool.
    DriverPool,
    /// One plain allocation of the exact size for each buffer, never reused, so that Compute
    /// Sanitizer sees overruns. Freed ones pile up until the device is seen idle or is full.
    Direct,
}

/// When one stream may get memory that another has freed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Reuse {
    /// Once the work on it has finished or is ordered ahead. A stream is made to wait for another
    /// only when memory is short.
    #[default]
    Finished,
    /// Also by making the stream wait on the GPU, rather than reserve more. This saves memory,
    /// and can cost overlap.
    Wait,
    /// Not before memory is short, while the other has an instance or a buffer. Idle pages are then
    /// returned to the driver and got anew, and only as a last resort do holes change stream.
    Never,
}

#[derive(Clone)]
pub(crate) struct PressureCallback(pub Arc<dyn Fn(&OutOfMemory) -> bool + Send + Sync>);

impl std::fmt::Debug for PressureCallback {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("PressureCallback")
    }
}

/// The settings of a [`DeviceCache`](crate::DeviceCache), made in code or [from text](Self::apply).
#[derive(Clone, Debug)]
#[must_use]
pub struct Config {
    pub(crate) strategy: Strategy,
    pub(crate) reuse: Reuse,
    pub(crate) hidden_waits: bool,
    pub(crate) hidden_captures: bool,
    pub(crate) max_pending: Option<u32>,
    pub(crate) exportable: bool,
    /// Whether the pool is made in order to be put to sleep.
    pub(crate) is_region: bool,
    pub(crate) limit: Option<usize>,
    pub(crate) headroom: usize,
    pub(crate) spill: usize,
    pub(crate) spill_idle: Duration,
    pub(crate) max_wait: Duration,
    pub(crate) exact_peaks: bool,
    pub(crate) track: bool,
    pub(crate) poison: bool,
    pub(crate) record: Option<PathBuf>,
    pub(crate) oom_snapshot: Option<PathBuf>,
    pub(crate) max_split_size: Option<usize>,
    pub(crate) bin_growth: usize,
    pub(crate) min_bin: usize,
    pub(crate) max_bin: usize,
    pub(crate) max_cached: Option<usize>,
    pub(crate) on_pressure: Option<PressureCallback>,
    pub(crate) source: Option<Arc<dyn SegmentSource>>,
    pub(crate) watcher: Option<Arc<dyn Watcher>>,
}

impl Default for Config {
    fn default() -> Self {
        Self::new()
    }
}

impl Config {
    /// The defaults. The environment is not read.
    pub fn new() -> Self {
        Self {
            strategy: Strategy::default(),
            reuse: Reuse::default(),
            hidden_waits: false,
            hidden_captures: false,
            max_pending: None,
            exportable: false,
            is_region: false,
            limit: None,
            headroom: 0,
            spill: 0,
            spill_idle: Duration::from_secs(30),
            max_wait: DEFAULT_MAX_WAIT,
            exact_peaks: false,
            track: false,
            poison: false,
            record: None,
            oom_snapshot: None,
            max_split_size: None,
            bin_growth: 2,
            min_bin: 512,
            max_bin: usize::MAX,
            max_cached: None,
            on_pressure: None,
            source: None,
            watcher: None,
        }
    }

    /// How memory is got and handed out.
    pub fn strategy(self, strategy: Strategy) -> Self {
        Self { strategy, ..self }
    }

    /// When memory passes between streams.
    pub fn reuse(self, reuse: Reuse) -> Self {
        Self { reuse, ..self }
    }

    /// For programs that free a block which another stream still uses, and only then make its own
    /// stream wait for that one. Memory then changes stream or is unmapped only after all work that
    /// the whole device had been given by the free. That holds after a known wait too.
    ///
    /// Every graph capture must be announced. While one is open, or before CUDA 12.5,
    /// [`Buffer::free_on`](crate::Buffer::free_on) cannot wait for other streams. Those drivers
    /// also refuse it together with [`poison`](Self::poison) or [`Strategy::DriverPool`].
    pub fn hidden_waits(self, hidden_waits: bool) -> Self {
        Self { hidden_waits, ..self }
    }

    /// For programs whose graphs the cache cannot see: they may be captured unannounced, and may
    /// use a buffer after it is freed. It takes effect with [`Reuse::Never`].
    ///
    /// A freed address then stays mapped, and with its stream, until a trim or a shortage. And the
    /// device [expects hidden captures](gpu_sys::HiddenCaptures), unless a setting needs an event on
    /// the whole device: a bounded [`max_wait`](Self::max_wait), [`poison`](Self::poison), or a
    /// strategy other than [`Strategy::Paged`] and [`Strategy::Segments`].
    pub fn hidden_captures(self, hidden_captures: bool) -> Self {
        Self { hidden_captures, ..self }
    }

    /// Once the pool is this many percent above its highest demand, a request waits on the host for
    /// other streams' freed memory rather than grow it. After two seconds, or
    /// [`max_wait`](Self::max_wait) if that is less, it grows anyway.
    pub fn max_pending(self, percent: Option<u32>) -> Self {
        Self { max_pending: percent, ..self }
    }

    /// Make pages that other processes can be given, where the device can.
    pub fn exportable(self, exportable: bool) -> Self {
        Self { exportable, ..self }
    }

    /// Gets all memory from `source` in place of the driver, for graph pools made from the cache too.
    ///
    /// Its segments are never joined or remapped, so [`Strategy::Paged`] becomes [`Strategy::Segments`],
    /// and [`Strategy::DriverPool`] is refused. The source may be called under the pool's lock, and so
    /// must not use the cache.
    pub fn source(self, source: Arc<dyn SegmentSource>) -> Self {
        Self { source: Some(source), ..self }
    }

    /// Tells `watcher` when memory is got, returned or looked for.
    pub fn watcher(self, watcher: Arc<dyn Watcher>) -> Self {
        Self { watcher: Some(watcher), ..self }
    }

    /// Never reserve more than this many bytes. A cache's limit also covers its named pools.
    pub fn limit(self, bytes: usize) -> Self {
        Self { limit: Some(bytes), ..self }
    }

    /// The [`limit`](Self::limit), however it was set.
    pub fn limit_bytes(&self) -> Option<usize> {
        self.limit
    }

    /// Do not grow into the device's last so many free bytes, which other libraries may need.
    pub fn headroom(self, headroom: usize) -> Self {
        Self { headroom, ..self }
    }

    /// Gives a request that would be refused pages in host memory instead, up to so many bytes in all.
    /// The default is none. Work on such memory runs at the speed of the bus; see [`cold`](crate::cold).
    ///
    /// The first cache's setting covers its named and graph pools. It needs [`Strategy::Paged`], and
    /// raises the [`headroom`](Self::headroom) to 1/256 of the device.
    pub fn spill(self, bytes: usize) -> Self {
        Self { spill: bytes, ..self }
    }

    /// That limit, however it was set.
    pub fn spill_bytes(&self) -> usize {
        self.spill
    }

    /// Idle host pages are kept for the next spike for this long at least, and then go at an allocation.
    /// With [`Duration::MAX`] they stay until a trim.
    ///
    /// The default is 30 seconds. Where [`hidden_captures`](Self::hidden_captures) keeps freed addresses
    /// mapped, they also stay until a trim once a graph is known to have been captured beside them.
    pub fn spill_idle(self, spill_idle: Duration) -> Self {
        Self { spill_idle, ..self }
    }

    /// How long a trim, or an allocation about to be refused, waits for queued work. The default
    /// is 10 seconds, and [`Duration::MAX`] is no bound. Drivers before CUDA 12.5 cannot bound a wait
    /// for the whole device.
    pub fn max_wait(self, max_wait: Duration) -> Self {
        Self { max_wait, ..self }
    }

    /// Keep the peaks of requested and allocated bytes exact with several streams too.
    ///
    /// All streams then update shared counters, which slows each call and caps thread scaling.
    pub fn exact_peaks(self, exact_peaks: bool) -> Self {
        Self { exact_peaks, ..self }
    }

    /// Count memory by [tag](crate::tag) and call site, for [`sites`](crate::DeviceCache::sites).
    pub fn track(self, track: bool) -> Self {
        Self { track, ..self }
    }

    /// Fill each freed buffer with [`POISON`](crate::POISON), after all work on it.
    pub fn poison(self, poison: bool) -> Self {
        Self { poison, ..self }
    }

    /// Write a trace of the cache and its pools to a new file, which `vramp replay` reads.
    ///
    /// `{pid}` and `{device}` in the path are filled in. If `trace.csv` exists, the trace goes to
    /// `trace.2.csv`, and so on. An empty path turns recording off. Peaks are exact while it is on.
    pub fn record(self, path: impl Into<PathBuf>) -> Self {
        Self { record: unless_empty(path), ..self }
    }

    /// Whether that is on, however it was set.
    pub fn is_recorded(&self) -> bool {
        self.record.is_some()
    }

    /// Write a [snapshot](crate::DeviceCache::snapshot) when a request is refused, unless by
    /// [`try_alloc`](crate::Instance::try_alloc). Each replaces the cache's last one.
    ///
    /// The path is taken as by [`record`](Self::record), and its ending
    /// [chooses the format](crate::snapshot::Format::for_path).
    pub fn oom_snapshot(self, path: impl Into<PathBuf>) -> Self {
        Self { oom_snapshot: unless_empty(path), ..self }
    }

    /// For [`Strategy::Segments`]: a longer request gets a segment that is never split, so that no
    /// short-lived neighbour pins it.
    pub fn max_split_size(self, bytes: usize) -> Self {
        Self { max_split_size: Some(bytes), ..self }
    }

    /// For [`Strategy::Binned`]: bins start at `min` bytes and grow by a factor of `growth`. What
    /// would need a bin above `max` gets its exact size, uncached. The default is 512, 2 and no end.
    pub fn bins(self, min: usize, growth: usize, max: usize) -> Self {
        Self { min_bin: min, bin_growth: growth, max_bin: max, ..self }
    }

    /// For [`Strategy::Binned`]: idle bytes beyond this are released when the device is seen idle.
    pub fn max_cached(self, bytes: usize) -> Self {
        Self { max_cached: Some(bytes), ..self }
    }

    /// Called, with no lock held, when nothing more can be reclaimed for a request.
    ///
    /// It may drop buffers, and returns whether to try again. That repeats while it makes room.
    /// It serves all the cache's pools, after any callback of the pool that is short.
    /// A callback that owns buffers of this cache keeps the cache alive.
    pub fn on_pressure(
        self,
        callback: impl Fn(&OutOfMemory) -> bool + Send + Sync + 'static,
    ) -> Self {
        Self { on_pressure: Some(PressureCallback(Arc::new(callback))), ..self }
    }

    /// Whether a freed address stays mapped, and with its stream, until a trim or a shortage.
    pub(crate) fn keeps_addresses(&self) -> bool {
        self.hidden_captures && self.reuse == Reuse::Never
    }

    /// Whether freed memory may be used by work that is on none of the streams which freed it.
    pub(crate) fn hides_work(&self) -> bool {
        self.hidden_waits || self.hidden_captures
    }

    /// Whether the cache can do without the calls that would break an unannounced capture.
    pub(crate) fn spares_hidden_captures(&self) -> bool {
        self.keeps_addresses()
            && self.max_wait == Duration::MAX
            && !self.poison
            && matches!(self.strategy, Strategy::Paged | Strategy::Segments)
    }
}

fn unless_empty(path: impl Into<PathBuf>) -> Option<PathBuf> {
    Some(path.into()).filter(|path| !path.as_os_str().is_empty())
}
