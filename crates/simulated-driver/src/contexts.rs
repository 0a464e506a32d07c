//! The device and its contexts.

use std::ffi::{c_char, c_int};

use crate::machine::*;

const VIRTUAL_MEMORY: c_int = 102;
const TEXTURE_ALIGNMENT: c_int = 14;

fn pop() -> Handle {
    CONTEXTS.try_with(|stack| stack.borrow_mut().pop()).ok().flatten().unwrap_or(0)
}

fn push(context: Handle) {
    let _ = CONTEXTS.try_with(|stack| stack.borrow_mut().extend((context != 0).then_some(context)));
}

export! { machine;
    fn cuDeviceGetCount(out: *mut c_int) { put(out, 1)? }
    fn cuDeviceGet(out: *mut c_int, ordinal: c_int) { require(ordinal == 0).and(put(out, 0))? }
    fn cuDeviceGetName(out: *mut c_char, _: c_int, _: c_int) { libc::strcpy(out, c"Simulated GPU".as_ptr()) }
    fn cuDeviceGetUuid_v2(out: *mut [u8; 16], _: c_int) { put(out, machine.gpu.device.uuid())? }
    fn cuDeviceTotalMem_v2(out: *mut usize, _: c_int) { put(out, machine.gpu.device.total_memory())? }
    fn cuDeviceGetAttribute(out: *mut c_int, attribute: c_int, _: c_int) {
        put(out, match attribute { VIRTUAL_MEMORY => 1, TEXTURE_ALIGNMENT => 512, _ => 0 })?
    }

    fn cuDevicePrimaryCtxRetain(out: *mut Handle, _: c_int) {
        (machine.retains, machine.is_active) = (machine.retains + 1, true);
        put(out, PRIMARY)?
    }
    fn cuDevicePrimaryCtxRelease_v2(_: c_int) {
        machine.retains = machine.retains.checked_sub(1).ok_or(INVALID_CONTEXT)?;
        if machine.retains == 0 {
            machine.is_active = false;
            machine.end_context(PRIMARY)?
        }
    }
    fn cuDevicePrimaryCtxReset_v2(_: c_int) {
        machine.is_active = false;
        machine.end_context(PRIMARY)?
    }
    fn cuDevicePrimaryCtxGetState(_: c_int, flags: *mut u32, active: *mut c_int) {
        put(flags, 0).and(put(active, machine.is_active.into()))?
    }
    fn cuCtxCreate_v2(out: *mut Handle, _: u32, _: c_int) {
        put(out, machine.new_handle()).map(|()| push(*out))?
    }
    fn cuCtxDestroy_v2(context: Handle) {
        machine.end_context(context)?;
        CONTEXTS.with_borrow_mut(|stack| stack.retain(|&it| it != context))
    }
    fn cuCtxGetCurrent(out: *mut Handle) { put(out, current_context().unwrap_or(0))? }
    fn cuCtxGetDevice(out: *mut c_int) { current_context().and(put(out, 0))? }
    fn cuCtxSetCurrent(context: Handle) {
        pop();
        push(context)
    }
    fn cuCtxPushCurrent_v2(context: Handle) { push(context) }
    fn cuCtxPopCurrent_v2(out: *mut Handle) { put(out, pop())? }
    fn cuCtxSynchronize() {
        current_context()?;
        machine.check_no_capture(false)?;
        machine.wait()?;
        machine.gpu.device.synchronize()?
    }
    fn cuCtxRecordEvent(_: Handle, event: Handle) {
        machine.check_no_capture(false)?;
        machine.events.insert(event, machine.gpu.device.record_event()?)
    }
    fn cuThreadExchangeStreamCaptureMode(mode: *mut c_int) { *mode = CAPTURE_MODE.replace(*mode) }
}
