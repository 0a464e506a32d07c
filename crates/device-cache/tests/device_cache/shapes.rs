//! Kinds of work other than a training loop cost no more memory or driver calls than they must.

use device_cache::{Buffer, Config, Instance, Reuse};
use gpu_sys::Call;
use gpu_sys::sim::{self, Progress};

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
    for (config, huge_blocks) in
        both_settings().into_iter().flat_map(|it| [(it.clone(), 1), (it, 16)])
    {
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
    for config in both_settings() {
        let rig = Rig::sim();
        let (cache, [a]) = rig.cache(config);
        evicting_cache(&a, 8 * GIB, 256 * MIB);
        let stats = cache.stats();
        assert!(stats.driver_calls < 2000 && stats.reserved_bytes < 12 * GIB, "{stats:?}");
        assert!(rig.simulator().calls(Call::MemoryInfo) < 30);
    }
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
    for config in both_settings() {
        let rig = Rig::sim();
        let (cache, [a]) = rig.cache(config);
        let last = (1..=1500).map(|mib| a.alloc(mib * MIB).unwrap()).reduce(|_, longer| longer);
        let stats = cache.stats();
        assert!(stats.driver_calls < 1000, "{stats:?}");
        assert!(stats.reserved_bytes <= 3 * last.unwrap().len() + 64 * MIB, "{stats:?}");
    }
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

#[test]
fn phases_of_small_and_of_large_blocks_pass_the_same_pages_back_and_forth() {
    for config in both_settings() {
        let rig = Rig::sim();
        let (cache, [a]) = rig.cache(config);
        for _ in 0..20 {
            drop(alloc_each(&a, 300, MIB));
            drop(alloc_each(&a, 3, 100 * MIB));
        }
        assert!(cache.stats().peak_reserved_bytes <= 400 * MIB, "{:?}", cache.stats());
    }
}

#[test]
fn small_blocks_on_a_full_device_get_pages_of_their_own() {
    for config in both_settings() {
        let rig = Rig::sim();
        let (_cache, [a]) = rig.cache(config.limit(16 * GIB));
        drop(a.alloc(16 * GIB).unwrap());
        let _survivors = Vec::from_iter(alloc_each(&a, 15_000, MIB).into_iter().step_by(20));
        a.alloc(12 * GIB).unwrap();
    }
}

#[test]
fn a_few_trims_at_the_start_do_not_keep_holes_from_being_joined_later() {
    let rig = Rig::sim();
    let (cache, [a]) = rig.cache(Config::new());
    for _ in 0..5 {
        drop(a.alloc(200 * MIB).unwrap());
        cache.trim().unwrap();
    }
    let _survivors = every_second(&a, 4, 256 * MIB);
    a.alloc(512 * MIB).unwrap();
    assert!(cache.stats().reserved_bytes <= GIB + 20 * MIB, "{:?}", cache.stats());
}

#[test]
fn memory_that_others_hold_makes_a_pool_pack_as_a_limit_does() {
    let rig = Rig::sim();
    let (_cache, [a]) = rig.cache(Config::new());
    let _others = a.stream().device().alloc(80 * GIB - 8 * GIB / 95 * 100).unwrap();
    evicting_cache(&a, 8 * GIB, 256 * MIB);
}

#[test]
fn many_streams_on_a_lagging_gpu_take_what_those_long_before_have_finished_with() {
    let rig = Rig::sim_with(sim::Config::new().progress(Progress::Lag(100)));
    let (cache, []) = rig.cache(Config::new());
    let instances = Vec::from_iter((0..1000).map(|_| cache.new_instance().unwrap()));
    for instance in &instances {
        drop(filled(instance, 16 * MIB, 1));
        rig.simulator().tick();
    }
    assert!(cache.stats().reserved_bytes <= 110 * 16 * MIB, "{:?}", cache.stats());
}

#[test]
fn a_long_request_under_a_small_limit_is_not_cut_into_the_shortest_pages() {
    for config in both_settings() {
        let rig = Rig::sim();
        let (cache, [a]) = rig.cache(config.limit(400 * MIB));
        let _buffer = a.alloc(320 * MIB).unwrap();
        assert_eq!(cache.stats().driver_allocations, 32);
    }
}

#[test]
fn a_loop_that_trims_stitches_nothing_and_seldom_asks_what_is_free() {
    // With the larger weights, a trim releases only a small share of the pool.
    for (config, weights) in both_settings().into_iter().flat_map(|it| [(it.clone(), 1), (it, 120)])
    {
        let rig = Rig::sim();
        let (cache, [a]) = rig.cache(config);
        let (_weights, mut gradients) = (alloc_each(&a, weights, 256 * MIB), Vec::new());
        let asked = || rig.simulator().calls(Call::MemoryInfo);
        let steps = [(); 8].map(|()| {
            let before = (cache.stats(), asked());
            drop(a.alloc(100).unwrap());
            let mut saved =
                Vec::from_iter((0..16).map(|_| [32, 128].map(|it| a.alloc(it * MIB).unwrap())));
            gradients.clear();
            while let Some([_input, wide]) = saved.pop() {
                drop(wide);
                let _flowing = a.alloc(300 * MIB).unwrap();
                gradients.push(a.alloc(8 * MIB).unwrap());
            }
            cache.trim().unwrap();
            (cache.stats().pages_moved - before.0.pages_moved, asked() - before.1)
        });
        assert!(steps[1].0 > 0, "{steps:?}");
        assert!(steps[3..].iter().all(|&(moved, asked)| moved == 0 && asked <= 4), "{steps:?}");
    }
}

#[test]
fn what_outlives_each_trim_of_a_loop_keeps_no_more_as_the_loop_goes_on() {
    for config in both_settings() {
        let rig = Rig::sim();
        let (cache, [a]) = rig.cache(config);
        let mut kept = Vec::new();
        for _ in 0..10 {
            kept.clear();
            drop(alloc_each(&a, 64, 64 * MIB));
            kept = alloc_each(&a, 64, 33 * MIB);
            cache.trim().unwrap();
        }
        assert!(cache.stats().reserved_bytes <= 64 * 33 * MIB + 40 * MIB, "{:?}", cache.stats());
    }
}

#[test]
fn a_loop_whose_trims_leave_many_holes_keeps_the_usual_pages() {
    for config in both_settings() {
        let rig = Rig::sim();
        let (cache, [a, other]) = rig.cache(config);
        let mut kept = Vec::new();
        for _ in 0..12 {
            // The first miss after each trim is of a stream that has no hole.
            drop(other.alloc(100 * MIB).unwrap());
            kept.clear();
            drop(alloc_each(&a, 64, 64 * MIB));
            kept = Vec::from_iter(alloc_each(&a, 512, 8 * MIB).into_iter().step_by(8));
            cache.trim().unwrap();
        }
        // A survivor keeps 28 MiB of such pages on average.
        assert!(cache.stats().reserved_bytes <= 64 * 28 * MIB, "{:?}", cache.stats());
    }
}

#[test]
fn the_pages_of_a_loop_that_trimmed_go_back_as_finely_as_any() {
    for config in both_settings() {
        let rig = Rig::sim();
        let (cache, [a]) = rig.cache(config);
        for _ in 0..4 {
            drop(alloc_each(&a, 192, 64 * MIB));
            cache.trim().unwrap();
        }
        drop(alloc_each(&a, 192, 64 * MIB));
        let kept = Vec::from_iter(alloc_each(&a, 1536, 8 * MIB).into_iter().step_by(8));
        cache.trim().unwrap();
        // A survivor keeps 28 MiB on average in pages of 20 MiB.
        assert!(cache.stats().reserved_bytes <= kept.len() * 28 * MIB, "{:?}", cache.stats());
    }
}

#[test]
fn short_blocks_that_outlive_the_long_ones_between_them_keep_about_one_page_each() {
    for config in both_settings() {
        // The last has long blocks of varied sizes.
        for (long, short, spread) in
            [(65536, 3072, 1), (65536, 2355, 1), (75264, 2355, 1), (80000, 2900, 30000)]
        {
            let (rig, mut random) = (Rig::sim(), fastrand::Rng::with_seed(1));
            let (cache, [a]) = rig.cache(config.clone());
            let layer =
                |_| [long + random.usize(..spread), short].map(|kib| a.alloc(kib << 10).unwrap());
            let layers = Vec::from_iter((0..300).map(layer));
            let kept = Vec::from_iter(layers.into_iter().map(|[_long, short]| short));
            cache.trim().unwrap();
            // That is what they keep on average in pages of 20 MiB.
            let bound = kept.len() * (20 * MIB + (short << 10));
            assert!(cache.stats().reserved_bytes <= bound, "{long}, {short}: {:?}", cache.stats());
        }
    }
}

#[test]
fn results_that_a_loop_keeps_from_each_step_waste_no_more_as_it_goes_on() {
    for config in both_settings() {
        let rig = Rig::sim();
        let (cache, [a]) = rig.cache(config);
        let (_weights, mut results) = (alloc_each(&a, 32, 256 * MIB), Vec::new());
        for _ in 0..60 {
            let before = alloc_each(&a, 8, 64 * MIB);
            results.push(a.alloc(48 * MIB).unwrap());
            drop((alloc_each(&a, 8, 64 * MIB), before));
            cache.trim().unwrap();
        }
        let stats = cache.stats();
        assert!(stats.reserved_bytes <= stats.allocated_bytes + 128 * MIB, "{stats:?}");
    }
}
