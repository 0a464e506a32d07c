//! The exported functions. Their comments are the header's.
#![allow(clippy::missing_safety_doc, reason = "the header's preamble gives the conditions once")]

mod cache;
mod hooks;
mod memory_kinds;
mod pinned;
mod pools;
mod sharing;
mod sleep;
mod spill;
mod stats;

use std::ffi::c_void;

pub use cache::*;
use gpu_sys::DevicePtr;
pub use hooks::*;
pub use memory_kinds::*;
pub use pinned::*;
pub use pools::*;
pub use sharing::*;
pub use sleep::*;
pub use spill::*;
pub use stats::*;

use crate::status::{Result, Status};

#[inline(always)]
fn address(ptr: *const c_void) -> DevicePtr {
    ptr.addr() as DevicePtr
}

#[inline(always)]
fn required<T>(argument: Option<T>) -> Result<T> {
    argument.ok_or_else(|| Status::InvalidArgument.because("an argument is null"))
}

/// Makes a value and writes it. With no place for it, it is not made.
///
/// # Safety
/// `out` must be null or writable.
unsafe fn put<T>(out: *mut T, make: impl FnOnce() -> Result<T>) -> Result<()> {
    let out = required(std::ptr::NonNull::new(out))?;
    // SAFETY: passed on to the caller.
    make().map(|value| unsafe { out.write(value) })
}

/// Writes as much of `value` as the caller's version of the struct holds, and zeros beyond ours.
///
/// # Safety
/// `out` must be null, or have `size` writable bytes.
unsafe fn write_sized<T: Copy>(value: T, out: *mut T, size: usize) -> Result<()> {
    let out = required(std::ptr::NonNull::new(out))?.cast::<u8>().as_ptr();
    // SAFETY: passed on to the caller.
    unsafe {
        out.write_bytes(0, size);
        out.copy_from_nonoverlapping((&raw const value).cast(), size.min(size_of::<T>()));
    }
    Ok(())
}

/// Reads as much as the caller's version of the struct holds. The rest, or with null all, is zeros.
///
/// # Safety
/// `from` must be null or have `size` readable bytes, and zeros must be a valid `T`.
unsafe fn read_sized<T: Copy>(from: *const T, size: usize) -> T {
    let mut value = std::mem::MaybeUninit::<T>::zeroed();
    // SAFETY: passed on to the caller.
    unsafe {
        if !from.is_null() {
            value.as_mut_ptr().cast::<u8>().copy_from(from.cast(), size.min(size_of::<T>()));
        }
        value.assume_init()
    }
}

/// An array, which may be null if it is empty.
///
/// # Safety
/// `first` must be null, or point to `count` elements that outlive the result.
unsafe fn slice_of<'a, T>(first: *const T, count: usize) -> Result<&'a [T]> {
    // SAFETY: passed on to the caller.
    let slice = (!first.is_null()).then(|| unsafe { std::slice::from_raw_parts(first, count) });
    required(slice.or((count == 0).then_some(&[])))
}
