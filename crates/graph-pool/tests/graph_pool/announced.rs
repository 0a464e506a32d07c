//! Captures that other code begins and ends, on the simulator. `cudarc.rs` has them on a GPU.

use device_cache::Config;
use graph_pool::{CaptureError, CaptureMode};

use crate::helpers::*;
use crate::rig::*;

#[test]
fn an_announced_capture_allocates_from_the_pool_and_its_graph_keeps_that() {
    let rig = Rig::sim();
    let (cache, pool, [a, side]) = pooled(&rig, Config::new());
    let weights = filled(&a, 8 * MIB, 1);
    let announcement = pool.announce(&a).unwrap();
    assert_eq!(misuse(announcement.keep(&weights)), CaptureError::NotCapturing);
    let (before, mut output) = (pool.stats().live_buffers, a.alloc(8 * MIB).unwrap());

    let capture = rig.simulator().begin_foreign_capture(a.stream(), CaptureMode::Global).unwrap();
    side.stream().wait_stream(a.stream()).unwrap();
    let mut scratch = side.alloc(8 * MIB).unwrap();
    scratch.copy_from(&weights).and(output.copy_from(&scratch)).unwrap();
    assert_eq!((before, pool.stats().live_buffers), (0, 1));
    let mut exec = capture.end().unwrap().instantiate().unwrap();
    drop((announcement, pool, scratch, weights));

    let canary = filled(&a, 8 * MIB, 2);
    cache.trim().unwrap();
    unsafe { exec.launch(a.stream()) }.unwrap();
    drop(exec);
    assert_eq!(cache.private_pools().len(), 1, "the launch has not run yet");
    assert_holds(&output, 1);
    assert_holds(&canary, 2);
    drop((output, canary));
    assert_all_goes(&cache);
}

#[test]
fn one_announcement_serves_captures_in_turn_and_a_discarded_one_keeps_nothing() {
    let rig = Rig::sim();
    let (_, pool, [a]) = pooled(&rig, Config::new());
    let _announcement = pool.announce(&a).unwrap();
    assert_eq!(misuse(pool.announce(&a)), CaptureError::Capturing);
    let graphs = [true, false, true].map(|is_kept| {
        let capture =
            rig.simulator().begin_foreign_capture(a.stream(), CaptureMode::Global).unwrap();
        drop(filled(&a, 8 * MIB, 1));
        is_kept.then(|| capture.end().unwrap())
    });
    pool.trim().unwrap();
    assert_eq!((pool.stats().users, pool.stats().reserved_bytes), (3, 8 * MIB));
    drop(graphs);
}

#[test]
fn an_unannounced_capture_survives_misses_and_keeps_the_buffers_of_safe_calls() {
    let rig = Rig::sim();
    let (cache, [a, other]) = rig.cache(Config::new());
    drop(filled(&other, 8 * MIB, 1));
    let capture = rig.simulator().begin_foreign_capture(a.stream(), CaptureMode::Global).unwrap();
    drop(filled(&a, 64 * MIB, 2));
    let mut exec = capture.end().unwrap().instantiate().unwrap();
    let canary = filled(&a, 64 * MIB, 3);
    unsafe { exec.launch(a.stream()) }.unwrap();
    assert_holds(&canary, 3);
    drop((exec, canary));
    assert_all_goes(&cache);
}

#[test]
fn a_graph_that_cannot_be_given_the_pool_keeps_nothing() {
    let rig = Rig::sim();
    let (cache, pool, [a]) = pooled(&rig, Config::new());
    let announcement = pool.announce(&a).unwrap();
    let capture = rig.simulator().begin_foreign_capture(a.stream(), CaptureMode::Global).unwrap();
    rig.simulator().inject(gpu_sys::sim::Fault::after(0).of(gpu_sys::Call::RetainInGraph));
    assert!(a.alloc(MIB).is_err() && a.alloc(MIB).is_ok());
    drop((capture, announcement, pool));
    assert_all_goes(&cache);
}
