//! Reading the topology from `/sys`.

use std::collections::BTreeMap;
use std::fs::read_to_string;
use std::io;
use std::path::{Path, PathBuf};

use super::{IdSet, Node, PciAddress, Topology};
use crate::{Error, Result};

const NODES: &str = "sys/devices/system/node";

/// A file of lines such as `Node 0 MemFree:  1024 kB`, which is read anew for each question.
#[derive(Clone, Debug)]
pub(super) struct MemInfo(PathBuf);

impl MemInfo {
    pub fn of_node(root: &Path, id: u32) -> Self {
        Self(root.join(NODES).join(format!("node{id}/meminfo")))
    }

    /// In bytes. `None` if it has none of the fields.
    pub fn sum(&self, fields: &[&str]) -> Option<u64> {
        sum_of(&read_to_string(&self.0).ok()?, fields)
    }

    fn total(&self) -> Result<u64> {
        parse(&self.0, |text| sum_of(text, &["MemTotal"]))
    }
}

fn sum_of(meminfo: &str, fields: &[&str]) -> Option<u64> {
    let bytes = |line: &str| {
        let (name, value) = line.split_once(':')?;
        fields.contains(&name.rsplit(' ').next()?).then_some(())?;
        value.split_whitespace().next()?.parse::<u64>().ok()?.checked_mul(1024)
    };
    meminfo.lines().filter_map(bytes).reduce(u64::saturating_add)
}

fn parse<T>(path: &Path, parser: impl FnOnce(&str) -> Option<T>) -> Result<T> {
    let failure = |error| Error::of_topology(path.display(), error);
    let text = read_to_string(path).map_err(failure)?;
    parser(&text)
        .ok_or_else(|| failure(io::Error::new(io::ErrorKind::InvalidData, "unexpected contents")))
}

impl Topology {
    /// This machine's topology, as sysfs gives it.
    pub fn from_sysfs() -> Result<Self> {
        Self::from_sysfs_under("/")
    }

    /// As [`from_sysfs`](Self::from_sysfs), for a folder that holds `sys` and `proc`.
    pub fn from_sysfs_under(root: impl AsRef<Path>) -> Result<Self> {
        let root = root.as_ref();
        let online = root.join(NODES).join("online");
        if !online.exists() {
            return Self::without_numa(root);
        }
        let ids = parse(&online, |list| IdSet::parse(list).filter(|ids| !ids.is_empty()))?;
        // A sandbox may show one node, and only some of its files.
        let lacks = |id, file| !root.join(NODES).join(format!("node{id}/{file}")).exists();
        if ids
            .only()
            .is_some_and(|id| ["distance", "cpulist", "meminfo"].iter().any(|it| lacks(id, it)))
        {
            return Self::without_numa(root);
        }
        let (mut nodes, mut distances) = (Vec::new(), BTreeMap::new());
        for id in ids.iter() {
            let folder = root.join(NODES).join(format!("node{id}"));
            // A row has one entry for each online node, whatever their numbers.
            let row = parse(&folder.join("distance"), |row| {
                let row: Option<Vec<u32>> =
                    row.split_whitespace().map(|it| it.parse().ok()).collect();
                row.filter(|row| row.len() == ids.len())
            })?;
            distances.extend(ids.iter().map(|to| (id, to)).zip(row));
            let meminfo = MemInfo::of_node(root, id);
            let cpus = parse(&folder.join("cpulist"), IdSet::parse)?;
            nodes.push(Node { id, cpus, total_memory: meminfo.total()?, meminfo: Some(meminfo) });
        }
        Ok(Self { nodes, distances, pci_nodes: pci_nodes(root), is_numa: true })
    }

    fn without_numa(root: &Path) -> Result<Self> {
        let meminfo = MemInfo(root.join("proc/meminfo"));
        // A sandbox may hide all of sysfs.
        let cpus = parse(&root.join("sys/devices/system/cpu/online"), IdSet::parse);
        let (cpus, total_memory) = (cpus.unwrap_or_default(), meminfo.total()?);
        let nodes = vec![Node { id: 0, cpus, total_memory, meminfo: Some(meminfo) }];
        Ok(Self { nodes, distances: BTreeMap::new(), pci_nodes: BTreeMap::new(), is_numa: false })
    }
}

/// Leaves out the devices whose node is -1, which means unknown.
fn pci_nodes(root: &Path) -> BTreeMap<PciAddress, u32> {
    let devices = root.join("sys/bus/pci/devices").read_dir().into_iter().flatten().flatten();
    let describe = |device: std::fs::DirEntry| {
        let node = read_to_string(device.path().join("numa_node")).ok()?.trim().parse().ok()?;
        Some((device.file_name().to_str()?.parse().ok()?, node))
    };
    devices.filter_map(describe).collect()
}
