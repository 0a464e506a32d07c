//! What a device's pages can be, and making them.

use std::ffi::c_int;

use cudarc::driver::sys::{self, CUdevice_attribute::*};

use super::context::Context;
use super::functions::cu;
use crate::backend::RawPage;
use crate::{Call, PageFeatures, Result};

/// The bits of `CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR` and `CU_MEM_HANDLE_TYPE_FABRIC`.
const DESCRIPTOR: u32 = 1;
const FABRIC: u32 = 8;
/// `CU_MEM_LOCATION_TYPE_HOST_NUMA`.
const HOST_NUMA: u32 = 3;

pub(super) fn granularity(device: sys::CUdevice) -> Option<usize> {
    let minimum = sys::CUmemAllocationGranularity_flags::CU_MEM_ALLOC_GRANULARITY_MINIMUM;
    let mut size = 0;
    // SAFETY: the pointers outlive the call. If it fails, the zero stays.
    unsafe { (cu().cuMemGetAllocationGranularity)(&mut size, &page_properties(device), minimum) };
    let can_map = supports(device, CU_DEVICE_ATTRIBUTE_VIRTUAL_ADDRESS_MANAGEMENT_SUPPORTED);
    (can_map && size > 0).then_some(size)
}

pub(super) fn advertised_features(device: sys::CUdevice) -> PageFeatures {
    PageFeatures {
        rdma: supports(device, CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED),
        fabric: supports(device, CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_FABRIC_SUPPORTED),
    }
}

pub(super) fn create(
    (context, device): (&Context, sys::CUdevice),
    len: usize,
    is_exportable: bool,
    features: PageFeatures,
) -> Result<RawPage> {
    let mut properties = std::mem::MaybeUninit::new(page_properties(device));
    let (properties, fabric) = (properties.as_mut_ptr(), if features.fabric { FABRIC } else { 0 });
    let handle_types = if is_exportable { DESCRIPTOR | fabric } else { 0 };
    // SAFETY: the field is a set of bits, although some bindings make it an enum. So the struct is
    // written through a pointer, and only the driver reads it afterwards.
    context.fetch(Call::CreatePage, 0, |page| unsafe {
        (*properties).allocFlags.gpuDirectRDMACapable = features.rdma.into();
        (&raw mut (*properties).requestedHandleTypes).cast::<u32>().write(handle_types);
        (cu().cuMemCreate)(page, len, properties, 0)
    })
}

pub(super) fn create_on_host(context: &Context, node: u32, len: usize) -> Result<RawPage> {
    let mut properties = std::mem::MaybeUninit::new(page_properties(0));
    let properties = properties.as_mut_ptr();
    // SAFETY: a location is two integers, its kind and its id. Older bindings lack this kind, so the
    // struct is written through a pointer, and only the driver reads it afterwards.
    context.fetch(Call::CreatePage, 0, |page| unsafe {
        (&raw mut (*properties).location).cast::<[u32; 2]>().write([HOST_NUMA, node]);
        (cu().cuMemCreate)(page, len, properties, 0)
    })
}

pub(super) fn location(device: sys::CUdevice) -> sys::CUmemLocation {
    // The bindings name the second field differently from 13.2 on, with the same layout.
    let fields = [sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE as c_int, device];
    // SAFETY: so both are two integers, of which the first is a valid kind.
    unsafe { std::mem::transmute::<[c_int; 2], sys::CUmemLocation>(fields) }
}

fn page_properties(device: sys::CUdevice) -> sys::CUmemAllocationProp {
    sys::CUmemAllocationProp {
        type_: sys::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED,
        location: location(device),
        // SAFETY: zero is valid, and "none", for each of the other fields.
        ..unsafe { std::mem::zeroed() }
    }
}

fn supports(device: sys::CUdevice, attribute: sys::CUdevice_attribute) -> bool {
    let mut value = 0;
    // SAFETY: the pointer outlives the call. A driver that does not know the attribute leaves the zero.
    unsafe { (cu().cuDeviceGetAttribute)(&mut value, attribute, device) };
    value != 0
}
