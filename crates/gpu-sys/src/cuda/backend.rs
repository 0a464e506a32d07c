//! One CUDA device behind the backend trait.
//!
//! Each `unsafe` block with no comment is a driver call whose pointers outlive it, and whose handles are live by
//! the trait's contract.
#![allow(clippy::undocumented_unsafe_blocks, reason = "the one reason is given above")]

use std::ffi::{CStr, c_int};
use std::mem::ManuallyDrop;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::ptr::null_mut;
use std::sync::Arc;
use std::time::{Duration, Instant};

use cudarc::driver::sys;

use super::context::Context;
use super::functions::cu;
use super::graphs::{self, cu_exec, cu_graph, cu_mode};
use super::in_progress::{InProgress, Subject};
use super::kernels::Kernels;
use super::latches;
use super::other_contexts::{SeparateContexts, relay};
use super::pages::{self, location};
use super::pool::{self, cu_pool};
use super::sharing;
use super::status::{check, is_ready};
use super::stream_tags;
use super::transfers;
use crate::backend::{
    Backend, CaptureStatus, Contexts, Handle, Latch, Properties, RawEvent, RawExec, RawGraph,
    RawNode, RawPage, RawPool, Transfer, UserObject, poll_for,
};
use crate::error::require;
use crate::{
    Call, CaptureMode, DevicePtr, Error, ErrorKind, HostCaching, LegacyHandle, MemoryInfo,
    PageFeatures, PoolSharing, RawStream, Result,
};

/// Even an idle device takes a moment to answer an event.
const EVENT_ROUND_TRIP: Duration = Duration::from_micros(50);

pub(super) struct CudaDevice {
    device: sys::CUdevice,
    context: Context,
    properties: Properties,
    kernels: Kernels,
    in_progress: InProgress,
    separate: SeparateContexts,
}

impl CudaDevice {
    pub fn open(ordinal: usize) -> Result<Self> {
        let open = |status| check(Call::OpenDevice, status);
        let (mut device, mut name) = (0, [0u8; 256]);
        open(unsafe { (cu().cuDeviceGet)(&mut device, ordinal as c_int) })?;
        open(unsafe { (cu().cuDeviceGetName)(name.as_mut_ptr().cast(), 255, device) })?;
        let name = CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into();
        let mut total_memory = 0;
        open(unsafe { (cu().cuDeviceTotalMem_v2)(&mut total_memory, device) })?;
        let mut uuid = [0_u8; 16];
        open(unsafe { (cu().cuDeviceGetUuid_v2)((&raw mut uuid).cast(), device) })?;
        let context = Context::retain(device)?;
        let properties = Properties {
            name,
            uuid,
            total_memory,
            page_granularity: pages::granularity(device),
            page_features: pages::advertised_features(device),
            pci_bus_id: pci_bus_id(device),
            host_numa_id: host_numa_id(device),
            has_device_events: cu().cuCtxRecordEvent.is_some(),
        };
        let (kernels, in_progress, separate) = Default::default();
        Ok(Self { device, context, properties, kernels, in_progress, separate })
    }

    /// The context in which the stream's handle means that stream.
    fn context_for(&self, stream: RawStream) -> Context {
        // SAFETY: the stream is live, and so is its context.
        let borrow = |it| unsafe { Context::borrow(std::ptr::with_exposed_provenance_mut(it)) };
        stream.context().map_or(self.context, borrow)
    }

    /// The context that the stream is of.
    unsafe fn owner_of(&self, stream: RawStream) -> Result<Context> {
        if stream == RawStream::DEFAULT || stream.context().is_some() {
            return Ok(self.context_for(stream));
        }
        let get = |context| unsafe { (cu().cuStreamGetCtx)(cu_stream(stream), context) };
        Ok(unsafe { Context::borrow(self.context.fetch(Call::IdentifyStream, null_mut(), get)?) })
    }

    /// For calls that name an event, or ask about a stream.
    fn briefly<T>(&self, call: impl FnOnce() -> T) -> T {
        self.in_progress.during(Subject::Unknown, call)
    }

