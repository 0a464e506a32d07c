//! What every backend must do. Running it on both keeps the simulator truthful.

use std::time::Duration;

use gpu_sys::{Device, DevicePtr, Driver, ErrorKind, PoolSharing, Result, Stream};

const MIB: usize = 1 << 20;
pub const LONG: Duration = Duration::from_secs(20);

pub fn run(driver: &Driver, case: fn(&Driver, &Device)) {
    let device = driver.device(0).unwrap();
    device.synchronize().unwrap();
    let before = device.resources();
    case(driver, &device);
    device.synchronize().unwrap();
    assert_eq!(device.resources(), before);
}

macro_rules! contract {
    ($($case:ident),* $(,)?) => {
        #[cfg(feature = "sim")]
        mod sim {
            $(#[test]
            fn $case() {
                let simulator = gpu_sys::sim::Simulator::new();
                crate::contract::run(&simulator.driver(), super::$case);
                assert_eq!(simulator.hazards(), []);
                assert_eq!(simulator.ledger().total(), 0);
            })*
        }

        #[cfg(feature = "cuda")]
        mod cuda {
            $(#[test]
            #[ignore = "needs a GPU"]
            fn $case() {
                crate::contract::run(&gpu_sys::Driver::cuda().unwrap(), super::$case);
            })*
        }
    };
}

contract![
    an_absent_device_is_an_error,
    bytes_survive_fills_and_unaligned_copies,
    wrong_words_are_counted,
    bad_sizes_and_addresses_are_refused,
    running_out_of_memory_is_not_sticky,
    an_event_follows_its_work_and_outlives_its_stream,
    a_stream_waits_for_another,
    a_delay_keeps_a_stream_busy,
    stream_ids_are_never_reused,
    a_borrowed_stream_is_not_destroyed,
    work_spans_adjacent_mappings,
    a_page_shows_through_two_mappings,
    mappings_must_fit_and_not_overlap,
    memory_returns_only_with_the_last_mapping,
    mapping_and_dropping_never_wait,
    freeing_plain_memory_waits_for_the_device,
    a_thread_with_no_context_can_do_everything,
    an_event_on_a_foreign_stream_covers_it_after_its_death,
    each_thread_has_a_default_stream_of_its_own,
    the_device_is_idle_only_when_every_stream_is,
    a_guard_holds_off_frees_without_blocking,
    a_driver_pool_allocates_and_frees_in_stream_order,
];

pub fn kind<T: std::fmt::Debug>(result: Result<T>) -> ErrorKind {
    result.unwrap_err().kind()
}

pub fn read(stream: &Stream, ptr: DevicePtr, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    unsafe { stream.download(ptr, &mut bytes) }.unwrap();
    bytes
}

fn an_absent_device_is_an_error(driver: &Driver, device: &Device) {
    assert_eq!(kind(driver.device(driver.device_count())), ErrorKind::NoDevice);
    assert_eq!(&driver.device(0).unwrap(), device);
}

fn bytes_survive_fills_and_unaligned_copies(_: &Driver, device: &Device) {
    let (stream, memory) = (device.new_stream().unwrap(), device.alloc(64).unwrap());
    let ptr = memory.ptr();
    assert_eq!(ptr % 256, 0);
    unsafe {
        stream.fill(ptr, 64, 9).unwrap();
        stream.fill_words(ptr, 2, 0x0403_0201).unwrap();
        stream.upload(ptr + 6, &[5, 6, 7]).unwrap();
        stream.copy(ptr + 35, ptr + 1, 9).unwrap();
        stream.fill(ptr, 0, 0).unwrap();
    }
    assert_eq!(read(&stream, ptr, 10), [1, 2, 3, 4, 1, 2, 5, 6, 7, 9]);
    assert_eq!(read(&stream, ptr + 34, 11), [9, 2, 3, 4, 1, 2, 5, 6, 7, 9, 9]);
}

