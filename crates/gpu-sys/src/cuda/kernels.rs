//! The two kernels that tests and checks need, loaded on first use.

use std::ffi::{CStr, c_void};
use std::ptr::null_mut;
use std::time::Duration;

use cudarc::driver::sys;

use super::context::Context;
use super::functions::cu;
use crate::lock::{Mutex, rank};
use crate::{Call, DevicePtr, Result};

const PTX: &str = concat!(include_str!("kernels.ptx"), "\0");
const THREADS: u32 = 256;
const MAX_BLOCKS: usize = 4096;

#[derive(Clone, Copy, Debug)]
struct Functions {
    count_unequal: sys::CUfunction,
    delay: sys::CUfunction,
}

// SAFETY: a function handle may be used by any thread.
unsafe impl Send for Functions {}

/// The kernels of one context.
#[derive(Debug, Default)]
pub(super) struct Kernels(Mutex<rank::SerialCall, Option<Functions>>);

impl Kernels {
    /// # Safety
    /// As for [`Stream::count_unequal_words`](crate::Stream::count_unequal_words).
    pub unsafe fn count_unequal(
        &self,
        context: &Context,
        stream: sys::CUstream,
        (mut src, mut words, mut value, mut counter): (DevicePtr, usize, u32, DevicePtr),
    ) -> Result<()> {
        let function = self.load(context)?.count_unequal;
        let blocks = words.div_ceil(THREADS as usize).min(MAX_BLOCKS) as u32;
        let mut parameters: [*mut c_void; 4] = [
            (&raw mut src).cast(),
            (&raw mut words).cast(),
            (&raw mut value).cast(),
            (&raw mut counter).cast(),
        ];
        let list = parameters.as_mut_ptr();
        // SAFETY: the parameters match the kernel's, and the caller vouches for the memory.
        context.call(Call::Compare, || unsafe {
            (cu().cuLaunchKernel)(
                function,
                blocks,
                1,
                1,
                THREADS,
                1,
                1,
                0,
                stream,
                list,
                null_mut(),
            )
        })
    }

    /// # Safety
    /// The stream must be live.
    pub unsafe fn delay(
        &self,
        context: &Context,
        stream: sys::CUstream,
        time: Duration,
    ) -> Result<()> {
        let (function, mut nanoseconds) = (self.load(context)?.delay, time.as_nanos() as u64);
        let mut parameter: *mut c_void = (&raw mut nanoseconds).cast();
        // SAFETY: the parameter matches the kernel's.
        context.call(Call::HoldStream, || unsafe {
            (cu().cuLaunchKernel)(function, 1, 1, 1, 1, 1, 1, 0, stream, &mut parameter, null_mut())
        })
    }

    /// The module stays loaded for as long as the context, that is for good.
    fn load(&self, context: &Context) -> Result<Functions> {
        let mut loaded = self.0.lock();
        if let Some(functions) = *loaded {
            return Ok(functions);
        }
        // SAFETY: the text ends with a zero byte.
        let module = context.fetch(Call::Compare, null_mut(), |module| unsafe {
            (cu().cuModuleLoadData)(module, PTX.as_ptr().cast())
        })?;
        let get = |name: &CStr| {
            // SAFETY: the module was just loaded.
            context.fetch(Call::Compare, null_mut(), |function| unsafe {
                (cu().cuModuleGetFunction)(function, module, name.as_ptr())
            })
        };
        Ok(*loaded
            .insert(Functions { count_unequal: get(c"count_unequal")?, delay: get(c"delay")? }))
    }
}
