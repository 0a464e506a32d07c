//! Ordering copies, graph launches and the host on one buffer.

mod completion;
mod fence;
mod graph;
mod host;
mod usage;
mod watcher;

pub use completion::Completion;
pub(crate) use fence::{Fence, Fences, Unfinished};
pub(crate) use usage::{Access, Holder, Usage};
pub(crate) use watcher::Watcher;
