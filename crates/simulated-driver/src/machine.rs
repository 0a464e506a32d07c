//! All that the driver knows, behind one lock.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, HashMap};
use std::ffi::c_int;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{LazyLock, Mutex};

use gpu_sys::sim::{Config, Progress, Simulator};
use gpu_sys::*;

pub type Handle = usize;
pub type Result<T = ()> = std::result::Result<T, Status>;

/// A `CUresult` other than success.
#[derive(Clone, Copy, Debug)]
pub struct Status(pub c_int);

pub const INVALID_VALUE: Status = Status(1);
pub const NOT_INITIALIZED: Status = Status(3);
const DEINITIALIZED: Status = Status(4);
pub const INVALID_CONTEXT: Status = Status(201);
pub const INVALID_HANDLE: Status = Status(400);
pub const NOT_READY: Status = Status(600);
pub const NOT_SUPPORTED: Status = Status(801);
pub const CAPTURE_UNSUPPORTED: Status = Status(900);

pub const PRIMARY: Handle = 0x100;
pub const DEFAULT_POOL: Handle = 0x200;
pub const RELAXED: c_int = 2;

/// The process that has called `cuInit`.
pub static STARTED_BY: AtomicU32 = AtomicU32::new(0);
static MACHINE: LazyLock<Mutex<Machine>> = LazyLock::new(Mutex::default);

thread_local! {
    pub static CONTEXTS: RefCell<Vec<Handle>> = const { RefCell::new(Vec::new()) };
    pub static CAPTURE_MODE: Cell<c_int> = const { Cell::new(0) };
    /// By stream. A capture must end on the thread that has begun it.
    pub static OWN_CAPTURES: RefCell<HashMap<Handle, Capture>> = RefCell::default();
    /// The stream that a null handle means in the present call.
    static NULL_STREAM: Cell<Handle> = const { Cell::new(1) };
}

#[derive(Default)]
pub struct Machine {
    pub gpu: Gpu,
    last_handle: Handle,
    pub retains: usize,
    pub is_active: bool,
    pub allocations: BTreeMap<u64, Allocation>,
    pub pools: HashMap<Handle, Pool>,
    pub current_pool: Option<Handle>,
    pub pages: HashMap<Handle, Page>,
    pub reservations: BTreeMap<u64, AddressRange>,
    pub mappings: BTreeMap<u64, Mapping>,
    /// Each with its context.
    pub streams: HashMap<Handle, (Stream, Handle)>,
    pub events: HashMap<Handle, Event>,
    pub captures: HashMap<Handle, OpenCapture>,
    pub graphs: HashMap<Handle, Option<Graph>>,
    pub executables: HashMap<Handle, GraphExec>,
}

pub struct Gpu {
    pub simulator: Simulator,
    pub device: Device,
}

pub struct OpenCapture {
    pub mode: c_int,
    pub is_broken: bool,
}

pub struct Allocation {
    pub len: usize,
    pub id: u64,
    pub context: Handle,
    pub memory: Memory,
}

