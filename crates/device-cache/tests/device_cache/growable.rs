//! Buffers that grow and shrink in place.

use std::sync::{Arc, Mutex};

use device_cache::{Buffer, Config, Error, ErrorKind, Instance, NotSpilled, Reuse, Strategy};
use gpu_sys::sim::{self, Fault, Progress};

use crate::rig::*;
use crate::trace::Trace;

on_both_backends![
    it_keeps_its_address_and_bytes_and_regrows_without_the_driver,
    its_idle_pages_go_to_a_request_that_is_short_and_the_cache_to_it,
    what_it_gives_up_is_not_unmapped_or_reused_under_another_streams_work,
];

fn grown(instance: &Instance, len: usize, value: u8) -> Buffer {
    let mut buffer = instance.alloc_growable(GIB).unwrap();
    buffer.resize(len).and_then(|()| buffer.fill(value)).unwrap();
    buffer
}

fn kind(outcome: Result<(), Error>) -> ErrorKind {
    outcome.unwrap_err().into_kind()
}

fn it_keeps_its_address_and_bytes_and_regrows_without_the_driver(rig: &Rig) {
    let (cache, [a]) = rig.cache(Config::new());
    let mut buffer = a.alloc_growable(1 << 40).unwrap();
    let ptr = buffer.ptr();
    assert_eq!(
        (buffer.len(), buffer.max_len(), cache.stats().reserved_bytes),
        (0, Some(1 << 40), 0)
    );
    buffer.resize(3 * MIB + 1).and_then(|()| buffer.fill(7)).unwrap();
    buffer.resize(50 * MIB).and_then(|()| buffer.resize(MIB)).unwrap();
    assert_holds(&buffer, 7);
    let stats = cache.stats();
    assert_eq!(
        (stats.requested_bytes, stats.reserved_bytes, stats.live_buffers),
        (MIB, 50 * MIB, 1)
    );
    buffer.resize(50 * MIB).and_then(|()| buffer.fill(8)).unwrap();
    assert_eq!((buffer.ptr(), cache.stats().driver_calls), (ptr, stats.driver_calls));

    buffer.resize(MIB).unwrap();
    assert_eq!(cache.trim(), Ok(46 * MIB));
    assert_holds(&buffer, 8);
    buffer.resize(9 * MIB).and_then(|()| buffer.fill(9)).unwrap();
    assert_holds(&buffer, 9);
    cache.check_invariants().unwrap();
}

fn its_idle_pages_go_to_a_request_that_is_short_and_the_cache_to_it(rig: &Rig) {
    for reuse in [Reuse::Finished, Reuse::Never] {
        let (cache, [a, b]) = rig.cache(limited(40 * MIB).reuse(reuse));
        drop(filled(&b, 40 * MIB, 1));
        let mut buffer = grown(&a, 40 * MIB, 2);
        refusal(b.alloc(2 * MIB));
        let ErrorKind::OutOfMemory(report) = kind(buffer.resize(42 * MIB)) else {
            panic!("it has grown")
        };
        assert_eq!((report.requested, report.live, buffer.len()), (2 * MIB, 40 * MIB, 40 * MIB));
        buffer.resize(20 * MIB).unwrap();
        assert_holds(&filled(&b, 20 * MIB, 3), 3);
        assert_holds(&buffer, 2);
        cache.check_invariants().unwrap();
    }
}

fn what_it_gives_up_is_not_unmapped_or_reused_under_another_streams_work(rig: &Rig) {
    let (cache, [a, b]) = rig.cache(Config::new().max_wait(std::time::Duration::ZERO));
    let (mut buffer, gate) = (grown(&a, 40 * MIB, 1), hold(&b));
    write_on(&b, &mut buffer, 2);
    buffer.resize(0).unwrap();
    assert_eq!(cache.trim(), Ok(0));
    buffer.resize(40 * MIB).and_then(|()| buffer.fill(3)).unwrap();
    gate.open();
    assert_holds(&buffer, 3);
}

#[test]
fn a_successor_inherits_its_pages_and_those_of_dropped_buffers_do_not_pile_up() {
    let rig = Rig::sim_with(sim::Config::new().progress(Progress::Lag(0)));
    let (cache, [a, b]) = rig.cache(Config::new());
    drop(grown(&a, 10 * MIB, 1));
    let calls = cache.stats().driver_calls;
    drop(grown(&a, 10 * MIB, 1));
    assert_eq!(cache.stats().driver_calls, calls);
    for round in 1..50 {
        let mut buffer = [&a, &b][round % 2].alloc_growable(round * GIB).unwrap();
        buffer.resize(10 * MIB).and_then(|()| buffer.fill(1)).unwrap();
        assert!(
            cache.stats().reserved_bytes <= 20 * MIB
                && rig.simulator().ledger().address_ranges <= 4
        );
    }
}

#[test]
fn growth_calls_the_callback_and_never_spills() {
    let (rig, held) = (Rig::sim(), Arc::new(Mutex::new(None::<Buffer>)));
    let evicted = held.clone();
    let config =
        limited(20 * MIB).spill(GIB).on_pressure(move |_| evicted.lock().unwrap().take().is_some());
    let (_cache, [a]) = rig.cache(config);
    *held.lock().unwrap() = Some(grown(&a, 20 * MIB, 1));
    let mut buffer = grown(&a, 20 * MIB, 2);
    assert!(held.lock().unwrap().is_none());
    let ErrorKind::OutOfMemory(report) = kind(buffer.resize(21 * MIB)) else {
        panic!("it has grown")
    };
    assert_eq!(report.not_spilled, Some(NotSpilled::Growable));
}

