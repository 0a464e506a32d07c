//! Making a device's context current for one call.

use std::ptr::null_mut;

use cudarc::driver::sys;

use super::functions::cu;
use super::status::check;
use crate::{Call, Result};

/// A primary context, retained and never released, or one of other code's while a call uses it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Context(sys::CUcontext);

// SAFETY: a context handle may be used by any number of threads.
unsafe impl Send for Context {}
// SAFETY: as above.
unsafe impl Sync for Context {}

impl Context {
    pub fn retain(device: sys::CUdevice) -> Result<Self> {
        let mut context = null_mut();
        // SAFETY: `context` outlives the call.
        check(Call::OpenDevice, unsafe { (cu().cuDevicePrimaryCtxRetain)(&mut context, device) })?;
        Ok(Self(context))
    }

    /// # Safety
    /// It must be live for as long as the result is used.
    pub unsafe fn borrow(context: sys::CUcontext) -> Self {
        Self(context)
    }

    #[inline]
    pub fn current(call: Call) -> Result<sys::CUcontext> {
        let mut current = null_mut();
        // SAFETY: `current` outlives the call.
        check(call, unsafe { (cu().cuCtxGetCurrent)(&mut current) }).map(|()| current)
    }

    pub fn as_raw(&self) -> sys::CUcontext {
        self.0
    }

    pub fn is(&self, context: sys::CUcontext) -> bool {
        self.0 == context
    }

    /// Runs `body` with this context current, then restores the caller's.
    #[inline]
    pub fn enter<T>(&self, call: Call, body: impl FnOnce() -> T) -> Result<T> {
        let mut current = Self::current(call)?;
        if self.is(current) {
            return Ok(body());
        }
        // SAFETY: the context is retained for good, or borrowed.
        check(call, unsafe { (cu().cuCtxPushCurrent_v2)(self.0) })?;
        let result = body();
        // A failure here is not reported: the caller would lose what `body` acquired.
        // SAFETY: this pops what was pushed above.
        unsafe { (cu().cuCtxPopCurrent_v2)(&mut current) };
        Ok(result)
    }

    /// Makes one driver call in this context.
    #[inline]
    pub fn call(&self, call: Call, body: impl FnOnce() -> sys::CUresult) -> Result<()> {
        check(call, self.enter(call, body)?)
    }

    /// Makes one driver call that writes its result through a pointer.
    pub fn fetch<T>(
        &self,
        call: Call,
        mut value: T,
        body: impl FnOnce(*mut T) -> sys::CUresult,
    ) -> Result<T> {
        self.call(call, || body(&mut value))?;
        Ok(value)
    }
}
