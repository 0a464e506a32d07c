//! Copies against each other, the host and reuse.

use std::io::Write;

use gpu_sys::{Call, sim};
use numa_host::{Config, ErrorKind};

use crate::rig::{Rig, download, fetch, filled, hold, kind, opening, upload};
use crate::{KIB, MIB};

on_both_backends![
    a_block_is_not_reused_before_its_copy_has_finished,
    the_host_waits_only_for_copies_that_conflict,
    copies_on_other_streams_follow_those_that_conflict,
    a_write_does_not_wait_for_later_work_on_the_stream,
    dropping_never_waits_for_a_stuck_job,
    views_copy_their_own_elements,
    work_on_the_bare_address_can_be_recorded,
    a_copy_outlives_its_stream,
];

fn a_block_is_not_reused_before_its_copy_has_finished(rig: &Rig) {
    let (cache, [stream]) = (rig.cache(Config::new()), rig.streams());
    for len in [KIB, MIB] {
        let dst = rig.on_device(len, 0);
        drop(cache.alloc::<u8>(len));
        let (buffer, gate) = (filled(&cache, len, 1), hold(&stream));
        let address = buffer.as_ptr();
        upload(&buffer, &stream, dst);
        drop(buffer);
        assert_ne!(filled(&cache, len, 2).as_ptr(), address);
        gate.open();
        assert_eq!(fetch(&stream, dst, len), vec![1; len]);
    }
}

fn the_host_waits_only_for_copies_that_conflict(rig: &Rig) {
    let (cache, [stream]) = (rig.cache(Config::new()), rig.streams());
    let (mut buffer, dst) = (filled(&cache, KIB, 1), rig.on_device(KIB, 0));
    let gate = hold(&stream);
    upload(&buffer, &stream, dst);
    assert!(buffer.read().unwrap().get(0) == Some(1) && gate.is_holding());
    opening(gate, || buffer.write().unwrap().fill(2));
    assert_eq!(fetch(&stream, dst, KIB), [1; KIB]);

    let gate = hold(&stream);
    download(&mut buffer, &stream, dst);
    assert_eq!(opening(gate, || buffer.read().unwrap().to_vec()), [1; KIB]);
}

fn copies_on_other_streams_follow_those_that_conflict(rig: &Rig) {
    let (cache, [first, second, third]) = (rig.cache(Config::new()), rig.streams());
    let [five, dst, six] = [5, 0, 6].map(|value| rig.on_device(KIB, value));
    let (mut buffer, gate) = (filled(&cache, KIB, 1), hold(&first));
    download(&mut buffer, &first, five);
    upload(&buffer, &second, dst);
    let last = download(&mut buffer, &third, six);
    assert!(last.is_done() == Ok(false) && gate.is_holding());
    gate.open();
    assert_eq!(fetch(&second, dst, KIB), [5; KIB]);
    assert_eq!(buffer.read().unwrap().to_vec(), [6; KIB]);
}

fn a_write_does_not_wait_for_later_work_on_the_stream(rig: &Rig) {
    let (cache, [stream], dst) = (rig.cache(Config::new()), rig.streams(), rig.on_device(KIB, 0));
    let mut buffer = filled(&cache, KIB, 1);
    upload(&buffer, &stream, dst);
    let gate = hold(&stream);
    buffer.write().unwrap().fill(2);
    assert!(gate.is_holding());
}

fn dropping_never_waits_for_a_stuck_job(rig: &Rig) {
    let (cache, [stream], dst) =
        (rig.cache(Config::new()), rig.streams(), rig.on_device(32 * MIB, 0));
    let buffers = [filled(&cache, 32 * MIB, 1), cache.register(vec![1; MIB]).unwrap()];
    let (unused, gate) = (filled(&cache, 32 * MIB, 0), hold(&stream));
    buffers.iter().for_each(|buffer| drop(upload(buffer, &stream, dst)));
    std::thread::spawn(|| drop((buffers, unused, cache))).join().unwrap();
    rig.device.poll_deferred();
    assert!(gate.is_holding());
    gate.open();
    assert_eq!(fetch(&stream, dst, 4), [1; 4]);
}

fn views_copy_their_own_elements(rig: &Rig) {
    let (cache, [stream], ptr) = (rig.cache(Config::new()), rig.streams(), rig.on_device(KIB, 0));
    let mut buffer = cache.alloc_copy(&[1_u16, 2, 3, 4, 5, 6]).unwrap();
    unsafe { buffer.slice(1..).unwrap().slice(..=1).unwrap().upload(&stream, ptr) }.unwrap();
    unsafe { buffer.slice_mut(3..5).unwrap().download(&stream, ptr) }.unwrap();
    buffer.slice_mut(5..).unwrap().write().unwrap().set(0, 9).unwrap();
    assert_eq!(buffer.read().unwrap().to_vec(), [1, 2, 3, 2, 3, 9]);
}

