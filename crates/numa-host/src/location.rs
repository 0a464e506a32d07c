//! Where pages really are.

use std::collections::BTreeMap;
use std::ops::Range;
use std::{fmt, io};

use bytesize::ByteSize;

use crate::kernel::page_size;
use crate::{Host, IdSet};

/// How many pages one call asks about.
const BATCH: usize = 4096;

/// How many bytes of some memory lie on each node.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Location {
    on_nodes: BTreeMap<u32, usize>,
    len: usize,
}

impl Location {
    /// The nodes that are known to hold some of it.
    pub fn nodes(&self) -> IdSet {
        self.on_nodes.keys().copied().collect()
    }

    /// The bytes that are known to be on `node`.
    pub fn bytes_on(&self, node: u32) -> usize {
        self.on_nodes.get(&node).copied().unwrap_or(0)
    }

    /// The bytes that are in no page now, or whose node the kernel would not tell.
    pub fn unknown_bytes(&self) -> usize {
        self.len.saturating_sub(self.on_nodes.values().sum())
    }

    fn add(&mut self, node: u32, bytes: usize) {
        if bytes > 0 {
            *self.on_nodes.entry(node).or_default() += bytes;
        }
    }
}

impl Host {
    /// Asks the kernel where the pages of any memory of this process are. It reads none of them.
    pub fn locate<T>(&self, memory: *const [T]) -> Location {
        let len = memory.len().saturating_mul(size_of::<T>());
        find(self, memory.addr()..memory.addr().saturating_add(len))
    }
}

fn find(host: &Host, addresses: Range<usize>) -> Location {
    page_by_page(host, &addresses).unwrap_or_else(|_| {
        let mut location = Location { len: addresses.len(), ..Location::default() };
        match (std::fs::read("/proc/self/numa_maps"), host.topology().with_memory().only()) {
            (Ok(maps), _) => from_maps(&String::from_utf8_lossy(&maps), &addresses, &mut location),
            (Err(_), Some(node)) => location.add(node, addresses.len()),
            (Err(_), None) => {}
        }
        location
    })
}

fn page_by_page(host: &Host, addresses: &Range<usize>) -> io::Result<Location> {
    let mut location = Location { len: addresses.len(), ..Location::default() };
    let page = page_size();
    let mut pages = (addresses.start / page * page..addresses.end).step_by(page).peekable();
    while pages.peek().is_some() {
        let batch: Vec<_> = pages.by_ref().take(BATCH).collect();
        for (&start, node) in batch.iter().zip(host.kernel().locate(&batch)?) {
            if let Some(node) = node {
                let end = start.saturating_add(page).min(addresses.end);
                location.add(node, end - start.max(addresses.start));
            }
        }
    }
    Ok(location)
}

/// For containers that refuse `move_pages`. The file counts the pages of whole mappings, so a node
/// gets only the bytes that the mappings' other nodes cannot account for.
fn from_maps(numa_maps: &str, addresses: &Range<usize>, location: &mut Location) {
    let mut around = Location::default();
    for line in numa_maps.lines() {
        let mut fields = line.split(' ');
        match fields.next().map(|start| usize::from_str_radix(start, 16)) {
            Some(Ok(start)) if start <= addresses.start => around = Location::default(),
            Some(Ok(start)) if start < addresses.end => {}
            _ => continue,
        }
        let pairs = fields.filter_map(|field| field.split_once('='));
        let pairs = pairs.filter_map(|(name, value)| Some((name, value.parse::<usize>().ok()?)));
        let kib = pairs.clone().find(|&(name, _)| name == "kernelpagesize_kB");
        let page = kib.map_or_else(page_size, |(_, kib)| kib * 1024);
        for (name, pages) in pairs {
            if let Some(Ok(node)) = name.strip_prefix('N').map(str::parse) {
                around.add(node, pages * page);
            }
        }
    }
    let total: usize = around.on_nodes.values().sum();
    for (&node, &bytes) in &around.on_nodes {
        location.add(node, addresses.len().saturating_sub(total - bytes).min(bytes));
    }
}

impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let size = |bytes: usize| ByteSize(bytes as u64);
        let known =
            self.on_nodes.iter().map(|(node, &len)| format!("{} on node {node}", size(len)));
        let unknown = (self.unknown_bytes() > 0 || self.len == 0)
            .then(|| format!("{} on no known node", size(self.unknown_bytes())));
        f.write_str(&known.chain(unknown).collect::<Vec<_>>().join(", "))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn counts_of_whole_mappings_give_only_what_is_certain() {
        let maps = "1000 default anon=1 N2=1 kernelpagesize_kB=4\n\
                    10000 interleave:0-1 anon=8 N0=6 N1=2 kernelpagesize_kB=4\n\
                    18000 default anon=4 N1=4 kernelpagesize_kB=4\n";
        let pages_of = |addresses: Range<usize>| {
            let mut location = Location { len: addresses.len(), ..Location::default() };
            from_maps(maps, &addresses, &mut location);
            [location.bytes_on(0), location.bytes_on(1), location.unknown_bytes()]
                .map(|it| it / 4096)
        };
        assert_eq!(pages_of(0x10000..0x18000), [6, 2, 0]);
        assert_eq!(pages_of(0x10000..0x1c000), [6, 6, 0]);
        assert_eq!(pages_of(0x11000..0x15000), [2, 0, 2]);
        assert_eq!(pages_of(0x19000..0x1a000), [0, 1, 0]);
    }
}
