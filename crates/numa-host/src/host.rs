//! The machine that memory comes from.

use std::fmt;
use std::sync::Arc;

use crate::{IdSet, Kernel, Linux, Node, Result, Topology};

/// A machine's [`Topology`], and the [`Kernel`] that places its pages. Clones are cheap.
#[derive(Clone)]
pub struct Host {
    topology: Arc<Topology>,
    kernel: Arc<dyn Kernel>,
}

impl Host {
    /// This machine, as sysfs describes it.
    pub fn new() -> Result<Self> {
        Topology::from_sysfs().map(Self::from_topology)
    }

    /// This machine, as `topology` describes it.
    pub fn from_topology(topology: Topology) -> Self {
        Self { topology: Arc::new(topology), kernel: Arc::new(Linux) }
    }

    /// Asks `kernel` in place of the real one.
    #[must_use]
    pub fn with_kernel(self, kernel: impl Kernel) -> Self {
        Self { kernel: Arc::new(kernel), ..self }
    }

    /// Its nodes.
    pub fn topology(&self) -> &Topology {
        &self.topology
    }

    /// The nodes that have memory, and that the calling thread may take it from.
    pub fn allowed_nodes(&self) -> IdSet {
        let with_memory = self.topology.with_memory();
        let allowed = self.kernel.allowed_nodes().map(|nodes| nodes.intersection(&with_memory));
        allowed.filter(|nodes| !nodes.is_empty()).unwrap_or(with_memory)
    }

    /// How much more the calling thread could take now without being killed for it, on its allowed nodes
    /// and within its control groups. It is `None` if the kernel tells neither.
    pub fn available_memory(&self) -> Option<u64> {
        let allowed = self.allowed_nodes();
        let on_nodes = self.topology.among(&allowed).map(Node::available_memory).sum();
        [on_nodes, self.kernel.room_in_cgroups()].into_iter().flatten().min()
    }

    pub(crate) fn kernel(&self) -> &dyn Kernel {
        &*self.kernel
    }
}

impl fmt::Debug for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Host(nodes {})", self.topology.ids())
    }
}