#[test]
fn a_trace_and_a_snapshot_show_its_present_length() {
    let (rig, folder) = (Rig::sim(), tempfile::tempdir().unwrap());
    let path = folder.path().join("trace.csv");
    let (cache, [a, b]) = rig.cache(Config::new().track(true).record(&path));
    let mut buffer = a.alloc_growable(GIB).unwrap();
    buffer.record_use(&b).unwrap();
    [1000, 5 * MIB, 0, 3000].into_iter().for_each(|len| buffer.resize(len).unwrap());
    let blocks = &cache.snapshot().unwrap().pools[0].blocks;
    assert_eq!(
        Vec::from_iter(blocks.iter().map(|it| (it.ptr, it.requested_bytes))),
        [(buffer.ptr(), Some(3000))]
    );
    assert_eq!(cache.sites().iter().map(|it| it.live_bytes).sum::<usize>(), 3000);
    drop((buffer, a, b, cache));
    let text = Trace::read(path).text;
    let rows = text
        .lines()
        .filter_map(|row| row.split(',').next())
        .filter(|it| ["alloc", "free"].contains(it));
    assert_eq!(Vec::from_iter(rows), ["alloc", "free"].repeat(3), "{text}");
}

#[test]
fn misuse_is_refused_and_changes_nothing() {
    let rig = Rig::sim();
    let (_cache, [a]) = rig.cache(Config::new());
    let mut buffer = grown(&a, MIB, 1);
    assert!(matches!(kind(buffer.resize(GIB + 1)), ErrorKind::OutOfBounds { .. }));
    assert!(matches!(kind(a.alloc(1).unwrap().resize(2)), ErrorKind::Unsupported(_)));
    assert!(matches!(kind(a.alloc_growable(usize::MAX).map(drop)), ErrorKind::SizeOverflow(_)));
    let (_other, [of_segments]) = rig.cache(Config::new().strategy(Strategy::Segments));
    assert!(matches!(kind(of_segments.alloc_growable(1).map(drop)), ErrorKind::Unsupported(_)));
    assert_holds(&buffer, 1);
}

#[test]
fn after_any_failing_call_it_is_whole_and_can_grow() {
    let fails_at = |call: &u64| {
        let rig = Rig::sim();
        let (cache, [a]) = rig.cache(limited(60 * MIB));
        let mut buffer = grown(&a, 3 * MIB, 1);
        drop(filled(&a, 40 * MIB, 2));
        rig.simulator().inject(Fault::after(*call));
        let len = if buffer.resize(50 * MIB).is_ok() { 50 * MIB } else { 3 * MIB };
        let has_failed = rig.simulator().clear_faults() > 0;
        assert_eq!(buffer.len(), len);
        cache.check_invariants().unwrap();
        buffer.resize(60 * MIB).and_then(|()| buffer.resize(3 * MIB)).unwrap();
        assert_holds(&buffer, 1);
        has_failed
    };
    assert!((0..).take_while(fails_at).count() > 8);
}

#[test]
fn random_resizes_beside_other_work_keep_every_byte() {
    for seed in 0..20 {
        let (rig, mut random) = (
            Rig::sim_with(sim::Config::new().progress(Progress::Seeded(seed))),
            fastrand::Rng::with_seed(seed),
        );
        let (cache, instances) = rig.cache::<2>(limited(200 * MIB).poison(seed % 2 == 0));
        let mut live: [Option<(Buffer, u8)>; 4] = Default::default();
        for value in 0..250 {
            let (instance, slot) = (&instances[random.usize(..2)], &mut live[random.usize(..4)]);
            let len = random.usize(..30 * MIB) >> random.choice([0, 0, 8, 30]).unwrap();
            match (random.u8(..8), slot.take()) {
                (0, _) => drop(cache.trim().unwrap()),
                (1, _) => *slot = Some((filled(instance, len, value), value)),
                (2..7, Some((mut buffer, old))) if buffer.max_len().is_some() => {
                    buffer.resize(len.min(buffer.len())).unwrap();
                    assert_holds(&buffer, old);
                    buffer.resize(len).and_then(|()| buffer.fill(value)).unwrap();
                    *slot = Some((buffer, value));
                }
                (_, Some((buffer, _))) => buffer.free_on(instance).unwrap(),
                (_, None) => *slot = Some((grown(instance, len, value), value)),
            }
            cache.check_invariants().unwrap();
        }
        live.iter().flatten().for_each(|(buffer, value)| assert_holds(buffer, *value));
    }
}

#[test]
fn a_request_gets_the_pages_of_a_dropped_one_that_another_stream_was_still_using() {
    let rig = Rig::sim();
    let (_cache, [own, other]) = rig.cache(limited(64 * MIB));
    let mut buffer = own.alloc_growable(64 * MIB).unwrap();
    buffer.resize(48 * MIB).unwrap();
    buffer.record_use(&other).unwrap();
    unsafe { other.stream().fill(buffer.ptr(), 48 * MIB, 1) }.unwrap();
    drop(buffer);
    assert_holds(&filled(&own, 32 * MIB, 2), 2);
}
