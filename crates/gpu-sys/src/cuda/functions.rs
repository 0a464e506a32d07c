//! The driver's functions, looked up in `libcuda.so.1`.
//!
//! Only the types come from cudarc. Its own loader tries `libcuda.so` first, which is a stub that
//! fails every call when a toolkit's `stubs` folder is on the library path.
#![allow(non_snake_case, reason = "the names are CUDA's")]

use std::ffi::{c_char, c_int, c_uchar, c_uint, c_ulonglong, c_void};
use std::sync::OnceLock;

use cudarc::driver::sys::*;
use libloading::Library;

use crate::{Error, ErrorKind, Result};

pub(super) const LIBRARY: &str = "libcuda.so.1";

static FUNCTIONS: OnceLock<Result<Functions>> = OnceLock::new();

/// Declares the table, with the functions that every driver from CUDA 12.0 on has.
macro_rules! functions {
    ($($name:ident($($argument:ty),*);)*) => {
        pub(super) struct Functions {
            $(pub $name: unsafe extern "C" fn($($argument),*) -> CUresult,)*
            /// Drivers before CUDA 12.5 lack it.
            pub cuCtxRecordEvent: Option<unsafe extern "C" fn(CUcontext, CUevent) -> CUresult>,
            /// Drivers before CUDA 12.4 lack it.
            pub cuStreamGetGreenCtx:
                Option<unsafe extern "C" fn(CUstream, *mut *mut c_void) -> CUresult>,
        }

        fn look_up(library: &Library) -> Result<Functions> {
            // SAFETY: these are the functions' signatures, and the library is never unloaded.
            unsafe {
                Ok(Functions {
                    $($name: *library.get(stringify!($name)).map_err(|_| too_old(stringify!($name)))?,)*
                    cuCtxRecordEvent: library.get("cuCtxRecordEvent").ok().map(|it| *it),
                    cuStreamGetGreenCtx: library.get("cuStreamGetGreenCtx").ok().map(|it| *it),
                })
            }
        }
    };
}

