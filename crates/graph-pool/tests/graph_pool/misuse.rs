//! Misuse and failed captures give a typed error, and leave everything usable.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

use device_cache::{Config, DeviceCache, Instance};
use graph_pool::{CaptureError, ErrorKind, GraphPool, Result};

use crate::helpers::*;
use crate::rig::*;

on_both_backends![
    misuse_that_is_caught_in_time_leaves_the_capture_whole,
    an_unjoined_stream_is_named,
    running_out_of_memory_leaves_the_capture_whole,
    failed_captures_keep_nothing,
];

fn assert_can_capture(pool: &GraphPool, instance: &Instance) {
    let (mut graph, output) = captured(pool, instance, || filled(instance, MIB, 9));
    graph.launch(instance).unwrap();
    assert_holds(&output, 9);
}

fn misuse_that_is_caught_in_time_leaves_the_capture_whole(rig: &Rig) {
    let (cache, pool, [a, side, apart]) = pooled(rig, Config::new());
    let (default, other) = (cache.default_instance().unwrap(), GraphPool::new(&cache).unwrap());
    assert_eq!(misuse(pool.capture(&default)), CaptureError::DefaultStream);
    let (mut earlier, ()) = captured(&other, &a, || drop(filled(&a, KIB, 1)));
    let mut outside = apart.alloc(KIB).unwrap();

    let (mut graph, output) = captured(&pool, &a, || {
        let mut output = filled(&a, KIB, 2);
        side.wait_for(&a).unwrap();
        for nested in [other.capture(&a), other.capture(&side), pool.capture(&a)] {
            assert_eq!(misuse(nested), CaptureError::Capturing);
        }
        assert_eq!(misuse(pool.capture(&apart)), CaptureError::PoolBusy);
        assert_eq!(misuse(pool.save_layout()), CaptureError::PoolBusy);
        assert_eq!(misuse(earlier.launch(&a)), CaptureError::Capturing);
        assert_eq!(misuse(default.wait_for(&a)), CaptureError::DefaultStream);
        assert_eq!(misuse(output.upload(0, &[1])), CaptureError::Capturing);
        assert_eq!(misuse(output.download(0, &mut [1])), CaptureError::Capturing);
        assert_eq!(misuse(outside.copy_from(&output)), CaptureError::Capturing);
        assert_eq!(a.wait_for(&apart).unwrap_err().kind(), &ErrorKind::Unordered);
        output
    });
    graph.launch(&a).unwrap();
    assert_holds(&output, 2);
    assert_can_capture(&pool, &apart);
}

fn an_unjoined_stream_is_named(rig: &Rig) {
    let (_, pool, [a, side]) = pooled(rig, Config::new());
    let capture = pool.capture(&a).unwrap();
    side.wait_for(&a).unwrap();
    let mut survivor = filled(&side, MIB, 1);
    assert_eq!(misuse(capture.finish()), CaptureError::Unjoined);
    survivor.fill(2).unwrap();
    assert_can_capture(&pool, &side);
    assert_holds(&survivor, 2);
}

fn running_out_of_memory_leaves_the_capture_whole(rig: &Rig) {
    let (cache, pool, [a, side]) = pooled(rig, limited(256 * MIB));
    let (mut graph, output) = captured(&pool, &a, || {
        let output = filled(&a, 100 * MIB, 1);
        side.wait_for(&a).unwrap();
        drop(filled(&side, 100 * MIB, 2));
        let report = refusal(a.alloc(100 * MIB));
        assert_eq!(
            (report.live, report.pending, report.limit),
            (100 * MIB, 100 * MIB, Some(256 * MIB))
        );
        refusal(a.try_alloc(usize::MAX / 64));
        a.wait_for(&side).unwrap();
        drop(filled(&a, 100 * MIB, 3));
        output
    });
    graph.launch(&a).unwrap();
    assert_holds(&output, 1);
    assert_eq!(cache.stats().out_of_memory, 2);
}

fn fail(cache: &DeviceCache, instance: &Instance, way: usize) -> Result<()> {
    let capture = GraphPool::new(cache)?.capture(instance)?;
    let _buffer = filled(instance, 64 * MIB, 1);
    match way {
        0 => {
            assert!(instance.stream().synchronize().is_err());
            assert_eq!(misuse(instance.alloc(1)), CaptureError::Broken);
            assert_eq!(misuse(capture.finish()), CaptureError::Broken);
            Ok(())
        }
        1 => instance.alloc_aligned(1, 3).map(drop),
        _ => resume_unwind(Box::new(())),
    }
}

fn failed_captures_keep_nothing(rig: &Rig) {
    for config in backings() {
        let (cache, [a]) = rig.cache(config);
        rig.device.synchronize().unwrap();
        let baseline = rig.device.resources();
        for way in (0..3).cycle().take(100) {
            let outcome = catch_unwind(AssertUnwindSafe(|| fail(&cache, &a, way)));
            assert_eq!(outcome.map(|it| it.is_ok()).ok(), [Some(true), Some(false), None][way]);
        }
        cache.trim().unwrap();
        assert_eq!((cache.private_pools(), rig.device.resources()), (vec![], baseline));
        assert_can_capture(&GraphPool::new(&cache).unwrap(), &a);
    }
}
