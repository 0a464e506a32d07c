//! Using cudarc's contexts and streams.

use std::sync::{Arc, Weak};

use cudarc::driver::{CudaContext, CudaStream, result, sys};
use gpu_sys::lock::rank;
use gpu_sys::{Device, Driver, ProcessMutex, RawStream};

use crate::instance::Handle;
use crate::lease::Lease;
use crate::pool::Pool;
use crate::{Config, DeviceCache, ErrorKind, Instance, Result};

/// An [`Instance`] on a stream of cudarc, which also allocates [typed buffers](super::TypedBuffer).
#[derive(Clone, Debug)]
pub struct CudaInstance(Instance);

/// The process's adopted streams. cudarc lends a stream without its owner, so only one that is found
/// here can be named later.
static ADOPTED: ProcessMutex<rank::Leaf, Vec<(Key, Weak<Handle>)>> = ProcessMutex::new();

/// The address of a cache's group of pools, and a stream. An instance keeps both alive, so neither
/// is a recycled one.
type Key = (usize, RawStream);

fn key_of(pool: &Pool, stream: RawStream) -> Key {
    (Arc::as_ptr(&pool.group).addr(), stream)
}

/// The instance as which the cache of `pool` has adopted `stream`.
pub(super) fn find_adopted(pool: &Pool, stream: &CudaStream) -> Option<Instance> {
    let (key, adopted) = (key_of(pool, raw_of(stream)), ADOPTED.lock());
    adopted.iter().filter(|(it, _)| *it == key).find_map(|(_, it)| it.upgrade()).map(Instance)
}

fn note_adopted(instance: &Instance) {
    let (mut adopted, handle) = (ADOPTED.lock(), Arc::downgrade(&instance.0));
    adopted.retain(|(_, known)| known.strong_count() > 0 && !known.ptr_eq(&handle));
    adopted.push((key_of(&instance.lease().pool, instance.stream().as_raw()), handle));
}

#[inline]
pub(super) fn cuda_stream_of(lease: &Lease) -> &Arc<CudaStream> {
    lease.adopted.get().expect("typed buffers come from adopted streams")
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

pub(super) fn raw_of(stream: &CudaStream) -> RawStream {
    RawStream::from_ptr(stream.cu_stream().cast())
}

pub(super) fn device_of(context: &CudaContext) -> Result<Device> {
    if !context.is_primary() {
        return Err(ErrorKind::Unsupported("only a device's primary context can be used").into());
    }
    Ok(Driver::cuda()?.device(context.ordinal())?)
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

    /// The cache on one of cudarc's streams, which it keeps alive.
    ///
    /// Adopt every stream that touches the cache's typed buffers, and keep the results. On any
    /// other stream an access is still safe, but the host waits for it to finish.
    pub fn adopt(&self, stream: &Arc<CudaStream>) -> Result<CudaInstance> {
        if &device_of(stream.context())? != self.device() {
            return Err(ErrorKind::WrongDevice.into());
        }
        if raw_of(stream) == RawStream::PER_THREAD_DEFAULT {
            return Err(
                ErrorKind::Unsupported("the per-thread default stream cannot be adopted").into()
            );
        }
        self.check_not_forked()?;
        // The driver would not identify it during a capture.
        let known = find_adopted(self.pool(), stream).map(|known| known.stream().clone());
        // SAFETY: cudarc destroys the stream only with its last owner.
        let borrow = || unsafe { self.device().borrow_stream_from(raw_of(stream), stream.clone()) };
        let instance = self.instance(&known.map_or_else(borrow, Ok)?)?;
        instance.lease().adopted.get_or_init(|| stream.clone());
        note_adopted(&instance);
        Ok(CudaInstance(instance))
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