    /// For calls that give a stream work, or wait for it.
    fn on<T>(&self, stream: RawStream, call: impl FnOnce(sys::CUstream) -> T) -> T {
        // Only this thread can make its default stream part of a capture, or ask whether it is.
        let is_own_capture =
            stream.is_per_thread() && unsafe { self.is_capturing(stream) } == Ok(true);
        let subject = if is_own_capture { Subject::Unknown } else { Subject::Stream(stream) };
        self.in_progress.during(subject, || call(cu_stream(stream)))
    }
}

fn pci_bus_id(device: sys::CUdevice) -> Option<String> {
    let mut text = [0u8; 32];
    unsafe { (cu().cuDeviceGetPCIBusId)(text.as_mut_ptr().cast(), 31, device) }.result().ok()?;
    Some(CStr::from_bytes_until_nul(&text).ok()?.to_string_lossy().into())
}

fn host_numa_id(device: sys::CUdevice) -> Option<u32> {
    // A failing call leaves this in place, and a host without NUMA gives the same.
    let (attribute, mut node) = (sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_HOST_NUMA_ID, -1);
    unsafe { (cu().cuDeviceGetAttribute)(&mut node, attribute, device) };
    node.try_into().ok()
}

fn require_primary(stream: RawStream) -> Result<()> {
    require(stream.context().is_none(), "vramp's kernels run only in the primary context")
}

fn cu_stream(stream: RawStream) -> sys::CUstream {
    stream.as_ptr().cast()
}

fn cu_event(event: RawEvent) -> sys::CUevent {
    std::ptr::with_exposed_provenance_mut(event as usize)
}

impl Backend for CudaDevice {
    fn properties(&self) -> Properties {
        self.properties.clone()
    }

    fn is_current(&self) -> Result<bool> {
        Ok(self.context.is(Context::current(Call::QueryDevice)?))
    }

    fn foreign_context(&self) -> Option<usize> {
        let is_other = |current: &sys::CUcontext| !current.is_null() && !self.context.is(*current);
        let (current, mut owner) =
            (Context::current(Call::QueryDevice).ok().filter(is_other)?, self.device);
        // One that has been destroyed has no device, and fails every later call.
        unsafe { (cu().cuCtxGetDevice)(&mut owner) };
        (owner == self.device).then(|| current.expose_provenance())
    }

    fn can_access_peer(&self, owner: usize) -> Result<bool> {
        let ask = |can| unsafe { (cu().cuDeviceCanAccessPeer)(can, self.device, owner as c_int) };
        Ok(self.context.fetch(Call::QueryDevice, 0, ask)? != 0)
    }

    fn memory_info(&self) -> Result<MemoryInfo> {
        let (mut free, mut total) = (0, 0);
        self.context
            .call(Call::MemoryInfo, || unsafe { (cu().cuMemGetInfo_v2)(&mut free, &mut total) })?;
        Ok(MemoryInfo { free, total })
    }

    fn is_idle(&self) -> Result<bool> {
        if cu().cuCtxRecordEvent.is_none() {
            return Ok(false);
        }
        let (event, start) = (self.create_event()?, Instant::now());
        let idle = unsafe { self.record_device_event(event) }.and_then(|()| {
            while !unsafe { self.event_is_done(event) }? {
                if start.elapsed() > EVENT_ROUND_TRIP {
                    return Ok(false);
                }
            }
            Ok(true)
        });
        unsafe { self.release(Handle::Event(event)) }.and(idle)
    }

    fn synchronize(&self) -> Result<()> {
        self.separate.wait()?;
        self.context.call(Call::SynchronizeDevice, || unsafe { (cu().cuCtxSynchronize)() })
    }

