//! What can go wrong.

use std::fmt;

use crate::cause::Cause;

/// The result of a call in this crate.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A failed call.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error(transparent)]
pub struct Error(Box<Failure>);

/// Boxed, so that a success returns in a register.
#[derive(Clone, Debug, PartialEq, Eq)]
struct Failure {
    kind: ErrorKind,
    call: Option<Call>,
    message: Cause,
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.message.fmt(f)
    }
}

impl std::error::Error for Failure {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        self.message.source()
    }
}

/// Why a call failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The CUDA driver is missing, too old, or did not start.
    NoDriver,
    /// There is no such device.
    NoDevice,
    /// The device is out of memory or addresses. Later calls may succeed.
    OutOfMemory,
    /// The device or driver cannot do this.
    NotSupported,
    /// An argument was refused.
    InvalidArgument,
    /// Some of the host memory is pinned already.
    AlreadyRegistered,
    /// A kernel faulted or the device went away. Later calls will fail too.
    DeviceLost,
    /// A [`FreeGuard`](crate::FreeGuard) is holding off frees.
    HeldOff,
    /// The call would break a graph capture that is open on the device, and was not made.
    CaptureOpen,
    /// The stream is being captured, and the call needs one that is not.
    Capturing,
    /// The legacy default stream cannot be captured.
    DefaultStreamCapture,
    /// This call or an earlier one is not allowed during a capture, which now gives no graph.
    CaptureBroken,
    /// A stream did work in the capture, and the stream that began it did not wait for that.
    CaptureUnjoined,
    /// Something that a graph uses is not ready for a launch.
    LaunchRefused,
    /// This is a forked child, and the device is its parent's.
    Forked,
    /// The process's exit hook has run.
    Exiting,
    /// Any other failure.
    Other,
}

/// A kind of driver call, with the main CUDA function behind it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Call {
    /// `cuDevicePrimaryCtxRetain`.
    OpenDevice,
    /// `cuMemGetInfo`.
    MemoryInfo,
    /// Asking whether the device is current, or idle.
    QueryDevice,
    /// `cuCtxSynchronize`.
    SynchronizeDevice,
    /// `cuStreamCreate`.
    CreateStream,
    /// `cuStreamDestroy`.
    DestroyStream,
    /// `cuStreamGetId`.
    IdentifyStream,
    /// `cuStreamQuery`.
    QueryStream,
    /// `cuStreamIsCapturing`.
    QueryCapture,
    /// `cuStreamUpdateCaptureDependencies`.
    UpdateCapture,
    /// `cuGraphNodeGetDependencies`.
    ReadGraph,
    /// `cuStreamSynchronize`.
    SynchronizeStream,
    /// Holding a stream back, or delaying it.
    HoldStream,
    /// `cuStreamWaitEvent`.
    WaitOnStream,
    /// `cuEventCreate`.
    CreateEvent,
    /// `cuEventDestroy`.
    DestroyEvent,
    /// `cuEventRecord`.
    RecordEvent,
    /// `cuEventQuery`.
    QueryEvent,
    /// A wait for an event.
    SynchronizeEvent,
    /// `cuStreamBeginCapture`.
    BeginCapture,
    /// `cuStreamEndCapture`.
    EndCapture,
    /// `cuGraphRetainUserObject`.
    RetainInGraph,
    /// `cuGraphDestroy`.
    DestroyGraph,
    /// `cuGraphInstantiate`.
    Instantiate,
    /// `cuGraphLaunch`.
    Launch,
    /// `cuGraphExecDestroy`.
    DestroyGraphExec,
    /// `cuMemAlloc`.
    Alloc,
    /// `cuMemFree`.
    Free,
    /// `cuMemAddressReserve`.
    ReserveAddresses,
    /// `cuMemAddressFree`.
    FreeAddresses,
    /// `cuMemCreate`.
    CreatePage,
    /// `cuMemRelease`.
    ReleasePage,
    /// `cuMemMap`.
    Map,
    /// `cuMemSetAccess`.
    SetAccess,
    /// `cuMemUnmap`.
    Unmap,
    /// `cuMemExportToShareableHandle`.
    ExportPage,
    /// `cuMemImportFromShareableHandle`.
    ImportPage,
    /// `cuIpcGetMemHandle`.
    ExportLegacy,
    /// `cuIpcOpenMemHandle`.
    OpenLegacy,
    /// `cuIpcCloseMemHandle`.
    CloseLegacy,
    /// `cuMemHostAlloc`.
    AllocPinned,
    /// `cuMemFreeHost`.
    FreePinned,
    /// `cuMemHostRegister`.
    Register,
    /// `cuMemHostUnregister`.
    Unregister,
    /// `cuMemPoolCreate`.
    CreatePool,
    /// `cuMemPoolDestroy`.
    DestroyPool,
    /// `cuMemPoolGetAttribute`.
    QueryPool,
    /// `cuMemPoolTrimTo`.
    TrimPool,
    /// `cuMemAllocFromPoolAsync`.
    AllocFromPool,
    /// `cuMemFreeAsync`.
    FreeToPool,
    /// Filling device memory.
    Fill,
    /// A copy to, from or within the device.
    Copy,
    /// The kernel that counts unequal words.
    Compare,
}

