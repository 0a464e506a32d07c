//! Exporting and importing memory.

use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

use cudarc::driver::sys;

use super::context::Context;
use super::functions::cu;
use crate::backend::RawPage;
use crate::{Call, DevicePtr, LegacyHandle, Result};

const DESCRIPTOR: sys::CUmemAllocationHandleType =
    sys::CUmemAllocationHandleType::CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;

/// # Safety
/// The page must be live.
pub(super) unsafe fn export_page(context: &Context, page: RawPage) -> Result<OwnedFd> {
    // SAFETY: a handle of this type is an `int`.
    let descriptor = context.fetch(Call::ExportPage, -1, |descriptor| unsafe {
        (cu().cuMemExportToShareableHandle)(descriptor.cast(), page, DESCRIPTOR, 0)
    })?;
    // SAFETY: the descriptor is new and ours. The driver does not promise to set the flag.
    unsafe {
        libc::fcntl(descriptor, libc::F_SETFD, libc::FD_CLOEXEC);
        Ok(OwnedFd::from_raw_fd(descriptor))
    }
}

pub(super) fn import_page(context: &Context, descriptor: BorrowedFd<'_>) -> Result<RawPage> {
    let handle = std::ptr::without_provenance_mut(descriptor.as_raw_fd() as usize);
    // SAFETY: the descriptor is open, and the driver checks what it is.
    let import = |page| unsafe { (cu().cuMemImportFromShareableHandle)(page, handle, DESCRIPTOR) };
    context.fetch(Call::ImportPage, 0, import)
}

pub(super) fn legacy_handle(context: &Context, ptr: DevicePtr) -> Result<LegacyHandle> {
    // SAFETY: the handle is 64 bytes, and the driver checks the address.
    let get = |bytes: *mut [u8; 64]| unsafe { (cu().cuIpcGetMemHandle)(bytes.cast(), ptr) };
    context.fetch(Call::ExportLegacy, [0; 64], get).map(LegacyHandle::from_bytes)
}

pub(super) fn open_legacy(context: &Context, handle: LegacyHandle) -> Result<DevicePtr> {
    let handle = sys::CUipcMemHandle { reserved: handle.to_bytes().map(|byte| byte as _) };
    let flags = sys::CUipcMem_flags::CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS as u32;
    // SAFETY: the driver checks the handle.
    context.fetch(Call::OpenLegacy, 0, |ptr| unsafe {
        (cu().cuIpcOpenMemHandle_v2)(ptr, handle, flags)
    })
}

pub(super) fn opened_size(context: &Context, ptr: DevicePtr) -> Result<usize> {
    let (mut base, mut size) = (0, 0);
    // SAFETY: the pointers outlive the call.
    context.call(Call::OpenLegacy, || unsafe {
        (cu().cuMemGetAddressRange_v2)(&mut base, &mut size, ptr)
    })?;
    Ok(size - (ptr - base) as usize)
}
