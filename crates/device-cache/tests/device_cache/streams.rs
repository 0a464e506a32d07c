//! No block reaches another stream before that is safe.

use device_cache::{Backing, Config};
use gpu_sys::Call;

use crate::rig::*;

on_both_backends![
    busy_memory_stays_on_its_stream_and_finished_memory_serves_others,
    a_block_used_elsewhere_is_not_reused_ahead_of_that_work,
    when_memory_is_short_a_stream_waits_on_the_gpu,
    threads_that_share_a_stream_and_free_for_each_other_never_overlap,
];

fn busy_memory_stays_on_its_stream_and_finished_memory_serves_others(rig: &Rig) {
    let (cache, [a, b]) = rig.cache(Config::new());
    let gate = hold(&a);
    drop(filled(&a, 64 * MIB, 1));
    let first = filled(&b, 64 * MIB, 2);
    assert_holds(&first, 2);
    assert!(gate.is_holding());
    gate.open();
    a.stream().synchronize().unwrap();
    let second = filled(&b, 64 * MIB, 3);
    assert_eq!(cache.stats().reserved_bytes, 128 * MIB);
    assert_holds(&first, 2);
    assert_holds(&second, 3);
}

fn a_block_used_elsewhere_is_not_reused_ahead_of_that_work(rig: &Rig) {
    for len in [1000, 64 * MIB] {
        let (_, [a, b]) = rig.cache(Config::new());
        let (mut shared, gate) = (filled(&a, len, 1), hold(&b));
        write_on(&b, &mut shared, 2);
        drop(shared);
        let next = filled(&a, len, 3);
        a.stream().synchronize().unwrap();
        gate.open();
        b.stream().synchronize().unwrap();
        assert_holds(&next, 3);
    }
}

fn when_memory_is_short_a_stream_waits_on_the_gpu(rig: &Rig) {
    for backing in [Backing::Pages, Backing::Segments] {
        for (used_elsewhere, asker) in [(false, 2), (true, 2), (true, 0), (true, 1)] {
            let (cache, streams) = rig.cache::<3>(limited(256 * MIB).backing(backing));
            let gate = hold(&streams[usize::from(used_elsewhere)]);
            let mut old = filled(&streams[0], 256 * MIB, 1);
            if used_elsewhere {
                write_on(&streams[1], &mut old, 2);
            }
            drop(old);
            let new = filled(&streams[asker], 256 * MIB, 3);
            assert!(gate.is_holding());
            gate.open();
            rig.device.synchronize().unwrap();
            assert_holds(&new, 3);
            cache.check_invariants().unwrap();
        }
    }
}

fn threads_that_share_a_stream_and_free_for_each_other_never_overlap(rig: &Rig) {
    let (cache, instances) = rig.cache::<2>(Config::new());
    let exchange = std::sync::Mutex::new(Vec::new());
    let work = |thread: u64| {
        let mut random = fastrand::Rng::with_seed(thread);
        for _ in 0..300 {
            let (len, value) = (random.usize(1..=1 << random.clone().u32(8..25)), random.u8(..));
            let mine = (filled(&instances[thread as usize % 2], len, value), value);
            let theirs = {
                let mut exchange = exchange.lock().unwrap();
                exchange.push(mine);
                (exchange.len() > 20).then(|| exchange.swap_remove(random.usize(..20)))
            };
            theirs.inspect(|(buffer, value)| assert_holds(buffer, *value));
            if random.u8(..50) == 0 {
                cache.trim().unwrap();
                cache.check_invariants().unwrap();
            }
        }
    };
    std::thread::scope(|scope| (0..6).for_each(|thread| drop(scope.spawn(move || work(thread)))));
    assert_eq!(cache.stats().live_buffers, 20);
}

#[test]
fn streams_are_not_ordered_behind_each_other_while_there_is_room() {
    let rig = Rig::sim();
    let (_, instances) = rig.cache::<4>(Config::new());
    for round in 0..100 {
        drop(filled(&instances[round % 4], (round + 2) * MIB, 1));
    }
    assert_eq!(rig.simulator().calls(Call::WaitOnStream), 0);
}

#[test]
fn streams_side_by_side_stop_taking_from_each_other() {
    let rig = Rig::sim();
    let (_, instances) = rig.cache::<4>(Config::new());
    let round = || drop(instances.each_ref().map(|instance| instance.alloc(30 * MIB).unwrap()));
    (0..10).for_each(|_| round());
    let calls = rig.simulator().total_calls();
    (0..5000).for_each(|_| round());
    assert_eq!(rig.simulator().total_calls(), calls);
}

#[test]
fn a_thousand_streams_do_not_exhaust_the_address_space() {
    let rig = Rig::sim();
    let (cache, []) = rig.cache(Config::new());
    let on_new_stream = |_| {
        let instance = cache.new_instance().unwrap();
        [filled(&instance, 100, 1), filled(&instance, 3 * MIB, 1)]
    };
    let buffers: Vec<_> = (0..1000).map(on_new_stream).collect();
    assert!(rig.simulator().ledger().address_ranges <= 3);
    assert!(cache.stats().reserved_bytes < 3500 * MIB);
    drop(buffers);
    assert_eq!(rig.simulator().ledger().streams, 0);
    cache.trim().unwrap();
    assert_eq!((cache.stats().reserved_bytes, rig.simulator().ledger().events), (0, 0));
}
