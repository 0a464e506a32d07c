//! The seam between the safe layer and a driver.

mod handle;
mod latch;
mod types;

use std::mem::ManuallyDrop;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use crate::{DevicePtr, Result, StandInKernel};
pub(crate) use handle::Handle;
pub(crate) use latch::Latch;
pub use types::{
    CaptureMode, HostCaching, LegacyHandle, MemoryInfo, PageFeatures, PoolSharing, RawStream,
};

pub(crate) type RawEvent = u64;
pub(crate) type RawExec = u64;
pub(crate) type RawGraph = u64;
pub(crate) type RawNode = u64;
pub(crate) type RawPage = u64;
pub(crate) type RawPool = u64;
/// What a graph owns, as a `CUuserObject`. The driver may drop it on a thread of its own.
pub(crate) type UserObject = Box<dyn Send + Sync>;

/// What never changes about a device.
#[derive(Clone, Debug)]
pub(crate) struct Properties {
    pub name: String,
    pub uuid: [u8; 16],
    pub total_memory: usize,
    /// `None` if the device has no virtual memory management.
    pub page_granularity: Option<usize>,
    /// What the driver advertises, which it may yet refuse.
    pub page_features: PageFeatures,
    pub pci_bus_id: Option<String>,
    pub host_numa_id: Option<u32>,
    pub has_device_events: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum CaptureStatus {
    Absent,
    /// With the capture's id.
    Active(u64),
    Broken,
    /// This is the default stream, and a stream that synchronises with it is being captured.
    Blocked,
}

/// Which of a device's contexts a stream may be of.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Contexts {
    Primary,
    /// From then on, waits for the whole device cover the stream's context too.
    Any,
}

/// One device of one driver. It may be called from any thread, and validates nothing.
///
/// Every `unsafe` method needs the same of its caller: handles were made by this device and not
/// yet released, and queued work meets the conditions stated on [`Stream`](crate::Stream).
pub(crate) trait Backend: Send + Sync {
    fn properties(&self) -> Properties;
    fn is_current(&self) -> Result<bool>;
    /// The address of this thread's context, if that is on this device and not its primary one.
    fn foreign_context(&self) -> Option<usize>;
    fn can_access_peer(&self, owner: usize) -> Result<bool>;
    fn memory_info(&self) -> Result<MemoryInfo>;
    /// False where the driver cannot tell.
    fn is_idle(&self) -> Result<bool>;
    fn synchronize(&self) -> Result<()>;
    /// Waits for the whole device if the handle is plain, opened or pinned memory, and otherwise for nothing.
    unsafe fn release(&self, handle: Handle) -> Result<()>;

    fn create_stream(&self) -> Result<RawStream>;
    /// Refuses a stream of another device. A stream under capture has no id to give.
    unsafe fn stream_id(&self, stream: RawStream, contexts: Contexts) -> Result<Option<u64>>;
    /// A number that no other stream gets, and that can be asked for during a capture.
    unsafe fn stream_tag(&self, stream: RawStream) -> Result<Option<u64>>;
    /// Whether it synchronises with the default stream. Asking breaks its capture.
    unsafe fn stream_is_blocking(&self, stream: RawStream) -> Result<bool>;
    unsafe fn stream_is_idle(&self, stream: RawStream) -> Result<bool>;
    unsafe fn synchronize_stream(&self, stream: RawStream) -> Result<()>;
    unsafe fn hold_stream(&self, stream: RawStream, latch: Arc<Latch>) -> Result<()>;
    unsafe fn delay_stream(&self, stream: RawStream, time: Duration) -> Result<()>;
    /// The event may belong to any device of the same driver.
    unsafe fn wait_on_stream(&self, stream: RawStream, event: RawEvent) -> Result<()>;
    /// The same for an event of a capture, which the stream may join thereby.
    unsafe fn join_capture(&self, stream: RawStream, event: RawEvent) -> Result<()> {
        // SAFETY: passed on to the caller.
        unsafe { self.wait_on_stream(stream, event) }
    }

    fn create_event(&self) -> Result<RawEvent>;
    unsafe fn record_event(&self, event: RawEvent, stream: RawStream) -> Result<()>;
    /// Records the work of all streams, dead ones too. Old drivers do not support it.
    unsafe fn record_device_event(&self, event: RawEvent) -> Result<()>;
    unsafe fn event_is_done(&self, event: RawEvent) -> Result<bool>;
    unsafe fn wait_for_event(&self, event: RawEvent, timeout: Duration) -> Result<bool>;

