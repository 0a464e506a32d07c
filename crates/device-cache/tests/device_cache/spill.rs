//! Requests that the device or the limit cannot meet get pages in host memory.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use device_cache::{
    Buffer, Config, DeviceCache, ErrorKind, FirstSpill, NoSpillWarning, NotSpilled, Reuse,
    Strategy, Unspill, Watcher, cold, cold_beside, no_spill,
};
use gpu_sys::sim::{self, Fault};
use gpu_sys::{Call, CaptureMode, ErrorKind as DriverError};

use crate::rig::*;

on_both_backends!(
    only_the_missing_pages_spill,
    holes_and_other_streams_idle_memory_are_used_first,
    new_blocks_prefer_the_device_and_a_repeat_makes_no_page,
    small_and_aligned_blocks_spill,
    cold_blocks_leave_room_for_the_peak,
    spilled_blocks_move_back_with_their_addresses_and_bytes,
    a_spilled_block_waits_for_the_streams_that_used_it,
    long_idle_host_pages_are_returned,
);

fn spilling(limit: usize) -> Config {
    limited(limit).spill(GIB).watcher(Arc::new(NoSpillWarning))
}

fn as_under_a_framework(config: Config) -> Config {
    config.reuse(Reuse::Never).hidden_waits(true).hidden_captures(true).max_wait(Duration::MAX)
}

/// How many of the buffer's bytes are on the host.
fn on_host(cache: &DeviceCache, buffer: &Buffer) -> usize {
    cache.check_invariants().unwrap();
    let snapshot = cache.snapshot().unwrap();
    snapshot.check().unwrap();
    let in_pool = |pool: &device_cache::snapshot::Pool| {
        let block = pool.blocks.iter().find(|block| block.ptr == buffer.ptr())?;
        Some(block.pieces.iter().map(|piece| pool.host_ranges().bytes_in(piece)).sum::<u64>())
    };
    snapshot.pools.iter().find_map(in_pool).unwrap() as usize
}

fn only_the_missing_pages_spill(rig: &Rig) {
    let (cache, [a]) = rig.cache(spilling(100 * MIB));
    let (resident, spilled) = (filled(&a, 60 * MIB, 1), filled(&a, 64 * MIB, 2));
    assert_eq!((on_host(&cache, &resident), on_host(&cache, &spilled)), (0, 24 * MIB));
    let stats = cache.stats();
    assert_eq!((stats.peak_reserved_bytes, stats.spilled_bytes), (100 * MIB, 24 * MIB));
    assert_eq!((stats.allocated_bytes, stats.out_of_memory), (124 * MIB, 0));
    assert_holds(&resident, 1);
    assert_holds(&spilled, 2);
    assert!(cache.snapshot().unwrap().to_string().contains("24.0 MiB spilled to the host"));

    // This one is longer than the limit itself.
    drop((resident, spilled));
    assert_eq!(on_host(&cache, &filled(&a, 130 * MIB, 3)), 30 * MIB);
    assert_eq!(cache.trim().unwrap(), 100 * MIB);
    assert_eq!((cache.spilled_by_all_pools(), cache.peak_spilled_by_all_pools()), (0, 30 * MIB));
}

fn holes_and_other_streams_idle_memory_are_used_first(rig: &Rig) {
    for config in [spilling(120 * MIB), as_under_a_framework(spilling(120 * MIB))] {
        let (cache, [a, b]) = rig.cache(config.clone());
        let named = cache.create_pool("named", config).unwrap();
        let kept = every_second(&a, 8, 10 * MIB);
        drop((filled(&b, 20 * MIB, 1), filled(&named.new_instance().unwrap(), 20 * MIB, 1)));
        let spilled = filled(&a, 90 * MIB, 9);
        assert_eq!(on_host(&cache, &spilled), 10 * MIB);
        assert_holds(&spilled, 9);
        kept.iter().for_each(|(buffer, value)| assert_holds(buffer, *value));
    }
}

