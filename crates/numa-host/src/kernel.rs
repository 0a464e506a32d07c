//! The calls by which Linux places pages, behind a seam that tests can replace.

use std::ffi::{c_int, c_long, c_ulong};
use std::io;
use std::ops::Range;
use std::ptr::null;

use crate::IdSet;

/// Linux has at most 1,024 nodes.
const NODE_MASK_WORDS: usize = 1024 / c_ulong::BITS as usize;
const RELATIVE_NODES: c_int = 1 << 14;
const MODE_BITS: c_int = 0xff;

/// How pages are tied to nodes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Policy {
    /// On the node while it has room, and then on others.
    Prefer,
    /// On the nodes and no others.
    Bind,
    /// On each node in turn.
    Interleave,
}

/// What this crate asks of the kernel about placement and limits.
///
/// Every method makes the real call by default, so a test replaces only what it needs:
///
/// ```
/// use numa_host::{Host, IdSet, Kernel, Placement, Policy, Strictness};
///
/// struct Container;
///
/// impl Kernel for Container {
///     fn bind(&self, _: std::ops::Range<usize>, _: Policy, _: &IdSet) -> std::io::Result<()> {
///         Err(std::io::ErrorKind::PermissionDenied.into())
///     }
/// }
///
/// let host = Host::new()?.with_kernel(Container);
/// assert!(host.alloc(4096, Placement::Interleaved, Strictness::Strict).is_err());
/// # Ok::<(), numa_host::Error>(())
/// ```
pub trait Kernel: Send + Sync + 'static {
    /// The nodes that the calling thread's cpuset and `numactl --membind` leave it, or `None` if
    /// the kernel names no restriction.
    fn allowed_nodes(&self) -> Option<IdSet> {
        match (status_list("Mems_allowed_list:"), nodes_bound_to()) {
            (Some(cpuset), Some(bound)) => Some(cpuset.intersection(&bound)),
            (cpuset, bound) => cpuset.or(bound),
        }
    }

    /// The CPUs that the calling thread may run on, or `None` if the kernel does not say.
    fn allowed_cpus(&self) -> Option<IdSet> {
        status_list("Cpus_allowed_list:")
    }

    /// Sets where the untouched pages at `addresses` will go, as `mbind` does.
    fn bind(&self, addresses: Range<usize>, policy: Policy, nodes: &IdSet) -> io::Result<()> {
        let mode = match policy {
            Policy::Prefer => libc::MPOL_PREFERRED,
            Policy::Bind => libc::MPOL_BIND,
            Policy::Interleave => libc::MPOL_INTERLEAVE,
        };
        let (start, len, mask) = (addresses.start, addresses.len(), nodes.to_mask());
        // The kernel reads one bit fewer than it is told.
        let bits = size_of_val(&mask[..]) * 8 + 1;
        // SAFETY: the call reads only the mask, and changes the contents of no memory.
        check(unsafe {
            libc::syscall(
                libc::SYS_mbind,
                start,
                len,
                c_long::from(mode),
                mask.as_ptr(),
                bits,
                0_usize,
            )
        })
    }

    /// The node of the page at each address, as `move_pages` tells it. `None` is an absent page.
    fn locate(&self, pages: &[usize]) -> io::Result<Vec<Option<u32>>> {
        let mut nodes: Vec<c_int> = vec![-1; pages.len()];
        let (count, from, into) = (pages.len(), pages.as_ptr(), nodes.as_mut_ptr());
        // SAFETY: both arrays have `count` entries, and without target nodes nothing is moved.
        check(unsafe {
            libc::syscall(
                libc::SYS_move_pages,
                0_usize,
                count,
                from,
                null::<c_int>(),
                into,
                0_usize,
            )
        })?;
        Ok(nodes.into_iter().map(|node| node.try_into().ok()).collect())
    }

    /// How much more memory the process's control groups allow, or `None` if they set no limit.
    fn room_in_cgroups(&self) -> Option<u64> {
        gpu_sys::host_memory::room_in_cgroups(0)
    }

    /// The bytes that `ulimit -l` lets the process lock, or `None` if there is no limit.
    fn locked_memory_limit(&self) -> Option<u64> {
        let mut limit = libc::rlimit { rlim_cur: libc::RLIM_INFINITY, rlim_max: 0 };
        // SAFETY: `limit` outlives the call. After a failure it reads as no limit.
        unsafe { libc::getrlimit(libc::RLIMIT_MEMLOCK, &mut limit) };
        (limit.rlim_cur != libc::RLIM_INFINITY).then_some(limit.rlim_cur)
    }
}

/// The real kernel.
#[derive(Clone, Copy, Debug, Default)]
pub struct Linux;

impl Kernel for Linux {}

fn check(outcome: c_long) -> io::Result<()> {
    if outcome < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}

/// Containers that refuse the NUMA calls still show this file.
fn status_list(field: &str) -> Option<IdSet> {
    let status = std::fs::read("/proc/thread-self/status").ok()?;
    IdSet::parse(
        String::from_utf8_lossy(&status).lines().find_map(|line| line.strip_prefix(field))?,
    )
}

fn nodes_bound_to() -> Option<IdSet> {
    let (mut mode, mut mask): (c_int, _) = (0, [0; NODE_MASK_WORDS]);
    let (bits, into) = (size_of_val(&mask) * 8, mask.as_mut_ptr());
    // SAFETY: `mode` and the mask outlive the call, and the mask has that many bits.
    check(unsafe {
        libc::syscall(libc::SYS_get_mempolicy, &raw mut mode, into, bits, 0_usize, 0_usize)
    })
    .ok()?;
    (mode & (MODE_BITS | RELATIVE_NODES) == libc::MPOL_BIND).then(|| IdSet::from_mask(&mask))
}

/// Keeps the calling thread on `cpus`. It only affects speed, so a refusal is ignored.
pub(crate) fn run_on(cpus: &IdSet) {
    let mask = cpus.to_mask();
    // SAFETY: the call reads only the mask.
    unsafe {
        libc::syscall(libc::SYS_sched_setaffinity, 0_usize, size_of_val(&mask[..]), mask.as_ptr())
    };
}

pub(crate) fn page_size() -> usize {
    // SAFETY: the call takes no pointer.
    usize::try_from(unsafe { libc::sysconf(libc::_SC_PAGESIZE) }).unwrap_or(4096)
}
