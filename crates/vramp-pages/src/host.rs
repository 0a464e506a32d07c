//! The host memory that the tables of one cache may spill to.

use std::sync::Arc;

use gpu_sys::{Device, Error, ErrorKind, Result};

use crate::budget::{Budget, Charge};

/// What is left to the rest of the process and of the host, whose needs vary from moment to moment.
const SPARE_HOST_MEMORY: u64 = 1 << 30;

/// Why a table has made no host pages.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum HostObstacle {
    /// They would exceed the budget for them.
    Limit,
    /// The host, or a control group of the process, can spare only so many bytes.
    HostFull(u64),
    /// The driver has refused.
    Driver(Error),
}

/// Counts `bytes` of new host pages against `budget`, if it and the host have room for them.
pub(crate) fn charge(
    budget: &Arc<Budget>,
    device: &Device,
    bytes: u64,
) -> Result<Result<Charge, HostObstacle>> {
    let held = budget.spent();
    let Some(charge) = budget.charge(bytes) else { return Ok(Err(HostObstacle::Limit)) };
    let spare = device.available_host_memory(held)?.map(|it| it.saturating_sub(SPARE_HOST_MEMORY));
    Ok(spare.filter(|&it| it < bytes).map_or(Ok(charge), |it| Err(HostObstacle::HostFull(it))))
}

/// Whether the driver has no room for host pages, or does not make any. Before CUDA 12.2 it takes their
/// location for a bad argument.
pub(crate) fn is_refusal(error: &Error) -> bool {
    matches!(
        error.kind(),
        ErrorKind::OutOfMemory | ErrorKind::NotSupported | ErrorKind::InvalidArgument
    )
}
