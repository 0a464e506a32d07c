//! One simulated device behind the backend trait.

use std::mem::ManuallyDrop;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use super::captures::THREAD_MODE;
use super::machine::Machine;
use super::memory::{GRANULARITY, Outcome};
use super::operation::Operation;
use super::order::Access::{Read, Write};
use super::pools::Pool;
use super::queues::{Mark, Work};
use crate::backend::{
    Backend, CaptureStatus, Contexts, Handle, Latch, Properties, RawEvent, RawExec, RawGraph,
    RawNode, RawPage, RawPool, Transfer, UserObject, poll_for,
};
use crate::lock::{Mutex, rank};
use crate::{
    Call, CaptureMode, DevicePtr, ErrorKind, HostCaching, LegacyHandle, MemoryInfo, PageFeatures,
    PoolSharing, RawStream, Result,
};

pub(super) struct SimDevice {
    machine: Arc<Mutex<rank::Simulator, Machine>>,
    ordinal: usize,
}

impl SimDevice {
    pub fn open(machine: &Arc<Mutex<rank::Simulator, Machine>>, ordinal: usize) -> Result<Self> {
        machine.lock().call(Call::OpenDevice, |_| Ok(Self { machine: machine.clone(), ordinal }))
    }

    fn call<T>(&self, call: Call, body: impl FnOnce(&mut Machine) -> Outcome<T>) -> Result<T> {
        self.machine.lock().call(call, body)
    }

    /// Finishes the work before `mark`. Behind a gate it waits, with the machine unlocked.
    fn wait_for(&self, mark: &Mark, timeout: Duration) -> Result<bool> {
        poll_for(timeout, || {
            let queues = &mut self.machine.lock().queues;
            Ok(queues.force(mark))
        })
    }

    fn wait_for_device(&self, call: Call) -> Result<()> {
        // Unlike a synchronisation, a free is allowed beside a capture.
        let end = self.call(call, |machine| match call {
            Call::SynchronizeDevice => machine.end_of_device(self.ordinal),
            _ => Ok(machine.queues.end_of_device(self.ordinal)),
        })?;
        self.wait_for(&end, Duration::MAX)?;
        self.machine.lock().queues.forget_finished();
        Ok(())
    }

    /// Queues the operation, or records it if the stream is being captured.
    fn submit(&self, call: Call, raw: RawStream, operation: Operation) -> Result<()> {
        self.call(call, |machine| {
            let stream = machine.stream(self.ordinal, raw)?;
            if let Operation::Upload { src: host, .. } | Operation::Download { dst: host, .. } =
                &operation
            {
                machine.pins.check_span(host)?;
            }
            match machine.captures.record(stream, &operation)? {
                true => Ok(()),
                false => machine.perform((self.ordinal, stream), &operation),
            }
        })
    }

    /// Queues the work that `describe` makes, given the device and the stream's id. No graph can
    /// record it.
    fn queue(
        &self,
        call: Call,
        raw: RawStream,
        describe: impl FnOnce(&mut Machine, (usize, u64)) -> Outcome<Work>,
    ) -> Result<()> {
        self.call(call, |machine| {
            let stream = machine.uncaptured(self.ordinal, raw)?;
            let work = describe(machine, (self.ordinal, stream))?;
            machine.queues.push(stream, work);
            Ok(())
        })
    }
}

fn is_blocking(stream: RawStream) -> bool {
    stream.is_per_thread()
}

impl Backend for SimDevice {
    fn properties(&self) -> Properties {
        let config = &self.machine.lock().config;
        let (pci_bus_id, host_numa_id) = config.places.get(&self.ordinal).cloned().unzip();
        Properties {
            name: "Simulated GPU".into(),
            uuid: (u128::from_be_bytes(*b"simulated GPU\0\0\0") + self.ordinal as u128)
                .to_be_bytes(),
            total_memory: config.capacity,
            page_granularity: config.virtual_memory.then_some(GRANULARITY as usize),
            page_features: config.advertised_features,
            pci_bus_id,
            host_numa_id: host_numa_id.flatten(),
            has_device_events: config.device_events,
        }
    }

