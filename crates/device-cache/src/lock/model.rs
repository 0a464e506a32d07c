//! The shipped lock under every interleaving that loom can make.

use loom::sync::Arc;

use super::BiasedLock;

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
