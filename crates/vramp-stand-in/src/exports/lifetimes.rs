//! The calls that begin or end a context or a capture, and those whose resources the leak check counts.

use std::ffi::{c_int, c_uint};

use vramp_run_log::Kind;

use crate::contexts::{self, with_room};
use crate::driver::{Handle, Status};
use crate::{captures, log, streams};

/// `CUipcMemHandle` and `CUipcEventHandle`, which are passed by value.
#[derive(Clone, Copy)]
#[repr(C)]
struct IpcHandle([u8; 64]);

/// Makes a call that writes a new resource's handle to `out`.
unsafe fn create(kind: Kind, out: *mut Handle, real: impl Fn() -> Status) -> Status {
    log::acquire(kind, with_room(real), || (unsafe { *out } as u64, 0))
}

export! { real, meant;
    fn cuDevicePrimaryCtxRetain(out: *mut Handle, device: c_int) { contexts::retain(device, real) }
    fn cuDevicePrimaryCtxRelease_v2(device: c_int) { contexts::release(device, real) }
    fn cuDevicePrimaryCtxReset_v2(device: c_int) { contexts::reset(device, real) }
    #[since = 10000]
    fn cuDevicePrimaryCtxRelease(device: c_int) { contexts::release(device, real) }
    #[since = 10000]
    fn cuDevicePrimaryCtxReset(device: c_int) { contexts::reset(device, real) }
    #[since = 11000]
    fn cuCtxCreate_v2(out: *mut Handle, flags: c_uint, device: c_int) {
        contexts::note_sharing(with_room(real), false)
    }
    fn cuCtxCreate_v3(out: *mut Handle, affinities: Handle, count: c_int, flags: c_uint, device: c_int) {
        contexts::note_sharing(with_room(real), false)
    }
    #[since = 12050]
    fn cuCtxCreate_v4(out: *mut Handle, parameters: Handle, flags: c_uint, device: c_int) {
        contexts::note_sharing(with_room(real), false)
    }
    #[since = 12040]
    fn cuGreenCtxCreate(out: *mut Handle, resources: Handle, device: c_int, flags: c_uint) {
        contexts::note_sharing(with_room(real), true)
    }
    fn cuCtxEnablePeerAccess(peer: Handle, flags: c_uint) { contexts::note_sharing(real(), true) }

    #[since = 10000]
    fn cuStreamBeginCapture | cuStreamBeginCapture_ptsz(stream: Handle) { captures::begin(meant(stream), true, real) }
    fn cuStreamBeginCapture_v2 | cuStreamBeginCapture_v2_ptsz(stream: Handle, mode: c_int) {
        captures::begin(meant(stream), true, real)
    }
    #[since = 12030]
    fn cuStreamBeginCaptureToGraph | cuStreamBeginCaptureToGraph_ptsz(
        stream: Handle, graph: Handle, nodes: Handle, edges: Handle, count: usize, mode: c_int,
    ) {
        captures::begin(meant(stream), false, real)
    }
    fn cuStreamEndCapture | cuStreamEndCapture_ptsz(stream: Handle, out: *mut Handle) {
        match captures::end(meant(stream), real) {
            (status, true) if !out.is_null() => log::acquire(Kind::Graph, status, || (*out as u64, 0)),
            (status, _) => status,
        }
    }

    fn cuStreamCreate(out: *mut Handle, flags: c_uint) { create(Kind::Stream, out, real) }
    fn cuStreamCreateWithPriority(out: *mut Handle, flags: c_uint, priority: c_int) {
        create(Kind::Stream, out, real)
    }
    fn cuStreamDestroy_v2(stream: Handle) {
        log::release(Kind::Stream, stream as u64, || streams::destroy(stream, real))
    }
    fn cuEventCreate(out: *mut Handle, flags: c_uint) { create(Kind::Event, out, real) }
    fn cuIpcOpenEventHandle(out: *mut Handle, handle: IpcHandle) { create(Kind::Event, out, real) }
    fn cuEventDestroy_v2(event: Handle) { log::release(Kind::Event, event as u64, real) }

    fn cuGraphCreate(out: *mut Handle, flags: c_uint) { create(Kind::Graph, out, real) }
    fn cuGraphClone(out: *mut Handle, graph: Handle) { create(Kind::Graph, out, real) }
    fn cuGraphDestroy(graph: Handle) { log::release(Kind::Graph, graph as u64, real) }
    #[since = 11000]
    fn cuGraphInstantiate_v2(out: *mut Handle, graph: Handle, node: Handle, log: Handle, len: usize) {
        create(Kind::ExecutableGraph, out, real)
    }
    fn cuGraphInstantiateWithFlags(out: *mut Handle, graph: Handle, flags: u64) {
        create(Kind::ExecutableGraph, out, real)
    }
    fn cuGraphInstantiateWithParams | cuGraphInstantiateWithParams_ptsz(
        out: *mut Handle, graph: Handle, parameters: Handle,
    ) {
        create(Kind::ExecutableGraph, out, real)
    }
    fn cuGraphExecDestroy(graph: Handle) { log::release(Kind::ExecutableGraph, graph as u64, real) }

    fn cuMemCreate(out: *mut u64, len: usize, properties: Handle, flags: u64) {
        log::acquire(Kind::DeviceMemory, with_room(real), || (*out, len))
    }
    fn cuMemRelease(page: u64) { log::release(Kind::DeviceMemory, page, real) }
    fn cuArrayCreate_v2(out: *mut Handle, description: Handle) { create(Kind::Array, out, real) }
    fn cuArray3DCreate_v2(out: *mut Handle, description: Handle) { create(Kind::Array, out, real) }
    fn cuMipmappedArrayCreate(out: *mut Handle, description: Handle, levels: c_uint) { create(Kind::Array, out, real) }
    fn cuArrayDestroy(array: Handle) { log::release(Kind::Array, array as u64, real) }
    fn cuMipmappedArrayDestroy(array: Handle) { log::release(Kind::Array, array as u64, real) }

    fn cuMemHostRegister_v2(ptr: u64, len: usize, flags: c_uint) {
        log::acquire(Kind::Registration, with_room(real), || (ptr, len))
    }
    fn cuMemHostUnregister(ptr: u64) { log::release(Kind::Registration, ptr, real) }
    fn cuIpcOpenMemHandle_v2(out: *mut Handle, handle: IpcHandle, flags: c_uint) {
        create(Kind::IpcMapping, out, real)
    }
    fn cuIpcCloseMemHandle(ptr: u64) { log::release(Kind::IpcMapping, ptr, real) }

    fn cuCtxSynchronize() { log::step(real()) }
    #[since = 13000]
    fn cuCtxSynchronize_v2(context: Handle) { log::step(real()) }
    fn cuStreamSynchronize | cuStreamSynchronize_ptsz(stream: Handle) { log::step(real()) }
    fn cuEventSynchronize(event: Handle) { log::step(real()) }
    fn cuMemcpyDtoH_v2 | cuMemcpyDtoH_v2_ptds(to: Handle, from: u64, len: usize) { log::step(real()) }
}