    fn is_current(&self) -> Result<bool> {
        Ok(false)
    }

    fn foreign_context(&self) -> Option<usize> {
        let found = self.machine.lock().foreign_contexts.get(&std::thread::current().id()).copied();
        found.filter(|&(ordinal, _)| ordinal == self.ordinal).map(|(_, context)| context)
    }

    fn can_access_peer(&self, owner: usize) -> Result<bool> {
        self.call(Call::QueryDevice, |machine| {
            let group_of = |ordinal| ordinal / machine.config.peer_group;
            Ok(owner != self.ordinal && group_of(owner) == group_of(self.ordinal))
        })
    }

    fn memory_info(&self) -> Result<MemoryInfo> {
        self.call(Call::MemoryInfo, |machine| {
            let free = machine.memory.free_bytes(self.ordinal);
            Ok(MemoryInfo { free, total: machine.config.capacity })
        })
    }

    fn is_idle(&self) -> Result<bool> {
        self.call(Call::QueryDevice, |machine| {
            if !machine.config.device_events {
                return Ok(false);
            }
            let end = machine.end_of_device(self.ordinal)?;
            Ok(machine.queues.observe(&end))
        })
    }

    fn synchronize(&self) -> Result<()> {
        self.wait_for_device(Call::SynchronizeDevice)
    }

    unsafe fn release(&self, handle: Handle) -> Result<()> {
        let call = handle.release_call();
        if call.is_stalling_free() {
            self.wait_for_device(call)?;
            return self.machine.lock().resume(call, |machine| machine.release(handle));
        }
        self.call(call, |machine| machine.release(handle))
    }

    fn create_stream(&self) -> Result<RawStream> {
        let handle = self
            .call(Call::CreateStream, |machine| Ok(machine.queues.create_stream(self.ordinal)))?;
        Ok(RawStream::from_ptr(std::ptr::without_provenance_mut(handle as usize)))
    }

    unsafe fn stream_id(&self, stream: RawStream, _: Contexts) -> Result<Option<u64>> {
        self.call(Call::IdentifyStream, |machine| {
            let stream = machine.stream(self.ordinal, stream)?;
            Ok((machine.captures.status(stream) == CaptureStatus::Absent).then_some(stream))
        })
    }

    unsafe fn stream_tag(&self, stream: RawStream) -> Result<Option<u64>> {
        self.call(Call::IdentifyStream, |machine| machine.stream(self.ordinal, stream).map(Some))
    }

    unsafe fn stream_is_blocking(&self, stream: RawStream) -> Result<bool> {
        self.call(Call::IdentifyStream, |machine| {
            machine.uncaptured(self.ordinal, stream).map(|_| is_blocking(stream))
        })
    }

    unsafe fn stream_is_idle(&self, stream: RawStream) -> Result<bool> {
        self.call(Call::QueryStream, |machine| {
            let end = machine.end_of(self.ordinal, stream)?;
            Ok(machine.queues.observe(&end))
        })
    }

    unsafe fn synchronize_stream(&self, stream: RawStream) -> Result<()> {
        let end =
            self.call(Call::SynchronizeStream, |machine| machine.end_of(self.ordinal, stream))?;
        self.wait_for(&end, Duration::MAX).map(drop)
    }

    unsafe fn hold_stream(&self, stream: RawStream, latch: Arc<Latch>) -> Result<()> {
        self.submit(Call::HoldStream, stream, Operation::Hold(latch))
    }

    unsafe fn delay_stream(&self, stream: RawStream, _time: Duration) -> Result<()> {
        self.submit(Call::HoldStream, stream, Operation::Delay)
    }

