//! Placed memory: map, bind, ask for huge pages, touch.

use std::fmt;
use std::ops::{Deref, DerefMut, Range};

use memmap2::{Advice, MmapMut, MmapOptions};

use gpu_sys::lock::{Mutex, rank};

use crate::error::system;
use crate::kernel::page_size;
use crate::plan::{PlacementRequest, Plan};
use crate::{Binding, Host, IdSet, Location, Placement, Result, Strictness, workers};

pub(crate) const HUGE_PAGE: usize = 2 << 20;
/// What a thread touches at a time, and the least that is worth starting it for.
const TOUCH_STEP: usize = 4 * HUGE_PAGE;
/// Beyond this many, the threads only wait for the memory bus.
const MAX_TOUCH_THREADS: usize = 16;

/// Bytes on chosen NUMA nodes, from [`Host::alloc`]. They are not pinned, and start at a page.
pub struct NumaMemory {
    map: MmapMut,
    /// The mapping is longer, so that this can start at a huge page. The rest is never touched.
    used: Range<usize>,
    binding: Binding,
    host: Host,
}

impl Host {
    /// Allocates `len` zeroed bytes that are placed and touched, but not pinned. It needs no GPU.
    pub fn alloc(
        &self,
        len: usize,
        placement: Placement,
        strictness: Strictness,
    ) -> Result<NumaMemory> {
        NumaMemory::new(self, PlacementRequest { placement, strictness, device_node: None }, len)
    }
}

impl NumaMemory {
    pub(crate) fn new(host: &Host, request: PlacementRequest, len: usize) -> Result<Self> {
        Self::mapped_by(MmapMut::map_anon, host, request, len)
    }

    /// As `new`, for memory that forked children share.
    ///
    /// # Safety
    /// No child may use it while this process does.
    pub(crate) unsafe fn shared(
        host: &Host,
        request: PlacementRequest,
        len: usize,
    ) -> Result<Self> {
        let map = |len| {
            let zeros = std::fs::File::options().read(true).write(true).open("/dev/zero")?;
            // SAFETY: each mapping of this file is new memory.
            unsafe { MmapOptions::new().len(len).map_mut(&zeros) }
        };
        Self::mapped_by(map, host, request, len)
    }

    fn mapped_by(
        map: impl FnOnce(usize) -> std::io::Result<MmapMut>,
        host: &Host,
        request: PlacementRequest,
        len: usize,
    ) -> Result<Self> {
        let mut plan = Plan::new(host, request, len)?;
        let align = if len < HUGE_PAGE { page_size() } else { HUGE_PAGE };
        let padded = len.max(1).checked_next_multiple_of(page_size()).unwrap_or(usize::MAX);
        let mut map = map(padded.saturating_add(align)).map_err(system("mmap"))?;
        let offset = map.as_ptr().addr().wrapping_neg() % align;
        let start = map.as_ptr().addr() + offset;
        plan.bind(host.kernel(), start..start + padded)?;
        if let Err(error) = map.advise_range(Advice::HugePage, offset, padded) {
            tracing::debug!(%error, "no huge pages");
        }
        let used = offset..offset + len;
        touch(&mut map[used.clone()], &plan);
        Ok(Self { map, used, binding: plan.binding, host: host.clone() })
    }

    /// What the kernel was told about it.
    pub fn binding(&self) -> &Binding {
        &self.binding
    }

    /// Asks the kernel where its pages are.
    pub fn location(&self) -> Location {
        self.host.locate::<u8>(&raw const **self)
    }
}

/// Makes the kernel supply and clear every page, which is most of the cost of pinning.
fn touch(bytes: &mut [u8], plan: &Plan) {
    let cpus: &IdSet = &plan.cpus;
    let threads = match (bytes.len() / TOUCH_STEP).min(MAX_TOUCH_THREADS) {
        // Unbound pages go to the node of the CPU that touches them, which the caller's may not be.
        0 | 1 => usize::from(plan.binding.policy.is_none() && !cpus.is_empty()),
        threads => threads.min(workers::capacity(cpus)),
    };
    let (steps, page) = (Mutex::<rank::Leaf, _>::new(bytes.chunks_mut(TOUCH_STEP)), page_size());
    let next_step = || steps.lock().next();
    workers::run(threads, cpus, || {
        for step in std::iter::from_fn(next_step) {
            step.iter_mut().step_by(page).for_each(|byte| *std::hint::black_box(byte) = 0);
        }
    });
}

impl Deref for NumaMemory {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.map[self.used.clone()]
    }
}

impl DerefMut for NumaMemory {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.map[self.used.clone()]
    }
}

impl fmt::Debug for NumaMemory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "NumaMemory({} bytes at {:p}, {})", self.len(), self.as_ptr(), self.binding)
    }
}
