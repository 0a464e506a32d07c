//! Telling streams apart during a capture, where `cuStreamGetId` would break it.
//!
//! The handle will not do: a stream that is created after a branch's stream was destroyed gets the
//! same one. So the stream is given a number, in the base pointer of its L2 access policy window.
//! A window of zero bytes is off, so the number has no effect, and a new stream starts without one.

use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};

use cudarc::driver::sys;

use super::context::Context;
use super::functions::cu;
use crate::ErrorKind::{InvalidArgument, NotSupported};
use crate::{Call, Result};

const WINDOW: sys::CUstreamAttrID = sys::CUstreamAttrID::CU_LAUNCH_ATTRIBUTE_ACCESS_POLICY_WINDOW;
/// The driver takes only plausible addresses. So tags are the pages of the lowest 4 GiB, below any
/// pointer that the program may have left in the window, and come round again after a million.
const PAGE: usize = 4096;
const TAGS: Range<usize> = PAGE..1 << 32;

/// `None` if the program has a window of its own on the stream, or the driver refuses the tag.
///
/// # Safety
/// The stream must be live.
pub(super) unsafe fn tag_of(context: &Context, stream: sys::CUstream) -> Result<Option<u64>> {
    static NEXT: AtomicUsize = AtomicUsize::new(0);
    // SAFETY: all zeros are a window that is off, and the stream is live.
    let mut window = unsafe {
        let get = |value| (cu().cuStreamGetAttribute)(stream, WINDOW, value);
        context.fetch(Call::IdentifyStream, std::mem::zeroed(), get)?.accessPolicyWindow
    };
    if window.num_bytes > 0 {
        return Ok(None);
    }
    if !TAGS.contains(&window.base_ptr.addr()) {
        let tag = TAGS.start + NEXT.fetch_add(PAGE, Ordering::Relaxed) % TAGS.len();
        window.base_ptr = std::ptr::without_provenance_mut(tag);
        // SAFETY: all zeros are valid, `value` outlives the call, and the stream is live.
        let set = || unsafe {
            let mut value: sys::CUstreamAttrValue = std::mem::zeroed();
            value.accessPolicyWindow = window;
            (cu().cuStreamSetAttribute)(stream, WINDOW, &value)
        };
        match context.call(Call::IdentifyStream, set) {
            // A device with no persisting L2 cache, as under MIG, may have no windows.
            Err(error) if matches!(error.kind(), InvalidArgument | NotSupported) => {
                return Ok(None);
            }
            outcome => outcome?,
        }
    }
    Ok(Some(window.base_ptr.addr() as u64))
}
