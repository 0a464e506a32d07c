//! Reading the topology through hwloc.

use std::collections::BTreeMap;
use std::path::Path;

use hwlocality::object::TopologyObject;
use hwlocality::object::attributes::ObjectAttributes;
use hwlocality::object::distance::DistancesKind;
use hwlocality::object::types::ObjectType;
use hwlocality::topology::builder::{BuildFlags, TopologyBuilder, TypeFilter};

use super::{MemInfo, Node, PciAddress, Topology};
use crate::{Error, Result};

fn failure(error: impl Into<Box<dyn std::error::Error + Send + Sync>>) -> Error {
    Error::of_topology("hwloc", std::io::Error::other(error))
}

impl Topology {
    /// This machine's topology, as hwloc gives it. That honours hwloc's environment variables, such
    /// as `HWLOC_XMLFILE` and `HWLOC_PCI_LOCALITY`, which can correct a firmware's mistakes.
    pub fn from_hwloc() -> Result<Self> {
        load(TopologyBuilder::new())
    }

    /// The topology in a text that `lstopo --of xml` wrote.
    pub fn from_hwloc_xml(xml: &str) -> Result<Self> {
        load(TopologyBuilder::new().from_xml(xml).map_err(failure)?)
    }
}

fn load(builder: TopologyBuilder) -> Result<Topology> {
    // What the process may use is asked at each allocation, since it can change.
    let builder = builder.with_flags(BuildFlags::INCLUDE_DISALLOWED).map_err(failure)?;
    let builder = builder.with_io_type_filter(TypeFilter::KeepAll).map_err(failure)?;
    let machine = builder.build().map_err(failure)?;

    let node = |object: &TopologyObject| {
        let id = id_of(object)?;
        let cpus = object.cpuset()?.iter_set().map(|cpu| usize::from(cpu) as u32).collect();
        let meminfo = machine.is_this_system().then(|| MemInfo::of_node(Path::new("/"), id));
        Some(Node { id, cpus, total_memory: object.total_memory(), meminfo })
    };
    let mut nodes: Vec<_> =
        machine.objects_with_type(ObjectType::NUMANode).filter_map(node).collect();
    nodes.sort_by_key(Node::id);
    if nodes.is_empty() {
        return Err(failure("the topology has no node"));
    }

    let latency = Some(DistancesKind::MEANS_LATENCY);
    let matrices = machine.distances_with_type(latency, ObjectType::NUMANode).map_err(failure)?;
    let mut distances = BTreeMap::new();
    for ((from, to), distance) in matrices.iter().take(1).flat_map(|it| it.object_distances()) {
        let pair = from.and_then(id_of).zip(to.and_then(id_of));
        distances.extend(pair.zip(u32::try_from(distance).ok()));
    }
    let pci_nodes = machine.pci_devices().filter_map(pci_node).collect();
    Ok(Topology { nodes, distances, pci_nodes, is_numa: true })
}

fn id_of(object: &TopologyObject) -> Option<u32> {
    object.os_index()?.try_into().ok()
}

fn pci_node(device: &TopologyObject) -> Option<(PciAddress, u32)> {
    let ObjectAttributes::PCIDevice(pci) = device.attributes()? else { return None };
    let address = PciAddress {
        domain: pci.domain().into(),
        bus: pci.bus_id(),
        device: pci.bus_device(),
        function: pci.function(),
    };
    let parent = device.first_non_io_ancestor()?;
    let nodes = parent.nodeset()?;
    // hwloc hangs a device of unknown place from the whole machine.
    let is_known = parent.object_type() != ObjectType::Machine || nodes.weight() == Some(1);
    Some((address, usize::from(nodes.first_set().filter(|_| is_known)?) as u32))
}