    unsafe fn release(&self, handle: Handle) -> Result<()> {
        if handle.release_call().is_stalling_free() {
            self.separate.wait()?;
        }
        self.context.call(handle.release_call(), || unsafe {
            match handle {
                Handle::Stream(raw) => self.briefly(|| (cu().cuStreamDestroy_v2)(cu_stream(raw))),
                Handle::Event(event) => self.briefly(|| (cu().cuEventDestroy_v2)(cu_event(event))),
                Handle::Graph(graph) => (cu().cuGraphDestroy)(cu_graph(graph)),
                Handle::GraphExec(exec) => (cu().cuGraphExecDestroy)(cu_exec(exec)),
                Handle::Pool(pool) => (cu().cuMemPoolDestroy)(cu_pool(pool)),
                Handle::Plain(ptr) | Handle::PoolMemory(ptr) => (cu().cuMemFree_v2)(ptr),
                Handle::Addresses { start, len } => (cu().cuMemAddressFree)(start, len),
                Handle::Page(page) => (cu().cuMemRelease)(page),
                Handle::Mapping { start, len } => (cu().cuMemUnmap)(start, len),
                Handle::Opened(ptr) => (cu().cuIpcCloseMemHandle)(ptr),
                Handle::Pinned(address) => (cu().cuMemFreeHost)(address as _),
                Handle::Registration(address) => (cu().cuMemHostUnregister)(address as _),
            }
        })
    }

    fn create_stream(&self) -> Result<RawStream> {
        let flags = sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
        let create = |stream| unsafe { (cu().cuStreamCreate)(stream, flags) };
        Ok(RawStream::from_ptr(self.context.fetch(Call::CreateStream, null_mut(), create)?.cast()))
    }

    unsafe fn stream_id(&self, raw: RawStream, contexts: Contexts) -> Result<Option<u64>> {
        let (owner, stream) = (unsafe { self.owner_of(raw) }?, cu_stream(raw));
        if owner != self.context {
            let may_differ = contexts == Contexts::Any;
            require(may_differ, "the stream is not of this device's primary context")?;
            self.briefly(|| unsafe { self.separate.admit(self.device, owner, stream) })?;
        }
        let get = |id| unsafe { (cu().cuStreamGetId)(stream, id) };
        // Asking for the id would break a capture.
        self.briefly(|| match unsafe { self.is_capturing(raw) }? {
            true => Ok(None),
            false => self.context_for(raw).fetch(Call::IdentifyStream, 0, get).map(Some),
        })
    }

    unsafe fn stream_tag(&self, stream: RawStream) -> Result<Option<u64>> {
        if let Some(context) = stream.context() {
            return Ok(Some(context as u64));
        }
        self.briefly(|| unsafe { stream_tags::tag_of(&self.context, cu_stream(stream)) })
    }

    unsafe fn stream_is_blocking(&self, stream: RawStream) -> Result<bool> {
        let get = |flags| unsafe { (cu().cuStreamGetFlags)(cu_stream(stream), flags) };
        let flags =
            self.briefly(|| self.context_for(stream).fetch(Call::IdentifyStream, 0, get))?;
        Ok(flags & sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32 == 0)
    }

    unsafe fn stream_is_idle(&self, stream: RawStream) -> Result<bool> {
        let query = || self.briefly(|| unsafe { (cu().cuStreamQuery)(cu_stream(stream)) });
        is_ready(Call::QueryStream, self.context_for(stream).enter(Call::QueryStream, query)?)
    }

    unsafe fn synchronize_stream(&self, stream: RawStream) -> Result<()> {
        let wait = || self.on(stream, |stream| unsafe { (cu().cuStreamSynchronize)(stream) });
        self.context_for(stream).call(Call::SynchronizeStream, wait)
    }

    unsafe fn hold_stream(&self, stream: RawStream, latch: Arc<Latch>) -> Result<()> {
        self.on(stream, |raw| unsafe { latches::hold(&self.context_for(stream), raw, latch) })
    }

    unsafe fn delay_stream(&self, stream: RawStream, time: Duration) -> Result<()> {
        require_primary(stream)?;
        self.on(stream, |stream| unsafe { self.kernels.delay(&self.context, stream, time) })
    }

