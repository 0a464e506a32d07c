//! A hit makes no driver call, heap allocation or trace event. The global allocator needs this binary.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use device_cache::DeviceCache;
use gpu_sys::sim::Simulator;
use tracing::span::{Attributes, Id, Record};

thread_local!(static HEAP_ALLOCATIONS: Cell<u64> = const { Cell::new(0) });

thread_local!(static EVENTS: Cell<u64> = const { Cell::new(0) });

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

impl tracing::Subscriber for Counting {
    fn enabled(&self, _: &tracing::Metadata<'_>) -> bool {
        true
    }

    fn event(&self, _: &tracing::Event<'_>) {
        EVENTS.set(EVENTS.get() + 1);
    }

    fn new_span(&self, _: &Attributes<'_>) -> Id {
        EVENTS.set(EVENTS.get() + 1);
        Id::from_u64(1)
    }

    fn record(&self, _: &Id, _: &Record<'_>) {}
    fn record_follows_from(&self, _: &Id, _: &Id) {}
    fn enter(&self, _: &Id) {}
    fn exit(&self, _: &Id) {}
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

#[test]
fn a_hit_calls_neither_the_driver_nor_the_heap_and_is_not_traced() {
    let simulator = Simulator::new();
    let instance =
        DeviceCache::new(&simulator.driver().device(0).unwrap()).unwrap().new_instance().unwrap();
    let _subscriber = tracing::subscriber::set_default(Counting);
    let step = || {
        let lens: [usize; 600] = std::array::from_fn(|index| (index + 1) << (index % 16));
        drop(lens.map(|len| instance.alloc(len).unwrap()));
        (HEAP_ALLOCATIONS.get(), EVENTS.get(), simulator.total_calls())
    };
    let warm = [(); 5].map(|()| step())[4];
    assert!(warm.1 > 0, "growing is traced");
    assert_eq!([(); 20].map(|()| step()), [warm; 20]);
}
