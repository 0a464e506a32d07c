//! A hit makes no driver call and no heap allocation. It has its own binary for the global allocator.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use device_cache::DeviceCache;
use gpu_sys::sim::Simulator;

thread_local!(static HEAP_ALLOCATIONS: Cell<u64> = const { Cell::new(0) });

struct Counting;

// SAFETY: both methods pass their arguments on to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        HEAP_ALLOCATIONS.set(HEAP_ALLOCATIONS.get() + 1);
        // SAFETY: as above.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, ptr: *mut u8, layout: Layout) {
        // SAFETY: as above.
        unsafe { System.dealloc(ptr, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

#[test]
fn a_hit_calls_neither_the_driver_nor_the_heap() {
    let simulator = Simulator::new();
    let instance = DeviceCache::new(&simulator.driver().device(0).unwrap()).new_instance().unwrap();
    let step = || {
        let lens: [usize; 600] = std::array::from_fn(|index| (index + 1) << (index % 16));
        drop(lens.map(|len| instance.alloc(len).unwrap()));
        (HEAP_ALLOCATIONS.get(), simulator.total_calls())
    };
    let warm = [(); 5].map(|()| step())[4];
    assert_eq!([(); 20].map(|()| step()), [warm; 20]);
}
