//! What the cache must know of graph captures. The crate `graph-pool` implements these traits.

mod device;
mod keep_alive;
mod routing;
mod submit_lock;

pub use device::DeviceCaptures;
pub(crate) use keep_alive::Accessor;
pub use keep_alive::{GraphRef, KeepAlive};
pub(crate) use routing::is_persistent;
pub use routing::{CaptureRouter, CaptureSession, LaunchWatch, PoolBlock, PoolBuffer, persistent};
pub use submit_lock::{SubmitLock, UnlockedLauncher};
