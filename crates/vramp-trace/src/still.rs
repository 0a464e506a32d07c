//! Snapshots with no history, and ours in particular.

use std::collections::HashMap;
use std::sync::Arc;

use vramp_snapshot::{self as ours, PoolKind, Snapshot};

use crate::{Cause, Error, Format, Region, Site, Span, State};

/// An allocator's memory at one moment.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Still {
    /// The kind of file that it came from.
    pub format: Format,
    /// All that the allocator held.
    pub regions: Vec<Region>,
    /// What was asleep, and so had only its addresses.
    pub sleeping: Vec<Region>,
    /// How many bytes of `regions` were in host memory.
    pub spilled_bytes: u64,
    /// What the live blocks that were awake were asked for. It is exact even where a span only knows its size.
    pub requested_bytes: u64,
    /// The request whose refusal caused the snapshot, if one did.
    pub refusal: Option<Refusal>,
}

/// A request for which there was no memory.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Refusal {
    /// Its size.
    pub bytes: u64,
    /// What the device had free, if the file says.
    pub device_free: Option<u64>,
    /// Where it was made.
    pub site: Option<Site>,
    /// What the allocator said. PyTorch's own message is not in its snapshots.
    pub message: Option<String>,
}

impl Still {
    /// Whether its allocator was vramp. In PyTorch's format, only vramp's message shows that.
    pub fn is_of_vramp(&self) -> bool {
        self.format == Format::Snapshot
            || self.refusal.as_ref().is_some_and(|it| it.message.is_some())
    }
}

/// Why it cannot be replayed.
impl From<Still> for Error {
    fn from(still: Still) -> Self {
        Cause::NoHistory(match still.format {
            Format::Torch => {
                "call torch.cuda.memory._record_memory_history() before the job, or record a \
                 trace with VRAMP_CONF=record:PATH"
            }
            _ => "record a trace with VRAMP_CONF=record:PATH",
        })
        .into()
    }
}

/// Streams go by their handles.
impl From<&Snapshot> for Still {
    fn from(snapshot: &Snapshot) -> Self {
        let refusal = snapshot.refusal.as_ref().map(|refusal| Refusal {
            bytes: refusal.requested_bytes,
            device_free: snapshot.device.free_bytes,
            site: site(refusal.site.as_ref()),
            message: Some(refusal.message.clone()),
        });
        let (asleep, awake): (Vec<_>, Vec<_>) =
            snapshot.pools.iter().partition(|it| it.sleeping_bytes > 0);
        Self {
            format: Format::Snapshot,
            regions: awake.iter().flat_map(|pool| regions(snapshot, pool)).collect(),
            sleeping: asleep.iter().flat_map(|pool| regions(snapshot, pool)).collect(),
            spilled_bytes: awake.iter().map(|pool| pool.spilled_bytes()).sum(),
            requested_bytes: awake.iter().map(|pool| pool.requested_bytes).sum(),
            refusal,
        }
    }
}

fn regions(snapshot: &Snapshot, pool: &ours::Pool) -> Vec<Region> {
    let name: Option<Arc<str>> = match &pool.kind {
        PoolKind::Main => None,
        PoolKind::Named(name) => Some(name[..].into()),
        kind => Some(kind.to_string().into()),
    };
    // By block, the requested bytes that its later pieces have yet to hold.
    let mut rest = HashMap::new();
    let mut span = |part: &ours::Part<'_>| {
        let stream = part.stream().and_then(|index| snapshot.streams.get(index)?.handle);
        let free = Span::free(part.range.end - part.range.start, stream);
        match part.state {
            ours::State::Live(block) => {
                let left = rest.remove(&block.ptr).or(block.requested_bytes).unwrap_or(u64::MAX);
                let (requested, site) = (left.min(free.size), site(block.site.as_ref()));
                rest.extend((block.pieces.len() > 1).then_some((block.ptr, left - requested)));
                Span { requested, state: State::Live, block: block.ptr, site, ..free }
            }
            ours::State::Pending(_) => Span { state: State::Pending, ..free },
            _ => free,
        }
    };
    let region = |address, spans| Region { address, pool: name.clone(), spans };
    let runs = pool.runs();
    let mut regions: Vec<_> = (runs.iter())
        .map(|run| region(run.range.start, run.parts.iter().map(&mut span).collect()))
        .collect();
    // The driver's own pool does not say where its idle memory is.
    let placed: u64 = runs.iter().map(|run| run.range.end - run.range.start).sum();
    let elsewhere = pool.reserved_bytes.saturating_sub(placed - pool.spilled_bytes());
    regions.extend((elsewhere > 0).then(|| region(0, vec![Span::free(elsewhere, None)])));
    regions
}

fn site(site: Option<&ours::Site>) -> Option<Site> {
    let ours::Site { tag, file, line, column, .. } = site?;
    Site::from_location(tag.as_deref(), Some(format!("{file}:{line}:{column}")))
}
