//! Exported descriptors that stay open, for processes that copy them by number.
//!
//! A descriptor keeps its page from the driver, and a forked child inherits all of them. So the child
//! closes these at once, or a data loader's worker would hold the pages for as long as it lived.

use std::os::fd::{AsRawFd, IntoRawFd, OwnedFd, RawFd};
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

/// One bit for each descriptor number.
static KEPT: [AtomicU64; 1024] = [const { AtomicU64::new(0) }; 1024];

#[derive(Debug)]
pub(crate) struct KeptDescriptor(RawFd);

impl KeptDescriptor {
    /// `None` if a quarter of the process's descriptors are in use, since the program needs some too.
    pub fn new(descriptor: OwnedFd) -> Option<Self> {
        let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
        // SAFETY: `limit` outlives the call. After a failure it stays zero.
        unsafe { libc::getrlimit(libc::RLIMIT_NOFILE, &mut limit) };
        let number = descriptor.as_raw_fd() as usize;
        let word = KEPT.get(number / 64).filter(|_| (number as u64) < limit.rlim_cur / 4)?;
        word.fetch_or(1 << (number % 64), SeqCst);
        Some(Self(descriptor.into_raw_fd()))
    }

    pub fn number(&self) -> RawFd {
        self.0
    }
}

impl Drop for KeptDescriptor {
    fn drop(&mut self) {
        close_if_kept(self.0 as usize);
    }
}

/// For a child, right after the fork. It uses only atomics and `close`.
pub(crate) fn close_all() {
    for (index, _) in KEPT.iter().enumerate().filter(|(_, word)| word.load(SeqCst) != 0) {
        (index * 64..(index + 1) * 64).for_each(close_if_kept);
    }
}

fn close_if_kept(number: usize) {
    let bit = 1 << (number % 64);
    if KEPT[number / 64].fetch_and(!bit, SeqCst) & bit != 0 {
        // SAFETY: the bit said that it is open and ours, and only one caller clears it.
        unsafe { libc::close(number as RawFd) };
    }
}
