//! Private pools for CUDA graphs, and the routes that send a capture's allocations to them.
//!
//! Programs use these through the crate `graph-pool`, which owns the life of a capture.

mod access;
mod arena;
mod block;
mod lanes;
mod layout;
mod order;
mod pool;
mod release;
mod route;
mod space;
mod tie;

pub(crate) use access::{Access, Toucher};
pub(crate) use arena::Arena;
pub(crate) use block::PrivateBlock;
pub use layout::{Layout, Restored};
pub use order::LaunchOrder;
pub use pool::{Aliased, PoolId, PoolStats, PrivatePool};
pub(crate) use route::DeviceGraphs;
pub use route::{Route, persistent};
pub(crate) use tie::Tie;
