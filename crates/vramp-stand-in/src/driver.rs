//! Calling the real driver.

use std::ffi::{CStr, CString, c_int, c_void};
use std::sync::atomic::{AtomicPtr, Ordering::Relaxed};

/// The name under which this library depends on it.
pub const LIBRARY: &str = env!("REAL_DRIVER");

/// A `CUresult`.
pub type Status = c_int;
/// Any of the driver's opaque pointers, such as a `CUstream`.
pub type Handle = usize;

pub const SUCCESS: Status = 0;
pub const INVALID_VALUE: Status = 1;
pub const OUT_OF_MEMORY: Status = 2;
/// The driver has shut down, at the exit of the process.
pub const DEINITIALIZED: Status = 4;
pub const NOT_FOUND: Status = 500;

/// `CU_STREAM_LEGACY` and `CU_STREAM_PER_THREAD`. The null stream is the one or the other.
pub const LEGACY_STREAM: Handle = 1;
pub const PER_THREAD_STREAM: Handle = 2;

/// An address that the driver knows nothing of. Its errors are those for a pointer that has been freed.
pub const NOWHERE: u64 = 0x1000;

/// A function of the real driver, which is looked up at its first use.
pub struct Symbol {
    name: &'static str,
    address: AtomicPtr<c_void>,
}

impl Symbol {
    pub const fn new(name: &'static str) -> Self {
        Self { name, address: AtomicPtr::new(std::ptr::null_mut()) }
    }

    /// It is `None` if the driver is too old to have it.
    #[inline(always)]
    pub fn address(&self) -> Option<*mut c_void> {
        let known = self.address.load(Relaxed);
        let address = if known.is_null() { self.look_up() } else { known };
        (!address.is_null()).then_some(address)
    }

    #[cold]
    fn look_up(&self) -> *mut c_void {
        let [library, name] = [LIBRARY, self.name].map(c_string);
        // SAFETY: both are C strings, and the loader has loaded that library with this one.
        let address =
            unsafe { libc::dlsym(libc::dlopen(library.as_ptr(), libc::RTLD_LAZY), name.as_ptr()) };
        self.address.store(address, Relaxed);
        address
    }
}

pub fn c_string(name: &str) -> Box<CStr> {
    CString::new(name).expect("a name has no zero byte").into()
}

/// Calls a function of the real driver. It is unsafe: the arguments must have the types that the function takes.
macro_rules! real {
    ($name:ident($($argument:expr),*)) => {{
        static SYMBOL: $crate::driver::Symbol = $crate::driver::Symbol::new(stringify!($name));
        match SYMBOL.address() {
            Some(address) => std::mem::transmute::<
                *mut std::ffi::c_void,
                unsafe extern "C" fn($($crate::driver::real!(@type_of $argument)),*) -> $crate::driver::Status,
            >(address)($($argument),*),
            None => $crate::driver::NOT_FOUND,
        }
    }};
    (@type_of $argument:expr) => { _ };
}
pub(crate) use real;

/// Runs a call that writes one result through a pointer.
#[inline(always)]
pub fn fetch<T: Default>(call: impl FnOnce(*mut T) -> Status) -> Option<T> {
    let mut value = T::default();
    (call(&mut value) == SUCCESS).then_some(value)
}

#[inline(always)]
pub fn current_context() -> Option<Handle> {
    // SAFETY: it writes a context.
    fetch(|out| unsafe { real!(cuCtxGetCurrent(out)) }).filter(|&context| context != 0)
}

/// Runs `body` with `context` current.
pub fn in_context(context: Handle, body: impl FnOnce() -> Status) -> Status {
    if current_context() == Some(context) {
        return body();
    }
    // SAFETY: the driver checks the handle, and the pop undoes the push.
    unsafe {
        match real!(cuCtxPushCurrent_v2(context)) {
            SUCCESS => {
                let status = body();
                fetch::<Handle>(|out| real!(cuCtxPopCurrent_v2(out)));
                status
            }
            failure => failure,
        }
    }
}

/// Runs `body` with this thread in relaxed capture mode, where an allocation breaks no capture.
pub fn relaxed<T>(body: impl FnOnce() -> T) -> T {
    const RELAXED: c_int = 2;
    let mut mode = RELAXED;
    // SAFETY: it swaps a mode.
    let mut swap = || unsafe { real!(cuThreadExchangeStreamCaptureMode(&raw mut mode)) };
    swap();
    let result = body();
    swap();
    result
}
