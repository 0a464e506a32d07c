//! A snapshot as a summary to read.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::fmt::{Display, Formatter, Result, Write};

use bytesize::ByteSize;

use crate::model::len;
use crate::{BackingKind, Block, Pool, PoolKind, Site, Snapshot, State};

/// How many entries a list shows.
const SHOWN: usize = 8;

/// Text from a file, which must not steer a terminal.
struct Printable<'a>(&'a str);

struct Count(usize, &'static str);

impl Display for Snapshot {
    fn fmt(&self, f: &mut Formatter<'_>) -> Result {
        let device = &self.device;
        let (name, total) = (Printable(&device.name), ByteSize(device.total_bytes));
        write!(f, "Device {}, {name}: {total}", device.ordinal)?;
        device
            .free_bytes
            .iter()
            .try_for_each(|&it| write!(f, ", of which {} free", ByteSize(it)))?;
        writeln!(f)?;
        if let Some(refusal) = &self.refusal {
            write!(f, "Refused by {} on stream {}", refusal.pool, refusal.stream)?;
            refusal.site.iter().try_for_each(|site| write!(f, ", from {site}"))?;
            writeln!(f, ":\n  {}", Printable(&refusal.message))?;
        }
        self.pools.iter().try_for_each(|pool| write!(f, "\n{pool}"))
    }
}

impl Display for Pool {
    fn fmt(&self, f: &mut Formatter<'_>) -> Result {
        let (strategy, reserved) = (Printable(&self.strategy), ByteSize(self.reserved_bytes));
        write!(f, "In {} ({strategy}): {reserved} reserved", self.kind)?;
        if self.sleeping_bytes > 0 {
            write!(f, " and {} asleep", ByteSize(self.sleeping_bytes))?;
        }
        if self.spilled_bytes() > 0 {
            write!(f, " and {} spilled to the host", ByteSize(self.spilled_bytes()))?;
        }
        match self.backing.first().map(|it| it.kind) {
            Some(BackingKind::Page) => writeln!(f, " in {}", Count(self.backing.len(), "page")),
            Some(BackingKind::Segment) => {
                writeln!(f, " in {}", Count(self.backing.len(), "segment"))
            }
            _ => writeln!(f),
        }?;
        let [live, requested, pending, free] =
            [self.live_bytes(), self.requested_bytes, self.pending_bytes(), self.free_bytes()]
                .map(ByteSize);
        let longest = ByteSize(self.free.iter().map(|it| len(&it.range)).max().unwrap_or(0));
        let blocks = Count(self.blocks.len(), "block");
        writeln!(f, "  live    {live:>10} in {blocks}, {requested} requested")?;
        writeln!(f, "  pending {pending:>10} in {}", Count(self.pending.len(), "block"))?;
        let ranges = Count(self.free.len(), "range");
        writeln!(f, "  free    {free:>10} in {ranges}, the longest {longest}")?;
        write_streams(f, self)?;
        write_sites(f, self)?;
        write_largest(f, "Largest blocks", self.blocks.iter().map(|it| (it.size(), it)).collect())
    }
}

fn write_streams(f: &mut Formatter<'_>, pool: &Pool) -> Result {
    let mut streams = BTreeMap::<_, [u64; 3]>::new();
    for part in pool.parts() {
        let Some(stream) = part.stream() else { continue };
        let [live, pending, free] = streams.entry(stream).or_default();
        *match part.state {
            State::Live(_) => live,
            State::Pending(_) => pending,
            State::Free(_) => free,
        } += len(&part.range);
    }
    let row = |(stream, bytes): (usize, [u64; 3])| {
        let [live, pending, free] = bytes.map(ByteSize);
        (
            bytes.iter().sum(),
            format!("stream {stream}: {live} live, {pending} pending, {free} free"),
        )
    };
    write_largest(f, "Streams", streams.into_iter().map(row).collect())
}

fn write_sites(f: &mut Formatter<'_>, pool: &Pool) -> Result {
    let mut sites = BTreeMap::<_, (u64, usize)>::new();
    for block in &pool.blocks {
        let Some(site) = &block.site else { continue };
        let (bytes, blocks) = sites.entry(site).or_default();
        (*bytes, *blocks) = (*bytes + block.size(), *blocks + 1);
    }
    let row = |(site, (bytes, blocks))| (bytes, format!("{} from {site}", Count(blocks, "block")));
    write_largest(f, "Call sites", sites.into_iter().map(row).collect())
}

fn write_largest(f: &mut Formatter<'_>, title: &str, mut rows: Vec<(u64, impl Display)>) -> Result {
    if rows.is_empty() {
        return Ok(());
    }
    rows.sort_by_key(|&(bytes, _)| Reverse(bytes));
    let (shown, rest) = rows.split_at(rows.len().min(SHOWN));
    writeln!(f, "  {title}:")?;
    shown.iter().try_for_each(|(bytes, row)| writeln!(f, "    {:>10}  {row}", ByteSize(*bytes)))?;
    if !rest.is_empty() {
        let bytes = ByteSize(rest.iter().map(|(bytes, _)| bytes).sum());
        writeln!(f, "    {bytes:>10}  {} more", rest.len())?;
    }
    Ok(())
}

impl Display for Block {
    fn fmt(&self, f: &mut Formatter<'_>) -> Result {
        write!(f, "{:#x} on stream {}", self.ptr, self.stream)?;
        if self.is_stitched() {
            write!(f, ", stitched from {}", Count(self.pieces.len(), "piece"))?;
        }
        self.site.iter().try_for_each(|site| write!(f, ", from {site}"))
    }
}

impl Display for PoolKind {
    fn fmt(&self, f: &mut Formatter<'_>) -> Result {
        match self {
            Self::Main => write!(f, "the main pool"),
            Self::Named(name) => write!(f, "pool {name:?}"),
            Self::Private { id, parent: None } => write!(f, "private pool {id}"),
            Self::Private { id, parent: Some(name) } => write!(f, "private pool {id} of {name:?}"),
        }
    }
}

impl Display for Site {
    fn fmt(&self, f: &mut Formatter<'_>) -> Result {
        write!(f, "{}:{}:{}", Printable(&self.file), self.line, self.column)?;
        self.tag.iter().try_for_each(|tag| write!(f, " [{}]", Printable(tag)))
    }
}

impl Display for Printable<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> Result {
        self.0.chars().try_for_each(|it| f.write_char(if it.is_control() { ' ' } else { it }))
    }
}

impl Display for Count {
    fn fmt(&self, f: &mut Formatter<'_>) -> Result {
        write!(f, "{} {}{}", self.0, self.1, if self.0 == 1 { "" } else { "s" })
    }
}
