//! The flag that a held stream waits for.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

/// It opens by itself after its timeout.
#[derive(Debug)]
pub(crate) struct Latch {
    opened: AtomicBool,
    since: Instant,
    timeout: Duration,
}

impl Latch {
    pub fn new(timeout: Duration) -> Self {
        Self { opened: AtomicBool::new(false), since: Instant::now(), timeout }
    }

    pub fn open(&self) {
        self.opened.store(true, Ordering::Release);
    }

    pub fn is_open(&self) -> bool {
        self.opened.load(Ordering::Acquire) || self.since.elapsed() >= self.timeout
    }
}
