//! One bound for several waits.

use std::time::{Duration, Instant};

/// When waiting must end.
#[derive(Clone, Copy, Debug)]
pub struct Deadline {
    start: Instant,
    allowed: Duration,
}

impl Deadline {
    /// So long from now. [`Duration::MAX`] is no bound.
    pub fn after(allowed: Duration) -> Self {
        Self { start: Instant::now(), allowed }
    }

    /// Allows no wait at all.
    pub fn now() -> Self {
        Self::after(Duration::ZERO)
    }

    /// Whether no time is left.
    pub fn has_passed(self) -> bool {
        self.left().is_zero()
    }

    /// The time that is left, or [`Duration::MAX`] if there is no bound.
    pub fn left(self) -> Duration {
        match self.allowed {
            Duration::MAX => Duration::MAX,
            allowed => allowed.saturating_sub(self.start.elapsed()),
        }
    }
}
