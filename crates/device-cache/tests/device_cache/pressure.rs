//! What happens when memory is short.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use device_cache::{Buffer, Config, DeviceCache, Instance, Reuse, Strategy};
use gpu_sys::{Call, sim};

use crate::rig::*;

on_both_backends![
    the_first_call_gets_the_block_that_recovery_frees,
    a_no_wait_attempt_neither_waits_nor_orders_streams,
    waits_on_the_host_are_bounded,
    a_stream_is_not_tied_to_a_stuck_one_whose_memory_it_does_not_need,
    a_guard_keeps_drops_and_recovery_from_freeing_during_a_collective,
];

fn the_first_call_gets_the_block_that_recovery_frees(rig: &Rig) {
    for strategy in [Strategy::Paged, Strategy::Segments] {
        let (_, [a, b]) = rig.cache(limited(GIB).strategy(strategy));
        drop([(); 2].map(|()| a.alloc(512 * MIB).unwrap()));
        let [mut used, _neighbours @ ..] = [(); 4].map(|()| filled(&a, 256 * MIB, 1));
        let gate = hold(&b);
        write_on(&b, &mut used, 2);
        drop(used);
        let opener = std::thread::spawn(move || {
            (std::thread::sleep(Duration::from_millis(20)), gate.open())
        });
        assert_holds(&filled(&a, 256 * MIB, 3), 3);
        opener.join().unwrap();
    }
}

fn a_no_wait_attempt_neither_waits_nor_orders_streams(rig: &Rig) {
    for strategy in [Strategy::Paged, Strategy::Segments] {
        let config = limited(256 * MIB)
            .strategy(strategy)
            .on_pressure(|_| panic!("it was not to be called"));
        let (_, [a, b]) = rig.cache(config);
        let gate = hold(&a);
        drop(filled(&a, 256 * MIB, 1));
        assert_eq!(refusal(b.try_alloc(256 * MIB)).pending, 256 * MIB);
        assert!(gate.is_holding() && b.stream().is_idle().unwrap());
        gate.open();
        a.stream().synchronize().unwrap();
        b.try_alloc(256 * MIB).unwrap();
    }
}

fn waits_on_the_host_are_bounded(rig: &Rig) {
    let config =
        limited(256 * MIB).strategy(Strategy::Segments).max_wait(Duration::from_millis(20));
    let ((_, [a]), unrelated) = (rig.cache(config), rig.device.new_stream().unwrap());
    drop((a.alloc(200 * MIB), rig.device.alloc(256)));
    let gate = unrelated.hold(Duration::from_secs(20)).unwrap();
    assert_eq!(refusal(a.alloc(256 * MIB)).cached, 200 * MIB);
    assert!(gate.is_holding());
    gate.open();
    rig.device.synchronize().unwrap();
    a.alloc(256 * MIB).unwrap();
}

fn a_guard_keeps_drops_and_recovery_from_freeing_during_a_collective(rig: &Rig) {
    for strategy in STRATEGIES {
        let (cache, [first_rank, second_rank]) = rig.cache(limited(64 * MIB).strategy(strategy));
        let buffer = filled(&second_rank, 32 * MIB, 1);
        // The first rank's kernel waits for what the second has yet to launch.
        let (guard, kernel) = (rig.device.hold_off_frees(), hold(&first_rank));
        let host_waits = rig.calls(HOST_WAITS);
        drop(buffer);
        if let Ok(mut buffer) = second_rank.alloc(64 * MIB) {
            buffer.fill(2).unwrap();
        }
        assert!(cache.trim().unwrap() == 0 || strategy == Strategy::Paged);
        assert!(kernel.is_holding(), "{strategy}");
        assert!(rig.calls(HOST_WAITS) == host_waits, "{strategy}");
        second_rank.stream().synchronize().unwrap();
        assert!(kernel.is_holding(), "{strategy}");
        drop((kernel, guard));
        assert_holds(&filled(&second_rank, 64 * MIB, 2), 2);
        drop((cache, first_rank, second_rank));
        rig.device.synchronize().unwrap();
    }
}

