//! Choosing the nodes and the CPUs for one mapping.

use std::ops::Range;

use crate::{
    Binding, ErrorKind, Host, IdSet, Kernel, Node, Obstacle, Placement, Policy, Result, Strictness,
};

/// A placement, with the device that it may refer to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct PlacementRequest {
    pub placement: Placement,
    pub strictness: Strictness,
    pub device_node: Option<u32>,
}

pub(crate) struct Plan {
    strictness: Strictness,
    pub binding: Binding,
    /// The allowed CPUs of the chosen nodes. Pages that these touch first land there even unbound.
    pub cpus: IdSet,
}

impl Plan {
    pub fn new(host: &Host, request: PlacementRequest, len: usize) -> Result<Self> {
        let (topology, usable) = (host.topology(), host.allowed_nodes());
        let mut plan = Self {
            strictness: request.strictness,
            binding: Binding::default(),
            cpus: IdSet::default(),
        };
        let near = |node| topology.memory_near(node);
        match request.placement {
            Placement::None => {}
            Placement::Interleaved => plan.choose(Policy::Interleave, usable.clone()),
            Placement::NearDevice => plan.aim_at(host, near(request.device_node), &usable)?,
            Placement::NearPci(at) => plan.aim_at(host, near(topology.node_of_pci(at)), &usable)?,
            Placement::Node(node) if topology.node(node).is_none() => {
                return Err(ErrorKind::NoSuchNode { node, present: topology.ids() }.into());
            }
            Placement::Node(node) => plan.aim_at(host, Some(node), &usable)?,
        }

        // Touching more than there is would not fail, but call the kernel's out-of-memory killer.
        let total: u64 = topology.among(&usable).map(Node::total_memory).sum();
        if len as u64 > total {
            return Err(ErrorKind::HostTooSmall { requested: len, total }.into());
        }
        let nodes = plan.binding.nodes.clone();
        for node in topology.among(&nodes) {
            if let Some(available) = node.available_memory()
                && available < (len / nodes.len()) as u64
            {
                plan.meet(Obstacle::NodeFull { node: node.id(), available })?;
            }
        }
        let cpus: IdSet = topology.among(&nodes).flat_map(|node| node.cpus().iter()).collect();
        plan.cpus = cpus.intersection(&host.kernel().allowed_cpus().unwrap_or_default());
        Ok(plan)
    }

    /// Binds untouched pages as planned.
    pub fn bind(&mut self, kernel: &dyn Kernel, addresses: Range<usize>) -> Result<()> {
        let Some(policy) = self.binding.policy else { return Ok(()) };
        kernel
            .bind(addresses, policy, &self.binding.nodes)
            .or_else(|error| self.give_up(Obstacle::Refused(error.to_string().into())))
    }

    /// Leaves the memory unbound, if that is allowed.
    pub fn give_up(&mut self, obstacle: Obstacle) -> Result<()> {
        self.binding = Binding::default();
        self.meet(obstacle)
    }

    fn aim_at(&mut self, host: &Host, node: Option<u32>, usable: &IdSet) -> Result<()> {
        let Some(node) = node else { return self.meet(Obstacle::UnknownDeviceNode) };
        if !host.topology().with_memory().contains(node) {
            self.meet(Obstacle::NodeFull { node, available: 0 })?;
        } else if !usable.contains(node) {
            self.meet(Obstacle::NotAllowed { node, allowed: usable.clone() })?;
        }
        let policy = match self.strictness {
            Strictness::Preferred => Policy::Prefer,
            Strictness::Strict => Policy::Bind,
        };
        self.choose(policy, host.topology().nearest(node, usable).into_iter().collect());
        Ok(())
    }

    fn choose(&mut self, policy: Policy, nodes: IdSet) {
        (self.binding.policy, self.binding.nodes) = (Some(policy), nodes);
    }

    fn meet(&mut self, obstacle: Obstacle) -> Result<()> {
        if self.strictness == Strictness::Strict {
            return Err(ErrorKind::Unplaceable(obstacle).into());
        }
        self.binding.obstacle.get_or_insert(obstacle);
        Ok(())
    }
}
