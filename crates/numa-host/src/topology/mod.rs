//! The machine's NUMA nodes, and which of them a device is attached to.

#[cfg(feature = "hwloc")]
mod hwloc;
mod pci;
mod sysfs;

use std::collections::BTreeMap;
use std::fmt;

use bytesize::ByteSize;
use gpu_sys::Device;

use crate::IdSet;
pub use pci::PciAddress;
use sysfs::MemInfo;

/// The distances that Linux assumes where the firmware gives none.
const LOCAL: u32 = 10;
const REMOTE: u32 = 20;

/// The NUMA nodes of a machine. It prints as a table.
#[derive(Clone, Debug)]
pub struct Topology {
    /// In rising order, and never empty.
    nodes: Vec<Node>,
    distances: BTreeMap<(u32, u32), u32>,
    pci_nodes: BTreeMap<PciAddress, u32>,
    is_numa: bool,
}

/// One NUMA node. It may lack CPUs, or memory.
#[derive(Clone, Debug)]
pub struct Node {
    id: u32,
    cpus: IdSet,
    total_memory: u64,
    meminfo: Option<MemInfo>,
}

impl Topology {
    /// The nodes in rising order. Their numbers may have gaps.
    pub fn nodes(&self) -> &[Node] {
        &self.nodes
    }

    /// The node with this number.
    pub fn node(&self, id: u32) -> Option<&Node> {
        self.nodes.iter().find(|node| node.id == id)
    }

    /// False if the kernel shows no NUMA nodes. All memory and CPUs then count as node 0.
    pub fn is_numa(&self) -> bool {
        self.is_numa
    }

    /// The relative cost of reaching the memory of `to` from `from`, where 10 is local.
    pub fn distance(&self, from: u32, to: u32) -> Option<u32> {
        self.node(from).and(self.node(to))?;
        let assumed = if from == to { LOCAL } else { REMOTE };
        Some(self.distances.get(&(from, to)).copied().unwrap_or(assumed))
    }

    /// The node that a PCI device is attached to, if the firmware says.
    pub fn node_of_pci(&self, address: PciAddress) -> Option<u32> {
        self.pci_nodes.get(&address).copied().filter(|&id| self.node(id).is_some())
    }

    /// The node that a GPU is attached to: by its PCI address, or else as its driver says.
    pub fn node_of_gpu(&self, device: &Device) -> Option<u32> {
        let by_address = device.pci_bus_id().and_then(|id| self.node_of_pci(id.parse().ok()?));
        by_address.or(device.host_numa_id().filter(|&id| self.node(id).is_some()))
    }

    /// The nearest node that has memory. For an unknown node, that is the only one if there is one.
    pub(crate) fn memory_near(&self, node: Option<u32>) -> Option<u32> {
        let with_memory = self.with_memory();
        node.map_or(with_memory.only(), |node| self.nearest(node, &with_memory))
    }

    pub(crate) fn ids(&self) -> IdSet {
        self.nodes.iter().map(Node::id).collect()
    }

    pub(crate) fn with_memory(&self) -> IdSet {
        self.nodes.iter().filter(|node| node.total_memory > 0).map(Node::id).collect()
    }

    pub(crate) fn among(&self, ids: &IdSet) -> impl Iterator<Item = &Node> {
        self.nodes.iter().filter(|node| ids.contains(node.id))
    }

    pub(crate) fn nearest(&self, from: u32, candidates: &IdSet) -> Option<u32> {
        candidates.iter().min_by_key(|&to| (to != from, self.distance(from, to)))
    }
}

impl Node {
    /// The kernel's number for it.
    pub fn id(&self) -> u32 {
        self.id
    }

    /// Its CPUs, also those that this process may not use.
    pub fn cpus(&self) -> &IdSet {
        &self.cpus
    }

    /// Its memory in bytes.
    pub fn total_memory(&self) -> u64 {
        self.total_memory
    }

    /// The bytes that are free now. `None` if the topology is not that of a running system.
    pub fn free_memory(&self) -> Option<u64> {
        self.meminfo.as_ref()?.sum(&["MemFree"])
    }

    /// As [`free_memory`](Self::free_memory), with the caches that the kernel can drop.
    pub fn available_memory(&self) -> Option<u64> {
        self.meminfo.as_ref()?.sum(&["MemFree", "Active(file)", "Inactive(file)", "SReclaimable"])
    }
}

impl fmt::Display for Topology {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "node  {:16}{:12}{:12}distances", "CPUs", "memory", "free")?;
        for node in &self.nodes {
            let total = ByteSize(node.total_memory).to_string();
            let free = node.free_memory().map_or("?".into(), |free| ByteSize(free).to_string());
            write!(f, "\n{:<6}{:15} {total:12}{free:11}", node.id, node.cpus)?;
            let mut distances = self.nodes.iter().filter_map(|to| self.distance(node.id, to.id));
            distances.try_for_each(|distance| write!(f, " {distance}"))?;
        }
        Ok(())
    }
}
