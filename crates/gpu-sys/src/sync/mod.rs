//! Knowing when the GPU has finished with memory. All vramp crates do that through these types.

mod accesses;
mod alarm;
mod deadline;
mod long_wait;
mod pending;
mod pending_frees;
mod stream_timelines;
mod sync_point;
mod timeline;

pub use accesses::{Access, Accesses};
pub use alarm::Alarm;
pub use deadline::Deadline;
pub use long_wait::warn_if_long;
pub use pending::{Pending, PendingList};
pub use pending_frees::PendingFrees;
pub use stream_timelines::StreamTimelines;
pub use sync_point::SyncPoint;
pub use timeline::{FINISHED, Scope, Timeline};
