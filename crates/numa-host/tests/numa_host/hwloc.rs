//! The topology through hwloc.

use numa_host::{ErrorKind, Node, Topology};

#[test]
fn hwloc_and_sysfs_agree_on_this_machine() {
    let describe = |topology: Topology| -> Vec<_> {
        let row = |node: &Node| {
            let distances: Vec<_> =
                topology.nodes().iter().map(|to| topology.distance(node.id(), to.id())).collect();
            (node.id(), node.total_memory(), node.free_memory().is_some(), distances)
        };
        topology.nodes().iter().map(row).collect()
    };
    assert_eq!(
        describe(Topology::from_hwloc().unwrap()),
        describe(Topology::from_sysfs().unwrap())
    );
}

#[test]
fn a_saved_topology_gives_nodes_distances_and_devices() {
    let topology = Topology::from_hwloc_xml(include_str!("two_packages.xml")).unwrap();
    let expected = "\
node  CPUs            memory      free        distances
0     0               1.0 GiB     ?           10 32
2     1               2.0 GiB     ?           33 10";
    assert_eq!(topology.to_string(), expected);
    let node_of = |address: &str| topology.node_of_pci(address.parse().unwrap());
    assert_eq!(["81:00.0", "00:02.0", "82:00.0"].map(node_of), [Some(2), None, None]);
}

#[test]
fn a_malformed_saved_topology_is_an_error() {
    for xml in ["", "<topology>", "\0"] {
        assert!(matches!(
            Topology::from_hwloc_xml(xml).unwrap_err().kind(),
            ErrorKind::Topology(_)
        ));
    }
}
