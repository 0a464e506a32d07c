//! The figures over all pools, and what an error says of itself.

use std::error::Error;

use device_cache::{Config, DeviceCache};

use crate::rig::*;

#[test]
fn metrics_add_up_the_pools_and_follow_the_limit_and_pending_frees() {
    let rig = Rig::sim();
    let (cache, [a, b]) = rig.cache(limited(GIB));
    let named = cache.create_pool("kv", limited(64 * MIB)).unwrap();
    let on_named = named.new_instance().unwrap();
    let (_own, _other) = (a.alloc(20 * MIB).unwrap(), on_named.alloc(40 * MIB).unwrap());
    assert!(on_named.alloc(40 * MIB).unwrap_err().is_out_of_memory());
    let (mut used, gate) = (filled(&a, 8 * MIB, 1), hold(&b));
    write_on(&b, &mut used, 2);
    drop(used);

    let metrics = named.metrics();
    assert_eq!(metrics, cache.metrics());
    assert_eq!((metrics.allocated_bytes, metrics.pending_bytes), (60 * MIB, 8 * MIB));
    assert_eq!((metrics.reserved_bytes, metrics.out_of_memory), (cache.reserved_by_all_pools(), 1));
    let pools =
        metrics.pools.iter().map(|it| (it.name.as_deref(), it.limit_bytes, it.pending_bytes));
    assert_eq!(
        Vec::from_iter(pools),
        [(None, Some(GIB), 8 * MIB), (Some("kv"), Some(64 * MIB), 0)]
    );
    assert_eq!(Vec::from_iter(cache.named_pools().iter().map(DeviceCache::name)), [Some("kv")]);
    #[cfg(feature = "serde")]
    assert_eq!(serde_json::json!(metrics)["pools"][1]["stats"]["requested_bytes"], 40 * MIB);

    gate.open();
    rig.device.synchronize().unwrap();
    assert_eq!(cache.metrics().pending_bytes, 0);
    for (set, holds) in [(Some(GIB / 2), GIB / 2), (Some(2 * GIB), GIB), (None, GIB)] {
        cache.set_limit(set);
        assert_eq!(cache.metrics().limit_bytes, Some(holds));
    }
}

#[test]
fn a_file_that_cannot_be_written_keeps_the_systems_error_and_is_not_out_of_memory() {
    let folder = tempfile::tempdir().unwrap();
    let config = Config::new().record(folder.path().join("missing/job.csv"));
    let error = DeviceCache::with_config(&Rig::sim().device, config).unwrap_err();
    let source = error.source().unwrap().downcast_ref::<std::io::Error>().unwrap();
    assert_eq!((source.kind(), error.is_out_of_memory()), (std::io::ErrorKind::NotFound, false));
}