#[test]
fn the_callback_runs_last_and_outside_all_locks_and_may_make_room() {
    type Shared = Option<(DeviceCache, Instance, Vec<Buffer>)>;
    let (shared, calls) = (Arc::new(Mutex::<Shared>::new(None)), Arc::new(AtomicUsize::new(0)));
    let evict_one = {
        let (shared, calls) = (shared.clone(), calls.clone());
        move |report: &device_cache::OutOfMemory| {
            calls.fetch_add(1, SeqCst);
            let mut shared = shared.lock().unwrap();
            let (cache, instance, evictable) = shared.as_mut().unwrap();
            assert_eq!(cache.stats().allocated_bytes, report.live);
            assert!(instance.alloc(GIB).is_err(), "and does not call back again");
            drop(evictable.pop());
            true
        }
    };
    let rig = Rig::sim();
    let (cache, [a, b]) = rig.cache(limited(GIB).on_pressure(evict_one));
    let (_pinned, evictable) =
        (filled(&a, 256 * MIB, 1), (0..4).map(|_| filled(&b, 128 * MIB, 1)).collect());
    *shared.lock().unwrap() = Some((cache, a.clone(), evictable));
    drop(filled(&b, 256 * MIB, 1));

    let calls_for = |len| (a.alloc(len).is_ok(), calls.swap(0, SeqCst));
    assert_eq!(calls_for(256 * MIB), (true, 0));
    assert_eq!(calls_for(512 * MIB), (true, 2));
    assert_eq!(calls_for(2 * GIB), (false, 0));
    assert_eq!(calls_for(900 * MIB), (false, 3));
    shared.lock().unwrap().take();
}

#[test]
fn headroom_is_left_for_other_libraries() {
    for strategy in STRATEGIES {
        let rig = Rig::sim_with(sim::Config::new().capacity(GIB));
        let (_, [a]) = rig.cache(Config::new().strategy(strategy).headroom(256 * MIB));
        let _theirs = rig.device.alloc(256 * MIB).unwrap();
        let ours: Vec<_> = std::iter::from_fn(|| a.alloc(64 * MIB).ok()).collect();
        let report = refusal(a.alloc(1));
        assert_eq!(
            (ours.len(), report.device_free, report.headroom),
            (8, Some(256 * MIB), 256 * MIB)
        );
    }
}

#[test]
fn a_driver_without_device_events_waits_for_the_device_instead() {
    let rig = Rig::sim_with(sim::Config::new().device_events(false));
    let ((cache, [a]), owner) = (rig.cache(limited(64 * MIB)), rig.device.new_stream().unwrap());
    let foreign = unsafe { rig.device.foreign_stream(owner.as_raw()) }.unwrap();
    let buffer = cache.instance(&foreign).unwrap().alloc(64 * MIB).unwrap();
    unsafe { owner.fill(buffer.ptr(), buffer.len(), 1) }.unwrap();
    drop((owner, buffer));
    assert_eq!(refusal(a.try_alloc(64 * MIB)).pending, 64 * MIB);
    assert_holds(&filled(&a, 64 * MIB, 2), 2);
    assert_eq!(rig.calls(&[Call::SynchronizeDevice]), 1);
}

fn a_stream_is_not_tied_to_a_stuck_one_whose_memory_it_does_not_need(rig: &Rig) {
    for reuse in [Reuse::Finished, Reuse::Wait] {
        let (_, [a, stuck, slow]) = rig.cache(limited(260 * MIB).reuse(reuse));
        let (mut scrap, gate) = (filled(&a, 1000, 1), hold(&stuck));
        write_on(&stuck, &mut scrap, 2);
        slow.stream().delay(Duration::from_millis(20)).unwrap();
        drop((scrap, filled(&slow, 256 * MIB, 3)));
        assert_holds(&filled(&a, 256 * MIB, 4), 4);
        assert!(gate.is_holding());
    }
}

#[test]
fn no_stream_is_made_to_wait_for_a_collectives_kernel() {
    let rig = Rig::sim();
    let (_, [first_rank, second_rank]) = rig.cache(limited(64 * MIB));
    drop(filled(&first_rank, 64 * MIB, 1));
    let _collective = (rig.device.hold_off_frees(), hold(&first_rank));
    assert_eq!(refusal(second_rank.alloc(64 * MIB)).pending, 64 * MIB);
    assert!(second_rank.stream().is_idle().unwrap());
}

#[test]
fn another_threads_guard_is_waited_out() {
    let rig = Rig::sim();
    let (_, [a]) = rig.cache(limited(64 * MIB).strategy(Strategy::Segments));
    drop(a.alloc(32 * MIB));
    let guard = rig.device.hold_off_frees();
    std::thread::scope(|scope| {
        let request = scope.spawn(|| a.alloc(64 * MIB));
        std::thread::sleep(Duration::from_millis(20));
        assert_eq!(rig.calls(&[Call::Free]), 0);
        drop(guard);
        request.join().unwrap().unwrap();
    });
}

#[test]
fn idle_scratch_and_deferred_buffers_make_room() {
    /// As a graph's buffer when the graph has gone.
    struct Kept(DeviceCache, Option<Buffer>);
    impl gpu_sys::Deferred for Kept {
        fn try_release(&mut self, _: bool) -> bool {
            self.1.take().is_some() && self.0.stats().live_buffers == 1
        }
    }
    let rig = Rig::sim();
    let (cache, [a, b]) = rig.cache(limited(GIB));
    drop(b.scratch(256 * MIB).unwrap());
    rig.device.defer_untried(Kept(cache, a.alloc(768 * MIB).ok()));
    a.alloc(GIB).unwrap();
}

