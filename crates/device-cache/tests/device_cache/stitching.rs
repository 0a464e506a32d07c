//! Idle pages serve where they are needed, and live blocks stay as they are.

use std::time::Duration;

use device_cache::Config;
use gpu_sys::Call;

use crate::rig::*;

on_both_backends![
    small_survivors_do_not_pin_a_huge_hole,
    scattered_holes_serve_one_huge_request,
    queued_work_on_holes_is_safe_from_a_remap,
    a_trim_keeps_the_pages_of_a_stitched_buffer_and_no_others,
];

fn small_survivors_do_not_pin_a_huge_hole(rig: &Rig) {
    let (cache, [a]) = rig.cache(limited(16 * GIB));
    drop(filled(&a, 11 * GIB, 99));
    let survivors: Vec<_> = (0..30).map(|index| (filled(&a, 16 * MIB, index), index)).collect();
    let _huge = filled(&a, 11 * GIB, 100);
    survivors.iter().for_each(|(buffer, value)| assert_holds(buffer, *value));
    assert!(cache.stats().peak_reserved_bytes < 12 * GIB);
}

fn scattered_holes_serve_one_huge_request(rig: &Rig) {
    let (cache, [a]) = rig.cache(limited(16 * GIB));
    let survivors = every_second(&a, 60, 200 * MIB);
    let huge = filled(&a, 8 * GIB, 100);
    assert!(cache.stats().pages_moved > 0);
    survivors.iter().for_each(|(buffer, value)| assert_holds(buffer, *value));
    assert_holds(&huge, 100);
    cache.check_invariants().unwrap();
}

fn queued_work_on_holes_is_safe_from_a_remap(rig: &Rig) {
    let (cache, [a]) = rig.cache(Config::new());
    let gate = hold(&a);
    let survivors = every_second(&a, 4, 256 * MIB);
    let joined = filled(&a, 512 * MIB, 100);
    assert!(gate.is_holding());
    assert_eq!(cache.stats().reserved_bytes, GIB);
    gate.open();
    assert_holds(&joined, 100);
    survivors.iter().for_each(|(buffer, value)| assert_holds(buffer, *value));
}

fn a_trim_keeps_the_pages_of_a_stitched_buffer_and_no_others(rig: &Rig) {
    let (cache, [a]) = rig.cache(Config::new());
    let survivors = every_second(&a, 6, 40 * MIB);
    drop(filled(&a, 120 * MIB, 9));
    let shorter = filled(&a, 60 * MIB, 100);
    drop(survivors);
    cache.trim().unwrap();
    assert_eq!(cache.stats().reserved_bytes, 60 * MIB);
    assert_holds(&shorter, 100);
    cache.check_invariants().unwrap();
}

#[test]
fn a_recurring_layout_costs_no_driver_call() {
    let rig = Rig::sim();
    let (cache, [a]) = rig.cache(Config::new());
    let _survivors = every_second(&a, 10, 100 * MIB);
    drop(filled(&a, 450 * MIB, 1));
    let (moved, calls) = (cache.stats().pages_moved, rig.simulator().total_calls());
    assert!(moved > 0);
    for len in [450 * MIB, 150 * MIB, 333 * MIB + 1] {
        drop(a.alloc(len).unwrap());
    }
    assert_eq!(rig.simulator().total_calls(), calls);
}

#[test]
fn a_stitched_buffer_is_aligned_as_asked() {
    let rig = Rig::sim();
    let (cache, [a]) = rig.cache(Config::new());
    let _survivors = every_second(&a, 20, 50 * MIB + 256);
    let mut buffer = a.alloc_aligned(150 * MIB, 64 * MIB).unwrap();
    assert!(cache.stats().pages_moved > 0);
    assert_eq!(buffer.ptr() % (64 * MIB as u64), 0);
    buffer.fill(1).unwrap();
    cache.check_invariants().unwrap();
}

#[test]
fn a_page_at_both_ends_of_a_view_is_not_handed_out_twice() {
    let rig = Rig::sim();
    let (cache, [a]) = rig.cache(Config::new());
    drop(a.alloc(320 * MIB).unwrap());
    // The pages are 20 MiB, so the survivor leaves a hole on either side within one of them.
    let [before, survivor, after, _rest] = [46, 8, 46, 220].map(|mib| filled(&a, mib * MIB, 1));
    drop((before, after));
    drop(filled(&a, 92 * MIB, 2));
    assert_eq!(cache.stats().pages_moved, 6);
    drop(survivor);
    // The view spans 120 MiB, but only 100 are behind it.
    let mut longer = filled(&a, 120 * MIB, 3);
    longer.upload(0, &[4]).unwrap();
    let mut byte = [0];
    longer.download(100 * MIB, &mut byte).unwrap();
    assert_eq!(byte, [3]);
    cache.check_invariants().unwrap();
}

#[test]
fn old_views_are_unmapped_but_never_under_queued_work() {
    let rig = Rig::sim();
    let (cache, [a]) = rig.cache(limited(256 * MIB).max_wait(Duration::ZERO));
    let mut pages: Vec<_> = (0..128).map(|_| Some(a.alloc(2 * MIB).unwrap())).collect();
    let mut random = fastrand::Rng::with_seed(1);
    let mut stitch_until = |moved| {
        while cache.stats().pages_moved < moved {
            pages.iter_mut().filter(|_| random.bool()).for_each(|page| *page = None);
            drop(filled(&a, pages.iter().filter(|page| page.is_none()).count() * 2 * MIB, 1));
            pages.iter_mut().for_each(|page| *page = page.take().or_else(|| a.alloc(2 * MIB).ok()));
        }
    };
    let unmaps = rig.simulator().calls(Call::Unmap);
    stitch_until(10_000);
    assert_eq!(rig.simulator().calls(Call::Unmap), unmaps);
    rig.simulator().finish_all();
    stitch_until(10_100);
    assert!(rig.simulator().ledger().mappings < 8192);
    cache.check_invariants().unwrap();
}
