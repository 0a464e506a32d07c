//! The settings for code whose waits the cache cannot see, and that sets its own limits.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use device_cache::{
    Buffer, CaptureError, Config, DeviceCache, Error, ErrorKind, Reservation, Strategy, Watcher,
};
use gpu_sys::{CaptureMode, RawStream, sim};

use crate::rig::*;

on_both_backends![
    with_hidden_waits_memory_outlasts_the_work_of_every_stream,
    with_hidden_waits_a_shortage_ties_no_stream_to_the_others,
    pending_memory_is_waited_for_beyond_its_share,
    a_wait_for_pending_memory_is_given_up,
    blocks_that_wait_for_other_streams_count_as_pending,
    no_wait_with_the_default_stream_breaks_a_capture,
];

fn with_hidden_waits_memory_outlasts_the_work_of_every_stream(rig: &Rig) {
    for hidden_waits in [false, true] {
        let config = Config::new().hidden_waits(hidden_waits).max_wait(Duration::ZERO);
        let (cache, [owner, user, third]) = rig.cache(config);
        let _gate = hold(&user);
        let ptr = owner.alloc(64 * MIB).unwrap().ptr();
        assert_eq!(owner.alloc(64 * MIB).unwrap().ptr(), ptr);
        assert_eq!(third.alloc(64 * MIB).unwrap().ptr() != ptr, hidden_waits);
        assert_eq!(cache.trim().unwrap() == 0, hidden_waits);
    }
}

fn with_hidden_waits_a_shortage_ties_no_stream_to_the_others(rig: &Rig) {
    let config = limited(100 * MIB).hidden_waits(true).max_wait(Duration::from_millis(20));
    let (_cache, [owner, collective, needy]) = rig.cache(config);
    let gate = hold(&collective);
    drop(owner.alloc(64 * MIB).unwrap());
    refusal(needy.alloc(64 * MIB));
    needy.stream().synchronize().unwrap();
    assert!(gate.is_holding());
}

fn pending_memory_is_waited_for_beyond_its_share(rig: &Rig) {
    let (cache, [a, b, c]) = rig.cache(Config::new().max_pending(Some(120)));
    let gate = hold(&a);
    b.stream().wait_stream(a.stream()).unwrap();
    drop(filled(&a, GIB, 1));
    drop(filled(&b, GIB, 2));
    assert!(gate.is_holding() && cache.stats().reserved_bytes == 2 * GIB);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            std::thread::sleep(Duration::from_millis(50));
            gate.open();
            b.stream().synchronize().unwrap();
        });
        assert_holds(&filled(&c, GIB, 3), 3);
    });
    assert_eq!(cache.stats().peak_reserved_bytes, 2 * GIB);
}

fn a_wait_for_pending_memory_is_given_up(rig: &Rig) {
    let config = Config::new().max_pending(Some(80)).max_wait(Duration::from_millis(20));
    let (cache, [a, b]) = rig.cache(config);
    let gate = hold(&a);
    drop(filled(&a, 2 * GIB, 1));
    drop(b.alloc(2 * GIB).unwrap());
    assert!(gate.is_holding() && cache.stats().reserved_bytes == 4 * GIB);
}

fn blocks_that_wait_for_other_streams_count_as_pending(rig: &Rig) {
    for is_poisoned in [false, true] {
        let config = Config::new().max_pending(Some(40)).hidden_waits(is_poisoned);
        let (cache, [owner, user]) = rig.cache(config.poison(is_poisoned));
        let gate = hold(&user);
        let mut buffer = owner.alloc(GIB).unwrap();
        if !is_poisoned {
            buffer.record_use(&user).unwrap();
        }
        drop(buffer);
        std::thread::scope(|scope| {
            scope.spawn(|| {
                std::thread::sleep(Duration::from_millis(50));
                gate.open();
                rig.device.synchronize().unwrap();
            });
            drop(owner.alloc(GIB).unwrap());
        });
        assert_eq!(cache.stats().peak_reserved_bytes, GIB);
    }
}

fn no_wait_with_the_default_stream_breaks_a_capture(rig: &Rig) {
    for hidden_waits in [false, true] {
        let (cache, [other]) = rig.cache(Config::new().hidden_waits(hidden_waits));
        let (default, gate) = (cache.default_instance().unwrap(), hold(&other));
        let blocking = rig.device.per_thread_stream().unwrap();
        let capture = blocking.begin_capture(CaptureMode::Relaxed).unwrap();
        for waited in [default.wait_for(&other), other.wait_for(&default)] {
            assert!(matches!(waited.map_err(Error::into_kind), Err(ErrorKind::Unordered)));
        }
        capture.end().unwrap();
        gate.open();
    }
}

#[test]
fn the_default_stream_joins_no_capture_under_its_other_handle() {
    let rig = Rig::sim();
    let (cache, [captured]) = rig.cache(Config::new());
    let legacy = RawStream::from_ptr(std::ptr::without_provenance_mut(1));
    let default = cache.instance(&unsafe { rig.device.foreign_stream(legacy) }.unwrap()).unwrap();
    let capture = captured.stream().begin_capture(CaptureMode::Relaxed).unwrap();
    let refusal = default.wait_for(&captured).unwrap_err().into_kind();
    assert!(matches!(refusal, ErrorKind::Capture(CaptureError::DefaultStream)));
    capture.end().unwrap();
}

