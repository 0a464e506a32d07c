//! A cache whose program captures and replays graphs that it cannot see.

use std::time::Duration;

use device_cache::{Config, Reuse};
use gpu_sys::{Call, CaptureMode};

use crate::rig::{HOST_WAITS, MIB, Rig, assert_holds, every_second, filled, hold};

on_both_backends![
    a_dead_streams_memory_goes_to_no_other_before_a_trim,
    a_trim_with_nothing_to_release_does_not_wait,
    a_shortage_passes_on_the_holes_that_a_trim_cannot_release,
];

fn config() -> Config {
    let config = Config::new().reuse(Reuse::Never).max_wait(Duration::MAX);
    config.hidden_waits(true).hidden_captures(true)
}

fn a_dead_streams_memory_goes_to_no_other_before_a_trim(rig: &Rig) {
    let (cache, [dying, other]) = rig.cache(config());
    let ptr = filled(&dying, 64 * MIB, 1).ptr();
    drop(dying);
    rig.device.synchronize().unwrap();
    assert_ne!(filled(&other, 64 * MIB, 2).ptr(), ptr);
    assert_eq!(cache.trim().unwrap(), 128 * MIB);
}

fn a_trim_with_nothing_to_release_does_not_wait(rig: &Rig) {
    let (cache, [own, stuck]) = rig.cache(config());
    let (_kept, gate) = (filled(&own, 1000, 1), hold(&stuck));
    drop(filled(&own, 1000, 2));
    assert_eq!(cache.trim().unwrap(), 0);
    assert!(gate.is_holding() && rig.calls(HOST_WAITS) == 0);
}

fn a_shortage_passes_on_the_holes_that_a_trim_cannot_release(rig: &Rig) {
    let (cache, [first, second]) = rig.cache(config());
    let kept = every_second(&first, 12, 2 * MIB);
    cache.set_limit(Some(cache.stats().reserved_bytes));
    let taken: Vec<_> = (0..6).map(|_| filled(&second, 2 * MIB, 99)).collect();
    kept.iter().for_each(|(buffer, value)| assert_holds(buffer, *value));
    taken.iter().for_each(|buffer| assert_holds(buffer, 99));
}

#[test]
fn a_trim_on_a_full_device_waits_and_breaks_no_capture() {
    let rig = Rig::sim_with(gpu_sys::sim::Config::new().capacity(64 * MIB));
    let (cache, [own, captured]) = rig.cache(config());
    drop(filled(&own, 64 * MIB, 1));
    let capture = rig.simulator().begin_foreign_capture(captured.stream(), CaptureMode::Global);
    assert_eq!(cache.trim().unwrap(), 64 * MIB);
    assert_eq!(rig.calls(&[Call::FreePinned]), 1);
    capture.unwrap().end().unwrap();
}

#[test]
fn a_layout_that_never_settles_unmaps_no_view_and_keeps_their_number_bounded() {
    let rig = Rig::sim();
    // With so little room, the pool makes every alias that it may.
    let (cache, [own]) = rig.cache(config().limit(258 * MIB));
    let mut pages: Vec<_> = (0..128).map(|_| own.alloc(2 * MIB).ok()).collect();
    let (mut random, unmaps) = (fastrand::Rng::with_seed(1), rig.calls(&[Call::Unmap]));
    while cache.stats().pages_moved <= 32_768 {
        assert_eq!(rig.calls(&[Call::Unmap]), unmaps);
        pages.iter_mut().filter(|_| random.bool()).for_each(|page| *page = None);
        drop(own.alloc(pages.iter().filter(|page| page.is_none()).count() * 2 * MIB).unwrap());
        pages.iter_mut().for_each(|page| *page = page.take().or_else(|| own.alloc(2 * MIB).ok()));
    }
    // One more is a shortage, which may unmap them.
    pages.iter_mut().step_by(2).for_each(|page| *page = None);
    drop(own.alloc(128 * MIB).unwrap());
    assert!(rig.simulator().ledger().mappings < 1000);
}
