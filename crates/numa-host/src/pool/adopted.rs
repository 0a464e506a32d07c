//! The streams of cudarc that a cache may keep.

use std::sync::{Arc, Weak};

use cudarc::driver::CudaStream;
use gpu_sys::lock::{Mutex, rank};

/// cudarc passes a stream without its `Arc`, so only one that is found here can be kept.
#[derive(Default)]
pub(crate) struct Adopted(Mutex<rank::Leaf, Vec<Weak<CudaStream>>>);

impl Adopted {
    pub fn add(&self, stream: &Arc<CudaStream>) {
        let (mut streams, stream) = (self.0.lock(), Arc::downgrade(stream));
        streams.retain(|known| known.strong_count() > 0 && !known.ptr_eq(&stream));
        streams.push(stream);
    }

    /// A weak count keeps the allocation, so an address that matches is not a recycled one.
    pub fn find(&self, stream: &CudaStream) -> Option<Arc<CudaStream>> {
        self.0.lock().iter().find(|known| std::ptr::eq(known.as_ptr(), stream))?.upgrade()
    }
}