fn wrong_words_are_counted(_: &Driver, device: &Device) {
    let stream = device.new_stream().unwrap();
    let (memory, counter) = (device.alloc(64 * MIB).unwrap(), device.alloc(8).unwrap());
    let (ptr, words) = (memory.ptr(), 16 * MIB);
    let count = || {
        unsafe { stream.count_unequal_words(ptr, words, 0x0102_0304, counter.ptr()) }.unwrap();
        u64::from_le_bytes(read(&stream, counter.ptr(), 8).try_into().unwrap())
    };
    unsafe {
        stream.fill(counter.ptr(), 8, 0).unwrap();
        stream.fill_words(ptr, words, 0x0102_0304).unwrap();
        assert_eq!(count(), 0);
        // Words 0 to 25, then a byte that keeps its value, then the very last word.
        stream.fill(ptr + 3, 98, 0xff).unwrap();
        stream.upload(ptr + 1, &[0xff]).unwrap();
        stream.fill(ptr + 400, 1, 0x04).unwrap();
        stream.fill(ptr + 64 * MIB as u64 - 1, 1, 0).unwrap();
    }
    assert_eq!(count(), 27);
    assert_eq!(count(), 54);
}

fn bad_sizes_and_addresses_are_refused(_: &Driver, device: &Device) {
    let (stream, memory) = (device.new_stream().unwrap(), device.alloc(64).unwrap());
    let refusals = unsafe {
        [
            kind(device.alloc(0)),
            kind(device.create_page(0)),
            kind(device.create_page(MIB + 1)),
            kind(device.reserve_addresses(4096)),
            kind(stream.fill(memory.ptr(), usize::MAX, 0)),
            kind(stream.fill_words(memory.ptr() + 1, 1, 0)),
            kind(stream.copy(memory.ptr(), memory.ptr() + 4, 8)),
        ]
    };
    assert_eq!(refusals, [ErrorKind::InvalidArgument; 7]);
}

fn running_out_of_memory_is_not_sticky(_: &Driver, device: &Device) {
    let too_much = (2 * device.total_memory()).next_multiple_of(2 * MIB);
    assert_eq!(kind(device.alloc(too_much)), ErrorKind::OutOfMemory);
    assert_eq!(kind(device.create_page(too_much)), ErrorKind::OutOfMemory);
    device.alloc(MIB).unwrap();
    device.probe_mapping().unwrap();
}

fn an_event_follows_its_work_and_outlives_its_stream(_: &Driver, device: &Device) {
    let (stream, event) = (device.new_stream().unwrap(), device.new_event().unwrap());
    assert!(event.is_done().unwrap() && stream.is_idle().unwrap());
    let gate = stream.hold(LONG).unwrap();
    event.record(&stream).unwrap();
    assert!(!stream.is_idle().unwrap());
    drop(stream);
    assert!(!event.is_done().unwrap());
    assert!(!event.wait_timeout(Duration::from_millis(5)).unwrap());
    gate.open();
    assert!(event.wait_timeout(LONG).unwrap() && event.is_done().unwrap());
}

fn a_stream_waits_for_another(_: &Driver, device: &Device) {
    let (first, second) = (device.new_stream().unwrap(), device.new_stream().unwrap());
    let memory = device.alloc(MIB).unwrap();
    unsafe { first.fill(memory.ptr(), MIB, 0) }.unwrap();
    let gate = first.hold(LONG).unwrap();
    unsafe { first.fill(memory.ptr(), MIB, 1) }.unwrap();
    second.wait_stream(&first).unwrap();
    unsafe { second.fill(memory.ptr(), 2, 2) }.unwrap();
    assert!(!second.is_idle().unwrap());
    gate.open();
    assert_eq!(read(&second, memory.ptr(), 4), [2, 2, 1, 1]);
}

fn a_delay_keeps_a_stream_busy(_: &Driver, device: &Device) {
    let stream = device.new_stream().unwrap();
    stream.delay(Duration::from_millis(200)).unwrap();
    assert!(!stream.is_idle().unwrap());
    assert_eq!(kind(stream.delay(Duration::MAX)), ErrorKind::InvalidArgument);
}

fn stream_ids_are_never_reused(_: &Driver, device: &Device) {
    let mut ids: std::collections::HashSet<_> =
        (0..20).map(|_| device.new_stream().unwrap().id()).collect();
    ids.insert(device.default_stream().unwrap().id());
    assert_eq!(ids.len(), 21);
}

