//! On every path and both backings, a pool's counts follow the driver's, and it leaves no zombie.

use device_cache::{Buffer, DeviceCache, Instance};
use graph_pool::{Graph, GraphPool};

use crate::helpers::*;
use crate::rig::*;

on_both_backends![
    a_trim_releases_what_no_graph_uses,
    a_trim_returns_to_a_pool_in_which_the_last_found_nothing,
    recovery_from_a_shortage_releases_it,
    an_oversize_block_is_released_beside_a_small_survivor,
    idle_memory_is_handed_back_after_the_last_user,
    teardown_in_any_order_deletes_the_pool_with_its_last_holder,
];

/// Checks the pools' counts against the driver's, and returns each one's users and allocations.
#[track_caller]
fn counts(rig: &Rig, cache: &DeviceCache) -> Vec<(usize, usize)> {
    cache.check_invariants().unwrap();
    let pools = cache.private_pools();
    let counted = pools.iter().map(|pool| pool.driver_allocations).sum::<usize>();
    let ledger = if rig.is_simulated() { rig.simulator().ledger() } else { rig.device.resources() };
    assert_eq!(counted + cache.stats().driver_allocations, ledger.pages + ledger.plain_allocations);
    pools.iter().map(|pool| (pool.users, pool.driver_allocations)).collect()
}

/// Nothing but the cache's own is left, not even a reserved address.
#[track_caller]
fn assert_no_zombie(rig: &Rig, cache: &DeviceCache, own_address_ranges: usize) {
    assert_eq!(counts(rig, cache), []);
    let resources = rig.device.resources();
    assert_eq!((resources.address_ranges, resources.graphs), (own_address_ranges, 0));
}

/// A launched graph with `len` bytes of scratch, and its small output.
fn launched(pool: &GraphPool, instance: &Instance, len: usize) -> (Graph, Buffer) {
    let (mut graph, output) = captured(pool, instance, || {
        let output = filled(instance, KIB, 1);
        drop(filled(instance, len, 2));
        output
    });
    graph.launch(instance).unwrap();
    (graph, output)
}

fn a_trim_returns_to_a_pool_in_which_the_last_found_nothing(rig: &Rig) {
    for config in backings() {
        let (cache, pool, [a]) = pooled(rig, config);
        for _ in 0..2 {
            let (mut graph, ()) = captured(&pool, &a, || drop(filled(&a, 64 * MIB, 1)));
            assert_eq!(cache.trim().unwrap(), 0);
            // It is dropped in flight, and so lets go of its memory only within the next trim.
            a.stream().delay(std::time::Duration::from_millis(20)).unwrap();
            graph.launch(&a).unwrap();
            drop(graph);
            assert_eq!((cache.trim().unwrap(), pool.stats().reserved_bytes), (64 * MIB, 0));
        }
    }
}

fn a_trim_releases_what_no_graph_uses(rig: &Rig) {
    for config in backings() {
        let (cache, pool, [a]) = pooled(rig, config);
        let (mut small, large) = (launched(&pool, &a, 8 * MIB), launched(&pool, &a, 64 * MIB));
        let ([(3, both)], reserved) = (&counts(rig, &cache)[..], pool.stats().reserved_bytes)
        else {
            panic!("the handle and two graphs use the pool");
        };
        assert_eq!((cache.trim().unwrap(), counts(rig, &cache)), (0, vec![(3, *both)]));

        drop(large);
        assert_eq!(pool.trim().unwrap(), reserved - 10 * MIB);
        assert!(matches!(counts(rig, &cache)[..], [(2, left)] if left < *both));
        small.0.launch(&a).unwrap();
        assert_holds(&small.1, 1);

        drop(small);
        assert_eq!((cache.trim().unwrap(), counts(rig, &cache)), (10 * MIB, vec![(1, 0)]));
        drop(pool);
        assert_no_zombie(rig, &cache, 0);
    }
}

fn recovery_from_a_shortage_releases_it(rig: &Rig) {
    for config in backings() {
        let (cache, pool, [a]) = pooled(rig, config.limit(256 * MIB));
        let (graph, output) = launched(&pool, &a, 200 * MIB);
        assert_eq!(refusal(a.alloc(100 * MIB)).other_pools, 202 * MIB);
        drop(graph);
        let buffer = a.alloc(100 * MIB).unwrap();
        assert_eq!(counts(rig, &cache), [(1, 1)]);

        drop((output, pool, buffer));
        let _all = a.alloc(256 * MIB).unwrap();
        assert_no_zombie(rig, &cache, usize::from(rig.device.resources().pages > 0));
    }
}

fn an_oversize_block_is_released_beside_a_small_survivor(rig: &Rig) {
    for config in backings() {
        let has_segments =
            rig.cache::<0>(config.clone()).0.strategy() == device_cache::Strategy::Segments;
        let config = if has_segments { config.max_split_size(32 * MIB) } else { config };
        let (cache, pool, [a]) = pooled(rig, config.limit(256 * MIB));
        let (graph, survivor) = captured(&pool, &a, || {
            let first = a.alloc(200 * MIB).unwrap().ptr();
            assert_eq!(a.alloc(190 * MIB).unwrap().ptr(), first);
            // Split from the long block, it would keep all of that segment.
            a.alloc(2 * MIB).unwrap()
        });
        drop((graph, pool));
        let buffer = a.alloc(200 * MIB).unwrap();
        assert_eq!(counts(rig, &cache), [(0, 1)]);
        drop((survivor, buffer));
        rig.device.synchronize().unwrap();
        assert_no_zombie(rig, &cache, usize::from(!has_segments));
    }
}

fn idle_memory_is_handed_back_after_the_last_user(rig: &Rig) {
    for config in backings() {
        let (cache, pool, [a, reader]) = pooled(rig, config);
        let (graph, mut output) = launched(&pool, &a, 64 * MIB);
        // Pages go back as soon as their work is seen to have finished. Segments need an idle device.
        let settle = || match cache.strategy() {
            device_cache::Strategy::Paged => {
                a.stream().synchronize().and(reader.stream().synchronize())
            }
            _ => rig.device.synchronize(),
        };
        drop((graph, pool));
        settle().unwrap();
        assert_eq!(counts(rig, &cache), [(0, 1)]);
        assert_holds(&output, 1);

        let gate = hold(&reader);
        write_on(&reader, &mut output, 2);
        drop(output);
        assert_eq!(counts(rig, &cache), [(0, 1)]);
        gate.open();
        settle().unwrap();
        assert_no_zombie(rig, &cache, 0);
    }
}

fn teardown_in_any_order_deletes_the_pool_with_its_last_holder(rig: &Rig) {
    for (config, seed) in backings().into_iter().cycle().zip(0..24) {
        let (cache, pool, [a]) = pooled(rig, config);
        let (graph, output) = launched(&pool, &a, 16 * MIB);
        let layout = pool.save_layout().unwrap();
        let mut holders: Vec<(Box<dyn Send>, usize)> = vec![
            (Box::new(pool), 1),
            (Box::new(graph), 1),
            (Box::new(layout), 1),
            (Box::new(output), 0),
        ];
        fastrand::Rng::with_seed(seed).shuffle(&mut holders);
        while !holders.is_empty() {
            let users: usize = holders.iter().map(|(_, users)| users).sum();
            assert!(matches!(counts(rig, &cache)[..], [(counted, 1..)] if counted == users));
            holders.pop();
            rig.device.synchronize().unwrap();
        }
        assert_no_zombie(rig, &cache, 0);
    }
}