    unsafe fn wait_on_stream(&self, raw: RawStream, event: RawEvent) -> Result<()> {
        self.call(Call::WaitOnStream, |machine| {
            let (stream, mark) =
                (machine.stream(self.ordinal, raw)?, machine.recorded(event)?.clone());
            let by = (self.ordinal, stream);
            if !machine.captures.wait(by, is_blocking(raw), event, mark.is_some())? {
                machine.queues.push_wait(stream, &mark.unwrap_or_default());
            }
            Ok(())
        })
    }

    fn create_event(&self) -> Result<RawEvent> {
        self.call(Call::CreateEvent, |machine| Ok(machine.queues.create_event()))
    }

    unsafe fn record_event(&self, event: RawEvent, stream: RawStream) -> Result<()> {
        self.call(Call::RecordEvent, |machine| {
            let stream = machine.stream(self.ordinal, stream)?;
            let is_captured = machine.captures.record_event(event, stream)?;
            *machine.recorded(event)? = (!is_captured).then(|| machine.queues.end_of(stream));
            Ok(())
        })
    }

    unsafe fn record_device_event(&self, event: RawEvent) -> Result<()> {
        self.call(Call::RecordEvent, |machine| {
            if !machine.config.device_events {
                return Err(ErrorKind::NotSupported);
            }
            *machine.recorded(event)? = Some(machine.end_of_device(self.ordinal)?);
            machine.captures.forget_event(event);
            Ok(())
        })
    }

    unsafe fn event_is_done(&self, event: RawEvent) -> Result<bool> {
        self.call(Call::QueryEvent, |machine| {
            let mark = machine.event(event)?;
            Ok(machine.queues.observe(&mark))
        })
    }

    unsafe fn wait_for_event(&self, event: RawEvent, timeout: Duration) -> Result<bool> {
        let mark = self.call(Call::SynchronizeEvent, |machine| machine.event(event))?;
        self.wait_for(&mark, timeout)
    }

    fn exchange_capture_mode(&self, mode: CaptureMode) -> CaptureMode {
        THREAD_MODE.replace(mode)
    }

    unsafe fn capture_status(&self, stream: RawStream) -> Result<CaptureStatus> {
        self.call(Call::QueryCapture, |machine| {
            machine.stream(self.ordinal, stream).map(|stream| machine.captures.status(stream))
        })
    }

    unsafe fn capture_frontier(&self, stream: RawStream) -> Result<Option<(u64, Vec<RawNode>)>> {
        self.call(Call::QueryCapture, |machine| {
            machine.stream(self.ordinal, stream).map(|stream| machine.captures.frontier(stream))
        })
    }

    unsafe fn clear_capture_frontier(&self, stream: RawStream) -> Result<()> {
        self.call(Call::UpdateCapture, |machine| {
            let stream = machine.stream(self.ordinal, stream)?;
            machine.captures.clear_frontier(stream)
        })
    }

    unsafe fn node_dependencies(&self, node: RawNode) -> Result<Vec<RawNode>> {
        self.call(Call::ReadGraph, |machine| machine.captures.dependencies(node))
    }

    unsafe fn begin_capture(&self, raw: RawStream, mode: CaptureMode) -> Result<()> {
        self.call(Call::BeginCapture, |machine| {
            let by = (self.ordinal, machine.stream(self.ordinal, raw)?);
            machine.captures.begin(by, is_blocking(raw), mode)
        })
    }

    unsafe fn end_capture(&self, stream: RawStream) -> Result<RawGraph> {
        self.call(Call::EndCapture, |machine| {
            let stream = machine.stream(self.ordinal, stream)?;
            Ok(machine.graphs.graphs.insert(Arc::new(machine.captures.end(stream)?)))
        })
    }

    unsafe fn give_to_capture(
        &self,
        _stream: RawStream,
        capture: u64,
        kept: ManuallyDrop<UserObject>,
    ) -> Result<()> {
        self.call(Call::RetainInGraph, |machine| {
            machine.captures.kept_by(capture)?.push(Arc::new(ManuallyDrop::into_inner(kept)));
            Ok(())
        })
    }