    /// Sets which captures restrict the calling thread, and returns the last setting.
    fn exchange_capture_mode(&self, mode: CaptureMode) -> CaptureMode;
    unsafe fn capture_status(&self, stream: RawStream) -> Result<CaptureStatus>;
    /// Unlike the status, this may be asked while other code ends the stream's capture.
    unsafe fn is_capturing(&self, stream: RawStream) -> Result<bool> {
        // SAFETY: passed on to the caller.
        Ok(unsafe { self.capture_status(stream) }? != CaptureStatus::Absent)
    }
    /// The id of the stream's active capture, and the nodes that its next work depends on.
    unsafe fn capture_frontier(&self, stream: RawStream) -> Result<Option<(u64, Vec<RawNode>)>>;
    /// Makes a captured stream's next work depend on nothing.
    unsafe fn clear_capture_frontier(&self, stream: RawStream) -> Result<()>;
    /// The nodes whose completion a node of an open capture waits for. It may leave some out.
    unsafe fn node_dependencies(&self, node: RawNode) -> Result<Vec<RawNode>>;
    unsafe fn begin_capture(&self, stream: RawStream, mode: CaptureMode) -> Result<()>;
    unsafe fn end_capture(&self, stream: RawStream) -> Result<RawGraph>;
    /// Drops `kept` after the stream's graph, its executables and their launches. A failure never does.
    unsafe fn give_to_capture(
        &self,
        stream: RawStream,
        capture: u64,
        kept: ManuallyDrop<UserObject>,
    ) -> Result<()>;
    unsafe fn instantiate(&self, graph: RawGraph) -> Result<RawExec>;
    unsafe fn launch(&self, exec: RawExec, stream: RawStream) -> Result<()>;
    /// The same while another thread may end a capture that the stream has just become part of.
    unsafe fn launch_beside_capture(&self, exec: RawExec, stream: RawStream) -> Result<()> {
        // SAFETY: passed on to the caller.
        unsafe { self.launch(exec, stream) }
    }

    fn alloc(&self, len: usize) -> Result<DevicePtr>;
    /// They begin at `wish` if that is possible, and not zero.
    fn reserve_addresses(&self, len: usize, wish: DevicePtr) -> Result<DevicePtr>;
    fn create_page(&self, len: usize, is_exportable: bool, with: PageFeatures) -> Result<RawPage>;
    fn create_host_page(&self, len: usize) -> Result<RawPage>;
    fn available_host_memory(&self, held: u64) -> Option<u64>;
    /// The addresses must lie in one reservation. A `len` beyond the page's is refused.
    unsafe fn map(&self, start: DevicePtr, len: usize, page: RawPage) -> Result<()>;
    /// Adds the device of this ordinal to those that may use these adjacent mappings.
    unsafe fn set_access(&self, start: DevicePtr, len: usize, accessor: usize) -> Result<()>;

    unsafe fn export_page(&self, page: RawPage) -> Result<OwnedFd>;
    fn import_page(&self, descriptor: BorrowedFd<'_>) -> Result<RawPage>;
    fn legacy_handle(&self, ptr: DevicePtr) -> Result<LegacyHandle>;
    fn open_legacy(&self, handle: LegacyHandle) -> Result<DevicePtr>;
    unsafe fn opened_size(&self, ptr: DevicePtr) -> Result<usize>;

    fn alloc_pinned(&self, len: usize, caching: HostCaching) -> Result<usize>;
    /// The range must stay mapped until it is released.
    unsafe fn register_host(&self, address: usize, len: usize) -> Result<()>;

    fn create_pool(&self, sharing: PoolSharing, max_size: Option<usize>) -> Result<RawPool>;
    unsafe fn alloc_from_pool(
        &self,
        pool: RawPool,
        stream: RawStream,
        len: usize,
    ) -> Result<DevicePtr>;
    unsafe fn free_to_pool(&self, ptr: DevicePtr, stream: RawStream) -> Result<()>;
    unsafe fn pool_reserved(&self, pool: RawPool) -> Result<(usize, usize)>;
    unsafe fn reset_pool_peak(&self, pool: RawPool) -> Result<()>;
    unsafe fn trim_pool(&self, pool: RawPool) -> Result<()>;

    /// Lengths are never zero.
    unsafe fn transfer(&self, stream: RawStream, transfer: Transfer) -> Result<()>;
}

/// Work on memory. `Upload` and `Download` have finished when the call returns.
#[derive(Debug)]
pub(crate) enum Transfer {
    FillBytes {
        dst: DevicePtr,
        len: usize,
        value: u8,
    },
    FillWords {
        dst: DevicePtr,
        words: usize,
        value: u32,
    },
    Copy {
        dst: DevicePtr,
        src: DevicePtr,
        len: usize,
    },
    Upload {
        dst: DevicePtr,
        src: *const u8,
        len: usize,
    },
    Download {
        dst: *mut u8,
        src: DevicePtr,
        len: usize,
    },
    UploadPinned {
        dst: DevicePtr,
        src: *const u8,
        len: usize,
    },
    DownloadPinned {
        dst: *mut u8,
        src: DevicePtr,
        len: usize,
    },
    CountUnequal {
        src: DevicePtr,
        words: usize,
        value: u32,
        counter: DevicePtr,
    },
    #[cfg_attr(not(feature = "sim"), allow(dead_code))]
    StandIn(StandInKernel),
}

/// Polls until `done` or the timeout, and says which. The driver has no bounded wait of its own.
pub(crate) fn poll_for(timeout: Duration, mut done: impl FnMut() -> Result<bool>) -> Result<bool> {
    let start = std::time::Instant::now();
    while !done()? {
        let waited = start.elapsed();
        if waited >= timeout {
            return Ok(false);
        }
        std::thread::sleep((waited / 8).min(Duration::from_millis(1)));
        crate::process::check_not_exiting()?;
    }
    Ok(true)
}
