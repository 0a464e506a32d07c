//! Using cudarc's contexts and streams.

use std::collections::HashMap;
use std::sync::{Arc, Weak};
use std::thread::ThreadId;

use cudarc::driver::{CudaContext, CudaStream, result, sys};
use gpu_sys::lock::rank;
use gpu_sys::{AnyStream, Device, Driver, ProcessMutex, RawStream};

use crate::instance::Handle;
use crate::lease::Lease;
use crate::pool::Pool;
use crate::{Config, DeviceCache, ErrorKind, Instance, Result};

/// An [`Instance`] on a stream of cudarc, whose typed buffers work in that crate's calls.
#[derive(Clone, Debug)]
pub struct CudaInstance(Instance);

/// The process's adopted streams. cudarc lends a stream without its owner, so only one that is found
/// here can be named later.
static ADOPTED: ProcessMutex<rank::Leaf, Vec<(Key, Weak<Handle>)>> = ProcessMutex::new();

/// The address of a cache's group of pools, and a stream. An instance keeps both alive, so neither
/// is a recycled one. The handle of the per-thread default stream comes with its thread.
type Key = (usize, RawStream, Option<ThreadId>);

fn key_of(pool: &Pool, stream: RawStream) -> Key {
    let thread = (stream == RawStream::PER_THREAD_DEFAULT).then(|| std::thread::current().id());
    (Arc::as_ptr(&pool.group).addr(), stream, thread)
}

/// The instance as which the cache of `pool` has adopted `stream`.
pub(super) fn find_adopted(pool: &Pool, stream: &CudaStream) -> Option<Instance> {
    let (key, adopted) = (key_of(pool, stream.into()), ADOPTED.lock());
    adopted.iter().filter(|(it, _)| *it == key).find_map(|(_, it)| it.upgrade()).map(Instance)
}

fn note_adopted(instance: &Instance) {
    let (mut adopted, handle) = (ADOPTED.lock(), Arc::downgrade(&instance.0));
    adopted.retain(|(_, known)| known.strong_count() > 0 && !known.ptr_eq(&handle));
    adopted.push((key_of(&instance.lease().pool, instance.stream().as_raw()), handle));
}

/// cudarc's name for a lease's stream. If it has none, this is the default stream of its device.
///
/// # Panics
/// On the simulator, which cudarc cannot use.
pub(super) fn cuda_stream_of(lease: &Lease) -> &Arc<CudaStream> {
    static DEFAULTS: ProcessMutex<rank::Leaf, HashMap<usize, &Arc<CudaStream>>> =
        ProcessMutex::new();
    lease.adopted.get().unwrap_or_else(|| {
        let device = lease.stream.device();
        let real = Driver::cuda().and_then(|driver| driver.device(device.ordinal()));
        assert!(
            real.as_ref() == Ok(device),
            "a buffer of the simulator cannot be used in cudarc's calls"
        );
        let new =
            || CudaContext::new(device.ordinal()).expect("the device is open").default_stream();
        DEFAULTS.lock().entry(device.ordinal()).or_insert_with(|| Box::leak(Box::new(new())))
    })
}

/// The calling thread's context, compared with a stream's.
pub(super) enum Current {
    SameOrNone,
    Primary(Device),
    /// It may be destroyed at any time, so nothing can be ordered after its work.
    Other,
}

impl Current {
    pub fn beside(context: &CudaContext) -> Self {
        if result::ctx::get_current()
            .is_ok_and(|current| current.is_none_or(|it| it == context.cu_ctx()))
        {
            return Self::SameOrNone;
        }
        let mut ordinal = -1;
        // SAFETY: `ordinal` outlives the call. After a failure it names no device.
        unsafe { sys::cuCtxGetDevice(&mut ordinal) };
        let device = Driver::cuda().and_then(|driver| driver.device(ordinal as usize)).ok();
        device.filter(|device| device.is_current() == Ok(true)).map_or(Self::Other, Self::Primary)
    }
}

pub(super) fn device_of(context: &CudaContext) -> Result<Device> {
    if !context.is_primary() {
        return Err(ErrorKind::Unsupported("only a device's primary context can be used").into());
    }
    Ok(Device::of_context(context)?)
}