    unsafe fn instantiate(&self, graph: RawGraph) -> Result<RawExec> {
        self.call(Call::Instantiate, |machine| machine.instantiate(self.ordinal, graph))
    }

    unsafe fn launch(&self, exec: RawExec, stream: RawStream) -> Result<()> {
        self.call(Call::Launch, |machine| {
            let stream = machine.stream(self.ordinal, stream)?;
            machine.launch((self.ordinal, stream), exec)
        })
    }

    fn alloc(&self, len: usize) -> Result<DevicePtr> {
        self.call(Call::Alloc, |machine| machine.memory.alloc(self.ordinal, len as u64))
    }

    fn reserve_addresses(&self, len: usize, wish: DevicePtr) -> Result<DevicePtr> {
        self.call(Call::ReserveAddresses, |machine| machine.memory.reserve(len as u64, wish))
    }

    fn create_page(&self, len: usize, is_exportable: bool, with: PageFeatures) -> Result<RawPage> {
        self.call(Call::CreatePage, |machine| {
            if with.fabric && !machine.config.working_features.fabric {
                return Err(ErrorKind::NotSupported);
            }
            let page = machine.memory.create_page(self.ordinal, len as u64, with)?;
            machine.sharing.exportable.extend(is_exportable.then_some(page));
            Ok(page)
        })
    }

    fn create_host_page(&self, len: usize) -> Result<RawPage> {
        self.call(Call::CreatePage, |machine| match machine.config.host_pages {
            Some(capacity) => machine.memory.create_host_page(len as u64, capacity as u64),
            None => Err(ErrorKind::NotSupported),
        })
    }

    fn available_host_memory(&self, _held: u64) -> Option<u64> {
        let machine = self.machine.lock();
        Some(machine.config.host_pages? as u64 - machine.memory.host_page_bytes)
    }

    unsafe fn map(&self, start: DevicePtr, len: usize, page: RawPage) -> Result<()> {
        self.call(Call::Map, |machine| machine.memory.map(start, len as u64, page))
    }

    unsafe fn set_access(&self, start: DevicePtr, len: usize, accessor: usize) -> Result<()> {
        self.call(Call::SetAccess, |machine| {
            let range = start..start + len as u64;
            let has_rdma = machine.memory.features_within(range.clone()).any(|it| it.rdma);
            if has_rdma && !machine.config.working_features.rdma {
                return Err(ErrorKind::Other);
            }
            machine.memory.set_access(accessor, range)
        })
    }

    unsafe fn export_page(&self, page: RawPage) -> Result<OwnedFd> {
        self.call(Call::ExportPage, |machine| machine.export_page(page))
    }

    fn import_page(&self, descriptor: BorrowedFd<'_>) -> Result<RawPage> {
        self.call(Call::ImportPage, |machine| machine.import_page(descriptor))
    }

    fn legacy_handle(&self, ptr: DevicePtr) -> Result<LegacyHandle> {
        self.call(Call::ExportLegacy, |machine| machine.legacy_handle(ptr))
    }

    fn open_legacy(&self, handle: LegacyHandle) -> Result<DevicePtr> {
        self.call(Call::OpenLegacy, |machine| machine.open_legacy(self.ordinal, handle))
    }

    unsafe fn opened_size(&self, ptr: DevicePtr) -> Result<usize> {
        self.call(Call::OpenLegacy, |machine| {
            let physical = machine.memory.physical_of_plain(ptr);
            machine.alive(physical).map(|physical| machine.memory.len_of(physical) as usize)
        })
    }

    fn alloc_pinned(&self, len: usize, _caching: HostCaching) -> Result<usize> {
        self.call(Call::AllocPinned, |machine| machine.alloc_pinned(len))
    }

    unsafe fn register_host(&self, address: usize, len: usize) -> Result<()> {
        self.call(Call::Register, |machine| machine.register(address..address + len))
    }

