//! The format that PyTorch's memory viewer reads.
//!
//! A segment there has one stream, so a run is cut where another stream's memory begins. A stitched
//! block shows as its pieces.

use std::io::{Result, Write};

use crate::model::len;
use crate::pickle::Value::{self, Bool, Dict, Int, Pair, Text};
use crate::{Backing, BackingKind, HostRanges, Part, PoolKind, Refusal, Site, Snapshot, State};

pub(crate) fn write(snapshot: &Snapshot, out: &mut impl Write) -> Result<()> {
    let segments = snapshot.pools.iter().zip(0..).flat_map(|(pool, index)| {
        let id = match pool.kind {
            PoolKind::Main => (0, 0),
            PoolKind::Named(_) => (0, index + 1),
            PoolKind::Private { id, .. } => (id, 0),
        };
        let is_asleep = pool.sleeping_bytes > 0;
        let on_host = pool.host_ranges();
        let cut = pool.runs().into_iter().flat_map(|run| {
            cut_by_stream(run.parts).into_iter().map(move |parts| (run.backing[0], parts))
        });
        cut.map(move |(first, parts)| segment(snapshot, (id, is_asleep, &on_host), first, parts))
    });
    let traces = (0..=snapshot.device.ordinal).map(|ordinal| {
        let refusal = snapshot.refusal.iter().filter(move |_| ordinal == snapshot.device.ordinal);
        Value::list(refusal.map(|refusal| out_of_memory(snapshot, refusal)))
    });
    Dict(vec![("segments", Value::list(segments)), ("device_traces", Value::list(traces))])
        .dump(out)
}

fn cut_by_stream(parts: Vec<Part<'_>>) -> Vec<Vec<Part<'_>>> {
    let (mut groups, mut holder) = (Vec::<Vec<_>>::new(), None);
    for part in parts {
        let is_same = holder.zip(part.stream()).is_none_or(|(holder, next)| holder == next);
        holder = part.stream().or(holder);
        match groups.last_mut().filter(|_| is_same) {
            Some(group) => group.push(part),
            None => groups.push(vec![part]),
        }
    }
    groups
}

fn segment<'a>(
    snapshot: &Snapshot,
    (pool, is_asleep, on_host): ((u64, u64), bool, &HostRanges),
    backing: &Backing,
    parts: Vec<Part<'a>>,
) -> Value<'a> {
    let live = || parts.iter().filter(|part| matches!(part.state, State::Live(_)));
    let bytes = |wanted: fn(State<'_>) -> bool| {
        parts.iter().filter(|part| wanted(part.state)).map(|part| len(&part.range)).sum()
    };
    let spilled = parts.iter().map(|part| on_host.bytes_in(&part.range)).sum();
    let mut entries = vec![
        ("device", Int(snapshot.device.ordinal as u64)),
        ("address", Int(parts[0].range.start)),
        ("total_size", Int(bytes(|_| true))),
        ("allocated_size", Int(live().map(|part| len(&part.range)).sum())),
        ("active_size", Int(bytes(|state| !matches!(state, State::Free(_))))),
        ("requested_size", Int(live().map(requested).sum())),
        ("stream", stream(snapshot, parts.iter().find_map(Part::stream))),
        ("segment_type", Text(if backing.is_small { "small" } else { "large" })),
        ("segment_pool_id", Pair(pool.0, pool.1)),
        ("is_expandable", Bool(backing.kind == BackingKind::Page)),
        ("frames", frames(None)),
        ("blocks", Value::list(parts.into_iter().map(block))),
    ];
    entries.extend(is_asleep.then_some(("is_asleep", Bool(true))));
    entries.extend((spilled > 0).then_some(("spilled_size", Int(spilled))));
    Dict(entries)
}

fn block(part: Part<'_>) -> Value<'_> {
    let (state, site) = match part.state {
        State::Live(block) => ("active_allocated", block.site.as_ref()),
        State::Pending(_) => ("active_pending_free", None),
        State::Free(_) => ("inactive", None),
    };
    Dict(vec![
        ("address", Int(part.range.start)),
        ("size", Int(len(&part.range))),
        ("requested_size", Int(requested(&part))),
        ("state", Text(state)),
        ("frames", frames(site)),
    ])
}

/// A block's request fills its pieces in order. One that is not known fills them all.
fn requested(part: &Part<'_>) -> u64 {
    match part.state {
        State::Live(block) => {
            let before = block.pieces.iter().take_while(|&piece| *piece != part.range).map(len);
            let left = block.requested_bytes.unwrap_or(u64::MAX).saturating_sub(before.sum());
            left.min(len(&part.range))
        }
        State::Pending(_) => len(&part.range),
        State::Free(_) => 0,
    }
}

fn out_of_memory<'a>(snapshot: &Snapshot, refusal: &'a Refusal) -> Value<'a> {
    Dict(vec![
        ("action", Text("oom")),
        ("size", Int(refusal.requested_bytes)),
        ("device_free", Int(snapshot.device.free_bytes.unwrap_or(0))),
        ("stream", stream(snapshot, Some(refusal.stream))),
        ("user_metadata", Text(&refusal.message)),
        ("frames", frames(refusal.site.as_ref())),
    ])
}

/// The viewer only tells streams apart, and takes zero for the default one.
fn stream<'a>(snapshot: &Snapshot, index: Option<usize>) -> Value<'a> {
    let is_default = |&at: &usize| snapshot.streams.get(at).is_some_and(|it| it.handle == Some(0));
    Int(index.filter(|at| !is_default(at)).map_or(0, |at| at as u64 + 1))
}

/// The tag stands where a function's name would.
fn frames(site: Option<&Site>) -> Value<'_> {
    Value::list(site.map(|site| {
        Dict(vec![
            ("filename", Text(&site.file)),
            ("line", Int(site.line.into())),
            ("name", Text(site.tag.as_deref().unwrap_or("untagged"))),
        ])
    }))
}
