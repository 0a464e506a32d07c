//! The model on which a policy is tried places blocks as the cache does.

use device_cache::Config;
use vramp_placement::Model;

use crate::rig::*;

#[test]
fn the_model_reserves_and_stitches_exactly_as_the_cache_does_on_one_stream() {
    for seed in 0..4 {
        let (rig, mut random) = (Rig::sim(), fastrand::Rng::with_seed(seed));
        let (cache, [a]) = rig.cache(Config::new());
        let (mut model, mut live) = (Model::new(cache.device().total_memory() as u64), Vec::new());
        for step in 0..3000 {
            // Phases of small and of large blocks make each class lend memory to the other.
            let (longest, most) = if step / 600 % 2 == 0 { (200 * MIB, 30) } else { (MIB, 600) };
            if live.len() > most || !live.is_empty() && random.u8(..8) == 0 {
                let surplus = live.len().saturating_sub(most).max(1);
                (0..surplus).for_each(|_| {
                    let (_buffer, block) = live.swap_remove(random.usize(..live.len()));
                    model.free(block);
                });
            }
            let len = random.usize(1..longest);
            live.push((a.alloc(len).unwrap(), model.alloc(len).unwrap()));
            let (stats, map) = (cache.stats(), model.map());
            let real = (stats.reserved_bytes as u64, stats.driver_allocations, stats.pages_moved);
            assert_eq!(
                real,
                (map.reserved(), map.count(), map.aliases.pages_moved),
                "{seed}, {step}"
            );
        }
        assert!(model.map().aliases.pages_moved > 50);
    }
}
