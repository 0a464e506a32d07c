//! Eight threads on eight slow streams, with every block checked. The same run must find wrong
//! words once the ordering is taken away.

use std::time::Duration;

use device_cache::{Config, DeviceCache, Instance, Reuse};
use gpu_sys::sim::{self, Progress, Simulator};
use gpu_sys::{Device, Stream};

use crate::rig::*;

const WIDTH: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Ordering {
    Kept,
    /// Uses on other streams are not declared.
    UsesHidden,
    /// The cache watches idle streams while the work runs on others, so all memory looks finished.
    StreamsHidden,
}

fn wrong_words(device: &Device, config: Config, ordering: Ordering, rounds: u32) -> u64 {
    let cache = DeviceCache::with_config(device, config).unwrap();
    let instances: [Instance; WIDTH] = std::array::from_fn(|_| cache.new_instance().unwrap());
    let streams: [Stream; WIDTH] = instances.each_ref().map(|instance| match ordering {
        Ordering::StreamsHidden => device.new_stream().unwrap(),
        _ => instance.stream().clone(),
    });
    let (counters, mut counts) = (device.alloc(8 * WIDTH).unwrap(), [0; 8 * WIDTH]);
    unsafe { streams[0].upload(counters.ptr(), &counts) }.unwrap();

    let work = |thread: u32| {
        let mut random = fastrand::Rng::with_seed(thread.into());
        for round in 0..rounds {
            let (own, other, word) =
                (random.usize(..WIDTH), random.usize(..WIDTH), thread << 24 | round);
            let len = 4 * random.usize(1..=1 << random.clone().u32(8..23));
            let mut buffer = instances[own].alloc(len).unwrap();
            let (ptr, pause) = (buffer.ptr(), Duration::from_micros(random.u64(..300)));
            let check_late = |index: usize| unsafe {
                streams[index].delay(pause).unwrap();
                streams[index]
                    .count_unequal_words(ptr, len / 4, word, counters.ptr() + 8 * index as u64)
                    .unwrap();
            };
            unsafe { streams[own].fill_words(ptr, len / 4, word) }.unwrap();
            if ordering != Ordering::StreamsHidden && random.bool() {
                instances[other].wait_for(&instances[own]).unwrap();
                check_late(other);
                match (ordering, random.u8(..3)) {
                    (Ordering::UsesHidden, _) => {}
                    (_, 0) => buffer.record_use(&instances[other]).unwrap(),
                    (_, 1) => buffer.record_last_use(&instances[other]).unwrap(),
                    _ => buffer.free_on(&instances[other]).unwrap(),
                }
            } else {
                check_late(own);
            }
            if ordering == Ordering::Kept && random.u16(..500) == 0 {
                cache.trim().unwrap();
            }
        }
    };
    std::thread::scope(|scope| {
        (0..WIDTH as u32).for_each(|thread| drop(scope.spawn(move || work(thread))))
    });
    device.synchronize().unwrap();
    cache.check_invariants().unwrap();
    unsafe { streams[0].download(counters.ptr(), &mut counts) }.unwrap();
    counts.as_chunks::<8>().0.iter().map(|&count| u64::from_le_bytes(count)).sum()
}

fn configs() -> impl Iterator<Item = Config> {
    let of_strategies = STRATEGIES.map(|strategy| Config::new().strategy(strategy));
    let of_reuse = [Reuse::Wait, Reuse::Never].map(|reuse| Config::new().reuse(reuse));
    of_strategies
        .into_iter()
        .chain(of_reuse)
        .chain([limited(512 * MIB), Config::new().poison(true)])
}

#[test]
fn no_word_is_wrong_on_the_simulator() {
    for (config, seed) in configs().zip(0..) {
        let rig = Rig::sim_with(sim::Config::new().progress(Progress::Seeded(seed)));
        assert_eq!(wrong_words(&rig.device, config.clone(), Ordering::Kept, 300), 0, "{config:?}");
    }
}

#[test]
fn without_the_ordering_the_simulator_finds_races() {
    for ordering in [Ordering::UsesHidden, Ordering::StreamsHidden] {
        let simulator = Simulator::new();
        wrong_words(&simulator.driver().device(0).unwrap(), Config::new(), ordering, 300);
        assert!(simulator.hazard_count() > 0, "{ordering:?}");
    }
}

#[cfg(feature = "cuda")]
#[test]
#[ignore = "needs a GPU"]
fn no_word_is_wrong_on_a_gpu_until_the_ordering_is_taken_away() {
    let rig = Rig::cuda();
    for config in configs() {
        assert_eq!(wrong_words(&rig.device, config.clone(), Ordering::Kept, 1000), 0, "{config:?}");
    }
    for ordering in [Ordering::UsesHidden, Ordering::StreamsHidden] {
        assert!(wrong_words(&rig.device, Config::new(), ordering, 1000) > 0, "{ordering:?}");
    }
}
