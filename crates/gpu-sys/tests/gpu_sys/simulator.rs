//! The simulator can say no.

use gpu_sys::sim::{Config, Fault, Hazard, Progress, Simulator};
use gpu_sys::{Call, Device, ErrorKind, Mapping, PageFeatures, RawStream, Stream};

const PAGE: usize = 2 << 20;

fn machine(config: Config) -> (Simulator, Device, [Stream; 3]) {
    let simulator = Simulator::with_config(config);
    let device = simulator.driver().device(0).unwrap();
    let streams = std::array::from_fn(|_| device.new_stream().unwrap());
    (simulator, device, streams)
}

fn one_page_mapped_twice(device: &Device) -> [Mapping; 2] {
    let range = device.reserve_addresses(2 * PAGE).unwrap();
    let page = device.create_page(PAGE).unwrap();
    [0, PAGE as u64].map(|offset| range.map(range.start() + offset, &page).unwrap())
}

fn write(stream: &Stream, ptr: u64) {
    unsafe { stream.fill(ptr, 64, 1) }.unwrap();
}

#[test]
fn early_reuse_is_a_race_even_if_the_work_happens_to_be_done() {
    let (simulator, device, [a, b, _]) = machine(Config::new().progress(Progress::Lag(0)));
    let memory = device.alloc(256).unwrap();
    write(&a, memory.ptr());
    write(&b, memory.ptr() + 64);
    assert_eq!(simulator.hazards(), []);
    write(&b, memory.ptr() + 63);
    assert!(matches!(
        simulator.hazards()[..],
        [Hazard::Race { earlier, later, .. }] if (earlier, later) == (a.id(), b.id())
    ));
}

#[test]
fn early_reuse_through_another_address_is_a_race_and_corrupts_bytes() {
    let (simulator, device, [a, b, _]) = machine(Config::new());
    let [old, new] = one_page_mapped_twice(&device);
    write(&a, old.ptr());
    unsafe { b.upload(new.ptr(), &[2]) }.unwrap();
    assert!(matches!(simulator.hazards()[..], [Hazard::Race { .. }]));
    a.synchronize().unwrap();
    let mut byte = [0];
    unsafe { b.download(new.ptr(), &mut byte) }.unwrap();
    assert_eq!(byte, [1]);
}

#[test]
fn readers_do_not_race_but_a_writer_must_wait_for_each() {
    let (simulator, device, [a, b, c]) = machine(Config::new());
    let memory = device.alloc(256).unwrap();
    unsafe { b.copy(memory.ptr() + 64, memory.ptr(), 64) }.unwrap();
    unsafe { c.copy(memory.ptr() + 128, memory.ptr(), 64) }.unwrap();
    a.wait_stream(&c).unwrap();
    assert_eq!(simulator.hazards(), []);
    write(&a, memory.ptr());
    assert!(matches!(simulator.hazards()[..], [Hazard::Race { earlier, .. }] if earlier == b.id()));
}

#[test]
fn order_passes_through_chains_of_events_and_through_the_host() {
    let (simulator, device, [a, b, c]) = machine(Config::new());
    let memory = device.alloc(256).unwrap();
    write(&a, memory.ptr());
    b.wait_stream(&a).unwrap();
    c.wait_stream(&b).unwrap();
    write(&c, memory.ptr());
    assert!(!c.is_idle().unwrap());
    simulator.finish(&c);
    assert!(c.is_idle().unwrap());
    write(&a, memory.ptr());
    assert_eq!(simulator.hazards(), []);
}

#[test]
fn an_unmap_before_the_host_has_seen_the_work_finish_is_caught() {
    let (simulator, device, [a, ..]) = machine(Config::new());
    let [mut used, mut unused] = one_page_mapped_twice(&device);
    write(&a, used.ptr());
    unused.unmap().unwrap();
    assert_eq!(simulator.hazards(), []);
    simulator.finish_all();
    used.unmap().unwrap();
    assert!(matches!(simulator.hazards()[..], [Hazard::UnmapUnderWork { .. }]));
}

