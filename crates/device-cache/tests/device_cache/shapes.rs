//! Kinds of work other than a training loop cost no more memory or driver calls than they must.

use device_cache::{Buffer, Config, Instance, Reuse};

use crate::rig::*;

/// The defaults of the Rust API, and the settings under which no page is unmapped before a trim.
fn both_settings() -> [Config; 2] {
    [
        Config::new(),
        Config::new()
            .apply("reuse:never,hidden_waits:true,hidden_captures:true,max_wait_ms:none")
            .unwrap(),
    ]
}

fn alloc_each(instance: &Instance, count: usize, len: usize) -> Vec<Buffer> {
    (0..count).map(|_| instance.alloc(len).unwrap()).collect()
}

/// Evicts at random to keep its live bytes within `budget`.
fn evicting_cache(instance: &Instance, budget: usize, longest: usize) {
    let (mut random, mut live, mut bytes) = (fastrand::Rng::with_seed(1), Vec::<Buffer>::new(), 0);
    for _ in 0..4000 {
        let len = (MIB as f64 * ((longest / MIB) as f64).powf(random.f64())) as usize;
        bytes += len;
        while bytes > budget {
            bytes -= live.swap_remove(random.usize(..live.len())).len();
        }
        live.push(instance.alloc(len).unwrap());
    }
}

#[test]
fn the_memory_of_huge_blocks_goes_back_as_finely_as_any() {
    for (config, huge_blocks) in both_settings().into_iter().zip([1, 16]) {
        let rig = Rig::sim();
        let (cache, [a]) = rig.cache(config.limit(76 * GIB));
        drop(alloc_each(&a, huge_blocks, 48 * GIB / huge_blocks));
        let _weights = every_second(&a, 768, 64 * MIB);
        cache.trim().unwrap();
        assert!(cache.stats().reserved_bytes <= 31 * GIB, "{:?}", cache.stats());
        a.alloc(40 * GIB).unwrap();
    }
}

#[test]
fn small_survivors_keep_no_large_page() {
    for (config, peak) in both_settings().into_iter().zip([2300 * MIB, 4200 * MIB]) {
        let rig = Rig::sim();
        let (cache, [a]) = rig.cache(config);
        drop(a.alloc(2 * GIB).unwrap());
        let _survivors = Vec::from_iter(alloc_each(&a, 4096, MIB / 2).into_iter().step_by(64));
        cache.trim().unwrap();
        let stats = cache.stats();
        assert!(
            stats.reserved_bytes == 64 * 2 * MIB && stats.peak_reserved_bytes <= peak,
            "{stats:?}"
        );
    }
}

#[test]
fn a_layout_that_never_repeats_costs_few_calls_while_there_is_room() {
    let rig = Rig::sim();
    let (cache, [a]) = rig.cache(Config::new());
    evicting_cache(&a, 8 * GIB, 256 * MIB);
    let stats = cache.stats();
    assert!(stats.driver_calls < 2000 && stats.reserved_bytes < 12 * GIB, "{stats:?}");
}

#[test]
fn the_same_is_packed_tightly_when_room_is_short() {
    for config in both_settings() {
        for (budget, longest, percent) in [(8 * GIB, 256 * MIB, 95), (76 * GIB, GIB, 98)] {
            let rig = Rig::sim();
            let (cache, [a]) = rig.cache(config.clone().limit(budget / percent * 100));
            evicting_cache(&a, budget, longest);
            cache.check_invariants().unwrap();
        }
    }
}

#[test]
fn a_buffer_that_grows_by_concatenation_is_not_stitched_at_every_step() {
    let rig = Rig::sim();
    let (cache, [a]) = rig.cache(Config::new());
    let last = (1..=1500).map(|mib| a.alloc(mib * MIB).unwrap()).reduce(|_, longer| longer);
    let stats = cache.stats();
    assert!(stats.driver_calls < 1000, "{stats:?}");
    assert!(stats.reserved_bytes <= 3 * last.unwrap().len() + 64 * MIB, "{stats:?}");
}

#[test]
fn streams_that_keep_their_memory_each_lengthen_their_own_last_hole() {
    let rig = Rig::sim();
    let (cache, instances) = rig.cache::<4>(Config::new().reuse(Reuse::Never));
    for mib in [100, 200, 400] {
        instances.iter().for_each(|instance| drop(instance.alloc(mib * MIB).unwrap()));
    }
    assert_eq!((cache.stats().reserved_bytes, cache.stats().pages_moved), (1600 * MIB, 0));
}

#[test]
fn thousands_of_pools_do_not_run_out_of_addresses() {
    let rig = Rig::sim();
    let (cache, [a]) = rig.cache(Config::new());
    let in_new_pool = |index: usize| {
        let pool = cache.create_pool(&index.to_string(), Config::new()).unwrap();
        [100, 2 * MIB].map(|len| pool.instance(a.stream()).unwrap().alloc(len).unwrap())
    };
    let _buffers = Vec::from_iter((0..2000).map(in_new_pool));
    assert_eq!(cache.reserved_by_all_pools(), 2000 * 4 * MIB);
}

#[test]
fn among_many_streams_idle_memory_is_still_passed_on_and_found_in_a_shortage() {
    let rig = Rig::sim();
    let (cache, [first]) = rig.cache(limited(GIB));
    let instances = Vec::from_iter((0..1000).map(|_| cache.new_instance().unwrap()));
    let kept = first.alloc(800 * MIB).unwrap();
    instances.iter().for_each(|instance| drop(instance.alloc(16 * MIB).unwrap()));
    assert!(cache.stats().reserved_bytes <= 832 * MIB, "{:?}", cache.stats());
    drop(kept);
    instances[500].alloc(900 * MIB).unwrap();
    cache.check_invariants().unwrap();
}

#[test]
fn a_refusal_says_how_much_cannot_be_joined() {
    let rig = Rig::sim();
    let (_cache, [a]) = rig.cache(limited(64 * MIB));
    let _survivors = every_second(&a, 60, MIB);
    let refusal = refusal(a.alloc(20 * MIB));
    assert_eq!((refusal.cached, refusal.unjoinable), (30 * MIB, 30 * MIB));
    assert!(refusal.to_string().contains("30.0 MiB of it shares pages with live blocks"));
}
