//! Allocating on a peer's device.

mod client;
mod service;

pub use client::AllocationClient;
pub use service::{AllocationService, ServiceStats};
