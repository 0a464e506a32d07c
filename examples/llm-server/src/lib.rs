//! A small inference server. One process loads the weights and shares them, and a second decodes.
//!
//! [`weights`], [`decoder`] and [`kernels`] are the parts that use vramp. The benchmark's server on plain
//! cudarc has its own of those, and shares the rest.

pub mod check;
pub mod decoder;
pub mod kernels;
pub mod math;
pub mod model;
pub mod protocol;
pub mod server;
pub mod weights;
