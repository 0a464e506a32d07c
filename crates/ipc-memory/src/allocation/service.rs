//! Allocating for peers. A peer's allocations end with its connection at the latest.

use std::collections::BTreeMap;
use std::fmt;
use std::path::Path;
use std::sync::Arc;

use gpu_sys::lock::{Mutex, rank};
use gpu_sys::{Device, Stream};

use crate::segment::{Segment, granule};
use crate::server::{self, NextWait, PeerId, Peers, Server, Service, Signals};
use crate::wire::{Channel, Message, Refusal, Role};
use crate::{Backing, Config, Result};

/// Allocates on its device for other processes, from a thread of its own.
///
/// When a peer closes, aborts or is killed, all that it held is freed. No page is ever reused.
pub struct AllocationService {
    server: Server,
    device: Device,
    stats: Arc<Mutex<rank::Leaf, ServiceStats>>,
}

/// A service's figures at one moment.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct ServiceStats {
    /// Device memory held for peers, in bytes.
    pub reserved_bytes: usize,
    /// The allocations that make that up.
    pub allocations: usize,
    /// Peers that are connected.
    pub peers: usize,
    /// Peers that died, aborted or broke the protocol.
    pub lost_peers: u64,
}

struct Leases {
    stream: Stream,
    quota: usize,
    limit: usize,
    /// By peer and request.
    held: BTreeMap<(PeerId, u64), Allocation>,
    /// Freed allocations. They count against the limits until their zeroing has finished.
    void: Vec<Allocation>,
    lost_peers: u64,
    stats: Arc<Mutex<rank::Leaf, ServiceStats>>,
}

#[derive(Clone, Copy, PartialEq)]
enum Holder {
    Process(i32),
    /// Of a process in a namespace that this one cannot see into.
    Connection(PeerId),
}

struct Allocation {
    segment: Segment,
    /// Whose quota it counts against.
    holder: Holder,
    is_granted: bool,
}

impl AllocationService {
    /// Serves on a Unix socket at `path`.
    pub fn bind(path: impl AsRef<Path>, device: &Device, config: Config) -> Result<Self> {
        let (stream, stats) = (device.new_stream()?, Arc::<Mutex<_, _>>::default());
        let (quota, limit) = (config.quota.unwrap_or(device.total_memory() / 4), config.limit);
        let allocations = Leases {
            stream,
            quota,
            limit,
            held: BTreeMap::new(),
            void: Vec::new(),
            lost_peers: 0,
            stats: stats.clone(),
        };
        let server = Server::start(
            path.as_ref(),
            (device, config),
            (Role::Allocation, 0),
            Signals::new()?,
            allocations,
        )?;
        Ok(Self { server, device: device.clone(), stats })
    }

    /// The figures as of its last message. In a forked child they are all zero.
    pub fn stats(&self) -> ServiceStats {
        if self.device.origin().is_forked() { ServiceStats::default() } else { *self.stats.lock() }
    }

    /// Hangs up on all peers and lets go of all memory. A drop does the same, without waiting for
    /// it. Neither waits for a peer or for the GPU.
    pub fn stop(self) {
        self.server.stop();
    }
}

impl Leases {
    fn all(&self) -> impl Iterator<Item = &Allocation> {
        self.held.values().chain(&self.void)
    }

    fn allocate(&self, holder: Holder, len: u64) -> Result<Segment, Refusal> {
        let granule = granule(self.stream.device(), Backing::Pages);
        let len =
            usize::try_from(len).ok().and_then(|len| len.max(1).checked_next_multiple_of(granule));
        let fits = |most: usize, counts: &dyn Fn(&&Allocation) -> bool| {
            let held: usize = self.all().filter(counts).map(|it| it.segment.len).sum();
            len.filter(|&len| len <= most.saturating_sub(held))
        };
        fits(self.quota, &|allocation| allocation.holder == holder).ok_or(Refusal::Quota)?;
        let len = fits(self.limit, &|_| true).ok_or(Refusal::OutOfMemory)?;
        Ok(Segment::create(&self.stream, len, Backing::Pages)?)
    }
}

impl Service for Leases {
    fn handle(&mut self, peer: PeerId, channel: &Channel, message: Message) -> Result<(), Refusal> {
        match message {
            Message::Allocate { request: request @ 1.., len }
                if !self.held.contains_key(&(peer, request)) =>
            {
                let holder = if channel.pid == 0 {
                    Holder::Connection(peer)
                } else {
                    Holder::Process(channel.pid)
                };
                match self.allocate(holder, len) {
                    Ok(segment) => {
                        self.held.insert(
                            (peer, request),
                            Allocation { segment, holder, is_granted: false },
                        );
                    }
                    Err(reason) => channel.send(Message::Refused { request, reason }, None),
                }
            }
            Message::Cancelled { request } => self.void.extend(self.held.remove(&(peer, request))),
            Message::Released { request }
                if self.held.get(&(peer, request)).is_some_and(|it| it.is_granted) =>
            {
                self.held.remove(&(peer, request));
            }
            _ => return Err(Refusal::Malformed),
        }
        Ok(())
    }

    fn peer_left(&mut self, peer: PeerId, said_goodbye: bool) {
        self.lost_peers += u64::from(!said_goodbye);
        let its = self.held.extract_if((peer, 0)..=(peer, u64::MAX), |_, _| true);
        self.void.extend(its.map(|(_, allocation)| allocation));
    }

    fn tick(&mut self, peers: &Peers, is_stopping: bool) -> NextWait {
        self.held.retain(|&(peer, request), Allocation { segment, is_granted, .. }| {
            let channel = &peers[&peer].channel;
            if *is_granted || !channel.is_drained() {
                return true;
            }
            match segment
                .is_zeroed()
                .and_then(|is_zeroed| is_zeroed.then(|| segment.export()).transpose())
            {
                Ok(None) => {}
                Ok(Some((legacy, descriptor))) => {
                    channel.send(
                        Message::Granted { request, segment_len: segment.len as u64, legacy },
                        descriptor,
                    );
                    *is_granted = true;
                }
                Err(error) => {
                    channel.send(Message::Refused { request, reason: error.into() }, None);
                    return false;
                }
            }
            true
        });
        self.void.retain(|allocation| allocation.segment.is_zeroed() == Ok(false));
        *self.stats.lock() = ServiceStats {
            reserved_bytes: self.all().map(|allocation| allocation.segment.len).sum(),
            allocations: self.all().count(),
            peers: server::count(peers),
            lost_peers: self.lost_peers,
        };
        let awaits_gpu = self.all().any(|allocation| !allocation.is_granted);
        NextWait { awaits_gpu, alarm: None, drops_peers: is_stopping, is_over: is_stopping }
    }
}

impl fmt::Debug for AllocationService {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("AllocationService").field(&self.device).finish()
    }
}
