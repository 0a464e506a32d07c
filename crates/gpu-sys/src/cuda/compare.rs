//! The kernel that counts wrong words, loaded on first use.

use std::ffi::c_void;
use std::ptr::null_mut;
use std::sync::Mutex;

use cudarc::driver::sys;

use super::context::Context;
use crate::{Call, DevicePtr, Result, lock};

const PTX: &str = concat!(include_str!("count_unequal.ptx"), "\0");
const THREADS: u32 = 256;
const MAX_BLOCKS: usize = 4096;

#[derive(Clone, Copy, Debug)]
struct Function(sys::CUfunction);

// SAFETY: a function handle may be used by any thread.
unsafe impl Send for Function {}

#[derive(Debug, Default)]
pub(super) struct CompareKernel(Mutex<Option<Function>>);

impl CompareKernel {
    /// # Safety
    /// As for [`Stream::count_unequal_words`](crate::Stream::count_unequal_words), and `context`
    /// must always be the same.
    pub unsafe fn launch(
        &self,
        context: &Context,
        stream: sys::CUstream,
        (mut src, mut words, mut value, mut counter): (DevicePtr, usize, u32, DevicePtr),
    ) -> Result<()> {
        let Function(function) = self.load(context)?;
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
            sys::cuLaunchKernel(function, blocks, 1, 1, THREADS, 1, 1, 0, stream, list, null_mut())
        })
    }

    /// The module stays loaded for as long as the context, that is for good.
    fn load(&self, context: &Context) -> Result<Function> {
        let mut loaded = lock(&self.0);
        if let Some(function) = *loaded {
            return Ok(function);
        }
        // SAFETY: the text ends with a zero byte.
        let module = context.fetch(Call::Compare, null_mut(), |module| unsafe {
            sys::cuModuleLoadData(module, PTX.as_ptr().cast())
        })?;
        // SAFETY: the module was just loaded.
        let function = context.fetch(Call::Compare, null_mut(), |function| unsafe {
            sys::cuModuleGetFunction(function, module, c"count_unequal".as_ptr())
        })?;
        Ok(*loaded.insert(Function(function)))
    }
}
