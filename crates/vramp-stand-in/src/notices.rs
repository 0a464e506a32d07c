//! The few things that this library says on standard error.

use std::ffi::c_int;
use std::fmt::Display;
use std::io::Write;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use crate::driver::{DEINITIALIZED, SUCCESS, real};
use crate::log;

static HAS_BEEN_USED: AtomicBool = AtomicBool::new(false);

#[used]
#[unsafe(link_section = ".fini_array")]
static AT_EXIT: extern "C" fn() = warn_if_bypassed;

pub fn say(message: impl Display) {
    let _ = writeln!(std::io::stderr(), "vramp: {message}");
}

/// Follows each call by which a program starts the driver, or finds its functions.
pub fn note_use() {
    HAS_BEEN_USED.store(true, Relaxed);
}

extern "C" fn warn_if_bypassed() {
    let mut count: c_int = 0;
    // SAFETY: it writes an integer, and may be called at any time.
    let mut has_started =
        || matches!(unsafe { real!(cuDeviceGetCount(&raw mut count)) }, SUCCESS | DEINITIALIZED);
    if !HAS_BEEN_USED.load(Relaxed) && has_started() {
        log::note_bypass();
        let program = std::env::current_exe().unwrap_or_default();
        say(format_args!(
            "{} has used the GPU, but none of its calls came through vramp. It may load the driver by \
             its full path.",
            program.display()
        ));
    }
}
