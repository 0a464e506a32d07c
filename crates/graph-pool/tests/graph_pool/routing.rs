//! Where the allocations of a capture come from, and when they are reused.

use device_cache::{Buffer, Config};
use graph_pool::{GraphPool, persistent};

use crate::helpers::*;
use crate::rig::*;

on_both_backends![
    streams_that_joined_allocate_from_the_pool_and_others_do_not,
    every_way_to_allocate_is_routed,
    every_strategy_can_be_captured,
    scratch_is_reused_within_a_graph,
    freed_memory_changes_stream_only_after_a_join,
    a_side_streams_use_holds_memory_until_it_is_joined,
    a_use_declared_before_the_fork_counts,
    copies_between_streams_of_a_capture_are_ordered,
    a_persistent_buffer_aliases_no_scratch,
];

fn streams_that_joined_allocate_from_the_pool_and_others_do_not(rig: &Rig) {
    let (cache, pool, [a, b, c]) = pooled(rig, Config::new());
    let (mut graph, buffers) = captured(&pool, &a, || {
        // A bare event, of which the cache is told nothing.
        b.stream().wait_stream(a.stream()).unwrap();
        let buffers = [(&a, 1), (&b, 2), (&c, 3)].map(|(on, value)| filled(on, 40 * MIB, value));
        a.stream().wait_stream(b.stream()).unwrap();
        buffers
    });
    assert_eq!((pool.stats().allocated_bytes, cache.stats().allocated_bytes), (80 * MIB, 40 * MIB));
    graph.launch(&a).unwrap();
    buffers.iter().zip(1..).for_each(|(buffer, value)| assert_holds(buffer, value));
    cache.check_invariants().unwrap();
}

fn every_way_to_allocate_is_routed(rig: &Rig) {
    let (cache, pool, [a]) = pooled(rig, Config::new().track(true));
    let named = cache.create_pool("named", Config::new()).unwrap().instance(a.stream()).unwrap();
    let apart = rig.cache::<0>(Config::new()).0.instance(a.stream()).unwrap();
    drop([&a, &named, &apart].map(|on| on.alloc(KIB).unwrap()));
    let kept_scratch = a.scratch(KIB).unwrap().ptr();
    let _current = a.make_current();
    captured(&pool, &a, || {
        let hits = [&a, &named, &apart].map(|on| on.alloc(KIB).unwrap());
        let (aligned, tried) = (a.alloc_aligned(KIB, 8 * MIB).unwrap(), a.try_alloc(KIB).unwrap());
        let (scratch, raw) = (a.scratch(KIB).unwrap(), cache.raw_alloc(KIB).unwrap());
        assert_eq!((pool.stats().live_buffers, aligned.ptr() % (8 << 20)), (7, 0));
        assert_eq!(cache.sites().iter().map(|site| site.live_buffers).sum::<u64>(), 6);
        assert_eq!(a.alloc(0).unwrap().ptr(), 0);
        cache.raw_delete(raw).unwrap();
        drop((hits, tried, scratch));
    });
    assert_eq!((pool.stats().live_buffers, a.scratch(KIB).unwrap().ptr()), (0, kept_scratch));
}

fn every_strategy_can_be_captured(rig: &Rig) {
    for strategy in STRATEGIES {
        let (cache, pool, [a]) = pooled(rig, Config::new().strategy(strategy).poison(true));
        let (older, unused) = (filled(&a, 3 * MIB, 1), filled(&a, MIB, 9));
        let (mut graph, (output, lasting)) = captured(&pool, &a, || {
            drop((filled(&a, 3 * MIB, 2), unused));
            let mut output = a.alloc(3 * MIB).unwrap();
            output.copy_from(&older).unwrap();
            (output, persistent(|| filled(&a, MIB, 3)))
        });
        drop(older);
        let canary = filled(&a, MIB, 4);
        for _ in 0..2 {
            graph.launch(&a).unwrap();
        }
        [(&output, 1), (&lasting, 3), (&canary, 4)]
            .into_iter()
            .for_each(|(it, value)| assert_holds(it, value));
        drop((graph, output, lasting, canary, pool));
        assert_all_goes(&cache);
    }
}

fn scratch_is_reused_within_a_graph(rig: &Rig) {
    for config in backings() {
        let (_, pool, [a]) = pooled(rig, config);
        let (mut graph, last) = captured(&pool, &a, || {
            (0..50).fold(filled(&a, 32 * MIB, 7), |input, _| {
                let mut output = a.alloc(32 * MIB).unwrap();
                output.copy_from(&input).unwrap();
                output
            })
        });
        graph.launch(&a).unwrap();
        assert_holds(&last, 7);
        assert_eq!(pool.stats().reserved_bytes, 64 * MIB);
    }
}

