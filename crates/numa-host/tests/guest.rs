//! Where pages really go, in the machines that `cargo xtask numa` boots.
//!
//! The environment describes the machine as qemu was told to build it.

use std::fs;

use gpu_sys::sim;
use numa_host::Strictness::{Preferred, Strict};
use numa_host::{
    Config, ErrorKind, Host, IdSet, Location, NodeCaches, Obstacle, PciAddress, PinnedCache,
    Placement, Topology,
};

const MIB: usize = 1 << 20;
/// Long enough for several threads to touch it, and not a whole number of huge pages.
const LEN: usize = 16 * MIB + 3 * 4096;

fn setting(name: &str) -> Vec<String> {
    let value = std::env::var(name).expect("run this by `cargo xtask numa`");
    value.split_whitespace().map(String::from).collect()
}

fn numbers(name: &str) -> Vec<u32> {
    setting(name).iter().map(|number| number.parse().unwrap()).collect()
}

fn devices() -> Vec<(PciAddress, u32)> {
    let addresses = setting("PCI_ADDRESSES");
    addresses.iter().map(|address| address.parse().unwrap()).zip(numbers("PCI_NODES")).collect()
}

fn distance(from: u32, to: u32) -> u32 {
    numbers("DISTANCES")[from as usize * numbers("NODES").len() + to as usize]
}

fn nearest_with_memory(from: u32) -> u32 {
    numbers("WITH_MEMORY").into_iter().min_by_key(|&to| distance(from, to)).unwrap()
}

fn host() -> Host {
    Host::new().unwrap()
}

#[track_caller]
fn assert_all_on(location: Location, node: u32) {
    assert_eq!(location.bytes_on(node), LEN, "wanted on node {node}, but: {location}");
}

#[track_caller]
fn assert_spread_over(location: Location, nodes: &IdSet) {
    assert_eq!(&location.nodes(), nodes);
    let is_fair = |node| location.bytes_on(node).abs_diff(LEN / nodes.len()) <= 2 * MIB;
    assert!(nodes.iter().all(is_fair) && location.unknown_bytes() == 0, "{location}");
}

#[track_caller]
fn strict_obstacle(len: usize, placement: Placement) -> Obstacle {
    match host().alloc(len, placement, Strict).unwrap_err().kind() {
        ErrorKind::Unplaceable(obstacle) => obstacle.clone(),
        other => panic!("{other}"),
    }
}

/// Moves this thread into a new cpuset.
fn confine(name: &str, cpus: &str, nodes: &str) {
    let folder = format!("/cpusets/{name}");
    fs::create_dir(&folder).unwrap();
    for (file, text) in [("cpuset.cpus", cpus), ("cpuset.mems", nodes), ("tasks", "0")] {
        fs::write(format!("{folder}/{file}"), text).unwrap();
    }
}

/// Makes the NUMA calls fail on this thread and those that it starts, as a container does.
fn refuse_numa_calls() {
    use libc::*;
    let step = |code: u32, jf, k| sock_filter { code: code as u16, jt: 0, jf, k };
    let mut filter = vec![step(BPF_LD | BPF_W | BPF_ABS, 0, 0)];
    for call in [SYS_mbind, SYS_move_pages, SYS_get_mempolicy] {
        filter.push(step(BPF_JMP | BPF_JEQ | BPF_K, 1, call as u32));
        filter.push(step(BPF_RET | BPF_K, 0, SECCOMP_RET_ERRNO | EPERM as u32));
    }
    filter.push(step(BPF_RET | BPF_K, 0, SECCOMP_RET_ALLOW));
    let program = sock_fprog { len: filter.len() as u16, filter: filter.as_mut_ptr() };
    // SAFETY: the program outlives the call.
    assert_eq!(unsafe { prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &raw const program) }, 0);
}

fn assert_is_as_built(topology: &Topology) {
    let ids: Vec<_> = topology.nodes().iter().map(|node| node.id()).collect();
    assert_eq!(ids, numbers("NODES"));
    for node in topology.nodes() {
        let (id, has_memory) = (node.id(), numbers("WITH_MEMORY").contains(&node.id()));
        assert_eq!(node.total_memory() > 0, has_memory);
        assert_eq!(node.free_memory().unwrap() > 0, has_memory);
        // hwloc gives a node without CPUs those of its neighbours.
        assert!(!numbers("WITH_CPU").contains(&id) || node.cpus() == &[id].into(), "{topology}");
        assert!(ids.iter().all(|&to| topology.distance(id, to) == Some(distance(id, to))));
    }
    for (address, node) in devices() {
        assert_eq!(topology.node_of_pci(address), Some(node));
    }
}

#[test]
fn sysfs_shows_the_machine_as_it_was_built() {
    assert_is_as_built(host().topology());
}

#[cfg(feature = "hwloc")]
#[test]
fn hwloc_shows_the_machine_as_it_was_built() {
    assert_is_as_built(&Topology::from_hwloc().unwrap());
}

#[test]
fn memory_goes_to_the_named_node() {
    for node in numbers("WITH_MEMORY") {
        for strictness in [Preferred, Strict] {
            let memory = host().alloc(LEN, Placement::Node(node), strictness).unwrap();
            assert_eq!(memory.binding().obstacle(), None);
            assert_all_on(memory.location(), node);
        }
    }
}

