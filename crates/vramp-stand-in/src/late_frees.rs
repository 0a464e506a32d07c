//! Frees in the order of a stream that no cache can follow, such as one of another device.
//!
//! The block is kept until a host function on that stream has run. An event would not do, since the
//! stream's context may be destroyed unseen, and its events with it.

use std::ffi::{c_int, c_void};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Arc, Mutex, PoisonError};

use crate::blocks::{Block, Memory};
use crate::driver::{Handle, SUCCESS, Status, real};
use crate::process::Process;

/// Each block, and whether its stream has got to the free.
static WAITING: Mutex<Vec<(Block, Arc<AtomicBool>)>> = Mutex::new(Vec::new());
/// It spares other calls the lock while no stream has.
static HAS_NEWS: AtomicBool = AtomicBool::new(false);

/// Frees a block once `stream` has finished the work that it has now. After a failure the block stays live.
pub fn free_behind(process: &Process, block: Block, stream: Handle) -> Status {
    unsafe extern "C" fn reached(flag: *const c_void) {
        // SAFETY: it is the count that was given up below, and the driver makes one call.
        unsafe { Arc::from_raw(flag.cast::<AtomicBool>()) }.store(true, Release);
        HAS_NEWS.store(true, Release);
    }
    let is_reached = Arc::new(AtomicBool::new(false));
    let (function, flag) = (reached as *const c_void, Arc::into_raw(is_reached.clone()));
    // Held over the call, so that nobody takes the news before the block is in the list.
    let mut waiting = WAITING.lock().unwrap_or_else(PoisonError::into_inner);
    // SAFETY: the function has the driver's signature, and the driver checks the handle.
    let status = unsafe { real!(cuLaunchHostFunc(stream, function, flag)) };
    if status == SUCCESS {
        process.uncount(&block);
        waiting.push((block, is_reached));
    } else {
        // SAFETY: the function will not be called.
        drop(unsafe { Arc::from_raw(flag) });
        block.put_back();
    }
    status
}

/// Gives the caches the blocks whose streams have got to their frees. It never waits.
pub fn collect(process: &Process) {
    if !HAS_NEWS.load(Relaxed) || process.has_captures() || !HAS_NEWS.swap(false, Acquire) {
        return;
    }
    for block in take(|_, is_reached| is_reached) {
        if let (Memory::Plain { buffer, is_exported: true }, Some(device)) =
            (block.memory, process.device(block.ordinal))
        {
            device.retire(buffer, false);
        }
    }
}

/// Drops those of a device whose context is about to end.
pub fn drop_all_of(ordinal: c_int) {
    drop(take(|block, _| block.ordinal == ordinal));
}

fn take(is_wanted: impl Fn(&Block, bool) -> bool) -> Vec<Block> {
    let mut waiting = WAITING.lock().unwrap_or_else(PoisonError::into_inner);
    let taken = waiting.extract_if(.., |(block, flag)| is_wanted(block, flag.load(Acquire)));
    taken.map(|(block, _)| block).collect()
}
