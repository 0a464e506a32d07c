//! Random work from many threads. Every byte is checked, so an early reuse or an overlap shows.

use std::ops::Range;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use gpu_sys::sim::{self, Fault, Progress};
use gpu_sys::{Call, ErrorKind};
use numa_host::{Backing, Config, Host, IdSet, Kernel, PinnedBuffer, Placement, Policy};

use crate::rig::{Rig, download, eventually, filled, upload};
use crate::{KIB, MIB};

const THREADS: u64 = 4;
const LENS: [usize; 6] = [1, 256, 1000, 70 * KIB, 300 * KIB, 700 * KIB];

fn threads_share_one_cache(rig: &Rig, seed: u64, steps: usize) {
    let cache = rig.cache(Config::new().limit(24 * MIB));
    let passed_on: Mutex<Vec<(PinnedBuffer<u8>, u8)>> = Mutex::default();
    let work = |mut random: fastrand::Rng| {
        let ([stream], ptr) = (rig.streams(), rig.on_device(MIB, 0));
        for _ in 0..steps {
            let (len, value) = (random.choice(LENS).unwrap(), random.u8(..));
            let mut buffer = filled(&cache, len, value);
            if random.bool() {
                upload(&buffer, &stream, ptr);
                drop(buffer);
                buffer = filled(&cache, len, !value);
                download(&mut buffer, &stream, ptr);
            }
            let taken = {
                let mut buffers = passed_on.lock().unwrap();
                buffers.push((buffer, value));
                (buffers.len() > 6).then(|| buffers.swap_remove(random.usize(..6)))
            };
            if let Some((buffer, value)) = taken.filter(|_| random.u8(..8) > 0) {
                assert!(buffer.read().unwrap().iter().all(|byte| byte == value));
            }
            match random.u8(..100) {
                0 => assert!(cache.trim().is_ok()),
                1..10 => assert!(cache.stats().pinned_bytes <= 24 * MIB),
                _ => {}
            }
        }
    };
    std::thread::scope(|scope| {
        for thread in 0..THREADS {
            scope.spawn(move || work(fastrand::Rng::with_seed(seed * THREADS + thread)));
        }
    });
    drop(passed_on);
    cache.trim().unwrap();
    let stats = cache.stats();
    assert_eq!((stats.pinned_bytes, stats.allocations), (0, stats.frees));
}

#[test]
fn threads_share_one_cache_on_the_simulator() {
    for seed in 0..3 {
        threads_share_one_cache(
            &Rig::sim_with(sim::Config::new().progress(Progress::Seeded(seed))),
            seed,
            400,
        );
    }
}

#[cfg(feature = "cuda")]
#[test]
#[ignore = "needs a GPU"]
fn threads_share_one_cache_on_a_gpu() {
    threads_share_one_cache(&Rig::cuda(), 0, 3000);
}

#[test]
fn a_thread_that_keeps_missing_starves_no_other() {
    struct Slow;

    impl Kernel for Slow {
        fn bind(&self, _: Range<usize>, _: Policy, _: &IdSet) -> std::io::Result<()> {
            std::thread::sleep(Duration::from_millis(2));
            Ok(())
        }
    }

    let (rig, host) = (Rig::sim(), Host::new().unwrap().with_kernel(Slow));
    let cache = rig
        .cache(Config::new().host(host).placement(Placement::Interleaved).backing(Backing::Mapped));
    rig.simulator()
        .inject(Fault::after(0).of(Call::Register).with(ErrorKind::InvalidArgument).lasting());
    let has_trimmed = AtomicBool::new(false);
    std::thread::scope(|scope| {
        let missing = scope.spawn(|| {
            (0..2000).any(|_| cache.alloc::<u8>(1).is_err() && has_trimmed.load(Relaxed))
        });
        eventually(|| rig.simulator().calls(Call::Register) > 0);
        (0..20).for_each(|_| assert_eq!(cache.trim(), Ok(0)));
        has_trimmed.store(true, Relaxed);
        assert!(missing.join().unwrap(), "the trims got their turn only when the misses had ended");
    });
}

#[test]
fn no_two_threads_get_the_same_hit() {
    let rig = Rig::sim();
    let cache = rig.cache(Config::new());
    let hit = |thread: u64| {
        let mut buffer = cache.alloc::<u64>(1).unwrap();
        let mut guard = buffer.write().unwrap();
        guard.fill(thread);
        assert_eq!(std::hint::black_box(&guard).get(0), Some(thread));
    };
    std::thread::scope(|scope| {
        for thread in 0..THREADS {
            scope.spawn(move || (0..200_000).for_each(|_| hit(thread)));
        }
        (0..200).for_each(|_| assert!(cache.trim().is_ok()));
    });
    assert_eq!([cache.stats().allocations, cache.stats().frees], [THREADS * 200_000; 2]);
}
