//! The order in which locks are taken.
//!
//! A thread may take a lock only if every lock that it holds comes earlier in this list. Then no two
//! threads can wait for each other. Debug builds panic at the first call that breaks the order.

use std::cell::Cell;
use std::marker::PhantomData;

/// The place of a kind of lock in the order.
pub trait Rank: 'static {
    /// Its index in the list.
    const LEVEL: usize;
}

macro_rules! ranks {
    ($($(#[$doc:meta])* $name:ident,)*) => {
        enum Level { $($name),* }
        const NAMES: &[&str] = &[$(stringify!($name)),*];
        $(
            $(#[$doc])*
            #[derive(Debug)]
            pub enum $name {}
            impl Rank for $name {
                const LEVEL: usize = Level::$name as usize;
            }
        )*
    };
}

ranks! {
    // The C library.
    /// Held while it puts regions to sleep or wakes them.
    Sleep,
    /// Its table of regions.
    Regions,
    /// Its settings, held while a device is opened.
    Settings,
    /// The memory of other processes that it has mapped, in a `PageImporter`.
    Imports,
    /// Its table of streams that are not registered.
    UnregisteredStreams,
    /// Its table of registered streams.
    RegisteredStreams,
    /// Its statistics of pinned memory.
    HostStats,

    /// Held while a framework switches between pages and plain memory.
    PlainSwitch,
    /// The instances that serve its streams in one named pool.
    Twins,
    /// The names of a cache's pools.
    NamedPools,
    /// One stripe of a pointer table.
    PointerStripe,

    /// An instance's scratch buffer.
    Scratch,
    /// The streams that have touched a typed buffer.
    TypedAccesses,

    // Graphs.
    /// A framework's graph pools.
    FrameworkPools,
    /// The pending frees of a framework's open captures.
    CapturedFrees,
    /// The captures that a framework has announced.
    Announcements,
    /// Copies between the host and the buffers of one graph pool.
    HostCopies,
    /// A device's submit lock.
    Submit,
    /// What keeps one buffer alive for graphs.
    KeepAlive,
    /// A device's routes from captures to graph pools.
    Routes,
    /// One route's state.
    Route,
    /// A graph pool.
    GraphPool,
    /// The streams that use one block of a graph pool.
    BlockUses,
    /// The streams of one buffer that launches are ordered with.
    StreamWatch,
    /// The order of a graph pool's launches.
    LaunchSequencer,

    // The cache.
    /// The snapshot file of a refused request.
    RefusalFile,
    /// A pool.
    Pool,
    /// One stream's share of a pool.
    Shard,
    /// Keeps a pool from falling asleep while poison is queued.
    Poisoning,
    /// The work that has used an alias mapping.
    AliasUses,

    // Pinned memory. A graph's launch and a deferred release reach these from under the locks above.
    /// The caches of all NUMA nodes, held while one is made.
    NodeCaches,
    /// Held by the next thread in line for `PinnedMiss`.
    PinnedMissQueue,
    /// Held while a pinned cache polls and pins, so that two misses do not both grow it.
    PinnedMiss,
    /// A pinned cache's heaps and counts.
    PinnedPool,
    /// The uses of one pinned buffer.
    PinnedUses,

    // Sharing between processes. The drop of any lent buffer takes `ClientState` or `SharedPool`.
    /// Held by the thread that reads a client's socket.
    ClientReader,
    /// Held while a client releases buffers and reports that.
    ClientRelease,
    /// A client's segments and dropped buffers.
    ClientState,
    /// A shared pool's block table.
    SharedPool,
    /// The process's table of mapped segments, held while one is mapped.
    MappedSegments,
    /// The pages that a page server offers.
    OfferedPages,

    // Finished work.
    /// A list of pending frees.
    PendingFrees,
    /// A timeline's marks.
    Timeline,

    // Inside a driver call, which may be made under any lock above.
    /// A driver's slot for one device, held while that is opened.
    Devices,
    /// A device's list of its own captures, held across `cuStreamBeginCapture`.
    OwnCaptures,
    /// A device's pages and mappings, held across `cuMemUnmap`, `cuMemRelease` and `cuMemSetAccess`.
    PageDirectory,
    /// Held across a call that one thread makes at a time: loading a module or instantiating a graph.
    SerialCall,
    /// Keeps new CUDA calls out while a capture begins or ends.
    CallEntry,
    /// The list of the CUDA calls in progress.
    CallsInProgress,
    /// The whole state of a simulator.
    Simulator,

    /// A list or a few counters, under which nothing else is locked or called.
    Leaf,
}

thread_local!(static HELD: Cell<u128> = const { Cell::new(0) });

/// Loom runs all its threads on one of the system's.
const IS_CHECKED: bool = cfg!(debug_assertions) && !cfg!(vramp_loom);

/// Counts a rank as held by this thread until it is dropped.
#[derive(Debug)]
pub(super) struct Held<R: Rank> {
    was_held: bool,
    rank: PhantomData<R>,
}

impl<R: Rank> Held<R> {
    /// With `may_repeat`, the thread may hold other locks of this very rank.
    #[inline(always)]
    #[track_caller]
    pub fn new(may_repeat: bool) -> Self {
        Self { was_held: IS_CHECKED && enter(R::LEVEL, may_repeat), rank: PhantomData }
    }
}

impl<R: Rank> Drop for Held<R> {
    #[inline(always)]
    fn drop(&mut self) {
        if IS_CHECKED && !self.was_held {
            HELD.set(HELD.get() & !(1 << R::LEVEL));
        }
    }
}

/// Says whether that rank was held already.
#[track_caller]
fn enter(level: usize, may_repeat: bool) -> bool {
    let held = HELD.get();
    if held >> (level + usize::from(may_repeat)) != 0 {
        let (wanted, innermost) = (NAMES[level], NAMES[held.ilog2() as usize]);
        panic!("a lock of rank {wanted} is taken while one of rank {innermost} is held");
    }
    HELD.set(held | 1 << level);
    held & 1 << level != 0
}