fn new_blocks_prefer_the_device_and_a_repeat_makes_no_page(rig: &Rig) {
    for config in [spilling(100 * MIB), as_under_a_framework(spilling(100 * MIB))] {
        let (cache, [a]) = rig.cache(config);
        let spike = || [(); 5].map(|()| filled(&a, 30 * MIB, 1));
        drop(spike());
        let calls = cache.stats().driver_calls;
        let usual = [(); 3].map(|()| filled(&a, 30 * MIB, 1));
        assert_eq!(usual.each_ref().map(|buffer| on_host(&cache, buffer)), [0; 3]);
        drop(usual);
        assert_eq!(spike().each_ref().map(|it| on_host(&cache, it) / MIB), [0, 0, 0, 20, 30]);
        assert_eq!((cache.stats().driver_calls, cache.stats().spilled_bytes), (calls, 50 * MIB));
        assert!(cache.largest_free_block() <= 100 * MIB);
    }
}

fn small_and_aligned_blocks_spill(rig: &Rig) {
    let (cache, [a]) = rig.cache(spilling(20 * MIB));
    let _full = filled(&a, 20 * MIB, 1);
    let small = Vec::from_iter((0..100).map(|value| filled(&a, 10 * KIB, value)));
    assert_eq!(cache.stats().spilled_bytes, 2 * MIB);
    for (len, align) in [(KIB, 64 * KIB), (3 * MIB, 4 * MIB)] {
        let mut aligned = a.alloc_aligned(len, align).unwrap();
        aligned.fill(255).unwrap();
        assert_eq!((aligned.ptr() % align as u64, on_host(&cache, &aligned)), (0, len));
    }
    small.iter().zip(0..).for_each(|(buffer, value)| assert_holds(buffer, value));
}

fn cold_blocks_leave_room_for_the_peak(rig: &Rig) {
    let (cache, [a]) = rig.cache(spilling(200 * MIB));
    let peak = || [(); 4].map(|()| filled(&a, 30 * MIB, 1));
    drop(peak());
    let state = {
        let _cold = cold();
        [50, 50, 20].map(|len| filled(&a, len * MIB, 2))
    };
    let [first, second, third] = state.each_ref().map(|buffer| on_host(&cache, buffer) / MIB);
    assert!(first == 0 && (22..=30).contains(&second) && second + third <= 50, "{second}, {third}");
    assert_eq!(peak().each_ref().map(|buffer| on_host(&cache, buffer)), [0; 4]);
    state.iter().for_each(|buffer| assert_holds(buffer, 2));

    // The next job has a peak of its own.
    drop(state);
    cache.trim().unwrap();
    let _cold = cold();
    assert_eq!(on_host(&cache, &filled(&a, 150 * MIB, 3)), 0);
    let _cold = cold_beside(190 * MIB);
    assert!(on_host(&cache, &filled(&a, 150 * MIB, 3)) >= 140 * MIB);
}

fn spilled_blocks_move_back_with_their_addresses_and_bytes(rig: &Rig) {
    let (cache, [a]) = rig.cache(spilling(100 * MIB));
    let ballast = [filled(&a, 40 * MIB, 1), filled(&a, 40 * MIB, 1)];
    let hot = filled(&a, 60 * MIB, 2);
    let state = {
        let _cold = cold();
        filled(&a, 30 * MIB, 3)
    };
    let unspill = |which| unsafe { cache.unspill(which) }.unwrap() / MIB;
    assert_eq!(unspill(Unspill::All), 0);
    let [first, second] = ballast;
    drop(first);
    assert_eq!(unspill(Unspill::All), 40);
    assert_eq!([&hot, &state].map(|buffer| on_host(&cache, buffer)), [0, 30 * MIB]);
    drop(second);
    assert_eq!((unspill(Unspill::LeaveCold), unspill(Unspill::All)), (0, 30));
    assert_eq!((cache.stats().reserved_bytes, cache.spilled_by_all_pools()), (90 * MIB, 0));
    assert_holds(&hot, 2);
    assert_holds(&state, 3);

    // The pages that have moved serve the next request, like any others.
    drop((hot, state));
    let mut whole = a.try_alloc(100 * MIB).unwrap();
    whole.fill(4).unwrap();
    assert_eq!((on_host(&cache, &whole), whole.spilled_at_birth()), (0, 0));
}

