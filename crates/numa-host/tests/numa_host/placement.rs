//! Which nodes are chosen, on made-up machines. `cargo xtask numa` checks where pages really go.

use numa_host::Strictness::{Preferred, Strict};
use numa_host::{ErrorKind, Host, Obstacle, Placement, Policy};

use crate::MIB;
use crate::machine::{Mock, Sysfs};

/// The obstacle that strict placement fails on, and that preferred placement reports.
#[track_caller]
fn obstacle(host: &Host, len: usize, placement: Placement) -> Obstacle {
    let error = host.alloc(len, placement, Strict).unwrap_err();
    let ErrorKind::Unplaceable(obstacle) = error.kind() else { panic!("{error}") };
    assert_eq!(host.alloc(len, placement, Preferred).unwrap().binding().obstacle(), Some(obstacle));
    obstacle.clone()
}

#[test]
fn each_placement_gives_its_policy_and_nodes() {
    let sysfs = Sysfs::four_nodes().attach("0000:3b:00.0", 1).attach("0000:5e:00.0", 2);
    let kernel = Mock::default();
    let near = |address: &str| Placement::NearPci(address.parse().unwrap());
    for (placement, strictness, expected) in [
        (Placement::Node(4), Preferred, Some((Policy::Prefer, [4].into()))),
        (Placement::Node(1), Strict, Some((Policy::Bind, [1].into()))),
        (near("3b:00.0"), Preferred, Some((Policy::Prefer, [1].into()))),
        (near("5e:00.0"), Strict, Some((Policy::Bind, [4].into()))),
        (Placement::Interleaved, Strict, Some((Policy::Interleave, [0, 1, 4].into()))),
        (Placement::None, Strict, None),
    ] {
        let memory = sysfs.host(&kernel).alloc(MIB, placement, strictness).unwrap();
        let binding = memory.binding();
        assert_eq!(kernel.last_bound(), expected);
        assert_eq!(binding.policy().map(|policy| (policy, binding.nodes().clone())), expected);
        assert_eq!(binding.obstacle(), None);
    }
}

#[test]
fn a_forbidden_node_gives_way_to_the_nearest_allowed_one() {
    let kernel = Mock { allowed_nodes: Some([0, 4].into()), ..Mock::default() };
    let sysfs = Sysfs::four_nodes();
    let host = sysfs.host(&kernel);
    let found = obstacle(&host, MIB, Placement::Node(1));
    assert!(matches!(found, Obstacle::NotAllowed { node: 1, .. }), "{found}");
    assert_eq!(kernel.last_bound(), Some((Policy::Prefer, [4].into())));

    host.alloc(MIB, Placement::Interleaved, Strict).unwrap();
    assert_eq!(kernel.last_bound(), Some((Policy::Interleave, [0, 4].into())));
}

#[test]
fn a_full_node_or_an_unknown_one_is_an_obstacle() {
    let sysfs = Sysfs::four_nodes().attach("0000:3b:00.0", -1);
    let host = sysfs.host(&Mock::default());
    sysfs.set_memory(1, 8 << 20, 1024);
    let full = |placement| match obstacle(&host, 4 * MIB, placement) {
        Obstacle::NodeFull { node, available, .. } => (node, available as usize),
        other => panic!("{other}"),
    };
    assert_eq!(full(Placement::Node(1)), (1, MIB));
    assert_eq!(full(Placement::Interleaved), (1, MIB));
    assert_eq!(full(Placement::Node(2)), (2, 0));
    for placement in [Placement::NearDevice, Placement::NearPci("3b:00.0".parse().unwrap())] {
        assert_eq!(obstacle(&host, MIB, placement), Obstacle::UnknownDeviceNode);
    }
}

#[test]
fn refused_calls_leave_memory_unbound_and_still_located() {
    let host = Host::new().unwrap().with_kernel(Mock::refusing());
    let found = obstacle(&host, MIB, Placement::Interleaved);
    assert!(found.to_string().contains("SYS_NICE"), "{found}");

    let memory = host.alloc(32 * MIB, Placement::Interleaved, Preferred).unwrap();
    assert_eq!(memory.binding().policy(), None);
    assert_eq!(memory.location().unknown_bytes(), 0);
    assert_eq!(memory.location(), Host::new().unwrap().locate(&raw const *memory));
}

#[test]
fn an_absent_node_and_an_impossible_size_are_errors_in_both_modes() {
    let sysfs = Sysfs::four_nodes();
    let host = sysfs.host(&Mock::default());
    for strictness in [Preferred, Strict] {
        let error = host.alloc(MIB, Placement::Node(3), strictness).unwrap_err();
        assert_eq!(error.to_string(), "there is no NUMA node 3; choose from 0-2,4");
        for len in [25 << 30, usize::MAX] {
            let error = host.alloc(len, Placement::None, strictness).unwrap_err();
            assert!(matches!(error.kind(), ErrorKind::HostTooSmall { .. }), "{error}");
        }
    }
}

#[test]
fn plain_memory_of_any_length_is_zeroed_resident_and_writable() {
    let host = Host::new().unwrap();
    for len in [0, 1, 4097, 2 * MIB, 33 * MIB + 5] {
        let mut memory = host.alloc(len, Placement::default(), Preferred).unwrap();
        let location = memory.location();
        assert_eq!(location.nodes().iter().map(|node| location.bytes_on(node)).sum::<usize>(), len);
        assert!(len < 2 * MIB || memory.as_ptr().addr().is_multiple_of(2 * MIB));
        assert!(memory.len() == len && memory.iter().all(|&byte| byte == 0));
        memory.fill(7);
    }
}