impl Call {
    /// Whether it waits for all work on the device, and stalls other threads' launches meanwhile.
    pub(crate) fn is_stalling_free(self) -> bool {
        matches!(self, Self::Free | Self::CloseLegacy | Self::FreePinned | Self::Unregister)
    }
}

const BROKEN_CAPTURE: &str =
    "the capture is broken by a call that it does not allow, such as a wait on the host";

impl Error {
    /// Why the call failed.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// Whether memory has run out, so that the call may succeed once some is freed.
    pub fn is_out_of_memory(&self) -> bool {
        self.kind() == ErrorKind::OutOfMemory
    }

    /// The driver call that failed, unless the error arose before any.
    pub fn call(&self) -> Option<Call> {
        self.0.call
    }

    /// The error with which an [`Attachment`](crate::Attachment) refuses a launch.
    pub fn launch_refused(reason: &str) -> Self {
        Self::new(ErrorKind::LaunchRefused, format!("the graph cannot be launched: {reason}"))
    }

    /// The same, where another error is the reason.
    pub fn launch_refused_by(source: impl std::error::Error + Send + Sync + 'static) -> Self {
        let message = Self::launch_refused(&source.to_string()).to_string();
        Self::new(ErrorKind::LaunchRefused, Cause::new(message, source))
    }

    /// For the other vramp crates alone.
    #[doc(hidden)]
    pub fn invalid_argument(message: impl Into<Cause>) -> Self {
        Self::new(ErrorKind::InvalidArgument, message)
    }

    #[cold]
    #[inline(never)]
    pub(crate) fn new(kind: ErrorKind, message: impl Into<Cause>) -> Self {
        Self(Box::new(Failure { kind, call: None, message: message.into() }))
    }

    pub(crate) fn in_call(call: Call, kind: ErrorKind, cause: impl fmt::Display) -> Self {
        let advice = match kind {
            ErrorKind::CaptureBroken => BROKEN_CAPTURE,
            ErrorKind::CaptureUnjoined => {
                "a stream was forked from the captured one and not joined: wait for it before the end"
            }
            _ => "",
        };
        let separator = if advice.is_empty() { "" } else { "; " };
        let message = format!("driver call {call:?} failed: {cause}{separator}{advice}");
        Self(Box::new(Failure { kind, call: Some(call), message: message.into() }))
    }

    /// For work that must not become part of a capture.
    pub(crate) fn capturing() -> Self {
        Self::new(ErrorKind::Capturing, "the stream is being captured into a graph")
    }

    pub(crate) fn broken_capture() -> Self {
        Self::new(ErrorKind::CaptureBroken, BROKEN_CAPTURE)
    }
}

#[inline]
pub(crate) fn require(holds: bool, otherwise: &'static str) -> Result<()> {
    if holds { Ok(()) } else { Err(Error::new(ErrorKind::InvalidArgument, otherwise)) }
}
