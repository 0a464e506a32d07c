use std::ffi::{c_int, c_void};

use super::cache::find;
use super::{address, put, required};
use crate::process::{opened, state_of};
use crate::status::{Status, guarded, unknown};

/// Is given a handle of `len` bytes, which are valid during the call, and a pointer's offset from
/// the address that opening it gives.
pub type HandleVisitor =
    Option<unsafe extern "C" fn(data: *mut c_void, handle: *const u8, len: usize, offset: usize)>;

/// Makes a handle by which another process of this user can map the block that `ptr` points into.
///
/// That process sees whole pages, and so neighbouring blocks too. Nothing is ordered or counted:
/// keep the block until it has finished with it. It needs the strategy `paged`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vramp_share(
    ptr: *const c_void,
    visit: HandleVisitor,
    data: *mut c_void,
) -> Status {
    guarded(|| {
        let (visit, block) = (required(visit)?, find(ptr)?);
        let state = state_of(block.device)?;
        let (handle, offset) =
            state.sharing.share(state.device(), address(block.ptr), block.size)?;
        // SAFETY: the caller vouches for the visitor.
        unsafe {
            visit(data, handle.as_ptr(), handle.len(), offset + ptr.addr() - block.ptr.addr())
        };
        Ok(())
    })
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
        let handle =
            required((!handle.is_null()).then(|| std::slice::from_raw_parts(handle, len)))?;
        put(ptr, || {
            state_of(device).and_then(|it| it.sharing.open(it.device(), handle)).map(|it| it as _)
        })
    })
}

/// Closes one opening. The last waits for the work that the device has been given, as
/// `cudaIpcCloseMemHandle` does, and unmaps the pages. With `reuse:finished` that happens in the
/// background, and during an announced capture it is left to the next trim.
#[unsafe(no_mangle)]
pub extern "C" fn vramp_close_shared(ptr: *mut c_void) -> Status {
    guarded(|| {
        for state in opened() {
            if state.sharing.close(state.device(), address(ptr))? {
                return Ok(());
            }
        }
        Err(unknown(ptr))
    })
}
