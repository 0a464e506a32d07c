//! What the process has once, behind one lock.
//!
//! Whoever uses a cache holds the lock for reading. A capture begins, and a context ends, under it for
//! writing. So the caches make no driver call that could break a capture, and none in a dead context.

use std::ffi::c_int;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, LazyLock, PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard};

use device_cache::Instance;
use rustc_hash::{FxHashMap, FxHashSet};

use crate::blocks::{Block, Memory};
use crate::device::DeviceState;
use crate::driver::{Handle, real};
use crate::pools::Pool;

static PROCESS: LazyLock<RwLock<Process>> = LazyLock::new(|| {
    extern "C" fn in_child() {
        IS_FORKED.store(true, Relaxed);
        VERSION.fetch_add(1, Relaxed);
    }
    // SAFETY: the handler only changes two atomics.
    unsafe { libc::pthread_atfork(None, None, Some(in_child)) };
    RwLock::default()
});

/// The lock is first used once the driver has started, and a child forked after that gets only errors from it.
static IS_FORKED: AtomicBool = AtomicBool::new(false);

/// Counts the times that the process may have changed.
static VERSION: AtomicU64 = AtomicU64::new(0);

#[derive(Default)]
pub struct Process {
    pub devices: Vec<DeviceState>,
    /// The contexts that were found not to be primary, or whose caches could not be made.
    pub unserved_contexts: FxHashSet<Handle>,
    /// `None` for a stream of one of those.
    pub streams: FxHashMap<StreamKey, Option<Box<ServedStream>>>,
    pub pools: FxHashMap<Handle, &'static Pool>,
    pub ended_pools: Vec<&'static Pool>,
    /// By device, how often the program has retained its primary context. It is missing if a reference
    /// may have been taken unseen.
    pub retains: FxHashMap<c_int, usize>,
    /// By the stream on which each has begun.
    pub captures: FxHashMap<StreamKey, Capture>,
    /// Whether work of another context may use a context's device memory, and whether its pinned memory.
    pub shares_device_memory: bool,
    pub shares_pinned_memory: bool,
}

/// The handles of the two default streams mean another stream in each context, or on each thread.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum StreamKey {
    Created(Handle),
    Legacy { context: Handle },
    OfThread { context: Handle, thread: usize },
}

pub struct Capture {
    pub context: Handle,
    /// Otherwise it adds to a graph that the program has already.
    pub has_new_graph: bool,
}

pub struct ServedStream {
    pub instance: Instance,
    pub ordinal: c_int,
    pub keeper: Arc<StreamKeeper>,
}

/// Puts off a stream's destruction until the cache, which may record events on it, has let go of it.
pub struct StreamKeeper {
    pub handle: Handle,
    pub is_destroyed: AtomicBool,
}

impl Drop for StreamKeeper {
    fn drop(&mut self) {
        if *self.is_destroyed.get_mut() {
            // SAFETY: the program has asked for this, and has been told that it was done.
            unsafe { real!(cuStreamDestroy_v2(self.handle)) };
        }
    }
}

/// It is `None` in a forked child, where every call goes to the driver.
#[inline(always)]
pub fn read() -> Option<RwLockReadGuard<'static, Process>> {
    (!is_forked()).then(|| PROCESS.read().unwrap_or_else(PoisonError::into_inner))
}

pub fn write() -> Option<RwLockWriteGuard<'static, Process>> {
    let process = (!is_forked()).then(|| PROCESS.write().unwrap_or_else(PoisonError::into_inner));
    VERSION.fetch_add(1, Relaxed);
    process
}

pub fn try_write() -> Option<RwLockWriteGuard<'static, Process>> {
    let process = LazyLock::get(&PROCESS)?.try_write().ok();
    VERSION.fetch_add(1, Relaxed);
    process
}

pub fn is_forked() -> bool {
    IS_FORKED.load(Relaxed)
}

/// Relaxed is enough: a program whose call depends on a change has itself ordered the two.
#[inline(always)]
pub fn version() -> u64 {
    VERSION.load(Relaxed)
}

/// As `read`, without a first use of the lock: a child forked before the driver starts can still use it.
pub fn read_if_used() -> Option<RwLockReadGuard<'static, Process>> {
    LazyLock::get(&PROCESS).and_then(|_| read())
}

impl Process {
    pub fn has_captures(&self) -> bool {
        !self.captures.is_empty()
    }

    pub fn begin_capture(&mut self, stream: StreamKey, capture: Capture) {
        self.captures.insert(stream, capture);
        for state in &mut self.devices {
            state.capture_guard = Some(state.device().expect_hidden_captures());
        }
    }

    pub fn end_captures(&mut self, has_ended: impl Fn(&StreamKey) -> bool) {
        self.captures.retain(|stream, _| !has_ended(stream));
        if !self.has_captures() {
            self.devices.iter_mut().for_each(|state| state.capture_guard = None);
        }
    }

    #[inline(always)]
    pub fn device(&self, ordinal: c_int) -> Option<&DeviceState> {
        self.devices.iter().find(|device| device.ordinal == ordinal)
    }

    #[inline(always)]
    pub fn device_of(&self, context: Handle) -> Option<&DeviceState> {
        self.devices.iter().find(|device| device.context == context)
    }

    /// Takes a block that is being freed out of the figures.
    #[inline(always)]
    pub fn uncount(&self, block: &Block) {
        let gauge = match &block.memory {
            Memory::Ordered { pool, .. } => Some(&pool.used),
            Memory::Plain { .. } => self.device(block.ordinal).map(|it| &it.plain_used),
            Memory::Pinned { .. } => self.device(block.ordinal).map(|it| &it.pinned_used),
        };
        gauge.inspect(|gauge| gauge.sub(block.len as u64));
    }

    /// Whether `ptr`, which is in no live block, has been freed into a cache.
    pub fn has_cached(&self, ptr: u64) -> bool {
        self.devices.iter().any(|device| device.holds(ptr))
    }
}
