//! Releases that need a synchronisation do not slow down a poll.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

use gpu_sys::sim::Simulator;
use gpu_sys::{Deferred, Device, UntilSynchronized};

#[derive(Default)]
struct Shared {
    tries: AtomicUsize,
    is_done: AtomicBool,
}

struct Item {
    shared: Arc<Shared>,
    needs_synchronize: bool,
}

impl Deferred for Item {
    fn try_release(&mut self, after_synchronize: bool) -> bool {
        self.shared.tries.fetch_add(1, Relaxed);
        after_synchronize || self.shared.is_done.load(Relaxed)
    }

    fn needs_synchronize(&self) -> bool {
        self.needs_synchronize
    }
}

fn defer(device: &Device, count: usize, needs_synchronize: bool) -> Arc<Shared> {
    let shared = Arc::<Shared>::default();
    (0..count).for_each(|_| device.defer(Item { shared: shared.clone(), needs_synchronize }));
    shared
}

#[test]
fn a_poll_tries_few_of_the_releases_that_need_a_synchronisation_and_all_others() {
    let device = Simulator::new().driver().device(0).unwrap();
    let (parked, others) = (defer(&device, 1000, true), defer(&device, 1000, false));
    others.is_done.store(true, Relaxed);
    parked.tries.store(0, Relaxed);
    assert!(!device.poll_deferred());
    assert!(parked.tries.load(Relaxed) < 20);
    assert_eq!([&parked, &others].map(Arc::strong_count), [1001, 1]);
    device.synchronize().unwrap();
    assert!(device.poll_deferred() && Arc::strong_count(&parked) == 1);
}

#[test]
fn polls_drop_those_of_them_that_have_nothing_left_to_release() {
    let device = Simulator::new().driver().device(0).unwrap();
    let (waiting, stale) = (defer(&device, 100, true), defer(&device, 1000, true));
    stale.is_done.store(true, Relaxed);
    assert!((0..20).all(|_| !device.poll_deferred()));
    assert_eq!([&waiting, &stale].map(Arc::strong_count), [101, 1]);
    waiting.is_done.store(true, Relaxed);
    assert!(device.poll_deferred());
}

#[test]
fn a_value_is_kept_until_the_device_is_synchronised() {
    let (device, value) = (Simulator::new().driver().device(0).unwrap(), Arc::new(()));
    device.defer(UntilSynchronized(value.clone()));
    assert!(!device.poll_deferred() && Arc::strong_count(&value) == 2);
    device.synchronize().unwrap();
    assert_eq!(Arc::strong_count(&value), 1);
}