    fn create_pool(&self, _: PoolSharing, max_size: Option<usize>) -> Result<RawPool> {
        let pool = Pool { max_size: max_size.unwrap_or(usize::MAX), reserved: 0, peak: 0 };
        self.call(Call::CreatePool, |machine| Ok(machine.pools.pools.insert(pool)))
    }

    unsafe fn alloc_from_pool(
        &self,
        pool: RawPool,
        stream: RawStream,
        len: usize,
    ) -> Result<DevicePtr> {
        self.call(Call::AllocFromPool, |machine| {
            machine.uncaptured(self.ordinal, stream)?;
            machine.pools.alloc(&mut machine.memory, self.ordinal, pool, len)
        })
    }

    unsafe fn free_to_pool(&self, ptr: DevicePtr, stream: RawStream) -> Result<()> {
        self.queue(Call::FreeToPool, stream, |machine, by| machine.free_to_pool(by, ptr))
    }

    unsafe fn pool_reserved(&self, pool: RawPool) -> Result<(usize, usize)> {
        self.call(Call::QueryPool, |machine| {
            machine.pools.get(pool).map(|pool| (pool.reserved, pool.peak))
        })
    }

    unsafe fn reset_pool_peak(&self, pool: RawPool) -> Result<()> {
        self.call(Call::QueryPool, |machine| {
            machine.pools.get(pool).map(|pool| pool.peak = pool.reserved)
        })
    }

    unsafe fn trim_pool(&self, pool: RawPool) -> Result<()> {
        self.call(Call::TrimPool, |machine| machine.pools.get(pool).map(drop))
    }

    unsafe fn transfer(&self, stream: RawStream, transfer: Transfer) -> Result<()> {
        let fill =
            |dst, len, word| self.submit(Call::Fill, stream, Operation::Fill { dst, len, word });
        let drain = || {
            let end =
                self.machine.lock().resume(Call::Copy, |it| it.end_of(self.ordinal, stream))?;
            self.wait_for(&end, Duration::MAX).map(drop)
        };
        match transfer {
            Transfer::FillBytes { dst, len, value } => {
                fill(dst, len, u32::from_le_bytes([value; 4]))
            }
            Transfer::FillWords { dst, words, value } => fill(dst, words * 4, value),
            Transfer::Copy { dst, src, len } => {
                self.submit(Call::Copy, stream, Operation::Copy { dst, src, len })
            }
            Transfer::Upload { dst, src, len } => {
                // SAFETY: the safe layer has borrowed these bytes for the call.
                let src = unsafe { std::slice::from_raw_parts(src, len) };
                self.queue(Call::Copy, stream, |machine, by| {
                    let dst = machine.access(by, dst, src.len(), Write)?;
                    Ok(Work::Write { dst, bytes: src.into() })
                })?;
                drain()
            }
            Transfer::Download { dst, src, len } => {
                let bytes = Arc::new(Mutex::new(Vec::new()));
                self.queue(Call::Copy, stream, |machine, by| {
                    let src = machine.access(by, src, len, Read)?;
                    Ok(Work::Read { src, bytes: Arc::clone(&bytes) })
                })?;
                drain()?;
                // SAFETY: the safe layer has borrowed `dst` for the call, and `len` bytes were read.
                unsafe { dst.copy_from_nonoverlapping(bytes.lock().as_ptr(), len) };
                Ok(())
            }
            Transfer::UploadPinned { dst, src, len } => {
                let src = src.expose_provenance();
                self.submit(Call::Copy, stream, Operation::Upload { dst, src: src..src + len })
            }
            Transfer::DownloadPinned { dst, src, len } => {
                let dst = dst.expose_provenance();
                self.submit(Call::Copy, stream, Operation::Download { dst: dst..dst + len, src })
            }
            Transfer::StandIn(kernel) => {
                self.submit(Call::Launch, stream, Operation::StandIn(kernel))
            }
            Transfer::CountUnequal { src, words, value, counter } => {
                let count = Operation::CountUnequal { src, len: words * 4, word: value, counter };
                self.submit(Call::Compare, stream, count)
            }
        }
    }
}
