//! How C names devices, streams and pools.

use gpu_sys::RawStream;
use graph_pool::framework::PoolName;

/// No higher ordinal can be used.
pub(crate) const MAX_DEVICES: usize = 64;

/// What CUDA's stream handles point to.
#[allow(non_camel_case_types, reason = "it is CUDA's name")]
#[derive(Debug)]
pub struct CUstream_st;

/// A `CUstream` or `cudaStream_t`.
pub type CUstream = *mut CUstream_st;

/// Names a pool on one device. The caller chooses it. Zeros stand for the cache itself, and a
/// `first` of all ones is reserved.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
#[repr(C)]
pub struct PoolId {
    /// One half of the name.
    pub first: u64,
    /// The other.
    pub second: u64,
}

/// `CU_STREAM_LEGACY` is the default stream by another name.
#[inline(always)]
pub(crate) fn raw(stream: CUstream) -> RawStream {
    if stream.addr() == 1 { RawStream::DEFAULT } else { RawStream::from_ptr(stream.cast()) }
}

impl From<PoolId> for PoolName {
    fn from(id: PoolId) -> Self {
        Self(id.first, id.second)
    }
}

impl From<PoolName> for PoolId {
    fn from(PoolName(first, second): PoolName) -> Self {
        Self { first, second }
    }
}
