//! Returning the cache that a program has stopped using.
//!
//! Other processes and NVML cannot see that such memory is idle. Alone, the program would have given it back.

use std::sync::Once;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use crate::device::DeviceState;
use crate::process::{self, Process};
use crate::{late_frees, threads};

const PERIOD: Duration = Duration::from_millis(500);
/// Each cache may keep this much beyond its recent need, or an eighth of that need.
const ALLOWANCE: u64 = 32 << 20;

pub fn start() {
    static STARTED: Once = Once::new();
    let run = || {
        let mut left_by_last_trim = Vec::new();
        loop {
            std::thread::sleep(PERIOD);
            threads::forget_ended();
            let Some(process) = process::read().filter(|it| !it.has_captures()) else {
                continue;
            };
            late_frees::collect(&process);
            left_by_last_trim.resize(process.devices.len(), [(0, 0); 3]);
            for (device, left) in process.devices.iter().zip(&mut left_by_last_trim) {
                tidy(&process, device, left);
            }
        }
    };
    // Without the thread, idle memory still goes when the program runs short.
    STARTED.call_once(|| drop(std::thread::Builder::new().name("vramp-janitor".into()).spawn(run)));
}

/// `left` is what each cache held and needed after its last trim here. Until that changes, another is of no use.
fn tidy(process: &Process, device: &DeviceState, left: &mut [(u64, u64); 3]) {
    if device.has_retired() && device.is_idle() {
        device.trim_retired();
    }
    let pools = process.pools.values().filter(|pool| pool.ordinal == device.ordinal);
    let of_pools = pools.map(|it| it.used.take_recent_peak().max(it.keeps.load(Relaxed)));
    let needed = [
        of_pools.fold(0, u64::saturating_add),
        device.plain_used.take_recent_peak(),
        device.pinned_used.take_recent_peak(),
    ];
    let held = || {
        let [ordered, plain] = [&device.ordered, &device.plain].map(|it| it.stats().reserved_bytes);
        [ordered, plain, device.pinned.iter().map(|it| it.stats().pinned_bytes).sum()]
            .map(|bytes| bytes as u64)
    };
    let trims: [&dyn Fn() -> bool; 3] =
        [&|| device.ordered.trim().is_ok(), &|| device.plain.trim().is_ok(), &|| {
            device.pinned.iter().all(|it| it.trim().is_ok())
        }];
    for (cache, trim) in trims.into_iter().enumerate() {
        let allowed = needed[cache].saturating_add(ALLOWANCE.max(needed[cache] / 8));
        let now = held()[cache];
        if now > allowed && (now, needed[cache]) != left[cache] && device.is_idle() && trim() {
            left[cache] = (held()[cache], needed[cache]);
        }
    }
}
