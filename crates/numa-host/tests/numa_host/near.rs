//! Finding a GPU's node.

use gpu_sys::{Device, sim};
use numa_host::{
    Backing, Config, ErrorKind, Host, NodeCaches, Obstacle, PinnedCache, Placement, Policy,
    Strictness,
};

use crate::MIB;
use crate::machine::{Mock, Sysfs};
use crate::rig::{Rig, kind};

on_both_backends![refused_binding_fails_only_a_strict_cache];

/// The ordinals are in another order than the addresses, and the driver's nodes contradict sysfs.
fn machine() -> (Sysfs, Rig, Vec<Device>) {
    let sysfs = Sysfs::four_nodes().attach("0000:1b:00.0", 0).attach("0000:3b:00.0", 1);
    let sysfs = sysfs.attach("0000:9a:00.0", 2).attach("0000:db:00.0", -1);
    let places = [
        ("9A", Some(0)),
        ("3B", Some(0)),
        ("1B", None),
        ("DB", Some(1)),
        ("DB", None),
        ("DB", Some(3)),
    ];
    let mut config = sim::Config::new().devices(places.len());
    for (ordinal, (bus, node)) in places.into_iter().enumerate() {
        config = config.place(ordinal, &format!("0000:{bus}:00.0"), node);
    }
    let rig = Rig::sim_with(config);
    let devices =
        (0..places.len()).map(|it| rig.simulator().driver().device(it).unwrap()).collect();
    (sysfs, rig, devices)
}

fn refused_binding_fails_only_a_strict_cache(rig: &Rig) {
    let host = Host::new().unwrap().with_kernel(Mock::refusing());
    let node = host.allowed_nodes().iter().next().unwrap();
    let config = Config::new().host(host).backing(Backing::Mapped).placement(Placement::Node(node));
    let cache = rig.cache(config.clone());
    let location = cache.alloc::<u8>(256 * MIB).unwrap().location();
    assert!(matches!(cache.binding().obstacle(), Some(Obstacle::Refused(_))));
    assert!(location.unknown_bytes() == 0 && !location.nodes().is_empty(), "{location}");
    let strict = PinnedCache::with_config(&rig.device, config.strictness(Strictness::Strict));
    assert!(matches!(kind(strict), ErrorKind::Unplaceable(Obstacle::Refused(_))));
}

#[test]
fn the_node_is_found_by_pci_address_and_then_by_the_driver() {
    let ((sysfs, _rig, devices), kernel) = (machine(), Mock::default());
    let config = Config::new().host(sysfs.host(&kernel));
    for (device, expected) in devices.iter().zip([Some(4), Some(1), Some(0), Some(1), None, None]) {
        let cache = PinnedCache::with_config(device, config.clone()).unwrap();
        kernel.bound.lock().unwrap().clear();
        cache.alloc::<u8>(MIB).unwrap();
        cache.trim().unwrap();
        assert_eq!(kernel.last_bound(), expected.map(|node| (Policy::Prefer, [node].into())));

        let obstacle = expected.is_none().then_some(Obstacle::UnknownDeviceNode);
        assert_eq!(cache.binding().obstacle(), obstacle.as_ref());
        let strict =
            PinnedCache::with_config(device, config.clone().strictness(Strictness::Strict));
        assert_eq!(strict.err(), obstacle.map(|it| ErrorKind::Unplaceable(it).into()));
    }
}

#[test]
fn the_gpus_of_one_node_share_a_cache() {
    let (sysfs, rig, devices) = machine();
    let caches =
        NodeCaches::new(&rig.device, Config::new().host(sysfs.host(&Mock::default()))).unwrap();
    let _buffers: Vec<_> =
        devices.iter().map(|it| caches.near(it).unwrap().alloc::<u8>(1).unwrap()).collect();
    let describe =
        |cache: &PinnedCache| (cache.binding().nodes().to_string(), cache.stats().allocations);
    let all: Vec<_> = caches.all().iter().map(describe).collect();
    assert_eq!(
        all,
        [("none", 2), ("0", 1), ("1", 2), ("4", 1)].map(|(it, count)| (it.into(), count))
    );
    assert_eq!(caches.on_node(1).unwrap().stats().allocations, 2);
    assert!(matches!(kind(caches.on_node(3)), ErrorKind::NoSuchNode { node: 3, .. }));
    assert_eq!(kind(caches.near(&Rig::sim().device)), ErrorKind::WrongDriver);

    drop((_buffers, caches));
    devices.iter().for_each(|device| device.synchronize().unwrap());
}

#[test]
fn memory_from_the_driver_cannot_be_placed() {
    let (sysfs, rig, _) = machine();
    let config = Config::new().host(sysfs.host(&Mock::default())).backing(Backing::WriteCombined);
    assert_eq!(rig.cache(config.clone()).binding().obstacle(), Some(&Obstacle::DriverAllocated));
    let config = config.strictness(Strictness::Strict);
    assert_eq!(rig.cache(config.clone().placement(Placement::None)).binding().obstacle(), None);
    let strict = PinnedCache::with_config(&rig.device, config);
    assert_eq!(kind(strict), ErrorKind::Unplaceable(Obstacle::DriverAllocated));
}

#[test]
fn nodes_that_a_sandbox_hides_are_not_taken_for_one() {
    let (sysfs, rig) = (Sysfs(tempfile::tempdir().unwrap()), Rig::sim());
    sysfs.write("proc/meminfo", "MemTotal:  8000000 kB\n");
    let obstacle_with = |allowed_nodes| {
        let cache =
            rig.cache(Config::new().host(sysfs.host(&Mock { allowed_nodes, ..Mock::default() })));
        cache.alloc::<u8>(1).map(|_| cache.binding().obstacle().cloned())
    };
    assert_eq!(obstacle_with(Some([0].into())), Ok(None));
    assert_eq!(obstacle_with(Some([0, 1].into())), Ok(Some(Obstacle::DriverAllocated)));
    assert_eq!(rig.simulator().ledger().pinned_allocations, 2);
}
