use std::ffi::{c_int, c_void};

use super::{put, required, write_sized};
use crate::process::{memory, used_memory};
use crate::status::guarded;
use crate::{Counter, Segment, Stats, Status};

/// Is shown one segment, which is valid during the call.
pub type SegmentVisitor = Option<unsafe extern "C" fn(data: *mut c_void, segment: *const Segment)>;

/// Fills in a device's statistics, of which the caller has `size` bytes. They are zeros for a device
/// that has not been used.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vramp_get_stats(device: c_int, stats: *mut Stats, size: usize) -> Status {
    guarded(|| {
        let found = used_memory(device)?.map(|memory| memory.stats()).unwrap_or_default();
        // SAFETY: the caller has that many bytes.
        unsafe { write_sized(found, stats, size) }
    })
}

/// Lowers each peak to its present value.
#[unsafe(no_mangle)]
pub extern "C" fn vramp_reset_peaks(device: c_int) -> Status {
    change_stats(device, |stats| stats.counters().for_each(Counter::reset_peak))
}

/// Sets each total to zero.
#[unsafe(no_mangle)]
pub extern "C" fn vramp_reset_totals(device: c_int) -> Status {
    change_stats(device, |stats| {
        stats.counters().for_each(Counter::reset_totals);
        (stats.shortages, stats.refusals) = (0, 0);
    })
}

fn change_stats(device: c_int, change: impl FnOnce(&mut Stats)) -> Status {
    guarded(|| {
        if let Some(memory) = used_memory(device)? {
            memory.books.with(|books| change(&mut books.stats));
        }
        Ok(())
    })
}

/// Gives a size that could probably be allocated now, such as for a workspace.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vramp_get_room(device: c_int, bytes: *mut usize) -> Status {
    let room = || {
        let cache = &memory(device)?.cache;
        Ok(cache.room_to_grow()?.max(cache.largest_free_block()))
    };
    // SAFETY: the caller passes a place for it.
    guarded(|| unsafe { put(bytes, room) })
}

/// Shows all reserved memory of a device, in address order, with no lock held.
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
        used_memory(device)?.map_or(Ok(()), |memory| memory.visit_segments(show))
    })
}
