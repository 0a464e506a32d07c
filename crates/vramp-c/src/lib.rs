#![doc = include_str!("../README.md")]
//!
//! `include/vramp.h` is generated from the module `abi`. The process has one
//! [`Memory`](memory::Memory) for each device that it has used. Nothing allocates, frees, or calls the
//! driver or the user while it holds the lock on a device's books.

mod abi;
mod announcements;
mod books;
mod counters;
mod events;
mod layouts;
mod long_wait;
mod memory;
mod nccl;
mod parts;
mod pending;
mod pinned;
mod pools;
mod process;
mod reclaim;
mod routes;
mod segments;
mod sharing;
mod slots;
mod status;
mod streams;
mod unregistered;
mod users;

pub use abi::*;
pub use counters::{Counter, HostStats, Stats, Usage};
pub use events::{Action, Event, Observer, Reclaimer};
pub use layouts::Layout;
pub use pools::PoolId;
pub use process::use_driver;
pub use segments::{BlockState, Segment, SegmentBlock};
pub use status::Status;

/// Ignores poisoning: a panic is reported as an error, and later calls must still work.
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
