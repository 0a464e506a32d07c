use std::ffi::{c_int, c_void};

use super::cache::find;
use super::{address, put, required, slice_of};
use crate::process::{if_used, opened, state_of};
use crate::status::{Status, guarded, unknown};

/// Is given a handle of `len` bytes, which are valid during the call, and a pointer's offset from
/// the address that opening it gives.
pub type HandleVisitor =
    Option<unsafe extern "C" fn(data: *mut c_void, handle: *const u8, len: usize, offset: usize)>;

/// Is given the descriptors of `count` pages of `page_size` bytes each. The list is valid during the call.
pub type PageVisitor = Option<
    unsafe extern "C" fn(
        data: *mut c_void,
        descriptors: *const c_int,
        count: usize,
        page_size: usize,
    ),
>;

/// Makes a handle by which another process of this user can map the block that `ptr` points into.
///
/// That process sees whole pages, and so neighbouring blocks too. Nothing is ordered or counted:
/// keep the block until it has finished with it. The block must lie in mapped pages.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vramp_share(
    ptr: *const c_void,
    visit: HandleVisitor,
    data: *mut c_void,
) -> Status {
    guarded(|| {
        let (visit, block) = (required(visit)?, find(ptr)?);
        let state = state_of(block.device)?;
        let (handle, offset) = state.home.sharing.share(address(block.ptr), block.size)?;
        // SAFETY: the caller vouches for the visitor.
        unsafe {
            visit(data, handle.as_ptr(), handle.len(), offset + ptr.addr() - block.ptr.addr())
        };
        Ok(())
    })
}

/// Exports the same pages for a process that lacks this library, and copies descriptors with
/// `pidfd_getfd`. They stay open until their pages are released, and must not be closed.
///
/// It fails with `VRAMP_STATUS_UNSUPPORTED` if the pages differ in size, or a quarter of the process's
/// descriptors are in use.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vramp_export_pages(
    ptr: *const c_void,
    visit: PageVisitor,
    data: *mut c_void,
) -> Status {
    guarded(|| {
        let (visit, block) = (required(visit)?, find(ptr)?);
        let sharing = &state_of(block.device)?.home.sharing;
        let (descriptors, page_size) = sharing.export(address(block.ptr), block.size)?;
        // SAFETY: the caller vouches for the visitor.
        unsafe { visit(data, descriptors.as_ptr(), descriptors.len(), page_size) };
        Ok(())
    })
}

/// Whether any process has opened a handle to this device's memory.
#[unsafe(no_mangle)]
pub extern "C" fn vramp_has_receivers(device: c_int) -> bool {
    matches!(if_used(device), Ok(Some(state)) if state.home.sharing.has_served())
}

/// Maps the pages of a handle for `device`, while the process that made it lives. Opening one that
/// is open gives the same address, and needs a close of its own.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vramp_open_shared(
    device: c_int,
    handle: *const u8,
    len: usize,
    ptr: *mut *mut c_void,
) -> Status {
    // SAFETY: the caller passes that many bytes, and a place for the address.
    guarded(|| unsafe {
        let handle = slice_of(handle, len)?;
        put(ptr, || state_of(device).and_then(|it| it.home.sharing.open(handle)).map(|it| it as _))
    })
}

/// Closes one opening. The last waits for the work that the device has been given, as
/// `cudaIpcCloseMemHandle` does, unless with `reuse:finished` or during an announced capture.
///
/// The pages stay mapped for the next opening, until their process releases a page or ends.
#[unsafe(no_mangle)]
pub extern "C" fn vramp_close_shared(ptr: *mut c_void) -> Status {
    guarded(|| {
        for state in opened() {
            if state.home.sharing.close(address(ptr))? {
                return Ok(());
            }
        }
        Err(unknown(ptr))
    })
}
