//! Letting a trace have the sizes that a program asked for, though the C library rounds them up.

use std::cell::Cell;

thread_local!(static PADDING: Cell<usize> = const { Cell::new(0) });

struct Restore(usize);

impl Drop for Restore {
    fn drop(&mut self) {
        PADDING.set(self.0);
    }
}

/// Records each allocation of `body` as `bytes` shorter than it is.
pub fn with_padding<T>(bytes: usize, body: impl FnOnce() -> T) -> T {
    let _restore = Restore(PADDING.replace(bytes));
    body()
}

pub(crate) fn unpadded(len: usize) -> u64 {
    len.saturating_sub(PADDING.get()) as u64
}
