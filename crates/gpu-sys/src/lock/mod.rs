//! The locks of all vramp crates. Each has a rank, which debug builds check.
//!
//! None of them is poisoned by a panic, because drops take them and must not panic.
//! Under `--cfg vramp_loom`, loom's primitives replace those of the biased lock.

mod biased;
mod current;
#[cfg_attr(vramp_loom, path = "platform_loom.rs")]
mod platform;
pub mod rank;
mod ranked;
#[cfg_attr(vramp_loom, path = "thread_loom.rs")]
mod thread;

pub use biased::BiasedLock;
pub use current::{CurrentThread, thread_index};
pub use ranked::{Guard, Mutex, MutexGuard, ReadGuard, RwLock, WriteGuard};