    unsafe fn wait_on_stream(&self, stream: RawStream, event: RawEvent) -> Result<()> {
        let wait = || unsafe { (cu().cuStreamWaitEvent)(cu_stream(stream), cu_event(event), 0) };
        self.briefly(|| self.context_for(stream).call(Call::WaitOnStream, wait))
    }

    unsafe fn join_capture(&self, stream: RawStream, event: RawEvent) -> Result<()> {
        // The driver crashes if that meets a query of the stream, or a wait for it.
        let join = || unsafe { (cu().cuStreamWaitEvent)(cu_stream(stream), cu_event(event), 0) };
        let is_same = |other: RawStream| other == stream && !other.is_per_thread();
        self.context_for(stream)
            .call(Call::WaitOnStream, || self.in_progress.exclusively(is_same, join))
    }

    fn create_event(&self) -> Result<RawEvent> {
        let flags = sys::CUevent_flags::CU_EVENT_DISABLE_TIMING as u32;
        let create = |event| unsafe { (cu().cuEventCreate)(event, flags) };
        Ok(self.context.fetch(Call::CreateEvent, null_mut(), create)?.expose_provenance() as u64)
    }

    unsafe fn record_event(&self, event: RawEvent, stream: RawStream) -> Result<()> {
        let record_on = |stream| unsafe { (cu().cuEventRecord)(cu_event(event), stream) };
        let owner =
            self.separate.has_any().then(|| unsafe { self.owner_of(stream) }).transpose()?;
        let Some(owner) = owner.filter(|&it| self.separate.contains(it)) else {
            let record = || record_on(cu_stream(stream));
            return self.briefly(|| self.context_for(stream).call(Call::RecordEvent, record));
        };
        if unsafe { self.is_capturing(stream) }? {
            let message = "a capture in a separate context takes none of the primary one's events";
            return Err(Error::in_call(Call::RecordEvent, ErrorKind::NotSupported, message));
        }
        let record_own = |own| unsafe { (cu().cuEventRecord)(own, cu_stream(stream)) };
        self.briefly(|| relay((owner, self.context), record_own, record_on))
    }

    unsafe fn record_device_event(&self, event: RawEvent) -> Result<()> {
        let record = cu().cuCtxRecordEvent.ok_or_else(|| {
            Error::in_call(Call::RecordEvent, ErrorKind::NotSupported, "it needs CUDA 12.5")
        })?;
        for other in self.separate.live() {
            let record_own = |own| unsafe { record(other.as_raw(), own) };
            relay((other, self.context), record_own, |_| sys::CUresult::CUDA_SUCCESS)?;
        }
        let record = || unsafe { record(self.context.as_raw(), cu_event(event)) };
        self.context.call(Call::RecordEvent, record)
    }

    unsafe fn event_is_done(&self, event: RawEvent) -> Result<bool> {
        let query = || self.briefly(|| unsafe { (cu().cuEventQuery)(cu_event(event)) });
        is_ready(Call::QueryEvent, self.context.enter(Call::QueryEvent, query)?)
    }

    unsafe fn wait_for_event(&self, event: RawEvent, timeout: Duration) -> Result<bool> {
        poll_for(timeout, || unsafe { self.event_is_done(event) })
    }

    fn exchange_capture_mode(&self, mode: CaptureMode) -> CaptureMode {
        graphs::exchange_mode(mode)
    }

    unsafe fn capture_status(&self, stream: RawStream) -> Result<CaptureStatus> {
        // The usual answer needs no lock.
        if !unsafe { self.is_capturing(stream) }? {
            return Ok(CaptureStatus::Absent);
        }
        Ok(self
            .briefly(|| unsafe { graphs::status(&self.context_for(stream), cu_stream(stream)) })?
            .0)
    }

    unsafe fn capture_frontier(&self, stream: RawStream) -> Result<Option<(u64, Vec<RawNode>)>> {
        self.briefly(|| unsafe { graphs::frontier(&self.context_for(stream), cu_stream(stream)) })
    }

