//! Stream-ordered memory and its pools.

use std::ffi::c_int;

use gpu_sys::PoolSharing;

use crate::machine::*;

fn new_pool(machine: &Machine) -> Result<Pool> {
    let memory = machine.gpu.device.new_driver_pool(PoolSharing::Freely, None)?;
    Ok(Pool { memory, threshold: 0, used: 0, peak_used: 0 })
}

fn pool(machine: &mut Machine, handle: Handle) -> Result<&mut Pool> {
    if !machine.pools.contains_key(&DEFAULT_POOL) {
        machine.pools.insert(DEFAULT_POOL, new_pool(machine)?);
    }
    machine.pools.get_mut(&handle).ok_or(INVALID_VALUE)
}

fn alloc(machine: &mut Machine, len: usize, handle: Handle, stream: Handle) -> Result<u64> {
    let stream = machine.stream(stream)?;
    if len == 0 {
        return Ok(0);
    }
    if stream.is_capturing()? {
        let memory = machine.gpu.device.alloc(len)?;
        return Ok(machine.add(memory.ptr(), len, Memory::OfGraph(memory)));
    }
    let pool = pool(machine, handle)?;
    let memory = pool.memory.alloc(&stream, len)?;
    pool.used += len as u64;
    pool.peak_used = pool.peak_used.max(pool.used);
    Ok(machine.add(memory.ptr(), len, Memory::Ordered(memory, handle)))
}

export! { machine;
    fn cuMemAllocAsync | cuMemAllocAsync_ptsz(out: *mut u64, len: usize, stream: Handle) {
        require(!out.is_null())?;
        let pool = machine.current_pool.unwrap_or(DEFAULT_POOL);
        put(out, alloc(machine, len, pool, stream)?)?
    }
    fn cuMemAllocFromPoolAsync | cuMemAllocFromPoolAsync_ptsz(out: *mut u64, len: usize, pool: Handle, stream: Handle) {
        put(out, alloc(machine, len, pool, stream)?)?
    }
    fn cuMemFreeAsync | cuMemFreeAsync_ptsz(ptr: u64, stream: Handle) {
        let stream = machine.stream(stream)?;
        let is_of_graph = machine.allocations.get(&ptr).is_some_and(|it| matches!(it.memory, Memory::OfGraph(_)));
        if ptr == 0 || is_of_graph {
            return Ok(());
        }
        require(!stream.is_capturing()?)?;
        // Plain memory is dropped, and so goes at the next wait for the device.
        if let Memory::Ordered(mut memory, _) =
            machine.take(ptr, |it| matches!(it, Memory::Plain(_) | Memory::Ordered(..)))?.memory
        {
            memory.free_on(&stream)?;
        }
    }

    fn cuDeviceGetDefaultMemPool(out: *mut Handle, _: c_int) { put(out, DEFAULT_POOL)? }
    fn cuDeviceGetMemPool(out: *mut Handle, _: c_int) { put(out, machine.current_pool.unwrap_or(DEFAULT_POOL))? }
    fn cuDeviceSetMemPool(_: c_int, handle: Handle) { machine.current_pool = Some(handle) }
    fn cuMemPoolCreate(out: *mut Handle, _: Handle) {
        put(out, machine.new_handle())?;
        machine.pools.insert(*out, new_pool(machine)?)
    }
    fn cuMemPoolDestroy(handle: Handle) {
        machine.pools.remove(&handle).ok_or(INVALID_VALUE)?;
        machine.current_pool.take_if(|current| *current == handle)
    }
    fn cuMemPoolTrimTo(handle: Handle, _: usize) { pool(machine, handle)?.memory.trim()? }
    fn cuMemPoolGetAttribute(handle: Handle, attribute: c_int, out: *mut u64) {
        let Pool { threshold, used, peak_used, .. } = *pool(machine, handle)?;
        let values = [threshold, used, peak_used, used, peak_used];
        put(out, *values.get((attribute as usize).wrapping_sub(4)).ok_or(INVALID_VALUE)?)?
    }
    fn cuMemPoolSetAttribute(handle: Handle, attribute: c_int, value: *const u64) {
        let pool = pool(machine, handle)?;
        match attribute {
            4 => pool.threshold = *value,
            8 => pool.peak_used = pool.used,
            _ => return Err(INVALID_VALUE),
        }
    }
}