pub enum Memory {
    Plain(PlainMemory),
    /// With its pool.
    Ordered(PoolMemory, Handle),
    /// It stays for as long as the process does.
    OfGraph(#[allow(dead_code, reason = "it is there to be kept")] PlainMemory),
    /// With its flags.
    Pinned(PinnedMemory, u32),
    Registered(PinnedMemory),
    Opened(OpenedMemory),
}

pub struct Pool {
    pub memory: DriverPool,
    pub threshold: u64,
    pub used: u64,
    pub peak_used: u64,
}

impl Default for Gpu {
    fn default() -> Self {
        let simulator =
            Simulator::with_config(Config::new().capacity(4 << 30).progress(Progress::Seeded(1)));
        Self { device: simulator.driver().device(0).expect("it has one"), simulator }
    }
}

impl From<Error> for Status {
    fn from(error: Error) -> Self {
        Self(match error.kind() {
            ErrorKind::OutOfMemory => 2,
            ErrorKind::Exiting => 4,
            ErrorKind::Capturing | ErrorKind::CaptureOpen => 900,
            ErrorKind::CaptureBroken => 901,
            _ => 1,
        })
    }
}

/// Runs the function of this `name`, and returns its `CUresult`.
pub fn with(name: &str, body: impl FnOnce(&mut Machine) -> Result) -> c_int {
    if STARTED_BY.load(Relaxed) != std::process::id() {
        return NOT_INITIALIZED.0;
    }
    NULL_STREAM.set(if name.ends_with("_ptsz") { 2 } else { 1 });
    body(&mut MACHINE.lock().expect("a panic aborts")).err().map_or(0, |status| status.0)
}

pub fn require(holds: bool) -> Result {
    if holds { Ok(()) } else { Err(INVALID_VALUE) }
}

/// # Safety
/// `out` must be null or writable.
pub unsafe fn put<T>(out: *mut T, value: T) -> Result {
    require(!out.is_null()).map(|()| unsafe { out.write_unaligned(value) })
}

pub fn current_context() -> Result<Handle> {
    let current = CONTEXTS.try_with(|stack| stack.borrow().last().copied());
    current.map_err(|_| DEINITIALIZED)?.ok_or(INVALID_CONTEXT)
}

impl Machine {
    pub fn new_handle(&mut self) -> Handle {
        self.last_handle += 1;
        0x1000 + 16 * self.last_handle
    }

    pub fn stream(&self, handle: Handle) -> Result<Stream> {
        match if handle == 0 { NULL_STREAM.get() } else { handle } {
            1 => Ok(self.gpu.device.default_stream()?),
            2 => Ok(self.gpu.device.per_thread_stream()?),
            _ => self.streams.get(&handle).map(|(stream, _)| stream.clone()).ok_or(INVALID_HANDLE),
        }
    }

    /// For a call that a capture forbids, and that then breaks it.
    pub fn check_no_capture(&mut self, is_allowed_if_relaxed: bool) -> Result {
        let is_exempt = is_allowed_if_relaxed && CAPTURE_MODE.get() == RELAXED;
        let forbids =
            |open: &&mut OpenCapture| !(is_exempt || is_allowed_if_relaxed && open.mode == RELAXED);
        let broken = self.captures.values_mut().filter(forbids).map(|open| open.is_broken = true);
        if broken.count() == 0 { Ok(()) } else { Err(CAPTURE_UNSUPPORTED) }
    }

    /// Waits for all work, in a way that breaks no capture.
    pub fn wait(&self) -> Result {
        self.gpu.device.wait_for_queued_work()?;
        if let Some(hazard) = self.gpu.simulator.hazards().first() {
            panic!("the simulated driver has found: {hazard}");
        }
        Ok(())
    }

    pub fn add(&mut self, ptr: u64, len: usize, memory: Memory) -> u64 {
        let (id, context) = (self.new_handle() as u64, current_context().unwrap_or(PRIMARY));
        self.allocations.insert(ptr, Allocation { len, id, context, memory });
        ptr
    }

    /// Removes the allocation that starts at `ptr`, if it is of a `wanted` sort.
    pub fn take(&mut self, ptr: u64, wanted: impl Fn(&Memory) -> bool) -> Result<Allocation> {
        require(self.allocations.get(&ptr).is_some_and(|it| wanted(&it.memory)))?;
        let allocation = self.allocations.remove(&ptr).ok_or(INVALID_VALUE)?;
        if let Memory::Ordered(_, pool) = &allocation.memory {
            self.pools.entry(*pool).and_modify(|pool| pool.used -= allocation.len as u64);
        }
        Ok(allocation)
    }

    pub fn around(&self, ptr: u64) -> Option<(u64, &Allocation)> {
        let (&start, allocation) = self.allocations.range(..=ptr).next_back()?;
        (ptr - start < allocation.len as u64).then_some((start, allocation))
    }

    /// Frees what belongs to a context. Stream-ordered memory and mapped pages belong to none.
    pub fn end_context(&mut self, context: Handle) -> Result {
        self.wait()?;
        self.allocations
            .retain(|_, it| it.context != context || matches!(it.memory, Memory::Ordered(..)));
        self.streams.retain(|_, (_, owner)| *owner != context);
        if context == PRIMARY {
            self.events.clear();
        }
        Ok(self.gpu.device.synchronize()?)
    }
}