fn a_borrowed_stream_is_not_destroyed(_: &Driver, device: &Device) {
    let owner = device.new_stream().unwrap();
    let borrowed = unsafe { device.borrow_stream(owner.as_raw()) }.unwrap();
    assert!(owner.is_owned() && !borrowed.is_owned());
    assert_eq!(borrowed.id(), owner.id());
    drop(borrowed);
    owner.synchronize().unwrap();
}

fn work_spans_adjacent_mappings(_: &Driver, device: &Device) {
    let (stream, range) =
        (device.new_stream().unwrap(), device.reserve_addresses(8 * MIB).unwrap());
    let (upper, lower) =
        (device.create_page(2 * MIB).unwrap(), device.create_page(6 * MIB).unwrap());
    let seam = range.start() + 6 * MIB as u64;
    let _mappings = range.map_adjacent(range.start(), &[&lower, &upper]).unwrap();
    unsafe {
        stream.fill(range.start(), 8 * MIB, 1).unwrap();
        stream.upload(seam - 2, &[2, 3, 4, 5]).unwrap();
        stream.copy(range.start(), seam - 3, 6).unwrap();
    }
    assert_eq!(read(&stream, range.start(), 6), [1, 2, 3, 4, 5, 1]);
}

fn a_page_shows_through_two_mappings(_: &Driver, device: &Device) {
    let (stream, range) =
        (device.new_stream().unwrap(), device.reserve_addresses(4 * MIB).unwrap());
    let page = device.create_page(2 * MIB).unwrap();
    let old = range.map(range.start(), &page).unwrap();
    unsafe { stream.fill(old.ptr(), 2 * MIB, 1) }.unwrap();
    let new = range.map(range.start() + 2 * MIB as u64, &page).unwrap();
    unsafe { stream.fill(new.ptr() + 1, 1, 2) }.unwrap();
    assert_eq!(read(&stream, old.ptr(), 3), [1, 2, 1]);
}

fn mappings_must_fit_and_not_overlap(_: &Driver, device: &Device) {
    let range = device.reserve_addresses(8 * MIB).unwrap();
    let mut page = device.create_page(4 * MIB).unwrap();
    let at = |mib: i64| range.start().wrapping_add_signed(mib << 20);
    let mut mapping = range.map(at(0), &page).unwrap();
    for bad in [-2, 0, 2, 3, 6] {
        assert_eq!(kind(range.map(at(bad), &page)), ErrorKind::InvalidArgument, "at {bad} MiB");
    }
    mapping.unmap().unwrap();
    let _again = range.map(at(0), &page).unwrap();
    mapping.unmap().unwrap();
    assert_eq!(kind(range.map(at(0), &page)), ErrorKind::InvalidArgument);
    page.release().unwrap();
    assert_eq!(kind(range.map(at(4), &page)), ErrorKind::InvalidArgument);
}

fn memory_returns_only_with_the_last_mapping(_: &Driver, device: &Device) {
    let (size, free) = (512 * MIB, || device.memory_info().unwrap().free);
    let before = free();
    // The driver's page tables come and go in steps of a few MiB.
    let pages_held = || (before.saturating_sub(free()) + size / 2) / size;
    let range = device.reserve_addresses(2 * size).unwrap();
    let page = device.create_page(size).unwrap();
    let mut first = range.map(range.start(), &page).unwrap();
    let mut second = range.map(range.start() + size as u64, &page).unwrap();
    drop((page, range));
    assert_eq!(pages_held(), 1);
    first.unmap().unwrap();
    assert_eq!(pages_held(), 1);
    second.unmap().unwrap();
    assert_eq!(pages_held(), 0);
}

fn mapping_and_dropping_never_wait(_: &Driver, device: &Device) {
    let stream = device.new_stream().unwrap();
    let gate = stream.hold(LONG).unwrap();
    device.probe_mapping().unwrap();
    let range = device.reserve_addresses(2 * MIB).unwrap();
    let mapping = range.map(range.start(), &device.create_page(2 * MIB).unwrap()).unwrap();
    drop((device.alloc(MIB).unwrap(), mapping, range, stream));
    assert!(!device.poll_deferred());
    assert!(gate.is_holding());
    assert_eq!((device.resources().plain_allocations, device.resources().mappings), (1, 1));
}