#[test]
fn memory_goes_to_the_node_of_a_pci_device() {
    for (address, node) in devices() {
        let memory = host().alloc(LEN, Placement::NearPci(address), Strict).unwrap();
        assert_all_on(memory.location(), nearest_with_memory(node));
    }
    let on_no_node = Placement::NearPci("00:00.0".parse().unwrap());
    assert_eq!(strict_obstacle(LEN, on_no_node), Obstacle::UnknownDeviceNode);
}

#[test]
fn interleaved_memory_is_spread_evenly() {
    let memory = host().alloc(LEN, Placement::Interleaved, Strict).unwrap();
    assert_spread_over(memory.location(), &numbers("WITH_MEMORY").into_iter().collect());
}

#[test]
fn unplaced_memory_goes_where_the_caller_runs() {
    confine("unplaced", "1", &host().allowed_nodes().to_string());
    assert_all_on(host().alloc(LEN, Placement::None, Strict).unwrap().location(), 1);
}

#[test]
fn a_full_node_spills_if_preferred_and_fails_if_strict() {
    let len = host().topology().node(1).unwrap().total_memory() as usize + 8 * MIB;
    assert!(matches!(strict_obstacle(len, Placement::Node(1)), Obstacle::NodeFull { node: 1, .. }));
    let memory = host().alloc(len, Placement::Node(1), Preferred).unwrap();
    let location = memory.location();
    assert!(matches!(memory.binding().obstacle(), Some(Obstacle::NodeFull { .. })));
    assert!(location.bytes_on(1) > len / 2 && location.nodes().len() > 1, "{location}");
}

fn assert_only_node_1_is_used() {
    assert!(matches!(
        strict_obstacle(LEN, Placement::Node(0)),
        Obstacle::NotAllowed { node: 0, .. }
    ));
    for placement in [Placement::Node(0), Placement::Interleaved, Placement::None] {
        assert_all_on(host().alloc(LEN, placement, Preferred).unwrap().location(), 1);
    }
}

#[test]
fn a_cpuset_is_respected() {
    confine("narrow", "0", "1");
    assert_only_node_1_is_used();
}

#[test]
fn a_policy_that_binds_the_process_is_respected() {
    let node_1: libc::c_ulong = 0b10;
    // SAFETY: the mask outlives the call.
    let outcome =
        unsafe { libc::syscall(libc::SYS_set_mempolicy, libc::MPOL_BIND, &node_1, 64_usize) };
    assert_eq!(outcome, 0);
    assert_only_node_1_is_used();
}

#[test]
fn where_binding_is_refused_the_first_touch_places_memory() {
    refuse_numa_calls();
    assert!(matches!(strict_obstacle(LEN, Placement::Node(1)), Obstacle::Refused(_)));
    for node in [0, 1] {
        let memory = host().alloc(LEN, Placement::Node(node), Preferred).unwrap();
        assert!(matches!(memory.binding().obstacle(), Some(Obstacle::Refused(_))));
        assert_all_on(memory.location(), node);
    }
}

#[test]
fn touching_stays_on_the_allowed_cpus() {
    // An affinity, unlike a cpuset, could be widened by the threads that touch.
    let cpu_0: libc::c_ulong = 1;
    // SAFETY: the mask outlives the call.
    assert_eq!(unsafe { libc::syscall(libc::SYS_sched_setaffinity, 0, 8_usize, &cpu_0) }, 0);
    refuse_numa_calls();
    assert_all_on(host().alloc(LEN, Placement::Node(1), Preferred).unwrap().location(), 0);
}

#[test]
fn long_memory_gets_huge_pages() {
    let huge_kib = || -> usize {
        let summary = fs::read_to_string("/proc/self/smaps_rollup").unwrap();
        let line = summary.lines().find(|line| line.starts_with("AnonHugePages")).unwrap();
        line.split_whitespace().nth(1).unwrap().parse().unwrap()
    };
    let before = huge_kib();
    let _memory = host().alloc(LEN, Placement::Node(1), Strict).unwrap();
    assert_eq!(huge_kib() - before, 16 * 1024);
}

#[test]
fn pinned_memory_goes_to_the_node_of_each_gpu() {
    let mut config = sim::Config::new().devices(devices().len());
    for (ordinal, (address, _)) in devices().into_iter().enumerate() {
        config = config.place(ordinal, &address.to_string(), None);
    }
    let driver = sim::Simulator::with_config(config).driver();
    let caches =
        NodeCaches::new(&driver.device(0).unwrap(), Config::new().strictness(Strict)).unwrap();
    for (ordinal, (_, node)) in devices().into_iter().enumerate() {
        let device = driver.device(ordinal).unwrap();
        for cache in [PinnedCache::new(&device).unwrap(), caches.near(&device).unwrap()] {
            assert_all_on(cache.alloc::<u8>(LEN).unwrap().location(), nearest_with_memory(node));
            assert_eq!(cache.trim(), Ok(LEN));
        }
    }
}