    unsafe fn clear_capture_frontier(&self, stream: RawStream) -> Result<()> {
        let update = cu().cuStreamUpdateCaptureDependencies;
        let set = sys::CUstreamUpdateCaptureDependencies_flags::CU_STREAM_SET_CAPTURE_DEPENDENCIES;
        let clear = || unsafe { update(cu_stream(stream), null_mut(), 0, set as u32) };
        self.briefly(|| self.context_for(stream).call(Call::UpdateCapture, clear))
    }

    unsafe fn node_dependencies(&self, node: RawNode) -> Result<Vec<RawNode>> {
        self.briefly(|| unsafe { graphs::dependencies(&self.context, node) })
    }

    unsafe fn is_capturing(&self, stream: RawStream) -> Result<bool> {
        unsafe { graphs::is_capturing(&self.context_for(stream), cu_stream(stream)) }
    }

    unsafe fn begin_capture(&self, stream: RawStream, mode: CaptureMode) -> Result<()> {
        let begin = || unsafe { (cu().cuStreamBeginCapture_v2)(cu_stream(stream), cu_mode(mode)) };
        self.in_progress
            .exclusively(|_| false, || self.context_for(stream).call(Call::BeginCapture, begin))
    }

    unsafe fn end_capture(&self, stream: RawStream) -> Result<RawGraph> {
        let is_captured = |other: RawStream| {
            !other.is_per_thread() && unsafe { self.is_capturing(other) } == Ok(true)
        };
        let end = |graph| unsafe { (cu().cuStreamEndCapture)(cu_stream(stream), graph) };
        let end = |graph| self.in_progress.exclusively(is_captured, || end(graph));
        Ok(self.context_for(stream).fetch(Call::EndCapture, null_mut(), end)?.expose_provenance()
            as RawGraph)
    }

    unsafe fn give_to_capture(
        &self,
        stream: RawStream,
        capture: u64,
        kept: ManuallyDrop<UserObject>,
    ) -> Result<()> {
        self.briefly(|| unsafe {
            graphs::give(&self.context_for(stream), cu_stream(stream), capture, kept)
        })
    }

    unsafe fn instantiate(&self, graph: RawGraph) -> Result<RawExec> {
        unsafe { graphs::instantiate(&self.context, graph) }
    }

    unsafe fn launch(&self, exec: RawExec, stream: RawStream) -> Result<()> {
        let launch = || unsafe { (cu().cuGraphLaunch)(cu_exec(exec), cu_stream(stream)) };
        self.context_for(stream).call(Call::Launch, launch)
    }

    unsafe fn launch_beside_capture(&self, exec: RawExec, stream: RawStream) -> Result<()> {
        // It may have joined one since the caller asked, and the launch would break that.
        self.on(stream, |_| match unsafe { self.is_capturing(stream) }? {
            true => Err(Error::capturing()),
            false => unsafe { self.launch(exec, stream) },
        })
    }

    fn alloc(&self, len: usize) -> Result<DevicePtr> {
        self.context.fetch(Call::Alloc, 0, |ptr| unsafe { (cu().cuMemAlloc_v2)(ptr, len) })
    }

    fn reserve_addresses(&self, len: usize, wish: DevicePtr) -> Result<DevicePtr> {
        let reserve = |start| unsafe { (cu().cuMemAddressReserve)(start, len, 0, wish, 0) };
        self.context.fetch(Call::ReserveAddresses, 0, reserve)
    }

    fn create_page(&self, len: usize, is_exportable: bool, with: PageFeatures) -> Result<RawPage> {
        pages::create((&self.context, self.device), len, is_exportable, with)
    }

    fn create_host_page(&self, len: usize) -> Result<RawPage> {
        // A host without NUMA has the one node 0.
        pages::create_on_host(&self.context, self.properties.host_numa_id.unwrap_or(0), len)
    }

    fn available_host_memory(&self, held: u64) -> Option<u64> {
        crate::host_memory::available(held)
    }

    unsafe fn map(&self, start: DevicePtr, len: usize, page: RawPage) -> Result<()> {
        self.context.call(Call::Map, || unsafe { (cu().cuMemMap)(start, len, 0, page, 0) })
    }

