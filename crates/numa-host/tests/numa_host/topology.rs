//! Reading a machine's description.

use numa_host::{ErrorKind, Node, PciAddress, Topology};

use crate::machine::Sysfs;

#[test]
fn nodes_with_gaps_and_without_cpus_or_memory_are_read() {
    let sysfs = Sysfs::four_nodes();
    let expected = "\
node  CPUs            memory      free        distances
0     0,4-5           8.0 GiB     3.0 GiB     10 21 31 41
1     1               8.0 GiB     3.0 GiB     21 10 31 15
2     2-3             0 B         0 B         31 31 10 12
4     none            8.0 GiB     3.0 GiB     41 15 12 10";
    assert_eq!(sysfs.topology().unwrap().to_string(), expected);
    assert_eq!(sysfs.topology().unwrap().distance(0, 3), None);
}

#[test]
fn free_memory_is_read_at_each_call() {
    let sysfs = Sysfs::four_nodes();
    let topology = sysfs.topology().unwrap();
    sysfs.set_memory(1, 8 << 20, 4);
    let node = topology.node(1).unwrap();
    assert_eq!((node.free_memory(), node.available_memory()), (Some(3072), Some(4096)));
}

#[test]
fn a_pci_device_is_found_by_any_spelling_of_its_address() {
    let sysfs = Sysfs::four_nodes().attach("0000:3b:00.0", 1).attach("10000:3b:00.0", 4);
    let topology = sysfs.attach("0000:5e:00.0", -1).attach("0000:5f:00.0", 3).topology().unwrap();
    let node_of = |text: &str| topology.node_of_pci(text.parse().unwrap());
    assert_eq!(["0000:3b:00.0", "00000000:3B:00.0", "3b:00.0"].map(node_of), [Some(1); 3]);
    assert_eq!(node_of("10000:3b:00.0"), Some(4));
    assert_eq!(["5e:00.0", "5f:00.0", "3b:00.1"].map(node_of), [None; 3]);
    for text in ["", "3b:00", "3b:20.0", "3b:00.8", "0:0:3b:00.0", "gpu0"] {
        let error = text.parse::<PciAddress>().unwrap_err();
        assert_eq!(error.kind(), &ErrorKind::BadPciAddress(text.into()));
    }
}

#[test]
fn a_kernel_without_numa_has_one_node() {
    let sysfs = Sysfs(tempfile::tempdir().unwrap());
    sysfs.write("proc/meminfo", "MemTotal:  2048 kB\nMemFree:  1024 kB\n");
    sysfs.write("sys/devices/system/cpu/online", "0-3\n");
    let topology = sysfs.topology().unwrap();
    let [node] = topology.nodes() else { panic!("{topology}") };
    assert!(!topology.is_numa());
    assert_eq!((node.total_memory(), node.free_memory()), (2 << 20, Some(1 << 20)));
    assert_eq!(node.cpus(), &[0, 1, 2, 3].into());

    sysfs.write("sys/devices/system/node/online", "0\n");
    assert!(!sysfs.topology().unwrap().is_numa(), "a sandbox shows a node without its files");
}

#[test]
fn a_malformed_file_is_named() {
    for (file, text) in [
        ("online", "\n"),
        ("node1/distance", "10 20\n"),
        ("node4/cpulist", "x"),
        ("node0/meminfo", ""),
    ] {
        let sysfs = Sysfs::four_nodes();
        sysfs.write(&format!("sys/devices/system/node/{file}"), text);
        let error = sysfs.topology().unwrap_err();
        assert!(
            matches!(error.kind(), ErrorKind::Topology(why) if why.to_string().contains(file)),
            "{error}"
        );
        assert!(std::error::Error::source(&error).unwrap().is::<std::io::Error>());
    }
}

#[test]
fn this_machine_has_memory_and_the_cpu_that_we_run_on() {
    let topology = Topology::from_sysfs().unwrap();
    let cpu = unsafe { libc::sched_getcpu() } as u32;
    assert!(topology.nodes().iter().any(|node| node.cpus().contains(cpu)));
    assert!(topology.nodes().iter().filter_map(Node::free_memory).sum::<u64>() > 0);
}