fn work_on_the_bare_address_can_be_recorded(rig: &Rig) {
    let (cache, [stream], src) = (rig.cache(Config::new()), rig.streams(), rig.on_device(4, 8));
    let (mut buffer, gate) = (filled(&cache, 4, 1), hold(&stream));
    buffer
        .record_use(&stream, |ptr| unsafe { stream.download_pinned(src, ptr, 4) })
        .unwrap()
        .unwrap();
    assert_eq!(opening(gate, || buffer.read().unwrap().to_vec()), [8; 4]);
}

fn a_copy_outlives_its_stream(rig: &Rig) {
    let (cache, [stream], src) = (rig.cache(Config::new()), rig.streams(), rig.on_device(4, 8));
    let (mut buffer, gate) = (filled(&cache, 4, 1), hold(&stream));
    download(&mut buffer, &stream, src);
    drop(stream);
    let [with_the_same_handle] = rig.streams();
    let completion = upload(&buffer, &with_the_same_handle, rig.on_device(4, 0));
    assert_eq!(completion.is_done(), Ok(false));
    assert_eq!(opening(gate, || buffer.read().unwrap().to_vec()), [8; 4]);
}

#[test]
fn one_stuck_copy_holds_back_no_other_block() {
    let rig = Rig::sim();
    let (cache, [stuck, busy]) = (rig.cache(Config::new()), rig.streams());
    let (_gate, dst) = (hold(&stuck), rig.on_device(2 * MIB, 0));
    upload(&filled(&cache, MIB, 0), &stuck, dst);
    for _ in 0..100 {
        upload(&cache.alloc(MIB).unwrap(), &busy, dst + MIB as u64);
        rig.simulator().finish(&busy);
    }
    assert_eq!(cache.stats().pinned_bytes, 2 * MIB);
}

#[test]
fn events_and_queries_do_not_pile_up_while_the_host_runs_ahead() {
    let rig = Rig::sim();
    let (cache, [stream], dst) = (rig.cache(Config::new()), rig.streams(), rig.on_device(MIB, 0));
    let buffer = filled(&cache, 4, 0);
    (0..100).for_each(|_| drop(upload(&buffer, &stream, dst)));
    assert_eq!(rig.simulator().ledger().events, 1);
    (0..100).for_each(|_| drop(upload(&cache.alloc(256 * KIB).unwrap(), &stream, dst)));
    assert!(rig.simulator().calls(Call::QueryEvent) < 20);
}

#[test]
fn every_device_of_the_driver_can_use_a_buffer_and_no_other() {
    let rig = Rig::sim_with(sim::Config::new().devices(2));
    let (cache, other) = (rig.cache(Config::new()), rig.simulator().driver().device(1).unwrap());
    let (stream, mut memory) = (other.new_stream().unwrap(), other.alloc(KIB).unwrap());
    let (buffer, gate) = (filled(&cache, KIB, 3), hold(&stream));
    upload(&buffer, &stream, memory.ptr());
    let stranger = Rig::sim();
    assert_eq!(
        kind(unsafe { buffer.upload(&stranger.streams::<1>()[0], 0) }),
        ErrorKind::WrongDriver
    );

    drop((buffer, cache));
    rig.device.synchronize().unwrap();
    assert_eq!(
        rig.simulator().ledger().registrations + rig.simulator().ledger().pinned_allocations,
        1
    );
    gate.open();
    assert_eq!(fetch(&stream, memory.ptr(), 1), [3]);
    memory.free().unwrap();
}

#[test]
fn bad_ranges_and_lengths_are_errors() {
    let rig = Rig::sim();
    let mut buffer = rig.cache(Config::new()).alloc_zeroed::<u32>(4).unwrap();
    assert_eq!(kind(buffer.slice(2..5)).to_string(), "the elements 2..5 do not lie among 4");
    assert!(buffer.slice(5..).is_err() && buffer.slice_mut(..=usize::MAX).is_err());
    let mut guard = buffer.write().unwrap();
    assert!(matches!(kind(guard.set(4, 1)), ErrorKind::OutOfBounds { start: 4, .. }));
    assert!(matches!(
        kind(guard.copy_from_slice(&[1])),
        ErrorKind::LengthMismatch { src: 1, dst: 4, .. }
    ));
    assert!(guard.copy_to_slice(&mut [0; 5]).is_err());
    assert_eq!((guard.get(4), guard.to_vec()), (None, vec![0; 4]));
}

#[test]
fn files_are_read_and_written_in_place() {
    let (rig, mut file) = (Rig::sim(), tempfile::tempfile().unwrap());
    file.write_all(b"pinned").unwrap();
    let mut buffer = rig.cache(Config::new()).alloc::<u8>(3).unwrap();
    let mut guard = buffer.write().unwrap();
    guard.read_from_file(&file, 0).unwrap();
    guard.write_to_file(&file, 6).unwrap();
    guard.read_from_file(&file, 5).unwrap();
    assert_eq!(guard.to_vec(), b"dpi");
    assert!(guard.read_from_file(&file, 7).is_err());
}
