//! Calls that take device memory which vramp does not serve. The idle cache is given up if one runs short.

use std::ffi::{c_int, c_uint};

use crate::contexts::with_room;
use crate::driver::Handle;

export! { real, meant;
    fn cuMemSetAccess(ptr: u64, len: usize, accesses: Handle, count: usize) { with_room(real) }
    fn cuCtxSetLimit(limit: c_int, value: usize) { with_room(real) }

    fn cuModuleLoad(out: Handle, path: Handle) { with_room(real) }
    fn cuModuleLoadData(out: Handle, image: Handle) { with_room(real) }
    fn cuModuleLoadDataEx(out: Handle, image: Handle, count: c_uint, options: Handle, values: Handle) {
        with_room(real)
    }
    fn cuModuleLoadFatBinary(out: Handle, image: Handle) { with_room(real) }
    fn cuModuleGetFunction(out: Handle, module: Handle, name: Handle) { with_room(real) }
    fn cuModuleGetGlobal_v2(out: Handle, len: Handle, module: Handle, name: Handle) { with_room(real) }
    fn cuLibraryLoadData(
        out: Handle, image: Handle, jit_options: Handle, jit_values: Handle, jit_count: c_uint,
        options: Handle, values: Handle, count: c_uint,
    ) {
        with_room(real)
    }
    fn cuLibraryGetModule(out: Handle, library: Handle) { with_room(real) }
    fn cuKernelGetFunction(out: Handle, kernel: Handle) { with_room(real) }

    // A kernel's first launch loads it, and may enlarge the threads' local memory.
    fn cuLaunchKernel | cuLaunchKernel_ptsz(
        function: Handle, grid_x: c_uint, grid_y: c_uint, grid_z: c_uint, block_x: c_uint, block_y: c_uint,
        block_z: c_uint, shared: c_uint, stream: Handle, arguments: Handle, extra: Handle,
    ) {
        with_room(real)
    }
    fn cuLaunchKernelEx | cuLaunchKernelEx_ptsz(config: Handle, function: Handle, arguments: Handle, extra: Handle) {
        with_room(real)
    }
    // A graph's own allocations get their memory here.
    fn cuGraphLaunch | cuGraphLaunch_ptsz(graph: Handle, stream: Handle) { with_room(real) }
    fn cuGraphUpload | cuGraphUpload_ptsz(graph: Handle, stream: Handle) { with_room(real) }
}
