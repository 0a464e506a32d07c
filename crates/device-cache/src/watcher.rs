//! Telling other code when a cache gets or returns memory.

use std::fmt;
use std::io::Write;
use std::panic::Location;

use bytesize::ByteSize;
use gpu_sys::DevicePtr;

use crate::stats::PoolId;

/// Is told of the pages or segments of a pool, and of the graph pools made from it.
///
/// All but `missed` and `first_spill` run under the pool's lock. They must not call the cache, or panic.
pub trait Watcher: Send + Sync {
    /// Memory has been got from the driver.
    fn reserved(&self, _reservation: &Reservation) {}
    /// It is about to be returned, and is still there.
    fn releasing(&self, _reservation: &Reservation) {}
    /// It has been returned.
    fn released(&self, _reservation: &Reservation) {}
    /// A sleeping page has lost its addresses too. Its memory was `released` when it went to sleep.
    fn forgotten(&self, _reservation: &Reservation) {}
    /// A request has found no room at hand. No lock is held, and buffers that this drops may serve it.
    fn missed(&self) {}
    /// The cache has [spilled](crate::Config::spill) for the first time. By default the user is warned.
    fn first_spill(&self, first: &FirstSpill) {
        first.warn(first.location);
    }
}

/// The first request for which a cache or one of its pools has made host pages.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct FirstSpill {
    /// The device's ordinal.
    pub device: usize,
    /// The size of the request.
    pub requested: usize,
    /// The bytes of those pages.
    pub spilled: usize,
    /// Whether it was [cold](crate::cold).
    pub is_cold: bool,
    /// The Rust code that made it.
    pub location: &'static Location<'static>,
}

/// A watcher that leaves out the warning about the first spill, for a program that shows the figures itself.
#[derive(Clone, Copy, Debug)]
pub struct NoSpillWarning;

impl Watcher for NoSpillWarning {
    fn first_spill(&self, _: &FirstSpill) {}
}

impl FirstSpill {
    /// Tells the user on standard error, and names `line` as the source of the request.
    pub fn warn(&self, line: impl fmt::Display) {
        let [requested, spilled] = [self.requested, self.spilled].map(|it| ByteSize(it as u64));
        let why = match self.is_cold {
            true => "will have no room at the program's peak for a cold block",
            false => "has no room for a block",
        };
        let _ = writeln!(
            std::io::stderr(),
            "vramp: device {} {why} of {requested} from {line}, so {spilled} has spilled to host \
             memory. Work on spilled memory is slower. Later spills are not reported.",
            self.device
        );
    }
}

/// One page or segment.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Reservation {
    /// Its first address.
    pub ptr: DevicePtr,
    /// Its bytes.
    pub len: usize,
    /// Whether it was got for blocks of up to 1 MiB.
    pub is_for_small_blocks: bool,
    /// Whether it is a mapped page, and not a segment.
    pub is_mapped: bool,
    /// Whether it is in host memory, and so counts as spilled and not as reserved.
    pub is_on_host: bool,
    /// Whether only its memory comes or goes, and its addresses stay. That is so in a sleep, a wake,
    /// and a move from the host to the device.
    pub keeps_addresses: bool,
    /// The graph pool that has it, if one does.
    pub private_pool: Option<PoolId>,
}

impl fmt::Debug for dyn Watcher {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Watcher")
    }
}