fn a_spilled_block_waits_for_the_streams_that_used_it(rig: &Rig) {
    let (cache, [a, b]) = rig.cache(spilling(20 * MIB));
    let mut shared = filled(&a, 40 * MIB, 1);
    b.stream().delay(Duration::from_millis(20)).unwrap();
    write_on(&b, &mut shared, 2);
    drop(shared);
    let next = filled(&a, 40 * MIB, 3);
    rig.device.synchronize().unwrap();
    assert_holds(&next, 3);
    assert_eq!(cache.stats().spilled_bytes, 20 * MIB);
    next.free_on(&b).unwrap();
    assert_eq!(on_host(&cache, &filled(&b, 40 * MIB, 4)), 20 * MIB);
}

fn long_idle_host_pages_are_returned(rig: &Rig) {
    let config = spilling(40 * MIB).spill_idle(Duration::from_millis(10));
    for (config, reviews) in [(config.clone(), 2), (as_under_a_framework(config), 3)] {
        let (cache, [a]) = rig.cache(config);
        let (resident, kept) = (filled(&a, 40 * MIB, 1), filled(&a, 2 * MIB, 2));
        drop((filled(&a, 60 * MIB, 3), resident));
        assert_eq!(cache.stats().spilled_bytes, 62 * MIB);
        rig.device.synchronize().unwrap();
        for _ in 0..reviews {
            std::thread::sleep(Duration::from_millis(11));
            drop(a.alloc(10 * MIB).unwrap());
        }
        assert_eq!(
            (cache.stats().spilled_bytes, cache.stats().reserved_bytes),
            (2 * MIB, 40 * MIB)
        );
        assert_holds(&kept, 2);
    }
}

#[test]
fn a_full_device_spills_and_keeps_room_for_the_driver() {
    let rig = Rig::sim_with(sim::Config::new().capacity(GIB));
    let (cache, [a]) = rig.cache(Config::new().spill(GIB));
    let all = Vec::from_iter((0..12).map(|value| filled(&a, 100 * MIB, value)));
    assert_eq!(rig.device.memory_info().unwrap().free, 4 * MIB);
    assert_eq!(cache.stats().spilled_bytes, 1200 * MIB - (GIB - 4 * MIB));
    all.iter().zip(0..).for_each(|(buffer, value)| assert_holds(buffer, value));
}

#[test]
fn the_callback_comes_before_a_spill() {
    let (rig, evictable) = (Rig::sim(), Arc::new(Mutex::new(None)));
    let held = evictable.clone();
    let evict = move |_: &_| held.lock().unwrap().take().is_some();
    let (cache, [a]) = rig.cache(spilling(40 * MIB).on_pressure(evict));
    *evictable.lock().unwrap() = Some(filled(&a, 40 * MIB, 1));
    assert_eq!(on_host(&cache, &filled(&a, 40 * MIB, 2)), 0);
}

#[test]
fn a_refusal_says_why_nothing_could_spill() {
    let refuse = |machine: sim::Config, config: Config| {
        let rig = Rig::sim_with(machine);
        let (cache, [a]) = rig.cache(config.limit(20 * MIB));
        let report = refusal(a.alloc(60 * MIB));
        assert_eq!((cache.stats().spilled_bytes, cache.stats().out_of_memory), (0, 1));
        assert_holds(&filled(&a, 20 * MIB, 1), 1);
        report
    };
    let (usual, on) = (sim::Config::new, || Config::new().spill(GIB));
    assert_eq!(refuse(usual(), Config::new()).not_spilled, None);
    let reports = [
        refuse(usual(), Config::new().spill(38 * MIB)),
        refuse(usual().host_pages(Some(GIB + 30 * MIB)), on()),
        refuse(usual().host_pages(None), on()),
        refuse(usual(), on().strategy(Strategy::Segments)),
        {
            let (_never, _cold) = (no_spill(), cold());
            refuse(usual(), on())
        },
    ];
    assert_eq!(reports[0].not_spilled, Some(NotSpilled::Limit(38 * MIB)));
    insta::assert_snapshot!(reports.map(|report| report.to_string()).join("\n"));
}

