//! The driver's functions that this library has too, and handing them out by `cuGetProcAddress`.
#![allow(
    clippy::undocumented_unsafe_blocks,
    reason = "each trusts its arguments as the driver does"
)]

/// Exports functions under the driver's names, and lists them in `entries`.
///
/// A name after `|` is the variant for which the null stream is the thread's own. In a body, `real()` makes
/// the same call on the real driver, and `meant(stream)` gives a null stream its name. `since` is the first
/// CUDA that has the function, where that is not 12.0.
macro_rules! export {
    ($real:ident, $meant:ident; $(
        $(#[since = $since:literal])? fn $name:ident $(| $per_thread:ident)? ($($arguments:tt)*) $body:block
    )*) => {
        $(export!(@variants $real, $meant, [$name $($per_thread)?] ($($arguments)*) $body);)*
        pub(super) fn entries() -> Vec<super::Entry> {
            let mut entries = Vec::new();
            $(
                let since = None$(.or(Some($since)))?.unwrap_or(12000);
                entries.push(super::Entry { name: stringify!($name), since, ours: $name as _ });
                $(entries.push(super::Entry { name: stringify!($per_thread), since, ours: $per_thread as _ });)?
            )*
            entries
        }
    };
    (@variants $real:ident, $meant:ident, [$name:ident $($per_thread:ident)?] $arguments:tt $body:block) => {
        export!(@one $real, $meant, LEGACY_STREAM, $name $arguments $body);
        $(export!(@one $real, $meant, PER_THREAD_STREAM, $per_thread $arguments $body);)?
    };
    (@one $real:ident, $meant:ident, $null:ident, $name:ident($($argument:ident: $type:ty),* $(,)?) $body:block) => {
        #[unsafe(no_mangle)]
        #[allow(unused_variables, unused_unsafe)]
        unsafe extern "C" fn $name($($argument: $type),*) -> $crate::driver::Status {
            let $real = move || unsafe { $crate::driver::real!($name($($argument),*)) };
            let $meant = |stream| if stream == 0 { $crate::driver::$null } else { stream };
            unsafe { $body }
        }
    };
}

mod hungry;
mod lifetimes;
mod memory;

use std::ffi::{CStr, c_char, c_int, c_void};

use crate::driver::{self, SUCCESS, Status, Symbol, real};
use crate::notices;

struct Entry {
    name: &'static str,
    since: c_int,
    ours: *mut c_void,
}

mod lookup {
    use super::*;

    export! { real, meant;
        fn cuInit(flags: u32) {
            notices::note_use();
            real()
        }
        #[since = 11030]
        fn cuGetProcAddress(name: *const c_char, found: *mut *mut c_void, version: c_int, flags: u64) {
            swap(real(), name, found)
        }
        fn cuGetProcAddress_v2(
            name: *const c_char, found: *mut *mut c_void, version: c_int, flags: u64, result: *mut c_int,
        ) {
            swap(real(), name, found)
        }
    }
}

/// Replaces the driver's answer by our function, if it is one that we know. Which version or variant the
/// caller has asked for is thus left to the driver.
///
/// # Safety
/// After a `status` of success, `name` must be a C string and `found` the place of an address.
unsafe fn swap(status: Status, name: *const c_char, found: *mut *mut c_void) -> Status {
    notices::note_use();
    if status != SUCCESS || unsafe { *found }.is_null() {
        return status;
    }
    let name = unsafe { CStr::from_ptr(name) }.to_string_lossy();
    let all = [lookup::entries, memory::entries, lifetimes::entries, hungry::entries];
    let mut entries = all.into_iter().flat_map(|entries| entries());
    if let Some(entry) =
        entries.find(|it| it.base_name() == name && it.stands_for(unsafe { *found }))
    {
        unsafe { *found = entry.ours };
    }
    status
}

impl Entry {
    /// Its name without the suffixes of its version and its variant.
    fn base_name(&self) -> &'static str {
        self.name.split_once('_').map_or(self.name, |(base, _)| base)
    }

    /// Whether the driver's `function` is the one of our name. It need not hand out the address that it exports.
    fn stands_for(&self, function: *mut c_void) -> bool {
        let is_per_thread = self.name.ends_with("_ptsz") || self.name.ends_with("_ptds");
        let flags: u64 = if is_per_thread { 2 } else { 1 };
        let (name, mut found) =
            (driver::c_string(self.base_name()), std::ptr::null_mut::<c_void>());
        let no_result = std::ptr::null_mut::<c_int>();
        unsafe {
            real!(cuGetProcAddress_v2(name.as_ptr(), &raw mut found, self.since, flags, no_result))
        };
        // A driver that lacks it would give an older function of that name.
        Symbol::new(self.name)
            .address()
            .is_some_and(|exported| [exported, found].contains(&function))
    }
}
