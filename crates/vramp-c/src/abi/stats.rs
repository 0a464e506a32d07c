use std::ffi::{c_int, c_void};

use super::{put, required, write_sized};
use crate::counters::{Stats, Unreleasable};
use crate::device::DeviceState;
use crate::internals::INTERNALS;
use crate::process::{if_used, state_of};
use crate::segments::Segment;
use crate::status::{Status, guarded};

/// Is shown one segment, which is valid during the call.
pub type SegmentVisitor = Option<unsafe extern "C" fn(data: *mut c_void, segment: *const Segment)>;

/// Fills in a device's statistics, of which the caller has `size` bytes. They are zeros for a device
/// that has not been used.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vramp_get_stats(device: c_int, stats: *mut Stats, size: usize) -> Status {
    guarded(|| {
        let found = if_used(device)?.map(|state| state.stats()).unwrap_or_default();
        // SAFETY: the caller has that many bytes.
        unsafe { write_sized(found, stats, size) }
    })
}

/// Fills in what a trim would leave of a device's idle memory. It takes time linear in the idle ranges.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vramp_get_unreleasable(device: c_int, idle: *mut Unreleasable) -> Status {
    let count = || Ok(if_used(device)?.map(|state| state.unreleasable()).unwrap_or_default());
    // SAFETY: the caller passes a place for it.
    guarded(|| unsafe { put(idle, count) })
}

/// Lowers each peak to its present value.
#[unsafe(no_mangle)]
pub extern "C" fn vramp_reset_peaks(device: c_int) -> Status {
    change_stats(device, |state| {
        state.home.accounts.reset_peaks();
        if state.cache().spill_limit() > 0 {
            state.cache().reset_peaks();
        }
    })
}

/// Sets each total to zero.
#[unsafe(no_mangle)]
pub extern "C" fn vramp_reset_totals(device: c_int) -> Status {
    change_stats(device, |it| {
        it.home.accounts.reset_totals(INTERNALS.pool(it.cache()).group.shortages())
    })
}

fn change_stats(device: c_int, change: impl FnOnce(&DeviceState)) -> Status {
    guarded(|| if_used(device).map(|state| state.map_or((), change)))
}

/// Gives a size that could probably be allocated now, such as for a workspace.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vramp_get_room(device: c_int, bytes: *mut usize) -> Status {
    let room = || {
        let state = state_of(device)?;
        let largest = state.serving_caches().into_iter().map(|it| it.largest_free_block());
        Ok(largest.fold(state.cache().room_to_grow()?, usize::max))
    };
    // SAFETY: the caller passes a place for it.
    guarded(|| unsafe { put(bytes, room) })
}

/// Shows all reserved or spilled memory of a device, in address order, with no lock held.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vramp_visit_segments(
    device: c_int,
    visit: SegmentVisitor,
    data: *mut c_void,
) -> Status {
    guarded(|| {
        let visit = required(visit)?;
        // SAFETY: the caller vouches for the visitor.
        let show = |segment: &Segment| unsafe { visit(data, segment) };
        if_used(device)?.map_or(Ok(()), |state| state.visit_segments(show))
    })
}