#[test]
fn try_alloc_does_not_spill_and_a_search_raises_no_peak() {
    let rig = Rig::sim();
    let (cache, [a]) = rig.cache(spilling(100 * MIB));
    assert_eq!(refusal(a.try_alloc(120 * MIB)).not_spilled, None);
    let search = no_spill();
    drop((a.alloc(100 * MIB).unwrap(), search));
    let _cold = cold();
    assert_eq!(on_host(&cache, &filled(&a, 50 * MIB, 1)), 0);
}

#[test]
fn another_pools_idle_host_pages_make_room_within_the_setting() {
    let rig = Rig::sim();
    let (cache, [a]) = rig.cache(limited(20 * MIB).spill(40 * MIB));
    let named = cache.create_pool("named", Config::new()).unwrap();
    drop(filled(&a, 60 * MIB, 1));
    assert_eq!(on_host(&cache, &filled(&named.new_instance().unwrap(), 60 * MIB, 2)), 40 * MIB);
    assert_eq!(cache.peak_spilled_by_all_pools(), 40 * MIB);
}

#[test]
fn the_first_spill_is_reported_once_with_its_line() {
    #[derive(Default)]
    struct Reports(Mutex<Vec<FirstSpill>>);
    impl Watcher for Reports {
        fn first_spill(&self, first: &FirstSpill) {
            self.0.lock().unwrap().push(*first);
        }
    }
    let (rig, reports) = (Rig::sim(), Arc::<Reports>::default());
    let (_cache, [a]) = rig.cache(spilling(20 * MIB).watcher(reports.clone()));
    let (_first, line) = (a.alloc(30 * MIB).unwrap(), line!());
    let _second = a.alloc(30 * MIB).unwrap();
    let [first] = reports.0.lock().unwrap()[..] else { panic!("not one report") };
    assert_eq!((first.requested, first.spilled), (30 * MIB, 10 * MIB));
    assert_eq!((first.location.file(), first.location.line()), (file!(), line));
}

#[test]
fn host_pages_that_a_hidden_graph_may_name_stay_until_a_trim() {
    let rig = Rig::sim();
    let config = as_under_a_framework(spilling(20 * MIB)).spill_idle(Duration::ZERO);
    let (cache, [a]) = rig.cache(config);
    let capture = rig.simulator().begin_foreign_capture(a.stream(), CaptureMode::Global).unwrap();
    drop(a.alloc(40 * MIB).unwrap());
    capture.end().unwrap();
    (0..3).for_each(|_| drop(a.alloc(MIB + 1).unwrap()));
    assert_eq!(cache.stats().spilled_bytes, 20 * MIB);
    cache.trim().unwrap();
    assert_eq!(cache.stats().spilled_bytes, 0);
}

#[test]
fn under_a_framework_idle_host_pages_go_without_a_wait_and_only_once_their_work_is_over() {
    let rig = Rig::sim();
    let config = as_under_a_framework(spilling(40 * MIB)).spill_idle(Duration::ZERO);
    let (cache, [a, b]) = rig.cache(config);
    let spike = filled(&a, 60 * MIB, 1);
    let (busy, elsewhere) = (hold(&a), hold(&b));
    drop(spike);
    let spilled_after_reviews = || {
        (0..3).for_each(|_| drop(a.alloc(10 * MIB).unwrap()));
        cache.stats().spilled_bytes
    };
    assert_eq!(spilled_after_reviews(), 20 * MIB);
    drop(busy);
    a.stream().synchronize().unwrap();
    assert_eq!(spilled_after_reviews(), 0);
    assert!(elsewhere.is_holding());
}

