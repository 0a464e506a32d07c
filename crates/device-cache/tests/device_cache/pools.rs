//! Named pools.

use device_cache::{Config, ErrorKind, Strategy};

use crate::rig::*;

on_both_backends![
    a_named_pool_releases_its_cache_under_pressure,
    a_thread_with_no_context_unloads_one_pool
];

fn a_named_pool_releases_its_cache_under_pressure(rig: &Rig) {
    for strategy in [Strategy::Paged, Strategy::Segments] {
        let (cache, [general]) = rig.cache(limited(8 * GIB));
        let pool = cache.create_pool("model", Config::new().strategy(strategy)).unwrap();
        let named = pool.instance(general.stream()).unwrap();
        for (instance, len) in
            [(&named, 6 * GIB), (&named, 7 * GIB), (&general, 8 * GIB), (&named, GIB)]
        {
            drop(filled(instance, len, 1));
            assert!(cache.stats().reserved_bytes + pool.stats().reserved_bytes <= 8 * GIB);
        }
        let _live = filled(&named, 6 * GIB, 1);
        let report = refusal(general.alloc(3 * GIB));
        assert_eq!((report.other_pools, report.limit), (6 * GIB, Some(8 * GIB)));
    }
}

fn a_thread_with_no_context_unloads_one_pool(rig: &Rig) {
    let (cache, []) = rig.cache(Config::new());
    let pools = ["first", "second"].map(|name| cache.create_pool(name, Config::new()).unwrap());
    let load = |index: usize| filled(&pools[index].new_instance().unwrap(), 2 * GIB, index as u8);
    std::thread::scope(|scope| {
        let [first, second] = scope.spawn(|| [0, 1].map(load)).join().unwrap();
        let free_before = rig.device.memory_info().unwrap().free;
        let unload = || (drop(first), cache.find_pool("first").unwrap().trim().unwrap()).1;
        assert_eq!(scope.spawn(unload).join().unwrap(), 2 * GIB);
        assert!(rig.device.memory_info().unwrap().free >= free_before + 2 * GIB);
        assert_eq!(pools[1].stats().reserved_bytes, 2 * GIB);
        assert_holds(&load(0), 0);
        assert_holds(&second, 1);
    });
}

#[test]
fn a_pool_has_its_own_limit_and_holds_its_name_while_it_lives() {
    let rig = Rig::sim();
    let (cache, [general]) = rig.cache(Config::new());
    let pool = cache.create_pool("kv", limited(64 * MIB)).unwrap();
    assert_eq!((cache.name(), pool.name()), (None, Some("kv")));
    assert_eq!(refusal(pool.new_instance().unwrap().alloc(65 * MIB)).limit, Some(64 * MIB));
    general.alloc(65 * MIB).unwrap();
    assert_eq!(
        pool.create_pool("kv", Config::new()).unwrap_err().into_kind(),
        ErrorKind::PoolExists("kv".into())
    );
    drop(pool);
    assert!(cache.find_pool("kv").is_none());
    cache.create_pool("kv", Config::new()).unwrap();
}

#[test]
fn names_are_listed_in_order_and_come_free_with_their_pools() {
    let (cache, []) = Rig::sim().cache(Config::new());
    let create = |name: usize| cache.create_pool(&format!("{name:03}"), Config::new());
    let mut pools = Vec::from_iter((0..200).rev().map(|name| create(name).unwrap()));
    pools.truncate(100);
    assert!(create(100).is_err());
    pools.extend((0..100).map(|name| create(name).unwrap()));
    let names = Vec::from_iter(cache.named_pools().iter().map(|it| it.name().unwrap().to_owned()));
    assert_eq!(names, Vec::from_iter((0..200).map(|name| format!("{name:03}"))));
}
