//! Stream-ordered allocation, its streams, and the driver's pools.

use std::cell::Cell;
use std::ffi::c_int;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use gpu_sys::RawStream;

use crate::blocks::{BLOCKS, Block, Memory};
use crate::device::{DeviceState, aligned};
use crate::driver::{self, Handle, LEGACY_STREAM, PER_THREAD_STREAM, SUCCESS, Status, fetch, real};
use crate::pools::Pool;
use crate::process::{self, Process, ServedStream, StreamKeeper, StreamKey};
use crate::{contexts, memory, notices};

/// Numbers a thread that has used its default stream, and forgets that stream when the thread ends.
struct Thread(Cell<usize>);

thread_local!(static THREAD: Thread = const { Thread(Cell::new(0)) });

/// `CUmemPoolProps`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct PoolProperties {
    allocation_type: c_int,
    handle_types: c_int,
    location: Location,
    /// The security attributes, the largest size and the usage, and room for later fields.
    rest: [u64; 9],
}

#[derive(Clone, Copy, PartialEq)]
#[repr(C)]
pub struct Location {
    kind: c_int,
    id: c_int,
}

/// `CUmemAccessDesc`.
#[repr(C)]
pub struct Access {
    location: Location,
    flags: c_int,
}

const ON_DEVICE: c_int = 1;

/// With no `pool`, it is the current one of the stream's device.
#[inline(always)]
pub fn alloc(len: usize, pool: Option<Handle>, stream: Handle) -> Option<Result<u64, Status>> {
    with_stream(stream, |process, stream| {
        let stream = stream.filter(|_| len > 0 && process.open_captures == 0)?;
        let pool = match pool {
            Some(handle) => process.pools.get(&handle).filter(|it| it.ordinal == stream.ordinal),
            None => process.device(stream.ordinal)?.current_pool.as_ref(),
        };
        let pool = pool.filter(|pool| pool.is_served.load(Relaxed))?;
        Some(memory::answer(stream.instance.alloc(aligned(len)))?.map(|buffer| {
            pool.used.add(len as u64);
            let (ptr, buffer) = (buffer.ptr(), Some(buffer));
            Block::insert(ptr, len, stream.ordinal, Memory::Ordered { buffer, pool: pool.clone() })
        }))
    })
}

#[inline(always)]
pub fn free(ptr: u64, handle: Handle) -> Option<Status> {
    with_stream(handle, |process, stream| {
        let Some(block) = BLOCKS.remove(ptr) else { return memory::unknown(process, ptr) };
        // A graph can free only its own allocations. The driver says so of any other pointer.
        if block.is_pinned() || process.open_captures > 0 && contexts::is_captured(handle) {
            block.put_back();
            // SAFETY: an address that is no allocation frees nothing.
            return Some(unsafe { real!(cuMemFreeAsync(driver::NOWHERE, handle)) });
        }
        let stream = stream.filter(|stream| stream.ordinal == block.ordinal);
        let is_exported = matches!(block.memory, Memory::Plain { is_exported: true, .. });
        // No cache can follow a stream of another device or context, or keep what another process has open.
        if stream.is_none() || is_exported {
            block.put_back();
            // SAFETY: the driver checks the handle.
            return match driver::relaxed(|| unsafe { real!(cuStreamSynchronize(handle)) }) {
                SUCCESS => driver::relaxed(|| memory::free_in(process, ptr)),
                failure => Some(failure),
            };
        }
        memory::uncount(process, &block);
        let (buffer, instance) = match block.memory {
            Memory::Ordered { buffer, .. } => (buffer, &stream?.instance),
            Memory::Plain { buffer, .. } => {
                process.device(block.ordinal)?.has_freed_plain_early.store(true, Relaxed);
                (Some(buffer), &stream?.instance)
            }
            Memory::Pinned { .. } => unreachable!("it was put back"),
        };
        if let Some(buffer) = buffer.filter(|it| it.stream().id() != instance.stream().id()) {
            // SAFETY: the caller of `cuMemFreeAsync` promises that. It fails only for another device's stream.
            let _ = unsafe { buffer.free_behind(instance) };
        }
        Some(SUCCESS)
    })
}

/// `cuStreamDestroy`.
pub fn destroy_stream(handle: Handle) -> Option<Status> {
    let key = StreamKey::Created(handle);
    process::read_if_used()?.streams.contains_key(&key).then_some(())?;
    let mut process = process::write()?;
    process.streams.remove(&key)??.keeper.is_destroyed.store(true, Relaxed);
    Some(SUCCESS)
}

/// Follows `cuMemPoolCreate`. A pool with any special property stays the driver's.
pub fn add_pool(handle: Handle, properties: PoolProperties) {
    const PINNED: c_int = 1;
    let PoolProperties { allocation_type, handle_types, location, rest } = properties;
    if (allocation_type, handle_types, location.kind, rest) == (PINNED, 0, ON_DEVICE, [0; 9])
        && let Some(mut process) = process::write()
    {
        contexts::add_pool(&mut process, handle, location.id);
    }
}

/// `cuMemPoolDestroy`. Its live blocks stay valid, and its device goes back to the default pool.
pub fn destroy_pool(handle: Handle, real: impl FnOnce() -> Status) -> Status {
    change_pools(real, |process| drop(process.pools.remove(&handle)))
}

/// Makes a call that may give a device another current pool.
pub fn change_pools(real: impl FnOnce() -> Status, change: impl FnOnce(&mut Process)) -> Status {
    let Some(mut guard) = contexts::is_active(0).and_then(|_| process::write()) else {
        return real();
    };
    let (status, process) = (real(), &mut *guard);
    if status == SUCCESS {
        change(process);
        for device in &mut process.devices {
            // SAFETY: it writes a pool's handle.
            let current =
                fetch::<Handle>(|out| unsafe { real!(cuDeviceGetMemPool(out, device.ordinal)) });
            device.current_pool = current.and_then(|handle| process.pools.get(&handle).cloned());
        }
    }
    status
}