fn freed_memory_changes_stream_only_after_a_join(rig: &Rig) {
    let (_, pool, [a, b]) = pooled(rig, Config::new());
    let (mut graph, kept) = captured(&pool, &a, || {
        let before_fork = filled(&a, 4 * MIB, 1).ptr();
        b.wait_for(&a).unwrap();
        let inherited = filled(&b, 4 * MIB, 2);
        assert_eq!(inherited.ptr(), before_fork);
        drop(inherited);
        let beside = filled(&a, 4 * MIB, 3);
        assert_ne!(beside.ptr(), before_fork);
        a.wait_for(&b).unwrap();
        let joined = filled(&a, 4 * MIB, 4);
        assert_eq!(joined.ptr(), before_fork);
        [beside, joined]
    });
    graph.launch(&a).unwrap();
    kept.iter().zip(3..).for_each(|(buffer, value)| assert_holds(buffer, value));
}

fn a_side_streams_use_holds_memory_until_it_is_joined(rig: &Rig) {
    let (cache, [a, b]) = rig.cache(Config::new());
    let ways: [(&dyn Fn(Buffer), bool); 4] = [
        (&drop, false),
        (&|buffer| (drop(buffer), a.wait_for(&b).unwrap()).1, true),
        (&|mut buffer| buffer.record_last_use(&b).and_then(|()| a.wait_for(&b)).unwrap(), true),
        (&|buffer| buffer.free_on(&a).unwrap(), true),
    ];
    for (free, is_reused) in ways {
        let (mut graph, next) = captured(&GraphPool::new(&cache).unwrap(), &a, || {
            let mut shared = filled(&a, 4 * MIB, 1);
            write_on(&b, &mut shared, 2);
            let ptr = shared.ptr();
            free(shared);
            let next = filled(&a, 4 * MIB, 3);
            assert_eq!(next.ptr() == ptr, is_reused);
            a.wait_for(&b).map(|()| next).unwrap()
        });
        graph.launch(&a).unwrap();
        assert_holds(&next, 3);
    }
}

fn copies_between_streams_of_a_capture_are_ordered(rig: &Rig) {
    let (_, pool, [a, b]) = pooled(rig, Config::new());
    let mut older = filled(&b, 8 * MIB, 1);
    let (mut graph, copies) = captured(&pool, &a, || {
        let (fork, mut first) = (a.stream().record_event().unwrap(), a.alloc(8 * MIB).unwrap());
        first.copy_from(&older).unwrap();
        // It joins from before that copy, and must still not overtake it.
        b.stream().wait_event(&fork).unwrap();
        older.fill(2).unwrap();
        let mut second = a.alloc(8 * MIB).unwrap();
        second.copy_from(&older).unwrap();
        a.wait_for(&b).map(|()| [first, second]).unwrap()
    });
    graph.launch(&a).unwrap();
    copies.iter().zip(1..).for_each(|(buffer, value)| assert_holds(buffer, value));
}

fn a_persistent_buffer_aliases_no_scratch(rig: &Rig) {
    let (_, pool, [a]) = pooled(rig, Config::new());
    let (mut graph, (mut lasting, mut ordinary, line)) = captured(&pool, &a, || {
        drop(filled(&a, MIB, 1));
        (persistent(|| a.alloc(MIB)).unwrap(), a.alloc(MIB).unwrap(), line!())
    });
    lasting.fill(2).and(ordinary.fill(2)).unwrap();
    graph.launch(&a).unwrap();
    assert_holds(&lasting, 2);
    assert_holds(&ordinary, 1);

    let listed = pool.aliased_buffers();
    let listed: Vec<_> = listed.iter().map(|it| (it.ptr, it.len, it.location.line())).collect();
    assert_eq!(listed, [(ordinary.ptr(), MIB, line)]);
    drop(graph);
    assert_eq!(pool.aliased_buffers(), []);
}

fn a_use_declared_before_the_fork_counts(rig: &Rig) {
    let (_, pool, [a, side]) = pooled(rig, Config::new());
    captured(&pool, &a, || {
        let mut first = a.alloc(8 * MIB).unwrap();
        first.record_use(&side).and(side.wait_for(&a)).unwrap();
        let ptr = first.ptr();
        drop(first);
        assert_ne!(a.alloc(8 * MIB).unwrap().ptr(), ptr);
    });
}
