//! Saving and restoring which blocks of a pool are live.

use device_cache::{Buffer, Config};
use graph_pool::{CaptureError, GraphPool};

use crate::helpers::*;
use crate::rig::*;

on_both_backends![
    a_restored_layout_keeps_a_second_branch_off_the_first_graphs_outputs,
    a_layout_keeps_its_addresses_mapped,
    a_block_that_only_a_graph_keeps_gets_an_owner_again,
    a_buffer_in_the_way_is_named_and_nothing_changes,
    raw_blocks_are_freed_and_allocated_to_match,
];

fn a_restored_layout_keeps_a_second_branch_off_the_first_graphs_outputs(rig: &Rig) {
    for config in backings() {
        let (cache, pool, [a, b]) = pooled(rig, config);
        let (mut root, outputs) =
            captured(&pool, &a, || [filled(&a, KIB, 1), filled(&a, 8 * MIB, 1)]);
        let (layout, mut ptrs) = (pool.save_layout().unwrap(), outputs.each_ref().map(Buffer::ptr));
        ptrs.sort_unstable();
        let [small, large] = outputs;
        drop(large);
        let (mut left, ()) = captured(&pool, &a, || drop(filled(&a, 8 * MIB, 2)));
        drop(small);
        b.stream().delay(std::time::Duration::from_millis(20)).unwrap();
        left.launch(&b).unwrap();

        let mut outputs = pool.restore_layout(&layout).unwrap();
        assert!(
            outputs.iter().map(Buffer::ptr).eq(ptrs) && layout.blocks().map(|it| it.base).eq(ptrs)
        );
        assert!(pool.restore_layout(&layout).unwrap().is_empty());
        outputs.iter_mut().for_each(|output| output.fill(5).unwrap());
        b.stream().synchronize().unwrap();
        outputs.iter().for_each(|output| assert_holds(output, 5));

        let (mut right, ()) =
            captured(&pool, &a, || drop([KIB, 8 * MIB].map(|len| filled(&a, len, 3))));
        root.launch(&b).and(right.launch(&a)).unwrap();
        outputs.iter().for_each(|output| assert_holds(output, 1));
        cache.check_invariants().unwrap();
    }
}

fn a_layout_keeps_its_addresses_mapped(rig: &Rig) {
    let (cache, pool, [a]) = pooled(rig, Config::new());
    let (graph, joined) = captured(&pool, &a, || {
        let _between = every_second(&a, 8, 8 * MIB);
        a.alloc(32 * MIB).unwrap()
    });
    assert_eq!(pool.stats().reserved_bytes, 64 * MIB, "the four holes were joined");
    let (layout, ptr) = (pool.save_layout().unwrap(), joined.ptr());
    drop((graph, joined));
    assert_eq!(cache.trim().unwrap(), 32 * MIB);
    let mut joined = pool.restore_layout(&layout).unwrap().remove(0);
    joined.fill(1).unwrap();
    assert_eq!(joined.ptr(), ptr);
    assert_holds(&joined, 1);
}

fn a_buffer_in_the_way_is_named_and_nothing_changes(rig: &Rig) {
    let (cache, pool, [a]) = pooled(rig, Config::new());
    let (_graph, outputs) = captured(&pool, &a, || [8 * MIB, KIB].map(|len| a.alloc(len).unwrap()));
    let layout = pool.save_layout().unwrap();
    drop(outputs);
    let _current = a.make_current();
    let (_later, (squatter, raw)) =
        captured(&pool, &a, || (a.alloc(4 * MIB).unwrap(), cache.raw_alloc(2 * KIB).unwrap()));
    assert_eq!(misuse(pool.restore_raw_layout(&layout)), CaptureError::InTheWay(squatter.ptr()));
    assert_eq!((pool.stats().live_buffers, cache.raw_block(raw).unwrap().len), (2, 2 * KIB));
    drop(squatter);
    assert_eq!(misuse(pool.restore_layout(&layout)), CaptureError::InTheWay(raw));
    let other = GraphPool::new(&cache).unwrap();
    assert_eq!(misuse(other.restore_layout(&layout)), CaptureError::WrongPool);
}

fn raw_blocks_are_freed_and_allocated_to_match(rig: &Rig) {
    let (cache, pool, [a]) = pooled(rig, Config::new());
    let _current = a.make_current();
    let (general, alloc) = (cache.raw_alloc(KIB).unwrap(), |len| cache.raw_alloc(len).unwrap());
    let (_root, [stays, goes]) = captured(&pool, &a, || [4 * MIB, 8 * MIB].map(alloc));
    let layout = pool.save_layout().unwrap();
    cache.raw_delete(goes).unwrap();
    let (_branch, newer) = captured(&pool, &a, || [2 * MIB, 6 * MIB].map(alloc));

    let restored = pool.restore_raw_layout(&layout).unwrap();
    assert_eq!((&restored.freed[..], &restored.allocated[..]), (&newer[..], &[goes][..]));
    assert_eq!(cache.raw_block(newer[1]).unwrap().base, goes);
    [general, stays, goes].into_iter().for_each(|ptr| cache.raw_delete(ptr).unwrap());
    assert_eq!(pool.stats().live_buffers, 0);
}

fn a_block_that_only_a_graph_keeps_gets_an_owner_again(rig: &Rig) {
    let (_, pool, [a]) = pooled(rig, Config::new());
    let (_root, output) = captured(&pool, &a, || filled(&a, 8 * MIB, 1));
    let (layout, ptr) = (pool.save_layout().unwrap(), output.ptr());
    let (left, ()) = captured(&pool, &a, || a.alloc(8 * MIB).unwrap().copy_from(&output).unwrap());
    drop(output);
    let restored = pool.restore_layout(&layout).unwrap();
    assert!(matches!(&restored[..], [output] if output.ptr() == ptr && output.is_kept_by_graph()));
    drop(left);
    assert_ne!(captured(&pool, &a, || a.alloc(8 * MIB).unwrap().ptr()).1, ptr);
}
