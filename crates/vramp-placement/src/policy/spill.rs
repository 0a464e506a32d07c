//! Placing a block that the device has no room for: as much as fits in device pages, and the rest in
//! host pages. An alias shows the two parts side by side.

use std::ops::Range;

use super::backing::{self, Attempt, Backing, Growth, acquire};
use super::large::reclaim_from_small;
use super::place::Place;
use super::shortfall::{find_alias, narrowed};
use super::stitch::{self, Plan};
use super::stream::{ErrorOf, StreamMemory};
use crate::heap::{BlockId, Extent};
use crate::holes::{ClaimedHoles, Hole};
use crate::request::{Class, ReclaimLevel, Request};
use crate::sizing::{self, GRANULE};

/// A block of a stream that may lie partly or wholly on the host.
#[derive(Debug)]
pub struct Spilled<A> {
    /// Its first address.
    pub ptr: u64,
    /// Its pieces in the large heap.
    pub on_device: Vec<BlockId>,
    /// Those in the heap of [`Class::Spilled`].
    pub on_host: Vec<BlockId>,
    /// Their bytes.
    pub host_bytes: u64,
    /// The [data](crate::Alias::data) of the alias that joins the pieces, if there are several.
    pub alias: Option<A>,
}

pub(super) enum Step<A> {
    /// New memory for the heap of that class, after which the request is tried again.
    Grown(Class, Extent),
    Placed(Place<A>),
}

type SpilledBy<S> = Spilled<<<S as StreamMemory>::Backing as Backing>::Alias>;

/// Places a block with at most `device_bytes` of it on the device. The pool must have pages.
pub fn place_spilled<S: StreamMemory>(
    stream: &mut S,
    request: Request,
    device_bytes: u64,
) -> Attempt<SpilledBy<S>, ErrorOf<S>> {
    const CLASSES: [Class; 2] = [Class::Large, Class::Spilled];
    const LEVEL: ReclaimLevel = ReclaimLevel::LastResort;
    let wants_device = request.class() == Class::Large && device_bytes >= GRANULE;
    if wants_device {
        reclaim_from_small(stream, LEVEL)?;
    }
    for class in CLASSES.into_iter().filter(|&it| wants_device || it == Class::Spilled) {
        stream.take_unowned(class, class);
        stream.take_from_others(class)?;
    }
    loop {
        let [mut device, mut host] = stream.with_heaps(|heaps, _| {
            CLASSES.map(|class| ClaimedHoles::claim(&mut heaps[class], request.span(), LEVEL))
        });
        let holes = (device.as_slice(), host.as_slice());
        let step = next_step(stream.backing_mut(), holes, request, device_bytes);
        let Ok(Some(Step::Placed(Place { ptr, pieces, alias }))) = step else {
            stream.with_heaps(|heaps, _| {
                device.put_back(&mut heaps[Class::Large]);
                host.put_back(&mut heaps[Class::Spilled]);
            });
            let Some(Step::Grown(class, extent)) = step? else { return Ok(None) };
            stream.with_heaps(|heaps, _| heaps[class].attach(extent));
            continue;
        };
        let map = stream.backing().map();
        let (of_host, of_device): (Vec<_>, _) =
            pieces.into_iter().partition(|it| map.around(it.start).class == Class::Spilled);
        let host_bytes = of_host.iter().map(Hole::size).sum();
        return Ok(Some(stream.with_heaps(|heaps, _| {
            let on_device = device.carve(&mut heaps[Class::Large], of_device);
            let on_host = host.carve(&mut heaps[Class::Spilled], of_host);
            Spilled { ptr, on_device, on_host, host_bytes, alias }
        })));
    }
}