functions! {
    cuCtxGetCurrent(*mut CUcontext);
    cuCtxGetDevice(*mut CUdevice);
    cuCtxPopCurrent_v2(*mut CUcontext);
    cuCtxPushCurrent_v2(CUcontext);
    cuCtxSynchronize();
    cuDeviceCanAccessPeer(*mut c_int, CUdevice, CUdevice);
    cuDeviceGet(*mut CUdevice, c_int);
    cuDeviceGetAttribute(*mut c_int, CUdevice_attribute, CUdevice);
    cuDeviceGetCount(*mut c_int);
    cuDeviceGetName(*mut c_char, c_int, CUdevice);
    cuDeviceGetPCIBusId(*mut c_char, c_int, CUdevice);
    cuDeviceGetUuid_v2(*mut CUuuid, CUdevice);
    cuDevicePrimaryCtxRetain(*mut CUcontext, CUdevice);
    cuDeviceTotalMem_v2(*mut usize, CUdevice);
    cuDriverGetVersion(*mut c_int);
    cuEventCreate(*mut CUevent, c_uint);
    cuEventDestroy_v2(CUevent);
    cuEventQuery(CUevent);
    cuEventRecord(CUevent, CUstream);
    cuGraphDestroy(CUgraph);
    cuGraphExecDestroy(CUgraphExec);
    cuGraphInstantiateWithFlags(*mut CUgraphExec, CUgraph, c_ulonglong);
    cuGraphLaunch(CUgraphExec, CUstream);
    cuGraphNodeGetDependencies(CUgraphNode, *mut CUgraphNode, *mut usize);
    cuGraphRetainUserObject(CUgraph, CUuserObject, c_uint, c_uint);
    cuInit(c_uint);
    cuIpcCloseMemHandle(CUdeviceptr);
    cuIpcGetMemHandle(*mut CUipcMemHandle, CUdeviceptr);
    cuIpcOpenMemHandle_v2(*mut CUdeviceptr, CUipcMemHandle, c_uint);
    cuLaunchHostFunc(CUstream, CUhostFn, *mut c_void);
    cuLaunchKernel(
        CUfunction, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, CUstream,
        *mut *mut c_void, *mut *mut c_void
    );
    cuMemAddressFree(CUdeviceptr, usize);
    cuMemAddressReserve(*mut CUdeviceptr, usize, usize, CUdeviceptr, c_ulonglong);
    cuMemAllocFromPoolAsync(*mut CUdeviceptr, usize, CUmemoryPool, CUstream);
    cuMemAlloc_v2(*mut CUdeviceptr, usize);
    cuMemCreate(*mut CUmemGenericAllocationHandle, usize, *const CUmemAllocationProp, c_ulonglong);
    cuMemExportToShareableHandle(
        *mut c_void, CUmemGenericAllocationHandle, CUmemAllocationHandleType, c_ulonglong
    );
    cuMemFreeAsync(CUdeviceptr, CUstream);
    cuMemFreeHost(*mut c_void);
    cuMemFree_v2(CUdeviceptr);
    cuMemGetAddressRange_v2(*mut CUdeviceptr, *mut usize, CUdeviceptr);
    cuMemGetAllocationGranularity(
        *mut usize, *const CUmemAllocationProp, CUmemAllocationGranularity_flags
    );
    cuMemGetInfo_v2(*mut usize, *mut usize);
    cuMemHostAlloc(*mut *mut c_void, usize, c_uint);
    cuMemHostRegister_v2(*mut c_void, usize, c_uint);
    cuMemHostUnregister(*mut c_void);
    cuMemImportFromShareableHandle(
        *mut CUmemGenericAllocationHandle, *mut c_void, CUmemAllocationHandleType
    );
    cuMemMap(CUdeviceptr, usize, usize, CUmemGenericAllocationHandle, c_ulonglong);
    cuMemPoolCreate(*mut CUmemoryPool, *const CUmemPoolProps);
    cuMemPoolDestroy(CUmemoryPool);
    cuMemPoolGetAttribute(CUmemoryPool, CUmemPool_attribute, *mut c_void);
    cuMemPoolSetAttribute(CUmemoryPool, CUmemPool_attribute, *mut c_void);
    cuMemPoolTrimTo(CUmemoryPool, usize);
    cuMemRelease(CUmemGenericAllocationHandle);
    cuMemSetAccess(CUdeviceptr, usize, *const CUmemAccessDesc, usize);
    cuMemUnmap(CUdeviceptr, usize);
    cuMemcpyDtoDAsync_v2(CUdeviceptr, CUdeviceptr, usize, CUstream);
    cuMemcpyDtoHAsync_v2(*mut c_void, CUdeviceptr, usize, CUstream);
    cuMemcpyHtoDAsync_v2(CUdeviceptr, *const c_void, usize, CUstream);
    cuMemsetD32Async(CUdeviceptr, c_uint, usize, CUstream);
    cuMemsetD8Async(CUdeviceptr, c_uchar, usize, CUstream);
    cuModuleGetFunction(*mut CUfunction, CUmodule, *const c_char);
    cuModuleLoadData(*mut CUmodule, *const c_void);
    cuPointerGetAttribute(*mut c_void, CUpointer_attribute, CUdeviceptr);
    cuStreamBeginCapture_v2(CUstream, CUstreamCaptureMode);
    cuStreamCreate(*mut CUstream, c_uint);
    cuStreamDestroy_v2(CUstream);
    cuStreamEndCapture(CUstream, *mut CUgraph);
    cuStreamGetAttribute(CUstream, CUstreamAttrID, *mut CUstreamAttrValue);
    cuStreamGetCaptureInfo_v2(
        CUstream, *mut CUstreamCaptureStatus, *mut u64, *mut CUgraph, *mut *const CUgraphNode,
        *mut usize
    );
    cuStreamGetCtx(CUstream, *mut CUcontext);
    cuStreamGetFlags(CUstream, *mut c_uint);
    cuStreamGetId(CUstream, *mut c_ulonglong);
    cuStreamIsCapturing(CUstream, *mut CUstreamCaptureStatus);
    cuStreamQuery(CUstream);
    cuStreamSetAttribute(CUstream, CUstreamAttrID, *const CUstreamAttrValue);
    cuStreamSynchronize(CUstream);
    cuStreamUpdateCaptureDependencies(CUstream, *mut CUgraphNode, usize, c_uint);
    cuStreamWaitEvent(CUstream, CUevent, c_uint);
    cuThreadExchangeStreamCaptureMode(*mut CUstreamCaptureMode);
    cuUserObjectCreate(*mut CUuserObject, *mut c_void, CUhostFn, c_uint, c_uint);
}

/// Loads the driver, once for the process. This does not start it.
pub(super) fn load(name: &str) -> Result<&'static Functions> {
    let load = || {
        // SAFETY: loading the driver runs only its own initialisers.
        let library = unsafe { Library::new(name) }.map_err(|_| {
            Error::new(ErrorKind::NoDriver, format!("no CUDA driver: cannot load {name}"))
        })?;
        look_up(Box::leak(Box::new(library)))
    };
    FUNCTIONS.get_or_init(load).as_ref().map_err(Error::clone)
}

/// The functions of a driver that has been [loaded](load).
#[inline]
pub(super) fn cu() -> &'static Functions {
    FUNCTIONS.get().and_then(|it| it.as_ref().ok()).expect("a device is opened by a loaded driver")
}

fn too_old(missing: &str) -> Error {
    let message =
        format!("the CUDA driver is too old: it lacks {missing}, and 12.0 or later is needed");
    Error::new(ErrorKind::NoDriver, message)
}
