//! The shipped lock, and the last-clone release built on it, under every interleaving that loom can make.

use loom::sync::Arc;

use crate::{Config, DeviceCache, Instance};
use gpu_sys::lock::{BiasedLock, rank};

fn count_on_threads(entries_per_thread: &'static [u32], max_preemptions: usize) {
    let mut model = loom::model::Builder::new();
    model.preemption_bound = Some(max_preemptions);
    model.check(move || {
        let lock = Arc::new(BiasedLock::<rank::Leaf, _>::new(0));
        let spawn = |&entries: &u32| {
            let lock = lock.clone();
            loom::thread::spawn(move || (0..entries).for_each(|_| lock.with(|count| *count += 1)))
        };
        let threads: Vec<_> = entries_per_thread.iter().map(spawn).collect();
        threads.into_iter().for_each(|thread| thread.join().unwrap());
        assert_eq!(lock.with(|count| *count), entries_per_thread.iter().sum::<u32>());
    });
}

#[test]
fn two_threads_take_the_bias_from_each_other() {
    count_on_threads(&[3, 3], 4);
}

#[test]
fn a_third_thread_takes_it_while_the_first_is_still_entering() {
    count_on_threads(&[2, 2, 1], 3);
}

type Work = Box<dyn FnOnce() + Send>;

/// Runs on two threads what `share` makes of an instance with scratch. The scratch, the stream and
/// the pool must then be gone.
fn release_on_threads(share: fn(DeviceCache, Instance) -> [Work; 2]) {
    let on_big_stack =
        |work: Work| loom::thread::Builder::new().stack_size(1 << 17).spawn(work).unwrap();
    let mut model = loom::model::Builder::new();
    (model.preemption_bound, model.max_branches) = (Some(2), 100_000);
    let run = move || {
        let simulator = gpu_sys::sim::Simulator::new();
        let device = simulator.driver().device(0).unwrap();
        let cache = DeviceCache::with_config(&device, Config::new()).unwrap();
        let instance = cache.new_instance().unwrap();
        drop(instance.scratch(100).unwrap());
        let threads = share(cache, instance).map(on_big_stack);
        threads.into_iter().for_each(|thread| thread.join().unwrap());
        assert_eq!(simulator.calls(gpu_sys::Call::DestroyStream), 1);
        assert_eq!((simulator.ledger().total(), simulator.hazard_count()), (0, 0));
    };
    model.check(move || on_big_stack(Box::new(run)).join().unwrap());
}

fn dropping(value: impl Send + 'static) -> Work {
    Box::new(move || drop(value))
}

#[test]
fn the_last_of_two_clones_and_their_buffers_releases_once() {
    release_on_threads(|_, instance| {
        [(); 2].map(|()| dropping((instance.clone(), instance.alloc(8))))
    });
}

#[test]
fn the_last_clone_and_the_last_buffer_release_once() {
    release_on_threads(|_, instance| [dropping(instance.alloc(8)), dropping(instance)]);
}

#[test]
fn a_new_instance_may_meet_the_last_drop_of_the_old() {
    release_on_threads(|cache, instance| {
        let stream = instance.stream().clone();
        let renew = move || drop(cache.instance(&stream).unwrap().scratch(8).unwrap());
        [dropping(instance), Box::new(renew)]
    });
}