/// Places the block in these holes of the device and of the host, or gets memory that they lack.
pub(super) fn next_step<B: Backing, H: Hole>(
    backing: &mut B,
    (device, host): (&[H], &[H]),
    request: Request,
    device_bytes: u64,
) -> Attempt<Step<B::Alias>, B::Error> {
    let (len, unit) = (request.span(), backing.map().unit());
    // A small block is never stitched.
    let wanted = if request.class() == Class::Large { len.min(device_bytes) } else { 0 };
    let Plan { pieces, missing, .. } = plan(backing, device.iter().map(H::range), wanted);
    let room = if missing > 0 { backing.room_for(u64::MAX)? / unit * unit } else { 0 };
    let growth = missing.next_multiple_of(unit).min(room);

    // A request that is bound to fail should not fill the device first.
    let idle_on_host: u64 = host.iter().map(H::size).sum();
    if !backing.may_spill(len.saturating_sub(wanted - missing + growth + idle_on_host)) {
        return Ok(None);
    }
    if growth > 0
        && let Some(extent) = backing.grow(Growth::of(Class::Large, growth, u64::MAX))?
    {
        return Ok(Some(Step::Grown(Class::Large, extent)));
    }

    let mut pieces = if wanted - missing == len { pieces } else { joinable(backing, pieces) };
    let rest = len - pieces.iter().map(Hole::size).sum::<u64>();
    let Plan { pieces: on_host, missing, .. } = plan_on_host(backing, host, (rest, request));
    if missing > 0 {
        return Ok(grow_on_host(backing, host, missing)?.map(|it| Step::Grown(Class::Spilled, it)));
    }
    pieces.extend(on_host);
    Ok(join(backing, pieces, request)?.map(Step::Placed))
}

fn plan(backing: &impl Backing, holes: impl Iterator<Item = Range<u64>>, len: u64) -> Plan {
    stitch::plan(holes, len, |ptr| backing.map().around(ptr).range.clone())
}

/// Ends `pieces` at a page boundary, so that host pages can follow. Very few bytes are not worth an alias.
fn joinable(backing: &impl Backing, mut pieces: Vec<Range<u64>>) -> Vec<Range<u64>> {
    if let Some(last) = pieces.pop() {
        let page = &backing.map().around(last.end - 1).range;
        let end = if page.end == last.end { last.end } else { page.start };
        pieces.extend((last.start < end).then_some(last.start..end));
    }
    if pieces.iter().map(Hole::size).sum::<u64>() < GRANULE { Vec::new() } else { pieces }
}

/// The host's part of the block, which is its last `len` bytes.
fn plan_on_host<H: Hole>(
    backing: &impl Backing,
    holes: &[H],
    (len, request): (u64, Request),
) -> Plan {
    let holes = holes.iter().map(H::range);
    if len < request.span() {
        // It follows the device's part, and so must begin with a page.
        let from_boundary = |hole: Range<u64>| {
            let page = &backing.map().around(hole.start).range;
            let start = if page.start == hole.start { page.start } else { page.end };
            (start < hole.end).then_some(start..hole.end)
        };
        return plan(backing, holes.filter_map(from_boundary), len);
    }
    match holes.clone().filter(|hole| hole.size() >= len).min_by_key(Hole::size) {
        Some(hole) => {
            Plan { pieces: Vec::from_iter(Some(hole.start..hole.start + len)), ..Plan::default() }
        }
        None if request.class() == Class::Small => Plan { missing: len, ..Plan::default() },
        None => plan(backing, holes, len),
    }
}

/// New pages lengthen the longest hole that they can, which may spare an alias.
fn grow_on_host<B: Backing, H: Hole>(
    backing: &mut B,
    holes: &[H],
    bytes: u64,
) -> Attempt<Extent, B::Error> {
    let (map, unit) = (backing.map(), backing.map().unit());
    let len = bytes.next_multiple_of(unit);
    let has_room = |hole: &&H| map.vacant_from(Class::Spilled, hole.range().end) >= len;
    let at = holes.iter().filter(has_room).max_by_key(|it| it.size()).map(|it| it.range().end);
    let growth = Growth { at, ..Growth::of(Class::Spilled, len, u64::MAX) };
    acquire(backing, growth, (len, sizing::host_page(len).next_multiple_of(unit)))
}

/// Gives the pieces one range of addresses, through the alias of an earlier such block if there is one.
fn join<B: Backing>(
    backing: &mut B,
    pieces: Vec<Range<u64>>,
    request: Request,
) -> Attempt<Place<B::Alias>, B::Error> {
    if let [piece] = &pieces[..] {
        let ptr = piece.start.next_multiple_of(request.align);
        return Ok(Some(Place {
            ptr,
            pieces: Vec::from_iter(Some(ptr..ptr + request.size)),
            alias: None,
        }));
    }
    let mut in_order = pieces.clone();
    in_order.sort_unstable_by_key(|piece| piece.start);
    let run = match find_alias(backing, &in_order, request) {
        Some(run) => Some(run),
        None => backing::join(backing, pieces)?.map(|run| narrowed(run, request)),
    };
    Ok(run.map(|run| Place { ptr: run.ptr, pieces: run.pieces, alias: Some(run.alias) }))
}