#[test]
fn host_pages_stay_for_a_user_that_their_stream_waits_for_only_after_a_review() {
    let rig = Rig::sim();
    let config = as_under_a_framework(spilling(40 * MIB)).spill_idle(Duration::ZERO);
    let (cache, [a, b]) = rig.cache(config);
    let (spike, gate) = (filled(&a, 60 * MIB, 1), hold(&b));
    b.stream().wait_stream(a.stream()).unwrap();
    unsafe { b.stream().fill(spike.ptr(), spike.len(), 2) }.unwrap();
    drop((spike, a.stream().synchronize()));
    drop(a.alloc(10 * MIB).unwrap());
    a.stream().wait_stream(b.stream()).unwrap();
    (0..5).for_each(|_| drop(a.alloc(10 * MIB).unwrap()));
    assert!(cache.stats().spilled_bytes == 20 * MIB && gate.is_holding());
}

#[test]
fn a_spill_waits_for_no_stream_under_its_threads_free_guard() {
    let rig = Rig::sim();
    let (_cache, [a, b]) = rig.cache(spilling(20 * MIB));
    let (_kept, gate) = (every_second(&b, 4, 3 * MIB), hold(&b));
    drop(filled(&b, 3 * MIB, 1));
    let (_guard, start) = (rig.device.hold_off_frees(), std::time::Instant::now());
    assert!(a.alloc(40 * MIB).unwrap().spilled_at_birth() > 0);
    assert!(gate.is_holding() && start.elapsed() < Duration::from_secs(5));
}

#[test]
fn another_pools_idle_memory_is_no_part_of_the_peak() {
    let rig = Rig::sim();
    let (cache, [a]) = rig.cache(spilling(200 * MIB));
    let named = cache.create_pool("named", Config::new()).unwrap();
    drop(filled(&a, 100 * MIB, 1));
    drop(filled(&named.new_instance().unwrap(), 96 * MIB, 1));
    let _cold = cold();
    assert_eq!(on_host(&cache, &filled(&a, 60 * MIB, 2)), 0);
}

#[test]
fn any_call_of_a_spill_or_a_move_may_fail_and_no_byte_is_lost() {
    let kinds = [DriverError::Other, DriverError::OutOfMemory];
    for (kind, lasting) in kinds.into_iter().flat_map(|kind| [(kind, false), (kind, true)]) {
        let fails_at = |k: &u64| {
            let rig = Rig::sim();
            let (cache, [a]) = rig.cache(spilling(12 * MIB));
            let (ballast, mixed) = (filled(&a, 8 * MIB, 1), filled(&a, 8 * MIB, 2));
            let fault = Fault::after(*k).with(kind);
            rig.simulator().inject(if lasting { fault.lasting() } else { fault });
            drop((a.alloc(4 * MIB), ballast));
            let outcome = unsafe { cache.unspill(Unspill::All) };
            let fired = rig.simulator().clear_faults() > 0;
            if outcome.is_err_and(|error| *error.kind() == ErrorKind::Unmapped) {
                assert!(lasting, "call {k}");
            } else {
                rig.device.synchronize().unwrap();
                assert_holds(&mixed, 2);
            }
            unsafe { cache.unspill(Unspill::All) }.unwrap();
            assert_eq!(on_host(&cache, &mixed), 0, "call {k}");
            assert_holds(&mixed, 2);
            drop(mixed);
            cache.trim().unwrap();
            assert_eq!((cache.reserved_by_all_pools(), cache.spilled_by_all_pools()), (0, 0));
            fired
        };
        assert!((0..).take_while(fails_at).count() > 30);
    }
}

#[test]
fn a_job_that_fits_makes_the_same_pages_as_without_spill() {
    let pages = |config: Config| {
        let rig = Rig::sim();
        let (cache, [a]) = rig.cache(config);
        let _kept = every_second(&a, 20, 7 * MIB);
        let _cold = cold();
        let _state = filled(&a, 30 * MIB, 1);
        (rig.calls(&[Call::CreatePage]), cache.stats())
    };
    assert_eq!(pages(spilling(200 * MIB)), pages(limited(200 * MIB)));
}
