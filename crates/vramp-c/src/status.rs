//! Errors as codes with a message, and keeping panics from the caller.

use std::cell::RefCell;
use std::ffi::{CString, c_char, c_void};
use std::fmt::Display;
use std::panic::{AssertUnwindSafe, catch_unwind};

/// How a call ended. Later versions may add codes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
#[non_exhaustive]
pub enum Status {
    /// It succeeded.
    Ok = 0,
    /// Neither the cache nor the device has room, within the limit.
    OutOfMemory = 1,
    /// An argument or a setting is wrong.
    InvalidArgument = 2,
    /// There is no driver, or no such device.
    NoDevice = 3,
    /// The pointer is not that of a live block.
    UnknownPointer = 4,
    /// A graph capture is in the way, or is broken.
    Capture = 5,
    /// Something still uses the stream, the pool or the settings.
    InUse = 6,
    /// The driver or the strategy cannot do that.
    Unsupported = 7,
    /// This is a forked child of a process that had started CUDA.
    Forked = 8,
    /// A call to the driver, the system or another process failed.
    Failed = 9,
    /// The library has a bug.
    Internal = 10,
    /// The memory is asleep.
    Asleep = 11,
    /// The host's memory or the disk cannot hold a backup.
    Backup = 12,
}

pub(crate) type Result<T, E = Failure> = std::result::Result<T, E>;

/// It is one pointer wide, so that results stay in registers.
#[derive(Clone, Debug)]
pub(crate) struct Failure(Box<(Status, String)>);

thread_local!(static LAST: RefCell<(Status, CString)> = RefCell::new((Status::Ok, c"".into())));

impl Status {
    #[cold]
    pub(crate) fn because(self, message: impl Display) -> Failure {
        Failure(Box::new((self, message.to_string())))
    }
}

impl Failure {
    pub fn status(&self) -> Status {
        self.0.0
    }

    #[cold]
    fn report(self) -> Status {
        let (status, message) = *self.0;
        let message = CString::new(message.replace('\0', "@")).unwrap_or_default();
        // A thread that is ending has no place for it any more.
        let _ = LAST.try_with(|last| last.replace((status, message)));
        status
    }
}

pub(crate) fn unknown(ptr: *const c_void) -> Failure {
    let message = "is not a live block: it was never allocated here, or is freed already";
    Status::UnknownPointer.because(format_args!("{ptr:p} {message}"))
}

/// Runs the body of an exported function.
#[inline(always)]
pub(crate) fn guarded(body: impl FnOnce() -> Result<()>) -> Status {
    match catch_unwind(AssertUnwindSafe(body)) {
        Ok(Ok(())) => Status::Ok,
        Ok(Err(failure)) => failure.report(),
        Err(panic) => {
            let text = panic.downcast_ref::<String>().map(String::as_str);
            let text = text.or(panic.downcast_ref::<&str>().copied()).unwrap_or("no message");
            Status::Internal.because(format_args!("vramp has a bug: {text}")).report()
        }
    }
}

pub(crate) fn last() -> (Status, *const c_char) {
    let read = |last: &RefCell<(Status, CString)>| (last.borrow().0, last.borrow().1.as_ptr());
    LAST.try_with(read).unwrap_or((Status::Ok, c"".as_ptr()))
}

fn of_driver(error: &gpu_sys::Error) -> Status {
    use gpu_sys::ErrorKind::*;
    match error.kind() {
        OutOfMemory => Status::OutOfMemory,
        InvalidArgument => Status::InvalidArgument,
        NoDriver | NoDevice => Status::NoDevice,
        NotSupported => Status::Unsupported,
        Forked => Status::Forked,
        Capturing | CaptureOpen | CaptureBroken | CaptureUnjoined | DefaultStreamCapture => {
            Status::Capture
        }
        _ => Status::Failed,
    }
}

fn of_cache(error: &device_cache::Error) -> Status {
    use device_cache::ErrorKind::*;
    match error.kind() {
        OutOfMemory(_) | SizeOverflow(_) => Status::OutOfMemory,
        Driver(error) => of_driver(error),
        Capture(_) | Unordered => Status::Capture,
        UnknownPointer(_) => Status::UnknownPointer,
        Asleep(_) => Status::Asleep,
        Unsupported(_) => Status::Unsupported,
        Forked => Status::Forked,
        Corrupt(_) => Status::Internal,
        _ => Status::InvalidArgument,
    }
}

fn of_host(error: &numa_host::Error) -> Status {
    use numa_host::ErrorKind::*;
    match error.kind() {
        HostTooSmall { .. } | LimitReached { .. } | LockedMemoryLimit { .. } | SizeOverflow => {
            Status::OutOfMemory
        }
        Driver(error) => of_driver(error),
        UnknownPointer(_) => Status::UnknownPointer,
        Forked => Status::Forked,
        _ => Status::Failed,
    }
}

fn of_sharing(error: &ipc_memory::Error) -> Status {
    use ipc_memory::ErrorKind::*;
    match error.kind() {
        OutOfMemory => Status::OutOfMemory,
        Cache(error) => of_cache(error),
        InvalidArgument(_) | Malformed(_) | Version(_) => Status::InvalidArgument,
        Forked => Status::Forked,
        _ => Status::Failed,
    }
}

fn of_sleep(error: &gpu_sleep::Error) -> Status {
    use gpu_sleep::Error::*;
    match error {
        OutOfMemory { .. } => Status::OutOfMemory,
        HostFull { .. } | File { .. } | Host(_) => Status::Backup,
        Capturing => Status::Capture,
        Shared => Status::InUse,
        Cache(error) => of_cache(error),
        _ => Status::Failed,
    }
}

macro_rules! failures {
    ($($error:ty => $status:expr,)*) => {$(
        impl From<$error> for Failure {
            #[cold]
            fn from(error: $error) -> Self {
                $status(&error).because(error)
            }
        }
    )*};
}

failures! {
    gpu_sys::Error => of_driver,
    numa_host::Error => of_host,
    ipc_memory::Error => of_sharing,
    gpu_sleep::Error => of_sleep,
}

impl From<device_cache::Error> for Failure {
    #[cold]
    fn from(error: device_cache::Error) -> Self {
        match error.kind() {
            device_cache::ErrorKind::OutOfMemory(report) => {
                Status::OutOfMemory.because(format_args!("{report}. {}", report.verdict()))
            }
            _ => of_cache(&error).because(error),
        }
    }
}

impl From<graph_pool::framework::Error> for Failure {
    #[cold]
    fn from(error: graph_pool::framework::Error) -> Self {
        use graph_pool::framework::Error::*;
        match error {
            Cache(error) => error.into(),
            Invalid(_) => Status::InvalidArgument.because(error),
            InUse(_) => Status::InUse.because(error),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_becomes_a_code_with_its_message() {
        assert_eq!(guarded(|| panic!("{} blocks", 3)), Status::Internal);
        // SAFETY: the message lives until this thread's next failure.
        let message = unsafe { std::ffi::CStr::from_ptr(last().1) };
        assert_eq!((last().0, message), (Status::Internal, c"vramp has a bug: 3 blocks"));
    }
}