#[test]
fn an_old_driver_refuses_hidden_waits_where_a_free_queues_work() {
    let rig = Rig::sim_with(sim::Config::new().device_events(false));
    for config in [Config::new().poison(true), Config::new().strategy(Strategy::DriverPool)] {
        let made = DeviceCache::with_config(&rig.device, config.hidden_waits(true));
        let refusal = made.unwrap_err().into_kind();
        assert!(matches!(refusal, ErrorKind::Config(it) if it.key() == "hidden_waits"));
    }
}

#[test]
fn a_limit_can_change_but_not_pass_the_configured_one() {
    let rig = Rig::sim();
    let (cache, [a]) = rig.cache(limited(GIB));
    let kept = a.alloc(512 * MIB).unwrap();
    cache.set_limit(Some(256 * MIB));
    assert_eq!((refusal(a.alloc(MIB)).limit, cache.room_to_grow()), (Some(256 * MIB), Ok(0)));
    cache.set_limit(None);
    assert_eq!(cache.room_to_grow(), Ok(GIB - kept.len()));
    assert_eq!(refusal(a.alloc(600 * MIB)).limit, Some(GIB));
}

#[derive(Default)]
struct Tally {
    pages: Mutex<Vec<Reservation>>,
    spare: Mutex<Option<Buffer>>,
}

impl Watcher for Tally {
    fn reserved(&self, page: &Reservation) {
        self.pages.lock().unwrap().push(*page);
    }

    fn released(&self, page: &Reservation) {
        self.pages.lock().unwrap().retain(|known| known != page);
    }

    fn missed(&self) {
        self.spare.lock().unwrap().take();
    }
}

#[test]
fn a_watcher_sees_every_page_and_may_free_on_a_miss() {
    let (rig, tally) = (Rig::sim(), Arc::new(Tally::default()));
    let (cache, [a]) = rig.cache(Config::new().watcher(tally.clone()));
    let spare = a.alloc(64 * MIB).unwrap();
    let ptr = spare.ptr();
    *tally.spare.lock().unwrap() = Some(spare);
    assert_eq!(a.alloc(64 * MIB).unwrap().ptr(), ptr);

    let held = || tally.pages.lock().unwrap().iter().map(|it| it.len).sum::<usize>();
    assert_eq!(held(), 64 * MIB);
    cache.trim().unwrap();
    assert_eq!(held(), 0);
}

#[test]
fn a_peer_may_use_pages_and_views_from_before_and_after_it_was_allowed() {
    let rig = Rig::sim_with(sim::Config::new().devices(2));
    let (peer, (_cache, [a])) =
        (rig.simulator().driver().device(1).unwrap(), rig.cache(Config::new()));
    let before = a.alloc(64 * MIB).unwrap();
    rig.device.allow_peer(&peer).unwrap();
    let (_kept, stitched) = (every_second(&a, 16, 64 * MIB), a.alloc(400 * MIB).unwrap());
    rig.device.synchronize().unwrap();
    let stream = peer.new_stream().unwrap();
    for buffer in [&before, &stitched] {
        unsafe { stream.fill(buffer.ptr(), buffer.len(), 3) }.unwrap();
        stream.synchronize().unwrap();
        assert_holds(buffer, 3);
    }
}

#[test]
fn with_hidden_waits_neither_poison_nor_the_drivers_free_overtakes_another_stream() {
    for config in [Config::new().poison(true), Config::new().strategy(Strategy::DriverPool)] {
        let rig = Rig::sim();
        let (_cache, [owner, user]) = rig.cache(config.hidden_waits(true));
        let buffer = filled(&owner, MIB, 1);
        user.stream().wait_stream(owner.stream()).unwrap();
        let gate = hold(&user);
        unsafe { user.stream().fill(buffer.ptr(), buffer.len(), 2) }.unwrap();
        drop(buffer);
        owner.stream().wait_stream(user.stream()).unwrap();
        gate.open();
        rig.device.synchronize().unwrap();
        assert_eq!(rig.simulator().hazards(), []);
    }
}

#[test]
fn with_hidden_waits_a_wait_for_one_stream_is_none_for_the_others() {
    let rig = Rig::sim_with(sim::Config::new().progress(sim::Progress::Lag(0)));
    let (_cache, [a, b, collective]) = rig.cache(Config::new().hidden_waits(true));
    let _gate = hold(&collective);
    b.wait_for(&a).unwrap();
    assert_eq!(b.stream().is_idle(), Ok(true));
}

#[test]
fn callbacks_do_not_renew_the_time_that_a_request_may_wait() {
    let (rig, spare) = (Rig::sim(), Arc::new(Mutex::new(Vec::<Buffer>::new())));
    let theirs = spare.clone();
    let config = limited(100 * MIB).hidden_waits(true).max_wait(Duration::from_millis(20));
    let config = config.on_pressure(move |_| theirs.lock().unwrap().pop().is_some());
    let (_cache, [owner, needy, collective]) = rig.cache(config);
    spare.lock().unwrap().extend((0..20).map(|_| owner.alloc(KIB).unwrap()));
    let _gate = hold(&collective);
    drop(owner.alloc(64 * MIB).unwrap());
    refusal(needy.alloc(64 * MIB));
    assert!(spare.lock().unwrap().is_empty());
    assert_eq!(rig.calls(&[gpu_sys::Call::SynchronizeEvent]), 1);
}

#[test]
fn a_limit_below_what_is_reserved_breaks_no_invariant() {
    let rig = Rig::sim();
    let (cache, [a]) = rig.cache(Config::new());
    let _live = a.alloc(64 * MIB).unwrap();
    cache.set_limit(Some(MIB));
    assert_eq!(cache.check_invariants(), Ok(()));
}