    unsafe fn set_access(&self, start: DevicePtr, len: usize, accessor: usize) -> Result<()> {
        let access = sys::CUmemAccessDesc {
            location: location(accessor as c_int),
            flags: sys::CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE,
        };
        self.context
            .call(Call::SetAccess, || unsafe { (cu().cuMemSetAccess)(start, len, &access, 1) })
    }

    unsafe fn export_page(&self, page: RawPage) -> Result<OwnedFd> {
        unsafe { sharing::export_page(&self.context, page) }
    }

    fn import_page(&self, descriptor: BorrowedFd<'_>) -> Result<RawPage> {
        sharing::import_page(&self.context, descriptor)
    }

    fn legacy_handle(&self, ptr: DevicePtr) -> Result<LegacyHandle> {
        sharing::legacy_handle(&self.context, ptr)
    }

    fn open_legacy(&self, handle: LegacyHandle) -> Result<DevicePtr> {
        sharing::open_legacy(&self.context, handle)
    }

    unsafe fn opened_size(&self, ptr: DevicePtr) -> Result<usize> {
        sharing::opened_size(&self.context, ptr)
    }

    fn alloc_pinned(&self, len: usize, caching: HostCaching) -> Result<usize> {
        let flags = match caching {
            HostCaching::Cached => sys::CU_MEMHOSTALLOC_PORTABLE,
            HostCaching::WriteCombined => {
                sys::CU_MEMHOSTALLOC_PORTABLE | sys::CU_MEMHOSTALLOC_WRITECOMBINED
            }
        };
        let alloc = |ptr| unsafe { (cu().cuMemHostAlloc)(ptr, len, flags) };
        Ok(self.context.fetch(Call::AllocPinned, null_mut(), alloc)?.expose_provenance())
    }

    unsafe fn register_host(&self, address: usize, len: usize) -> Result<()> {
        self.context.call(Call::Register, || unsafe {
            (cu().cuMemHostRegister_v2)(address as _, len, sys::CU_MEMHOSTREGISTER_PORTABLE)
        })
    }

    fn create_pool(&self, sharing: PoolSharing, max_size: Option<usize>) -> Result<RawPool> {
        pool::create(&self.context, location(self.device), sharing, max_size)
    }

    unsafe fn alloc_from_pool(
        &self,
        pool: RawPool,
        stream: RawStream,
        len: usize,
    ) -> Result<DevicePtr> {
        self.context_for(stream).fetch(Call::AllocFromPool, 0, |ptr| unsafe {
            self.on(stream, |stream| {
                (cu().cuMemAllocFromPoolAsync)(ptr, len, cu_pool(pool), stream)
            })
        })
    }

    unsafe fn free_to_pool(&self, ptr: DevicePtr, stream: RawStream) -> Result<()> {
        let free = || self.on(stream, |stream| unsafe { (cu().cuMemFreeAsync)(ptr, stream) });
        self.context_for(stream).call(Call::FreeToPool, free)
    }

    unsafe fn pool_reserved(&self, pool: RawPool) -> Result<(usize, usize)> {
        unsafe { pool::reserved(&self.context, pool) }
    }

    unsafe fn reset_pool_peak(&self, pool: RawPool) -> Result<()> {
        unsafe { pool::reset_peak(&self.context, pool) }
    }

    unsafe fn trim_pool(&self, pool: RawPool) -> Result<()> {
        self.context.call(Call::TrimPool, || unsafe { (cu().cuMemPoolTrimTo)(cu_pool(pool), 0) })
    }

    unsafe fn transfer(&self, stream: RawStream, transfer: Transfer) -> Result<()> {
        if matches!(transfer, Transfer::CountUnequal { .. }) {
            require_primary(stream)?;
        }
        let (context, kernels) = (&self.context_for(stream), &self.kernels);
        self.on(stream, |stream| unsafe { transfers::queue(context, kernels, stream, transfer) })
    }
}
