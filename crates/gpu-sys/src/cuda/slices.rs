//! The device slices whose addresses safe code may rely on.

use cudarc::driver::{CudaSlice, CudaView, CudaViewMut, UnifiedSlice, UnifiedView, UnifiedViewMut};

/// A device slice whose implementations of cudarc's `DevicePtr` and `DevicePtrMut` tell the truth. Those are
/// safe traits, so by themselves they could give any address.
///
/// cudarc's own slices and the typed buffers of `device-cache` implement it.
///
/// # Safety
/// The address must be that of as many elements as the slice says it has. Work on them that is queued on the
/// stream which was named, before the guard beside the address is dropped, must be ordered with all other
/// accesses. The memory must not be freed or reused ahead of that work.
#[diagnostic::on_unimplemented(
    note = "a wrapper around a device slice needs `unsafe impl TrustedSlice`"
)]
pub unsafe trait TrustedSlice {}

macro_rules! trust {
    ($($slice:ty),*) => {$(
        // SAFETY: cudarc's own copies rely on the same.
        unsafe impl<T> TrustedSlice for $slice {}
    )*};
}

trust!(CudaSlice<T>, CudaView<'_, T>, CudaViewMut<'_, T>);
trust!(UnifiedSlice<T>, UnifiedView<'_, T>, UnifiedViewMut<'_, T>);
