//! Telling streams apart during a capture, where `cuStreamGetId` would break it.
//!
//! The handle will not do: a stream that is created after a branch's stream was destroyed gets the
//! same one. So the stream is given a number, in the base pointer of its L2 access policy window.
//! A window of zero bytes is off, so the number has no effect, and a new stream starts without one.

use std::sync::atomic::{AtomicUsize, Ordering};

use cudarc::driver::sys;

use super::context::Context;
use super::functions::cu;
use crate::{Call, Result};

const WINDOW: sys::CUstreamAttrID = sys::CUstreamAttrID::CU_LAUNCH_ATTRIBUTE_ACCESS_POLICY_WINDOW;
/// Tags lie above every address, so a pointer that the program left in the window is not one.
const FIRST_TAG: usize = 1 << 62;

/// `None` if the program has a window of its own on the stream.
///
/// # Safety
/// The stream must be live.
pub(super) unsafe fn tag_of(context: &Context, stream: sys::CUstream) -> Result<Option<u64>> {
    static NEXT: AtomicUsize = AtomicUsize::new(FIRST_TAG);
    // SAFETY: all zeros are a window that is off, and the stream is live.
    let mut window = unsafe {
        let get = |value| (cu().cuStreamGetAttribute)(stream, WINDOW, value);
        context.fetch(Call::IdentifyStream, std::mem::zeroed(), get)?.accessPolicyWindow
    };
    if window.num_bytes > 0 {
        return Ok(None);
    }
    if window.base_ptr.addr() < FIRST_TAG {
        // The driver may round a window's base down to a page.
        window.base_ptr = std::ptr::without_provenance_mut(NEXT.fetch_add(4096, Ordering::Relaxed));
        let value = sys::CUstreamAttrValue { accessPolicyWindow: window };
        // SAFETY: `value` outlives the call, and the stream is live.
        let set = || unsafe { (cu().cuStreamSetAttribute)(stream, WINDOW, &value) };
        context.call(Call::IdentifyStream, set)?;
    }
    Ok(Some(window.base_ptr.addr() as u64))
}
