use std::cell::RefCell;
use std::ffi::c_int;
use std::thread::LocalKey;

use device_cache::{SpillGuard, Unspill};

use super::put;
use crate::caller::{self, LineFinder};
use crate::events;
use crate::process::{self, if_used};
use crate::status::{Status, guarded};

type Scopes = RefCell<Vec<SpillGuard>>;

thread_local! {
    static COLD: Scopes = const { RefCell::new(Vec::new()) };
    static NO_SPILL: Scopes = const { RefCell::new(Vec::new()) };
}

/// Gives the setting `spill`, which is zero if nothing spills. It opens no device.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vramp_get_spill_limit(bytes: *mut usize) -> Status {
    // SAFETY: the caller passes a place for it.
    guarded(|| unsafe { put(bytes, || Ok(process::config()?.spill_bytes())) })
}

/// Marks what the calling thread allocates until `vramp_cold_leave` as seldom read. With the
/// setting `spill`, such a block goes to the host as soon as the peak of the other blocks so far leaves no
/// room for it. A program that has not reached that peak yet says how many `scratch` bytes it will need
/// beside its live blocks. Pools take no notice of it.
#[unsafe(no_mangle)]
pub extern "C" fn vramp_cold_enter(scratch: usize) -> Status {
    enter(&COLD, device_cache::cold_beside(scratch))
}

/// Ends the calling thread's latest such scope.
#[unsafe(no_mangle)]
pub extern "C" fn vramp_cold_leave() -> Status {
    leave(&COLD)
}

/// Refuses what the calling thread allocates until `vramp_no_spill_leave` rather than spill it, even
/// if it is cold. This is for code that looks for the largest size that fits.
#[unsafe(no_mangle)]
pub extern "C" fn vramp_no_spill_enter() -> Status {
    enter(&NO_SPILL, device_cache::no_spill())
}

/// Ends the calling thread's latest such scope.
#[unsafe(no_mangle)]
pub extern "C" fn vramp_no_spill_leave() -> Status {
    leave(&NO_SPILL)
}

fn enter(scopes: &'static LocalKey<Scopes>, scope: SpillGuard) -> Status {
    guarded(|| {
        scopes.with_borrow_mut(|scopes| scopes.push(scope));
        Ok(())
    })
}

fn leave(scopes: &'static LocalKey<Scopes>) -> Status {
    let none = || Status::InvalidArgument.because("this thread is in no such scope");
    guarded(|| scopes.with_borrow_mut(Vec::pop).map(drop).ok_or_else(none))
}

/// Moves a device's spilled memory to the device as far as there is room, and gives the bytes that have
/// `moved`. Addresses and contents stay. Cold blocks go last, or with `leave_cold` not at all.
///
/// If anything is spilled, it waits for the device and trims first, and fails during a capture. Meanwhile
/// no thread may queue work on the device's blocks, and no other device may be using them. If the error
/// says that a page could not be mapped again, that holds until a later call succeeds.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vramp_unspill(
    device: c_int,
    leave_cold: bool,
    moved: *mut usize,
) -> Status {
    let which = if leave_cold { Unspill::LeaveCold } else { Unspill::All };
    let unspill = || {
        let Some(state) = if_used(device)? else { return Ok(0) };
        events::reclaim(device);
        state.framework.review_announcements();
        // SAFETY: that is the caller's promise.
        Ok(unsafe { state.cache().unspill(which) }?)
    };
    // SAFETY: the caller passes a place for it.
    guarded(|| unsafe { put(moved, unspill) })
}

/// Sets what names the line in the warning about the first spill. With null, the native stack does.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vramp_set_line_finder(finder: LineFinder) {
    caller::set_finder(finder);
}
