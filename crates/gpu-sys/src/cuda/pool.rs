//! The driver's memory pools.

use std::ptr::null_mut;

use cudarc::driver::sys::{self, CUmemPool_attribute as Attribute};

use super::context::Context;
use super::functions::cu;
use crate::backend::RawPool;
use crate::{Call, PoolSharing, Result};

pub(super) fn cu_pool(pool: RawPool) -> sys::CUmemoryPool {
    std::ptr::with_exposed_provenance_mut(pool as usize)
}

pub(super) fn create(
    context: &Context,
    location: sys::CUmemLocation,
    sharing: PoolSharing,
    max_size: Option<usize>,
) -> Result<RawPool> {
    let properties = sys::CUmemPoolProps {
        allocType: sys::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED,
        location,
        maxSize: max_size.map_or(0, |size| size.max(1)),
        // SAFETY: zero is "none" for each of the other fields.
        ..unsafe { std::mem::zeroed() }
    };
    // SAFETY: the pointers outlive the call.
    let create = |pool| unsafe { (cu().cuMemPoolCreate)(pool, &properties) };
    let pool = context.fetch(Call::CreatePool, null_mut(), create)?.expose_provenance() as RawPool;
    let when_finished = i32::from(sharing != PoolSharing::WhenOrdered);
    let freely = i32::from(sharing == PoolSharing::Freely);
    // SAFETY: the pool was just made, and each value has its attribute's type.
    unsafe {
        set(context, pool, Attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, u64::MAX)
            .and(set(
                context,
                pool,
                Attribute::CU_MEMPOOL_ATTR_REUSE_ALLOW_OPPORTUNISTIC,
                when_finished,
            ))
            .and(set(
                context,
                pool,
                Attribute::CU_MEMPOOL_ATTR_REUSE_ALLOW_INTERNAL_DEPENDENCIES,
                freely,
            ))
            .inspect_err(|_| {
                drop(context.call(Call::DestroyPool, || (cu().cuMemPoolDestroy)(cu_pool(pool))))
            })?;
    }
    Ok(pool)
}

/// # Safety
/// The pool must be live.
pub(super) unsafe fn reserved(context: &Context, pool: RawPool) -> Result<(usize, usize)> {
    let get = |attribute| {
        // SAFETY: both attributes are a `u64`.
        context.fetch(Call::QueryPool, 0_u64, |value| unsafe {
            (cu().cuMemPoolGetAttribute)(cu_pool(pool), attribute, value.cast())
        })
    };
    let now = get(Attribute::CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT)?;
    Ok((now as usize, now.max(get(Attribute::CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH)?) as usize))
}

/// # Safety
/// The pool must be live.
pub(super) unsafe fn reset_peak(context: &Context, pool: RawPool) -> Result<()> {
    // SAFETY: the attribute is a `u64`.
    unsafe { set(context, pool, Attribute::CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH, 0_u64) }
}

/// # Safety
/// The pool must be live, and `T` the attribute's type.
unsafe fn set<T>(
    context: &Context,
    pool: RawPool,
    attribute: Attribute,
    mut value: T,
) -> Result<()> {
    // SAFETY: passed on to the caller.
    context.call(Call::QueryPool, || unsafe {
        (cu().cuMemPoolSetAttribute)(cu_pool(pool), attribute, (&raw mut value).cast())
    })
}