impl DeviceCache {
    /// A cache on the device of a primary context, with the settings of [`Config::from_env`].
    pub fn from_context(context: &CudaContext) -> Result<Self> {
        Self::new(&device_of(context)?)
    }

    /// As [`from_context`](Self::from_context), with exactly these settings.
    pub fn from_context_with_config(context: &CudaContext, config: Config) -> Result<Self> {
        Self::with_config(&device_of(context)?, config)
    }

    /// The cache on one of cudarc's streams, which it keeps alive. The per-thread default stream is that of the
    /// calling thread.
    ///
    /// Adopt every stream that touches the cache's typed buffers, and keep the results. On any other stream the
    /// host waits for an access to finish.
    ///
    /// # Safety
    /// Some of cudarc's safe calls are unsound, and from now on they can reach the cache's memory. So:
    /// - `memcpy_dtoh` from a typed buffer must have a destination of the same length, since it fills all of that.
    /// - Memory that is not vramp's, and that a cudarc call names in a capture of the stream, must outlive the
    ///   graph's launches. `Capture::retain` of `graph-pool` sees to that.
    /// - No capture of the stream may begin or end during another thread's cudarc call on it. One that cudarc makes
    ///   may not do so during another thread's call on the cache or its buffers either.
    /// - A graph must not be launched during another thread's cudarc call on one of its buffers, or a pinned copy of
    ///   one on a stream that is not adopted.
    /// - While a stream that is not adopted touches a typed buffer, no error may be left in its context, since
    ///   cudarc then skips the wait.
    ///
    /// A program that needs cudarc only to launch kernels can do without this: see [`Instance::as_cudarc`].
    pub unsafe fn adopt(&self, stream: &Arc<CudaStream>) -> Result<CudaInstance> {
        if &device_of(stream.context())? != self.device() {
            return Err(ErrorKind::WrongDevice.into());
        }
        self.check_not_forked()?;
        // The driver would not identify it during a capture.
        let known = find_adopted(self.pool(), stream).map(|known| known.stream().clone());
        // SAFETY: cudarc destroys the stream only with its last owner.
        let borrow =
            || unsafe { self.device().borrow_stream_from((&**stream).into(), stream.clone()) };
        let instance = self.instance(&known.map_or_else(borrow, Ok)?)?;
        instance.lease().adopted.get_or_init(|| stream.clone());
        note_adopted(&instance);
        Ok(CudaInstance(instance))
    }
}

impl Instance {
    /// Its stream as one of cudarc's, to launch kernels and to call libraries such as cuBLAS with typed buffers.
    /// Only the first call makes it, from the device's primary `context`.
    ///
    /// # Safety
    /// No clone of it may be used after the instance has gone. The calls that are made on it must meet the
    /// conditions of [`DeviceCache::adopt`].
    pub unsafe fn as_cudarc(&self, context: &Arc<CudaContext>) -> Result<&Arc<CudaStream>> {
        let lease = self.lease();
        if !self.stream().is_in_reach() {
            return Err(ErrorKind::Unsupported(
                "the stream is foreign, or another thread's default stream",
            )
            .into());
        }
        if lease.adopted.get().is_none() && &device_of(context)? != self.stream().device() {
            return Err(ErrorKind::WrongDevice.into());
        }
        self.check_not_forked()?;
        self.0.lent_to_cudarc.call_once(|| note_adopted(self));
        // SAFETY: the lease keeps the stream, and the caller keeps no clone beyond that.
        let wrap =
            || unsafe { context.wrap_borrowed_stream(self.stream().as_raw().as_ptr().cast()) };
        Ok(lease.adopted.get_or_init(wrap))
    }
}

impl<'a> From<&'a CudaInstance> for AnyStream<'a> {
    fn from(instance: &'a CudaInstance) -> Self {
        Self::Own(instance.stream())
    }
}

impl CudaInstance {
    /// The adopted stream.
    pub fn cuda_stream(&self) -> &Arc<CudaStream> {
        cuda_stream_of(self.0.lease())
    }
}

impl std::ops::Deref for CudaInstance {
    type Target = Instance;

    #[inline]
    fn deref(&self) -> &Instance {
        &self.0
    }
}