#[test]
fn access_past_an_allocation_after_an_unmap_or_from_another_device_is_caught() {
    let (simulator, device, [a, ..]) = machine(Config::new().devices(2));
    let elsewhere = simulator.driver().device(1).unwrap().new_stream().unwrap();
    let (first, _adjacent) = (device.alloc(512).unwrap(), device.alloc(512).unwrap());
    let [mut gone, _] = one_page_mapped_twice(&device);
    gone.unmap().unwrap();
    for (stream, ptr, len) in
        [(&a, first.ptr(), 513), (&a, gone.ptr(), 1), (&elsewhere, first.ptr(), 1)]
    {
        assert!(unsafe { stream.fill(ptr, len, 0) }.is_err());
    }
    assert!(simulator.hazards().iter().all(|hazard| matches!(hazard, Hazard::BadAccess { .. })));
    assert_eq!(simulator.hazard_count(), 3);
}

#[test]
fn a_leak_stays_in_the_ledger() {
    let (simulator, device, streams) = machine(Config::new());
    let [leaked, dropped] = one_page_mapped_twice(&device);
    std::mem::forget(leaked);
    drop((dropped, streams));
    device.synchronize().unwrap();
    let ledger = simulator.ledger();
    assert_eq!(
        (ledger.mappings, ledger.pages, ledger.address_ranges, ledger.total()),
        (1, 1, 1, 3)
    );
}

#[test]
fn handles_and_addresses_recur_and_a_dead_handle_is_caught() {
    let (simulator, device, [a, ..]) = machine(Config::new());
    let (raw, borrowed) = (a.as_raw(), unsafe { device.borrow_stream(a.as_raw()) }.unwrap());
    drop(a);
    assert!(borrowed.is_idle().is_err());
    assert!(matches!(simulator.hazards()[..], [Hazard::DeadHandle { .. }]));
    assert_eq!(device.new_stream().unwrap().as_raw(), raw);

    let mut memory = device.alloc(256).unwrap();
    memory.free().unwrap();
    assert_eq!(device.alloc(256).unwrap().ptr(), memory.ptr());
}

#[test]
fn lag_delays_work_and_not_events() {
    let (simulator, device, [a, ..]) = machine(Config::new().progress(Progress::Lag(3)));
    let memory = device.alloc(256).unwrap();
    write(&a, memory.ptr());
    simulator.tick();
    simulator.tick();
    let event = a.record_event().unwrap();
    assert!(!event.is_done().unwrap());
    simulator.tick();
    assert!(event.is_done().unwrap());
}

#[test]
fn a_seed_fixes_when_work_finishes() {
    let polls = |seed| {
        let (_, device, [a, ..]) = machine(Config::new().progress(Progress::Seeded(seed)));
        let memory = device.alloc(256).unwrap();
        let polls_for_some_work = |_| {
            (0..5).for_each(|_| write(&a, memory.ptr()));
            (0..1000).find(|_| a.is_idle().unwrap()).unwrap()
        };
        (0..20).map(polls_for_some_work).collect::<Vec<_>>()
    };
    assert_eq!(polls(1), polls(1));
    assert_ne!(polls(1), polls(2));
}

#[test]
fn the_chosen_call_fails_once_or_from_then_on() {
    let (simulator, device, _) = machine(Config::new());
    let outcomes = || [(); 4].map(|()| device.alloc(256).is_ok());
    simulator.inject(Fault::after(1).of(Call::Alloc));
    assert_eq!(outcomes(), [true, false, true, true]);
    simulator.inject(Fault::after(2).with(ErrorKind::DeviceLost).lasting());
    assert_eq!(outcomes(), [true, true, false, false]);
    assert_eq!(simulator.clear_faults(), 3);
}

