//! Private pools for CUDA graphs, and the routes that send a capture's allocations to them.
//!
//! Programs use these through the crate `graph-pool`, which owns the life of a capture. What this
//! page hides is for that crate alone, and may change with any version.

mod access;
mod arena;
mod block;
mod lanes;
mod layout;
mod order;
mod pool;
mod release;
mod route;
mod snapshot;
mod space;
mod tie;
mod turns;
mod unordered;

pub(crate) use access::{Access, Toucher};
pub(crate) use arena::Arena;
pub(crate) use block::PrivateBlock;
pub use layout::{Layout, Restored};
#[doc(hidden)]
pub use order::LaunchOrder;
pub use pool::{Aliased, PoolId, PoolStats, PrivatePool};
pub(crate) use route::DeviceGraphs;
#[doc(hidden)]
pub use route::Route;
pub use route::persistent;
pub(crate) use tie::Tie;
