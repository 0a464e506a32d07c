//! Made-up machines: a sysfs tree, and a kernel that notes or refuses what it is asked.

use std::io;
use std::ops::Range;
use std::sync::{Arc, Mutex};

use numa_host::{Host, IdSet, Kernel, Policy, Topology};
use tempfile::TempDir;

pub struct Sysfs(pub TempDir);

impl Sysfs {
    /// Nodes 0, 1 and 4 have 8 GiB each, and 4 has no CPUs. Node 2 has no memory, and is next to 4.
    pub fn four_nodes() -> Self {
        let sysfs = Self(tempfile::tempdir().unwrap());
        sysfs.write("sys/devices/system/node/online", "0-2,4\n");
        for (id, cpus, gib, distances) in [
            (0, "0,4-5", 8, "10 21 31 41"),
            (1, "1", 8, "21 10 31 15"),
            (2, "2-3", 0, "31 31 10 12"),
            (4, "", 8, "41 15 12 10"),
        ] {
            let folder = format!("sys/devices/system/node/node{id}");
            sysfs.write(&format!("{folder}/cpulist"), &format!("{cpus}\n"));
            sysfs.write(&format!("{folder}/distance"), &format!("{distances}\n"));
            sysfs.set_memory(id, gib << 20, gib << 19);
        }
        sysfs
    }

    /// A quarter of the available memory is cached files.
    pub fn set_memory(&self, id: u32, total_kib: u64, available_kib: u64) {
        let (free, cached) = (available_kib / 4 * 3, available_kib / 4);
        let meminfo = format!(
            "Node {id} MemTotal:  {total_kib} kB\nNode {id} MemFree:  {free} kB\n\
             Node {id} Inactive(file):  {cached} kB\nNode {id} HugePages_Total:  0\n"
        );
        self.write(&format!("sys/devices/system/node/node{id}/meminfo"), &meminfo);
    }

    pub fn attach(self, address: &str, node: i32) -> Self {
        self.write(&format!("sys/bus/pci/devices/{address}/numa_node"), &format!("{node}\n"));
        self
    }

    pub fn write(&self, path: &str, text: &str) {
        let path = self.0.path().join(path);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(path, text).unwrap();
    }

    pub fn topology(&self) -> numa_host::Result<Topology> {
        Topology::from_sysfs_under(self.0.path())
    }

    pub fn host(&self, kernel: &Mock) -> Host {
        Host::from_topology(self.topology().unwrap()).with_kernel(kernel.clone())
    }
}

#[derive(Clone, Default)]
pub struct Mock {
    /// As the default profile of Docker does.
    pub refuses: bool,
    pub allowed_nodes: Option<IdSet>,
    pub locked_memory_limit: Option<u64>,
    pub bound: Arc<Mutex<Vec<(Policy, IdSet)>>>,
}

impl Mock {
    pub fn refusing() -> Self {
        Self { refuses: true, ..Self::default() }
    }

    pub fn last_bound(&self) -> Option<(Policy, IdSet)> {
        self.bound.lock().unwrap().pop()
    }

    fn admit(&self) -> io::Result<()> {
        if self.refuses { Err(io::Error::from_raw_os_error(libc::EPERM)) } else { Ok(()) }
    }
}

impl Kernel for Mock {
    fn allowed_nodes(&self) -> Option<IdSet> {
        self.allowed_nodes.clone()
    }

    fn bind(&self, _: Range<usize>, policy: Policy, nodes: &IdSet) -> io::Result<()> {
        self.admit().map(|()| self.bound.lock().unwrap().push((policy, nodes.clone())))
    }

    fn locate(&self, pages: &[usize]) -> io::Result<Vec<Option<u32>>> {
        self.admit().and_then(|()| numa_host::Linux.locate(pages))
    }

    fn locked_memory_limit(&self) -> Option<u64> {
        self.locked_memory_limit
    }
}
