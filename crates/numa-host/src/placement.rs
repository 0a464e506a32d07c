//! Where memory is wanted, and what came of that.

use std::fmt;

use crate::{IdSet, Obstacle, PciAddress, Policy};

/// The nodes that memory should be on.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Placement {
    /// The node with memory that is nearest the cache's GPU. Plain memory has no GPU, so for it
    /// that node is unknown unless the machine has only one.
    #[default]
    NearDevice,
    /// The node with memory that is nearest a PCI device, such as a network card.
    NearPci(PciAddress),
    /// This node. It is an error, strict or not, if the machine has no such node.
    Node(u32),
    /// Each allowed node in turn, a page or a huge page at a time.
    Interleaved,
    /// Wherever the process's own policy puts it.
    None,
}

/// What happens when a [`Placement`] meets an [`Obstacle`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Strictness {
    /// The memory goes to the next best place, and its [`Binding`] says why.
    #[default]
    Preferred,
    /// The call fails.
    Strict,
}

/// What the kernel was told about some memory. A [`Location`](crate::Location) says where the pages
/// really are.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Binding {
    pub(crate) policy: Option<Policy>,
    pub(crate) nodes: IdSet,
    pub(crate) obstacle: Option<Obstacle>,
}

impl Binding {
    /// How the memory is tied to [`nodes`](Self::nodes), or `None` if it is not.
    pub fn policy(&self) -> Option<Policy> {
        self.policy
    }

    /// The nodes that it is tied to.
    pub fn nodes(&self) -> &IdSet {
        &self.nodes
    }

    /// Why it is not placed as asked, or `None` if it is.
    pub fn obstacle(&self) -> Option<&Obstacle> {
        self.obstacle.as_ref()
    }
}

impl fmt::Display for Binding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.policy {
            None => write!(f, "not bound"),
            Some(Policy::Prefer) => write!(f, "prefers node {}", self.nodes),
            Some(Policy::Bind) => write!(f, "bound to node {}", self.nodes),
            Some(Policy::Interleave) => write!(f, "interleaved over nodes {}", self.nodes),
        }?;
        self.obstacle.iter().try_for_each(|obstacle| write!(f, ", because {obstacle}"))
    }
}
