//! The shipped lock, and the last-clone release built on it, under every interleaving that loom can make.

use loom::sync::Arc;

use super::BiasedLock;
use crate::{Buffer, Config, DeviceCache, Instance};

fn count_on_threads(turns_per_thread: &'static [u32], max_preemptions: usize) {
    let mut model = loom::model::Builder::new();
    model.preemption_bound = Some(max_preemptions);
    model.check(move || {
        let lock = Arc::new(BiasedLock::new(0));
        let spawn = |&turns: &u32| {
            let lock = lock.clone();
            loom::thread::spawn(move || (0..turns).for_each(|_| lock.with(|count| *count += 1)))
        };
        let threads: Vec<_> = turns_per_thread.iter().map(spawn).collect();
        threads.into_iter().for_each(|thread| thread.join().unwrap());
        assert_eq!(lock.with(|count| *count), turns_per_thread.iter().sum::<u32>());
    });
}

#[test]
fn two_threads_take_the_favour_from_each_other() {
    count_on_threads(&[3, 3], 4);
}

#[test]
fn a_third_thread_takes_it_while_the_first_is_still_entering() {
    count_on_threads(&[2, 2, 1], 3);
}

/// Each thread drops what `share` gives it. The scratch, the stream and the pool must then be gone.
fn release_on_threads(share: fn(&Instance) -> [(Option<Instance>, Option<Buffer>); 2]) {
    let on_big_stack = |work: Box<dyn FnOnce() + Send>| {
        loom::thread::Builder::new().stack_size(1 << 17).spawn(work).unwrap()
    };
    let mut model = loom::model::Builder::new();
    (model.preemption_bound, model.max_branches) = (Some(3), 100_000);
    let run = move || {
        let simulator = gpu_sys::sim::Simulator::new();
        let device = simulator.driver().device(0).unwrap();
        let instance =
            DeviceCache::with_config(&device, Config::new()).unwrap().new_instance().unwrap();
        drop(instance.scratch(100).unwrap());
        let shares = share(&instance);
        drop(instance);
        let threads = shares.map(|share| on_big_stack(Box::new(move || drop(share))));
        threads.into_iter().for_each(|thread| thread.join().unwrap());
        assert_eq!(simulator.calls(gpu_sys::Call::DestroyStream), 1);
        assert_eq!((simulator.ledger().total(), simulator.hazard_count()), (0, 0));
    };
    model.check(move || on_big_stack(Box::new(run)).join().unwrap());
}

#[test]
fn the_last_of_two_clones_and_their_buffers_releases_once() {
    release_on_threads(|instance| {
        [(); 2].map(|()| (Some(instance.clone()), instance.alloc(8).ok()))
    });
}

#[test]
fn the_last_clone_and_the_last_buffer_release_once() {
    release_on_threads(|instance| [(Some(instance.clone()), None), (None, instance.alloc(8).ok())]);
}
