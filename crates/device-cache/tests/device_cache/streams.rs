//! No block reaches another stream before that is safe.

use device_cache::{Config, Reuse, Strategy};
use gpu_sys::Call;

use crate::rig::*;

on_both_backends![
    busy_memory_stays_on_its_stream_and_finished_memory_serves_others,
    a_block_used_elsewhere_is_not_reused_ahead_of_that_work,
    when_memory_is_short_a_stream_waits_on_the_gpu,
    the_host_far_ahead_piles_nothing_up_with_ordered_frees,
    one_stuck_stream_holds_back_only_its_own_block,
    a_stream_that_gets_a_dead_streams_handle_does_not_get_its_busy_memory,
    allowing_waits_saves_memory_without_a_wait_on_the_host,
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
    for strategy in [Strategy::Paged, Strategy::Segments] {
        for (used_elsewhere, asker) in [(false, 2), (true, 2), (true, 0), (true, 1)] {
            let (cache, streams) = rig.cache::<3>(limited(256 * MIB).strategy(strategy));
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

fn the_host_far_ahead_piles_nothing_up_with_ordered_frees(rig: &Rig) {
    type Free = fn(device_cache::Buffer, &device_cache::Instance, &device_cache::Instance);
    let ways: [Free; 3] = [
        |buffer, a, _| buffer.free_on(a).unwrap(),
        |buffer, _, b| buffer.free_on(b).unwrap(),
        |mut buffer, a, b| buffer.record_last_use(b).and_then(|()| a.wait_for(b)).unwrap(),
    ];
    for (way, free) in ways.into_iter().enumerate() {
        let (cache, [a, b]) = rig.cache(Config::new());
        let results: Vec<_> = (0..64).map(|_| b.alloc(256).unwrap()).collect();
        // The first use of a kind of work may load code, which waits for the device.
        assert_holds(&filled(&a, 256, 0), 0);
        let (gate, host_waits) = (hold(&a), rig.calls(HOST_WAITS));
        for (result, layer) in results.iter().zip(0..) {
            if way == 1 {
                a.wait_for(&b).unwrap();
            }
            let mut buffer = filled(&a, 256 * MIB, layer);
            b.wait_for(&a).unwrap();
            buffer.record_use(&b).unwrap();
            unsafe { b.stream().copy(result.ptr(), buffer.ptr() + 255 * MIB as u64, 256) }.unwrap();
            free(buffer, &a, &b);
        }
        assert!(gate.is_holding() && rig.calls(HOST_WAITS) == host_waits);
        assert!(cache.stats().peak_reserved_bytes < 2 * 256 * MIB, "way {way}");
        gate.open();
        results.iter().zip(0..).for_each(|(result, layer)| assert_holds(result, layer));
        cache.check_invariants().unwrap();
    }
}

fn one_stuck_stream_holds_back_only_its_own_block(rig: &Rig) {
    let (cache, [a, b, c]) = rig.cache(limited(GIB));
    let (mut stuck, _gate) = (filled(&a, MIB, 1), hold(&b));
    write_on(&b, &mut stuck, 2);
    drop(stuck);
    for _ in 0..1000 {
        let mut buffer = a.alloc(64 * MIB).unwrap();
        write_on(&c, &mut buffer, 3);
        drop(buffer);
        c.stream().synchronize().unwrap();
    }
    assert!(cache.stats().peak_reserved_bytes < 256 * MIB);
    assert_eq!(refusal(a.try_alloc(2 * GIB)).pending, MIB);
}

fn a_stream_that_gets_a_dead_streams_handle_does_not_get_its_busy_memory(rig: &Rig) {
    for is_foreign in [false, true] {
        let ((cache, []), dying) = (rig.cache(Config::new()), rig.device.new_stream().unwrap());
        let instance_on = |owner: &gpu_sys::Stream| {
            let foreign =
                is_foreign.then(|| unsafe { rig.device.foreign_stream(owner.as_raw()) }.unwrap());
            cache.instance(foreign.as_ref().unwrap_or(owner)).unwrap()
        };
        let old = instance_on(&dying).alloc(8 * MIB).unwrap();
        let (handle, gate) =
            (dying.as_raw(), dying.hold(std::time::Duration::from_secs(20)).unwrap());
        unsafe { dying.fill(old.ptr(), 8 * MIB, 1) }.unwrap();
        drop((dying, old));

        let heir = rig.device.new_stream().unwrap();
        assert!(heir.as_raw() == handle || !rig.is_simulated());
        let (new, mut byte) = (instance_on(&heir).alloc(8 * MIB).unwrap(), [0]);
        unsafe { heir.fill(new.ptr(), 8 * MIB, 2) }.and_then(|()| heir.synchronize()).unwrap();
        gate.open();
        rig.device.synchronize().unwrap();
        unsafe { heir.download(new.ptr(), &mut byte) }.unwrap();
        assert_eq!(byte, [2]);
        drop(new);
        cache.trim().unwrap();
        assert_eq!(cache.stats().reserved_bytes, 0);
    }
}

fn allowing_waits_saves_memory_without_a_wait_on_the_host(rig: &Rig) {
    for (reuse, blocks) in [(Reuse::Finished, 4), (Reuse::Wait, 1)] {
        let (cache, instances) = rig.cache::<4>(Config::new().reuse(reuse));
        let (gate, mut last) = (hold(&instances[0]), None);
        for (instance, value) in instances.iter().zip(1..) {
            drop(last.take());
            instance.stream().wait_stream(instances[0].stream()).unwrap();
            last = Some(filled(instance, 64 * MIB, value));
        }
        assert!(gate.is_holding());
        assert_eq!(cache.stats().reserved_bytes, blocks * 64 * MIB);
        gate.open();
        rig.device.synchronize().unwrap();
        assert_holds(&last.unwrap(), 4);
    }
}

#[test]
fn strict_streams_pass_memory_only_through_the_driver() {
    let rig = Rig::sim();
    let (cache, [a, b]) = rig.cache(limited(2 * GIB).reuse(Reuse::Never));
    let (on_a, survivor) = (filled(&a, 800 * MIB, 1), filled(&a, 2 * MIB, 1));
    let beside_survivor = a.alloc(2 * MIB).unwrap().ptr();
    drop(on_a);
    a.stream().synchronize().unwrap();
    let _on_b = filled(&b, 800 * MIB, 2);
    assert!(cache.stats().reserved_bytes > 1600 * MIB);
    let _more = filled(&b, GIB, 3);
    assert!(rig.calls(&[Call::ReleasePage]) > 1 && rig.calls(&[Call::WaitOnStream]) == 0);
    assert_ne!(b.alloc(2 * MIB).unwrap().ptr(), beside_survivor);
    assert_eq!(a.alloc(2 * MIB).unwrap().ptr(), beside_survivor);
    assert_holds(&survivor, 1);
}

#[test]
fn a_busy_stream_does_not_hoard_what_it_was_handed() {
    let rig = Rig::sim_with(gpu_sys::sim::Config::new().progress(gpu_sys::sim::Progress::Lag(10)));
    let (cache, [big, little]) = rig.cache(Config::new());
    for _ in 0..100 {
        for (instance, len) in [(&big, 512 * MIB), (&little, 8 * MIB)] {
            for _ in 0..50 {
                drop(filled(instance, len, 1));
                rig.simulator().tick();
            }
        }
    }
    assert!(cache.stats().peak_reserved_bytes < 600 * MIB, "{:?}", cache.stats());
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
