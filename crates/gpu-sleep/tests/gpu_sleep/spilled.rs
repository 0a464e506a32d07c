//! Regions and graph pools that have spilled to the host.

use device_cache::{Config, DeviceCache, Unspill};
use gpu_sleep::{Backup, Region};
use graph_pool::GraphPool;

use crate::rig::{MIB, Rig, filled, value_of, values_in};

on_both_backends!(only_the_devices_pages_sleep, a_graph_spills_and_replays_after_a_move);

fn spilling(rig: &Rig) -> DeviceCache {
    let config = Config::new().limit(40 * MIB).spill(100 * MIB);
    DeviceCache::with_config(&rig.machine.device, config).unwrap()
}

fn only_the_devices_pages_sleep(rig: &Rig) {
    for (backup, values) in [(Backup::Host, [1, 2]), (Backup::None, [0, 0])] {
        let cache = spilling(rig);
        let mut region = Region::new(&cache, "weights", Vec::new()).unwrap();
        region.set_backup(backup);
        let instance = region.cache().new_instance().unwrap();
        region.set_contents(vec![filled(&instance, 60 * MIB, 1), filled(&instance, 10 * MIB, 2)]);
        region.sleep().unwrap();
        assert_eq!((cache.reserved_by_all_pools(), cache.spilled_by_all_pools()), (0, 30 * MIB));
        // SAFETY: no other thread has the cache.
        assert_eq!(unsafe { cache.unspill(Unspill::All) }.unwrap(), 0);
        region.wake().unwrap();
        assert_eq!(values_in(&region), values);
    }
}

fn a_graph_spills_and_replays_after_a_move(rig: &Rig) {
    let cache = spilling(rig);
    let (instance, pool) = (cache.new_instance().unwrap(), GraphPool::new(&cache).unwrap());
    let mut input = filled(&instance, 30 * MIB, 1);
    let capture = pool.capture(&instance).unwrap();
    let [mut scratch, mut output] = [(); 2].map(|()| instance.alloc(30 * MIB).unwrap());
    scratch.copy_from(&input).unwrap();
    output.copy_from(&scratch).unwrap();
    drop(scratch);
    let mut graph = capture.finish().unwrap();
    assert_eq!((pool.stats().reserved_bytes, pool.stats().spilled_bytes), (10 * MIB, 50 * MIB));
    graph.launch(&instance).unwrap();
    assert_eq!(value_of(&output), 1);
    cache.check_invariants().unwrap();
    drop((graph, output, pool));

    // The limit that was configured cannot be raised, so the next graph starts under a lower one.
    let pool = GraphPool::new(&cache).unwrap();
    cache.trim().unwrap();
    cache.set_limit(Some(30 * MIB));
    let capture = pool.capture(&instance).unwrap();
    let mut output = instance.alloc(30 * MIB).unwrap();
    output.copy_from(&input).unwrap();
    let mut graph = capture.finish().unwrap();
    cache.set_limit(None);
    // SAFETY: no other thread has the cache.
    assert_eq!(unsafe { cache.unspill(Unspill::All) }.unwrap(), 10 * MIB);
    input.fill(2).unwrap();
    graph.launch(&instance).unwrap();
    assert_eq!((value_of(&output), pool.stats().spilled_bytes), (2, 20 * MIB));
}
