//! What every backend must do with pinned host memory.

use std::ptr::{NonNull, null_mut};
use std::sync::Arc;
use std::time::Duration;

use gpu_sys::{CaptureMode, Device, Driver, ErrorKind, HostCaching, PinnedMemory, Result};

use crate::contract::{LONG, kind, read};

const LEN: usize = 1 << 20;

contract![
    copies_use_the_bytes_of_the_time_when_they_run,
    overlapping_registrations_are_refused,
    one_copy_cannot_span_two_registrations,
    a_registration_keeps_its_owner_and_its_drop_never_waits,
    unpinning_waits_for_the_device_unless_held_off,
    a_graph_copies_the_bytes_of_each_launch,
    pinning_leaves_a_global_capture_whole,
];

struct Mapping(usize);

impl Mapping {
    fn new() -> Arc<Self> {
        Arc::new(Self(Self::map(null_mut(), 0)))
    }

    fn map(at: *mut u8, flags: i32) -> usize {
        let (access, kind) =
            (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANON);
        let start = unsafe { libc::mmap(at.cast(), LEN, access, kind | flags, -1, 0) };
        assert_ne!(start, libc::MAP_FAILED);
        start as usize
    }

    fn register(
        self: &Arc<Self>,
        device: &Device,
        offset: usize,
        len: usize,
    ) -> Result<PinnedMemory> {
        let start = NonNull::new((self.0 + offset) as *mut u8).unwrap();
        unsafe { device.register_host(NonNull::slice_from_raw_parts(start, len), self.clone()) }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        unsafe { libc::munmap(self.0 as _, LEN) };
    }
}

fn every_kind(device: &Device) -> [PinnedMemory; 3] {
    [
        Mapping::new().register(device, 0, LEN),
        device.alloc_pinned(LEN, HostCaching::Cached),
        device.alloc_pinned(LEN, HostCaching::WriteCombined),
    ]
    .map(Result::unwrap)
}

fn copies_use_the_bytes_of_the_time_when_they_run(_: &Driver, device: &Device) {
    let (stream, memory) = (device.new_stream().unwrap(), device.alloc(LEN).unwrap());
    for pinned in every_kind(device) {
        let (gate, host) = (stream.hold(LONG).unwrap(), pinned.as_ptr());
        unsafe {
            host.write_bytes(1, LEN);
            stream.upload_pinned(memory.ptr(), host.add(3), 5).unwrap();
            stream.download_pinned(memory.ptr(), host.add(LEN - 5), 5).unwrap();
            host.add(3).write_bytes(2, 5);
            std::sync::atomic::fence(std::sync::atomic::Ordering::SeqCst);
            assert!(gate.is_holding() && *host.add(LEN - 1) == 1);
            gate.open();
            stream.synchronize().unwrap();
            assert_eq!(*host.add(LEN - 6).cast::<[u8; 6]>(), [1, 2, 2, 2, 2, 2]);
        }
    }
}

fn overlapping_registrations_are_refused(_: &Driver, device: &Device) {
    let mapping = Mapping::new();
    let mut first = mapping.register(device, 100, 100).unwrap();
    for (offset, len) in [(100, 100), (150, 100), (0, LEN)] {
        assert_eq!(kind(mapping.register(device, offset, len)), ErrorKind::AlreadyRegistered);
    }
    assert_eq!(kind(mapping.register(device, 0, 0)), ErrorKind::InvalidArgument);
    assert_eq!(kind(device.alloc_pinned(0, HostCaching::Cached)), ErrorKind::InvalidArgument);
    let _on_the_same_page = mapping.register(device, 300, 100).unwrap();
    assert_eq!(Arc::strong_count(&mapping), 3);

    first.free().unwrap();
    let _again = mapping.register(device, 100, 100).unwrap();
    first.free().unwrap();
    assert_eq!(kind(mapping.register(device, 100, 100)), ErrorKind::AlreadyRegistered);
}

fn one_copy_cannot_span_two_registrations(_: &Driver, device: &Device) {
    let (stream, memory) = (device.new_stream().unwrap(), device.alloc(LEN).unwrap());
    let mapping = Mapping::new();
    let halves = [0, LEN / 2].map(|offset| mapping.register(device, offset, LEN / 2).unwrap());
    let (host, ptr) = (halves[0].as_ptr(), memory.ptr());
    unsafe {
        assert_eq!(kind(stream.upload_pinned(ptr, host, LEN)), ErrorKind::InvalidArgument);
        assert_eq!(kind(stream.download_pinned(ptr, host, LEN)), ErrorKind::InvalidArgument);
        stream.upload_pinned(ptr, host, LEN / 2).unwrap();
    }
}

fn a_registration_keeps_its_owner_and_its_drop_never_waits(_: &Driver, device: &Device) {
    let (stream, mapping) = (device.new_stream().unwrap(), Mapping::new());
    let gate = stream.hold(LONG).unwrap();
    drop((mapping.register(device, 0, LEN).unwrap(), every_kind(device)));
    device.poll_deferred();
    assert!(gate.is_holding());
    assert_eq!(Arc::strong_count(&mapping), 2);
    gate.open();
    device.synchronize().unwrap();
    assert_eq!(Arc::strong_count(&mapping), 1);
}

fn unpinning_waits_for_the_device_unless_held_off(_: &Driver, device: &Device) {
    let stream = device.new_stream().unwrap();
    for mut pinned in every_kind(device) {
        let guard = device.hold_off_frees();
        assert_eq!(kind(pinned.free()), ErrorKind::HeldOff);
        drop(guard);
        stream.delay(Duration::from_millis(50)).unwrap();
        pinned.free().unwrap();
        assert_eq!(stream.is_idle(), Ok(true));
    }
}

