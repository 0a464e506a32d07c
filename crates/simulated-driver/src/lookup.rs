//! Starting the driver, and finding its functions by name.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::mem::MaybeUninit;
use std::sync::atomic::Ordering::Relaxed;

use crate::machine::{NOT_INITIALIZED, NOT_SUPPORTED, STARTED_BY};

#[unsafe(no_mangle)]
extern "C" fn cuInit(_flags: u32) -> c_int {
    let own = std::process::id();
    let first = STARTED_BY.compare_exchange(0, own, Relaxed, Relaxed).err().unwrap_or(own);
    if first == own { 0 } else { NOT_INITIALIZED.0 }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuDriverGetVersion(version: *mut c_int) -> c_int {
    unsafe { *version = 12080 };
    0
}

/// It gives the newest version of each function, whichever is asked for.
#[unsafe(no_mangle)]
unsafe extern "C" fn cuGetProcAddress_v2(
    name: *const c_char,
    found: *mut *mut c_void,
    _version: c_int,
    flags: u64,
    _result: *mut c_int,
) -> c_int {
    unsafe {
        let mut own = MaybeUninit::uninit();
        libc::dladdr(cuInit as *const c_void, own.as_mut_ptr());
        let library = libc::dlopen(own.assume_init().dli_fname, libc::RTLD_LAZY);
        let name = CStr::from_ptr(name).to_string_lossy();
        let suffixes = ["_v2_ptsz", "_ptsz", "_v2", ""];
        let look_up = |suffix| {
            let symbol = CString::new(format!("{name}{suffix}")).ok()?;
            Some(libc::dlsym(library, symbol.as_ptr())).filter(|it| !it.is_null())
        };
        *found =
            suffixes[if flags == 2 { 0 } else { 2 }..].iter().find_map(look_up).unwrap_or_default();
    }
    0
}

/// Exports functions that vramp looks up, and that no test calls.
macro_rules! unsupported {
    ($($name:ident)*) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name() -> c_int {
            NOT_SUPPORTED.0
        }
    )*};
}

unsupported! {
    cuDeviceCanAccessPeer cuDeviceGetPCIBusId cuGraphNodeGetDependencies cuGraphRetainUserObject cuLaunchKernel
    cuMemExportToShareableHandle cuMemImportFromShareableHandle cuMemsetD32Async cuModuleGetFunction
    cuModuleLoadData cuStreamGetAttribute cuStreamSetAttribute cuStreamUpdateCaptureDependencies
    cuUserObjectCreate
}
