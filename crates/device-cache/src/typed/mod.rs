//! Arrays on the device, whose every access names its stream.

mod arg;
mod buffer;
mod copies;
mod tracked;
mod view;

pub use arg::KernelArg;
pub use buffer::TypedBuffer;
pub(crate) use tracked::Tracked;
#[cfg(feature = "cuda")]
pub(crate) use tracked::User;
pub use view::{View, ViewMut};
