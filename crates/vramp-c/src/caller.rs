//! Naming the line of the program that has called the library, for a warning.

use std::ffi::{CStr, c_char, c_void};
use std::mem::MaybeUninit;

use crossbeam_utils::atomic::AtomicCell;

/// Writes the line that the calling thread is at into `text`, as a C string of at most `size` bytes.
/// No lock is held. An interpreter sets one, since its native stack says nothing of the script.
pub type LineFinder = Option<unsafe extern "C" fn(text: *mut c_char, size: usize)>;

static FINDER: AtomicCell<LineFinder> = AtomicCell::new(None);

pub(crate) fn set_finder(finder: LineFinder) {
    FINDER.store(finder);
}

pub(crate) fn line() -> String {
    from_finder().or_else(from_native_stack).unwrap_or_else(|| "an unknown line".into())
}

fn from_finder() -> Option<String> {
    let mut text = [0_u8; 1024];
    // SAFETY: whoever set it vouches for it. The last byte stays zero.
    unsafe { FINDER.load()?(text.as_mut_ptr().cast(), text.len() - 1) };
    let text = CStr::from_bytes_until_nul(&text).ok()?.to_string_lossy();
    (!text.is_empty()).then(|| text.into())
}

/// The innermost frame outside this library: its line, or without debug information its address.
fn from_native_stack() -> Option<String> {
    let (own, mut caller) = (module_of(line as *const c_void)?.dli_fbase, None);
    backtrace::trace(|frame| {
        caller = module_of(frame.ip()).filter(|it| it.dli_fbase != own).map(|it| (frame.ip(), it));
        caller.is_none()
    });
    let ((address, module), mut line) = (caller?, None);
    backtrace::resolve(address, |symbol| {
        if let (None, Some(file), Some(number)) = (&line, symbol.filename(), symbol.lineno()) {
            line = Some(format!("{}:{number}", file.display()));
        }
    });
    // SAFETY: `dladdr` gives a C string, which lives as long as the module does.
    let name = unsafe { CStr::from_ptr(module.dli_fname) }.to_string_lossy();
    line.or_else(|| Some(format!("{name}+{:#x}", address.addr() - module.dli_fbase.addr())))
}

fn module_of(address: *const c_void) -> Option<libc::Dl_info> {
    let mut info = MaybeUninit::uninit();
    // SAFETY: a call that succeeds fills in the struct.
    unsafe { (libc::dladdr(address, info.as_mut_ptr()) != 0).then(|| info.assume_init()) }
}
