//! Plain values that the safe layer and the drivers both use.

/// A driver's stream handle: a `CUstream` as an integer. The driver reuses these.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[repr(transparent)]
pub struct RawStream(usize);

impl RawStream {
    /// The legacy default stream.
    pub const DEFAULT: Self = Self(0);
    /// The calling thread's default stream, which is another on each thread.
    pub const PER_THREAD_DEFAULT: Self = Self(2);

    /// Default streams have the same handles in every context. So that of a
    /// [foreign context](crate::Device::stream_as_meant) has this bit, that context's address, and
    /// the handle in the bits that the address leaves free.
    const HAS_CONTEXT: usize = 1 << 63;
    const HANDLE_BITS: usize = 3;

    /// Wraps a `CUstream`.
    pub fn from_ptr(stream: *mut std::ffi::c_void) -> Self {
        Self(stream.expose_provenance())
    }

    /// The `CUstream`.
    pub fn as_ptr(self) -> *mut std::ffi::c_void {
        let handle = if self.context().is_some() { self.0 & Self::HANDLE_BITS } else { self.0 };
        std::ptr::with_exposed_provenance_mut(handle)
    }

    /// Whether it is a thread's default stream, in any context.
    pub fn is_per_thread(self) -> bool {
        self.as_ptr() == Self::PER_THREAD_DEFAULT.as_ptr()
    }

    /// This default stream as it is in the context at that address.
    pub(crate) fn in_context(self, context: usize) -> Self {
        Self(Self::HAS_CONTEXT | context | self.0)
    }

    /// The address of its context, if it is a default stream of another than the primary one.
    pub(crate) fn context(self) -> Option<usize> {
        (self.0 & Self::HAS_CONTEXT != 0)
            .then_some(self.0 & !(Self::HAS_CONTEXT | Self::HANDLE_BITS))
    }

    /// The driver also knows that stream as `CU_STREAM_LEGACY`.
    pub(crate) fn is_legacy_default(self) -> bool {
        self.0 <= 1
    }
}

/// Whose calls the driver refuses during a capture, if they might wait for the GPU. Such a call
/// also breaks the capture. This crate's own calls are exempt.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum CaptureMode {
    /// Those of every thread.
    Global,
    /// Those of the thread that began the capture.
    #[default]
    ThreadLocal,
    /// Nobody's.
    Relaxed,
}

/// A device's memory in bytes, counting what other processes hold.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct MemoryInfo {
    /// What the driver could still hand out.
    pub free: usize,
    /// The capacity.
    pub total: usize,
}

/// How the CPU caches the memory that [`Device::alloc_pinned`](crate::Device::alloc_pinned) gives.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum HostCaching {
    /// As any other memory.
    #[default]
    Cached,
    /// Not at all, which may speed up uploads and makes reads by the CPU very slow.
    WriteCombined,
}

/// What other libraries can do with a page.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct PageFeatures {
    /// A network card can read and write it: GPUDirect RDMA.
    pub rdma: bool,
    /// It can be exported as a fabric handle, for GPUs of other hosts. Only exportable pages can.
    pub fabric: bool,
}

impl PageFeatures {
    /// Both of them.
    pub const ALL: Self = Self { rdma: true, fabric: true };
}

/// When the driver may give one stream's freed memory to another.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum PoolSharing {
    /// Only where the program's own events order the streams.
    WhenOrdered,
    /// Also once the work has finished.
    WhenFinished,
    /// Also by adding a wait. This is the driver's default.
    Freely,
}

/// Names another process's plain memory: the bytes of a `CUipcMemHandle`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct LegacyHandle([u8; 64]);

impl LegacyHandle {
    /// Wraps what `cuIpcGetMemHandle` or `cudaIpcGetMemHandle` gave any program.
    pub fn from_bytes(bytes: [u8; 64]) -> Self {
        Self(bytes)
    }

    /// What `cuIpcOpenMemHandle` takes.
    pub fn to_bytes(self) -> [u8; 64] {
        self.0
    }
}
