//! Ordering copies, graph launches and the host on one buffer.

mod completion;
mod graph;
mod host;
mod usage;

pub use completion::Completion;
pub(crate) use completion::wait_by_event;
pub(crate) use usage::{BorrowKind, Usage};