#[test]
fn releases_that_fail_are_made_later() {
    let (simulator, device, streams) = machine(Config::new());
    let resources = (one_page_mapped_twice(&device), device.new_event().unwrap(), streams);
    simulator.inject(Fault::after(0).lasting());
    drop(resources);
    assert!(device.synchronize().is_err());
    assert_eq!(simulator.ledger().total(), 8);
    simulator.clear_faults();
    device.synchronize().unwrap();
    assert_eq!(simulator.ledger().total(), 0);
}

#[test]
fn handles_of_other_devices_and_drivers_are_refused() {
    let (simulator, device, [a, ..]) = machine(Config::new().devices(2));
    let sibling = simulator.driver().device(1).unwrap();
    let (_, _, [stranger, ..]) = machine(Config::new());
    assert!(sibling.new_event().unwrap().record(&a).is_err());
    assert!(unsafe { sibling.borrow_stream(a.as_raw()) }.is_err());
    assert!(a.wait_stream(&stranger).is_err());
    a.wait_stream(&sibling.default_stream().unwrap()).unwrap();
    let range = device.reserve_addresses(PAGE).unwrap();
    assert!(range.map(range.start(), &sibling.create_page(PAGE).unwrap()).is_err());
}

#[test]
fn a_foreign_context_is_one_threads_on_one_device() {
    let simulator = Simulator::with_config(Config::new().devices(2));
    let devices = [0, 1].map(|ordinal| simulator.driver().device(ordinal).unwrap());
    let foreign = || devices.each_ref().map(Device::has_foreign_context);
    simulator.set_foreign_context(Some(1));
    assert_eq!(foreign(), [false, true]);
    assert_eq!(std::thread::scope(|scope| scope.spawn(foreign).join().unwrap()), [false; 2]);
    simulator.set_foreign_context(None);
    assert_eq!(foreign(), [false; 2]);
}

#[test]
fn a_foreign_contexts_default_stream_is_another_stream() {
    let (simulator, device, _) = machine(Config::new());
    let id = || {
        let raw = device.stream_as_meant(RawStream::DEFAULT);
        assert!(raw.as_ptr().is_null());
        unsafe { device.borrow_stream_of_any_context(raw, None) }.unwrap().id()
    };
    let primary = id();
    simulator.set_foreign_context(Some(0));
    assert!(id() == id() && id() != primary);
    assert_eq!(device.default_stream().unwrap().id(), primary);
}

#[test]
fn pages_get_each_advertised_feature_that_works() {
    let only = |rdma, fabric| {
        let mut features = PageFeatures::default();
        (features.rdma, features.fabric) = (rdma, fabric);
        features
    };
    for working in [PageFeatures::ALL, only(true, false), only(false, true), only(false, false)] {
        let (simulator, device, _) =
            machine(Config::new().page_features(PageFeatures::ALL, working));
        device.probe_mapping().unwrap();
        assert!(device.can_export_pages());
        let range = device.reserve_addresses(2 * PAGE).unwrap();
        let pages =
            [device.create_exportable_page(PAGE), device.create_page(PAGE)].map(Result::unwrap);
        let mappings = range.map_adjacent(range.start(), &pages.each_ref()).unwrap();
        let found =
            Vec::from_iter(mappings.iter().flat_map(|it| simulator.page_features_at(it.ptr())));
        assert_eq!(found, [working, only(working.rdma, false)]);
    }
}

#[test]
fn a_device_without_peer_access_is_refused_and_spoils_no_later_mapping() {
    let simulator = Simulator::with_config(Config::new().devices(3).peer_group(2));
    let [owner, peer, stranger] = [0, 1, 2].map(|it| simulator.driver().device(it).unwrap());
    owner.allow_peer(&peer).unwrap();
    assert_eq!(owner.allow_peer(&stranger).unwrap_err().kind(), ErrorKind::NotSupported);
    let [mapping, _] = one_page_mapped_twice(&owner);
    let can_write =
        |it: &Device| unsafe { it.new_stream().unwrap().fill(mapping.ptr(), 1, 1) }.is_ok();
    assert_eq!([&peer, &stranger].map(can_write), [true, false]);
}
