//! Steps that most tests take.

use device_cache::{Config, DeviceCache, Instance, Strategy};
use graph_pool::{CaptureError, CaptureMode, ErrorKind, Graph, GraphPool, Result};

use crate::rig::Rig;

pub fn backings() -> [Config; 2] {
    [Strategy::Paged, Strategy::Segments].map(|strategy| Config::new().strategy(strategy))
}

/// A cache, a graph pool of it, and instances on `N` new streams.
pub fn pooled<const N: usize>(
    rig: &Rig,
    config: Config,
) -> (DeviceCache, GraphPool, [Instance; N]) {
    let (cache, instances) = rig.cache(config);
    let pool = GraphPool::new(&cache).unwrap();
    (cache, pool, instances)
}

/// Captures `work` in the strictest mode.
#[track_caller]
pub fn captured<T>(pool: &GraphPool, on: &Instance, work: impl FnOnce() -> T) -> (Graph, T) {
    let capture = pool.capture_in_mode(on, CaptureMode::Global).unwrap();
    let result = work();
    (capture.finish().unwrap(), result)
}

#[track_caller]
pub fn misuse<T: std::fmt::Debug>(outcome: Result<T>) -> CaptureError {
    match outcome.unwrap_err().into_kind() {
        ErrorKind::Capture(error) => error,
        other => panic!("expected a misuse, got {other:?}"),
    }
}

/// Trims until no pool and no buffer is left. The driver reports the end of other code's graph
/// from a thread of its own.
#[track_caller]
pub fn assert_all_goes(cache: &DeviceCache) {
    let has_gone = |attempt: u64| {
        std::thread::sleep(std::time::Duration::from_millis(attempt.min(10)));
        cache.trim().unwrap();
        cache.private_pools().is_empty() && cache.stats().live_buffers == 0
    };
    assert!((0..300).any(has_gone), "{:?}", cache.private_pools());
}
