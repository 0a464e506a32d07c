//! Work in a device's other contexts: green ones, and those from `cuCtxCreate`.
//!
//! Every context of a device can use the primary one's memory. A green context also takes its events,
//! and its waits for the whole device cover that one's work, so it needs nothing from here. A *separate*
//! context, from `cuCtxCreate`, does neither, and its owner may destroy it without a word.

use std::ptr::null_mut;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use cudarc::driver::sys::{self, CUpointer_attribute::CU_POINTER_ATTRIBUTE_BUFFER_ID};

use super::context::Context;
use super::functions::cu;
use super::status::check;
use crate::error::require;
use crate::lock::{Mutex, rank};
use crate::{Call, DevicePtr, Result};

/// The separate contexts that have had a stream borrowed.
#[derive(Default)]
pub(super) struct SeparateContexts {
    known: Mutex<rank::Leaf, Vec<Separate>>,
    /// It spares the lock in a process that has none.
    has_any: AtomicBool,
}

/// The handle of a destroyed context must not be passed to the driver. But one byte is allocated in
/// it, which goes with it, and whose id no later allocation has.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Separate {
    context: Context,
    witness: DevicePtr,
    witness_id: u64,
}

impl SeparateContexts {
    /// Lets waits and events cover `context`, which is that of `stream` and not the primary one.
    ///
    /// # Safety
    /// The stream must be live.
    pub unsafe fn admit(
        &self,
        device: sys::CUdevice,
        context: Context,
        stream: sys::CUstream,
    ) -> Result<()> {
        if self.contains(context) {
            return Ok(());
        }
        let call = Call::IdentifyStream;
        // SAFETY: the pointer outlives the call.
        let owner = context.fetch(call, device, |owner| unsafe { (cu().cuCtxGetDevice)(owner) })?;
        require(owner == device, "the stream is of another device")?;
        // A driver that lacks the function has no green contexts.
        if let Some(get) = cu().cuStreamGetGreenCtx
            // SAFETY: passed on to the caller.
            && !context.fetch(call, null_mut(), |green| unsafe { get(stream, green) })?.is_null()
        {
            return Ok(());
        }
        let witness = alloc_byte(context)?;
        let witness_id = buffer_id(witness).unwrap_or_default();
        self.known.lock().push(Separate { context, witness, witness_id });
        self.has_any.store(true, SeqCst);
        Ok(())
    }

    /// Whether any has been admitted.
    pub fn has_any(&self) -> bool {
        self.has_any.load(SeqCst)
    }

    pub fn contains(&self, context: Context) -> bool {
        self.live().contains(&context)
    }

    /// Waits for all work in them. As in the primary context, only a free does so and breaks no capture.
    pub fn wait(&self) -> Result<()> {
        self.live().into_iter().try_for_each(|context| {
            let ptr = alloc_byte(context)?;
            // SAFETY: it was just allocated.
            context.call(Call::Free, || unsafe { (cu().cuMemFree_v2)(ptr) })
        })
    }

    /// Those that have not been destroyed.
    pub fn live(&self) -> Vec<Context> {
        if !self.has_any() {
            return Vec::new();
        }
        let known = self.known.lock().clone();
        let (live, gone): (Vec<_>, Vec<_>) =
            known.into_iter().partition(|it| buffer_id(it.witness) == Some(it.witness_id));
        self.known.lock().retain(|it| !gone.contains(it));
        live.into_iter().map(|it| it.context).collect()
    }
}

/// Makes a short-lived stream of the `primary` context wait for work in a `separate` one.
///
/// `record` must record the event that it is given behind that work. `then` gets the stream.
pub(super) fn relay(
    (separate, primary): (Context, Context),
    record: impl FnOnce(sys::CUevent) -> sys::CUresult,
    then: impl FnOnce(sys::CUstream) -> sys::CUresult,
) -> Result<()> {
    let call = Call::RecordEvent;
    let no_timing = sys::CUevent_flags::CU_EVENT_DISABLE_TIMING as u32;
    let non_blocking = sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
    // SAFETY: the event and the stream are used only between their creation and their destruction,
    // which the driver puts off until their work has finished.
    unsafe {
        let event = separate.fetch(call, null_mut(), |it| (cu().cuEventCreate)(it, no_timing))?;
        let outcome = separate.call(call, || record(event)).and_then(|()| {
            let stream =
                primary.fetch(call, null_mut(), |it| (cu().cuStreamCreate)(it, non_blocking))?;
            let waited = check(call, (cu().cuStreamWaitEvent)(stream, event, 0));
            let outcome = waited.and_then(|()| primary.call(call, || then(stream)));
            (cu().cuStreamDestroy_v2)(stream);
            outcome
        });
        (cu().cuEventDestroy_v2)(event);
        outcome
    }
}

fn alloc_byte(context: Context) -> Result<DevicePtr> {
    // SAFETY: the pointer outlives the call.
    context.fetch(Call::Alloc, 0, |ptr| unsafe { (cu().cuMemAlloc_v2)(ptr, 1) })
}

fn buffer_id(ptr: DevicePtr) -> Option<u64> {
    let (get, mut id) = (cu().cuPointerGetAttribute, 0_u64);
    // SAFETY: this attribute is eight bytes, and any address may be asked about.
    unsafe { get((&raw mut id).cast(), CU_POINTER_ATTRIBUTE_BUFFER_ID, ptr) }.result().ok()?;
    Some(id)
}