/// Follows `cuMemPoolSetAccess`. The pool's later blocks are the driver's, and its present ones are opened too.
pub fn share_pool(handle: Handle, accesses: &[Access]) -> Option<()> {
    let mut process = process::write()?;
    // SAFETY: both write one value.
    let (count, default_of) = unsafe {
        let default_of =
            |it: c_int| fetch::<Handle>(|out| real!(cuDeviceGetDefaultMemPool(out, it)));
        (fetch::<c_int>(|out| real!(cuDeviceGetCount(out)))?, default_of)
    };
    // A default pool is otherwise first seen when its device is opened.
    if let Some(ordinal) = (0..count).find(|&ordinal| default_of(ordinal) == Some(handle)) {
        contexts::add_pool(&mut process, handle, ordinal);
    }
    let pool = process.pools.get(&handle)?;
    let is_peer = |it: &&Access| {
        it.flags != 0 && it.location != Location { kind: ON_DEVICE, id: pool.ordinal }
    };
    for Access { location, .. } in accesses.iter().filter(is_peer) {
        pool.is_served.store(false, Relaxed);
        if let Some(owner) = process.device(pool.ordinal).filter(|_| pool.used.now() > 0) {
            allow_peer(owner, location.id);
        }
    }
    Some(())
}

fn allow_peer(owner: &DeviceState, ordinal: c_int) {
    let Ok(peer) = owner.driver.device(ordinal as usize) else { return };
    if let Err(error) = owner.device().allow_peer(&peer) {
        notices::say(format_args!("device {ordinal} cannot use a pool's present blocks: {error}"));
    }
}

/// Runs `body` after a call on a pool that has succeeded, if vramp keeps the figures of that pool.
pub fn after(status: Status, handle: Handle, body: impl FnOnce(&Process, &Pool)) -> Status {
    if let Some(process) = process::read_if_used().filter(|_| status == SUCCESS)
        && let Some(pool) = process.pools.get(&handle)
    {
        body(&process, pool);
    }
    status
}

/// Follows `cuMemPoolTrimTo`, which never waits. What is busy now is left to the janitor.
pub fn trim_pool(process: &Process, pool: &Pool, bytes: usize) {
    pool.keeps.fetch_min(bytes as u64, Relaxed);
    let device = process.device(pool.ordinal).filter(|_| process.open_captures == 0);
    if let Some(device) =
        device.filter(|it| it.ordered.stats().reserved_bytes > bytes && it.is_idle())
    {
        let _ = device.ordered.trim();
    }
}

/// Runs `body` with what serves the stream, if anything does.
#[inline(always)]
fn with_stream<T>(
    handle: Handle,
    body: impl FnOnce(&Process, Option<&ServedStream>) -> Option<T>,
) -> Option<T> {
    let key = match handle {
        LEGACY_STREAM => StreamKey::Legacy { context: driver::current_context()? },
        PER_THREAD_STREAM => {
            let (context, thread) = (driver::current_context()?, THREAD.try_with(Thread::number));
            // A thread that is ending has no number any more, and no stream that we serve.
            StreamKey::OfThread { context, thread: thread.unwrap_or(0) }
        }
        _ => StreamKey::Created(handle),
    };
    let process = process::read()?;
    if let Some(stream) = process.streams.get(&key) {
        return body(&process, stream.as_ref());
    }
    drop(process);
    add_stream(key, handle);
    let process = process::read()?;
    body(&process, process.streams.get(&key).and_then(Option::as_ref))
}

#[cold]
fn add_stream(key: StreamKey, handle: Handle) -> Option<()> {
    let mut process = process::write()?;
    let is_ending = matches!(key, StreamKey::OfThread { thread: 0, .. });
    if is_ending || process.streams.contains_key(&key) || contexts::is_captured(handle) {
        return None;
    }
    // SAFETY: it writes a context, and the driver checks the handle.
    let context = fetch(|out| unsafe { real!(cuStreamGetCtx(handle, out)) })?;
    contexts::open(&mut process, context);
    let serve = |device: &DeviceState| {
        let keeper = Arc::new(StreamKeeper { handle, is_destroyed: false.into() });
        let raw = RawStream::from_ptr(handle as _);
        // SAFETY: the keeper puts off its destruction, and a context's end drops all that is made of it.
        let stream = unsafe { device.device().borrow_stream_from(raw, keeper.clone()) }.ok()?;
        Some(ServedStream {
            instance: device.ordered.instance(&stream).ok()?,
            ordinal: device.ordinal,
            keeper,
        })
    };
    let stream = process.device_of(context).and_then(serve);
    // During a capture no device is opened, so the answer may yet change.
    if stream.is_some() || process.open_captures == 0 {
        process.streams.insert(key, stream);
    }
    Some(())
}

impl Thread {
    fn number(&self) -> usize {
        static NEXT: AtomicUsize = AtomicUsize::new(1);
        if self.0.get() == 0 {
            self.0.set(NEXT.fetch_add(1, Relaxed));
        }
        self.0.get()
    }
}

impl Drop for Thread {
    fn drop(&mut self) {
        let is_own = |key: &StreamKey| matches!(*key, StreamKey::OfThread { thread, .. } if thread == self.0.get());
        if let Some(mut process) = process::write() {
            process.streams.retain(|key, _| !is_own(key));
        }
    }
}
