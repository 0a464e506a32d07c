//! The emulated machines. CPU `n` is on node `n`.

use std::ops::Range;

pub struct Machine {
    pub nodes: u32,
    /// Linux numbers the nodes with CPUs first, so those without must come last.
    cpus: u32,
    without_memory: Option<u32>,
    /// Linux turns huge pages off in a machine of under 512 MiB.
    mib_per_node: u32,
    /// The node of each PCI device, in the order of their addresses.
    device_nodes: &'static [u32],
}

impl Machine {
    pub const TWO_NODES: Self =
        Self { nodes: 2, cpus: 2, without_memory: None, mib_per_node: 320, device_nodes: &[1, 0] };
    pub const EIGHT_NODES: Self = Self {
        nodes: 8,
        cpus: 7,
        without_memory: Some(6),
        mib_per_node: 192,
        device_nodes: &[5, 2, 6],
    };

    pub fn qemu_arguments(&self) -> Vec<String> {
        let (cpus, mib) = (self.cpus, self.mib_per_node);
        let total = mib * self.with_memory().count() as u32;
        let mut words =
            format!("-machine q35 -accel tcg -cpu max -m {total}M -smp {cpus},sockets={cpus}");
        for node in self.all() {
            let mut parts = format!("node,nodeid={node}");
            if node < cpus {
                parts += &format!(",cpus={node}");
            }
            if self.without_memory != Some(node) {
                words += &format!(" -object memory-backend-ram,id=ram{node},size={mib}M");
                parts += &format!(",memdev=ram{node}");
            }
            words += &format!(" -numa {parts}");
        }
        for (from, to) in self.pairs() {
            words += &format!(" -numa dist,src={from},dst={to},val={}", distance(from, to));
        }
        for (index, node) in self.device_nodes.iter().enumerate() {
            let bus = bus_of_bridge(index);
            words += &format!(
                " -device pxb-pcie,id=bridge{index},bus=pcie.0,bus_nr={bus},numa_node={node} \
                 -device pcie-root-port,id=port{index},bus=bridge{index},chassis={bus} \
                 -device pci-testdev,bus=port{index}"
            );
        }
        words.split_whitespace().map(String::from).collect()
    }

    /// The settings from which the guest's tests know what to expect.
    pub fn description(&self) -> String {
        fn setting(name: &str, values: impl Iterator<Item = impl ToString>) -> String {
            format!("{name}='{}'", values.map(|it| it.to_string()).collect::<Vec<_>>().join(" "))
        }
        let address = |index| format!("{:02x}:00.0", bus_of_bridge(index) + 1);
        [
            setting("NODES", self.all()),
            setting("WITH_CPU", 0..self.cpus),
            setting("WITH_MEMORY", self.with_memory()),
            setting("DISTANCES", self.pairs().map(|(from, to)| distance(from, to))),
            setting("PCI_ADDRESSES", (0..self.device_nodes.len()).map(address)),
            setting("PCI_NODES", self.device_nodes.iter()),
        ]
        .join(" ")
    }

    fn all(&self) -> Range<u32> {
        0..self.nodes
    }

    fn with_memory(&self) -> impl Iterator<Item = u32> {
        self.all().filter(|&node| self.without_memory != Some(node))
    }

    fn pairs(&self) -> impl Iterator<Item = (u32, u32)> {
        self.all().flat_map(|from| self.all().map(move |to| (from, to)))
    }
}

/// A hypercube, in which no two nodes are equally far from a third.
fn distance(from: u32, to: u32) -> u32 {
    10 + 4 * (from ^ to)
}

fn bus_of_bridge(index: usize) -> usize {
    0x30 * (index + 1)
}