fn a_graph_copies_the_bytes_of_each_launch(_: &Driver, device: &Device) {
    let (stream, memory) = (device.new_stream().unwrap(), device.alloc(8).unwrap());
    for pinned in every_kind(device) {
        let (capture, host) = (stream.begin_capture(CaptureMode::Global).unwrap(), pinned.as_ptr());
        unsafe { stream.upload_pinned(memory.ptr(), host, 8) }.unwrap();
        unsafe { stream.download_pinned(memory.ptr(), host.add(8), 8) }.unwrap();
        let mut exec = capture.end().unwrap().instantiate().unwrap();
        for value in 1..4 {
            unsafe { host.write_bytes(value, 8) };
            unsafe { exec.launch(&stream) }.unwrap();
            assert_eq!(read(&stream, memory.ptr(), 8), [value; 8]);
            assert_eq!(unsafe { *host.add(15) }, value);
        }
    }
}

fn pinning_leaves_a_global_capture_whole(_: &Driver, device: &Device) {
    let stream = device.new_stream().unwrap();
    let capture = stream.begin_capture(CaptureMode::Global).unwrap();
    for mut pinned in every_kind(device) {
        assert_eq!(kind(pinned.free()), ErrorKind::CaptureOpen);
    }
    capture.end().unwrap();
}

#[cfg(feature = "cuda")]
#[test]
#[ignore = "needs a GPU"]
fn a_gpu_has_a_pci_address() {
    let device = Driver::cuda().unwrap().device(0).unwrap();
    let address = device.pci_bus_id().unwrap();
    assert!(address.matches(':').count() == 2 && address.contains('.'), "{address}");
}

#[cfg(feature = "sim")]
mod hazards {
    use gpu_sys::sim::{Config, Fault, Hazard, Simulator};
    use gpu_sys::{Call, PlainMemory, Stream};

    use super::*;

    fn machine(config: Config) -> (Simulator, Device, Stream, PlainMemory) {
        let simulator = Simulator::with_config(config);
        let device = simulator.driver().device(0).unwrap();
        let (stream, memory) = (device.new_stream().unwrap(), device.alloc(LEN).unwrap());
        (simulator, device, stream, memory)
    }

    #[test]
    fn unmapping_without_unregistering_gives_stale_bytes() {
        let (simulator, device, stream, memory) = machine(Config::new());
        let mapping = Mapping::new();
        let pinned = mapping.register(&device, 0, LEN).unwrap();
        Mapping::map(pinned.as_ptr(), libc::MAP_FIXED);
        unsafe { pinned.as_ptr().write_bytes(7, LEN) };

        assert_eq!(kind(mapping.register(&device, 0, LEN)), ErrorKind::AlreadyRegistered);
        unsafe { stream.upload_pinned(memory.ptr(), pinned.as_ptr(), 4) }.unwrap();
        assert_eq!(read(&stream, memory.ptr(), 4), [0; 4]);
        let hazards = simulator.hazards();
        assert!(matches!(
            hazards[..],
            [Hazard::StaleRegistration { .. }, Hazard::StaleRegistration { .. }]
        ));
    }

    #[test]
    fn unordered_copies_and_pageable_memory_are_hazards() {
        let (simulator, device, first, memory) = machine(Config::new());
        let (second, [pinned, ..]) = (device.new_stream().unwrap(), every_kind(&device));
        unsafe {
            first.upload_pinned(memory.ptr(), pinned.as_ptr(), 8).unwrap();
            second.download_pinned(memory.ptr() + 8, pinned.as_ptr(), 8).unwrap();
            assert!(first.upload_pinned(memory.ptr(), [0_u8; 8].as_ptr(), 8).is_err());
        }
        assert!(matches!(simulator.hazards()[..], [Hazard::Race { .. }, Hazard::BadAccess { .. }]));
    }

    #[test]
    fn unpinning_under_another_devices_copy_is_a_hazard() {
        let (simulator, _, stream, memory) = machine(Config::new().devices(2));
        let [mut pinned, ..] = every_kind(&simulator.driver().device(1).unwrap());
        unsafe { stream.download_pinned(memory.ptr(), pinned.as_ptr(), LEN) }.unwrap();
        pinned.free().unwrap();
        simulator.finish_all();
        assert!(matches!(simulator.hazards()[..], [Hazard::UnmapUnderWork { .. }]));
    }

    #[test]
    fn a_refused_call_loses_nothing() {
        let (simulator, device, ..) = machine(Config::new().pinnable(LEN));
        let mapping = Mapping::new();
        let mut pinned = mapping.register(&device, 0, LEN).unwrap();
        assert_eq!(kind(Mapping::new().register(&device, 0, 1)), ErrorKind::OutOfMemory);
        assert_eq!(kind(device.alloc_pinned(1, HostCaching::Cached)), ErrorKind::OutOfMemory);

        simulator.inject(Fault::after(0).of(Call::Unregister).lasting());
        assert!(pinned.free().is_err());
        drop(pinned);
        device.synchronize().unwrap();
        assert_eq!((simulator.ledger().registrations, Arc::strong_count(&mapping)), (1, 2));
        simulator.clear_faults();
        device.synchronize().unwrap();
        assert_eq!((simulator.ledger().registrations, Arc::strong_count(&mapping)), (0, 1));
    }
}