#[test]
fn a_callback_that_evicts_little_from_another_pool_is_called_until_that_is_enough() {
    let (rig, evictable) = (Rig::sim(), Arc::new(Mutex::new(Vec::new())));
    let shared = evictable.clone();
    let (cache, [a]) =
        rig.cache(limited(GIB).on_pressure(move |_| shared.lock().unwrap().pop().is_some()));
    let other = cache.create_pool("entries", Config::new()).unwrap().new_instance().unwrap();
    evictable.lock().unwrap().extend((0..400).map(|_| other.alloc(2 * MIB).unwrap()));
    a.alloc(512 * MIB).unwrap();
    assert_eq!(std::mem::take(&mut *evictable.lock().unwrap()).len(), 256);
}

type Pages = Arc<Mutex<VecDeque<Buffer>>>;

/// A cache whose callback evicts the oldest of some pages.
fn evicting(rig: &Rig, limit: usize) -> (DeviceCache, Instance, Pages) {
    let pages = Pages::default();
    let shared = pages.clone();
    let evict = move |_: &_| {
        let oldest = shared.lock().unwrap().pop_front();
        oldest.is_some()
    };
    let (cache, [a]) = rig.cache(limited(limit).on_pressure(evict));
    (cache, a, pages)
}

#[test]
fn threads_that_take_what_the_callback_frees_get_no_refusal() {
    let rig = Rig::sim();
    let (cache, shared, pages) = evicting(&rig, 64 * MIB);
    std::thread::scope(|scope| {
        for instance in
            [shared.clone(), shared, cache.new_instance().unwrap(), cache.new_instance().unwrap()]
        {
            let pages = &pages;
            scope.spawn(move || {
                for _ in 0..3000 {
                    let page = instance.alloc(2 * MIB).unwrap();
                    pages.lock().unwrap().push_back(page);
                }
            });
        }
    });
    pages.lock().unwrap().clear();
}

#[test]
fn a_callback_whose_room_another_takes_at_once_is_called_again() {
    let (rig, rival) = (Rig::sim(), Arc::new(Mutex::new((None::<Instance>, Vec::new(), 0))));
    let shared = rival.clone();
    let (_cache, [a]) = rig.cache(limited(8 * MIB).on_pressure(move |_| {
        let (instance, pages, calls) = &mut *shared.lock().unwrap();
        drop(pages.pop());
        *calls += 1;
        pages.extend((*calls < 5).then(|| instance.as_ref().unwrap().alloc(2 * MIB).unwrap()));
        true
    }));
    *rival.lock().unwrap() =
        (Some(a.clone()), (0..4).map(|_| a.alloc(2 * MIB).unwrap()).collect(), 0);
    a.alloc(2 * MIB).unwrap();
    assert_eq!(std::mem::take(&mut *rival.lock().unwrap()).2, 5);
}

#[test]
fn the_callback_is_called_as_often_as_a_large_request_needs() {
    let rig = Rig::sim();
    let (_cache, a, pages) = evicting(&rig, 128 * MIB);
    pages.lock().unwrap().extend(std::iter::from_fn(|| a.try_alloc(64 * KIB).ok()));
    a.alloc(100 * MIB).unwrap();
    assert_eq!(std::mem::take(&mut *pages.lock().unwrap()).len(), 28 * 16);
}

#[test]
fn a_named_pool_calls_the_caches_callback_but_not_against_a_limit_of_its_own() {
    let rig = Rig::sim();
    let (cache, a, pages) = evicting(&rig, 64 * MIB);
    pages.lock().unwrap().extend((0..6).map(|_| a.alloc(8 * MIB).unwrap()));
    let named = cache.create_pool("kv", limited(40 * MIB)).unwrap().new_instance().unwrap();
    let _first = named.alloc(32 * MIB).unwrap();
    refusal(named.alloc(16 * MIB));
    assert_eq!(std::mem::take(&mut *pages.lock().unwrap()).len(), 4);
}

#[test]
fn small_blocks_freed_onto_another_stream_do_not_pile_up_there() {
    for strategy in [Strategy::Paged, Strategy::Segments] {
        let rig = Rig::sim();
        let (cache, [a, b]) = rig.cache(Config::new().strategy(strategy));
        (0..4000).for_each(|_| a.alloc(512 * KIB).unwrap().free_on(&b).unwrap());
        assert!(cache.stats().peak_reserved_bytes < 192 * MIB, "{strategy}");
    }
}
