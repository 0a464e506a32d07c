//! One call for memory.

use std::panic::Location;
use std::sync::Arc;

use gpu_sys::Stream;
use vramp_placement::{MAX_LEN, Request, size_for};

use crate::error::{ErrorKind, Result};
use crate::spill_scope::SpillScope;
use crate::tracking::CallSite;

/// Every buffer starts at a multiple of this many bytes.
pub const ALIGNMENT: usize = vramp_placement::ALIGNMENT;

/// Whether a request may wait, on the host or on the GPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum MayBlock {
    No,
    Yes,
}

/// What is asked for, and by whom.
#[derive(Debug)]
pub struct BlockRequest<'a> {
    /// The stream whose work will use the block.
    pub stream: &'a Stream,
    /// The buffer's length.
    pub len: usize,
    /// What a trace says was asked for. It is less if the C library has rounded the length up.
    pub traced_len: usize,
    /// The length as the heaps round it, and the alignment.
    pub shape: Request,
    /// The calling code.
    pub location: &'static Location<'static>,
    /// What it counts under, if the pool tracks.
    pub site: Option<Arc<CallSite>>,
    pub(crate) may_block: MayBlock,
    pub(crate) spill_scope: SpillScope,
}

pub(crate) fn shape_of(len: usize, align: usize) -> Result<Request> {
    if !align.is_power_of_two() {
        return Err(ErrorKind::BadAlignment(align).into());
    }
    if len.saturating_add(align) as u64 > MAX_LEN {
        return Err(ErrorKind::SizeOverflow(len).into());
    }
    Ok(Request { size: size_for(len), align: align.max(ALIGNMENT) as u64 })
}