fn freeing_plain_memory_waits_for_the_device(_: &Driver, device: &Device) {
    let (stream, mut memory) = (device.new_stream().unwrap(), device.alloc(4 * MIB).unwrap());
    let gate = stream.hold(Duration::from_millis(100)).unwrap();
    memory.free().unwrap();
    assert!(!gate.is_holding());
}

fn a_thread_with_no_context_can_do_everything(driver: &Driver, device: &Device) {
    std::thread::scope(|scope| {
        scope.spawn(|| bytes_survive_fills_and_unaligned_copies(driver, device));
        scope.spawn(|| a_page_shows_through_two_mappings(driver, device));
    });
}

fn an_event_on_a_foreign_stream_covers_it_after_its_death(_: &Driver, device: &Device) {
    let owner = device.new_stream().unwrap();
    let foreign = unsafe { device.foreign_stream(owner.as_raw()) }.unwrap();
    assert_eq!(foreign.id(), owner.id());
    let gate = owner.hold(LONG).unwrap();
    drop(owner);
    let event = foreign.record_event().unwrap();
    assert!(!event.wait_timeout(Duration::from_millis(5)).unwrap());
    assert_eq!(kind(foreign.wait_event(&event)), ErrorKind::NotSupported);
    gate.open();
    assert!(event.wait_timeout(LONG).unwrap());
}

fn each_thread_has_a_default_stream_of_its_own(_: &Driver, device: &Device) {
    let hold_own = || {
        let stream = device.per_thread_stream().unwrap();
        assert!(stream.is_in_reach());
        (stream.hold(LONG).unwrap(), stream)
    };
    let (gate, theirs) = std::thread::scope(|scope| scope.spawn(hold_own).join().unwrap());
    let mine = device.per_thread_stream().unwrap();
    assert!(mine.id() != theirs.id() && mine.as_raw() == theirs.as_raw() && !theirs.is_in_reach());
    let event = theirs.record_event().unwrap();
    assert!(!event.wait_timeout(Duration::from_millis(5)).unwrap());
    gate.open();
    assert!(event.wait_timeout(LONG).unwrap());
}

fn the_device_is_idle_only_when_every_stream_is(_: &Driver, device: &Device) {
    let gate = device.new_stream().unwrap().hold(LONG).unwrap();
    assert!(!device.is_idle().unwrap());
    assert!(!device.synchronize_timeout(Duration::from_millis(5)).unwrap());
    gate.open();
    assert!(device.synchronize_timeout(LONG).unwrap());
    assert!((0..100).any(|_| device.is_idle().unwrap()));
}

fn a_guard_holds_off_frees_without_blocking(_: &Driver, device: &Device) {
    let (mut freed, dropped) = (device.alloc(MIB).unwrap(), device.alloc(MIB).unwrap());
    let guards = [device.hold_off_frees(), device.hold_off_frees()];
    drop(dropped);
    for guard in guards {
        assert_eq!(kind(freed.free()), ErrorKind::HeldOff);
        device.synchronize().unwrap();
        assert_eq!(device.resources().plain_allocations, 2);
        drop(guard);
    }
    freed.free().unwrap();
}

fn a_driver_pool_allocates_and_frees_in_stream_order(_: &Driver, device: &Device) {
    let stream = device.new_stream().unwrap();
    let pool = device.new_driver_pool(PoolSharing::Freely, Some(256 * MIB)).unwrap();
    let (mut first, second) =
        (pool.alloc(&stream, 64 * MIB).unwrap(), pool.alloc(&stream, 4).unwrap());
    assert_eq!(kind(pool.alloc(&stream, 256 * MIB)), ErrorKind::OutOfMemory);
    unsafe {
        stream.fill(first.ptr(), 64 * MIB, 1).unwrap();
        stream.copy(second.ptr(), first.ptr(), 4).unwrap();
    }
    first.free_on(&stream).unwrap();
    assert_eq!(read(&stream, second.ptr(), 4), [1; 4]);
    pool.trim().unwrap();
    let (now, peak) = pool.reserved().unwrap();
    assert!(now < 64 * MIB && peak > 64 * MIB, "{now} and {peak}");
    pool.reset_peak().unwrap();
    assert_eq!(pool.reserved().unwrap(), (now, now));
}
