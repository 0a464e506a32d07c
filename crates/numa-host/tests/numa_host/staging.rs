//! Copying pageable memory through pinned chunks.

use gpu_sys::sim::{self, Progress};
use gpu_sys::{CaptureMode, Stream};
use numa_host::{Config, ErrorKind};

use crate::rig::{Rig, fetch, hold, kind};
use crate::{KIB, MIB};

on_both_backends![
    every_length_arrives_whole_in_both_directions,
    a_low_limit_or_a_threads_own_stream_only_slows_it,
    a_short_upload_does_not_wait_for_the_stream,
    it_is_refused_during_a_capture,
];

fn round_trip(rig: &Rig, config: Config, stream: &Stream, len: usize) {
    let (cache, ptr) = (rig.cache(config), rig.on_device(len + 2, 9));
    let (mut data, mut back) = (vec![0; len], vec![0_u8; len]);
    fastrand::Rng::with_seed(len as u64).fill(&mut data);
    unsafe { cache.upload(stream, &data, ptr + 1) }.unwrap();
    unsafe { cache.download(stream, ptr + 1, &mut back) }.unwrap();
    assert!(back == data, "{len} bytes came back changed");
    assert!(fetch(stream, ptr, len + 2) == [&[9], &data[..], &[9]].concat());
    assert!(cache.stats().live_bytes == 0 && cache.stats().pinned_bytes <= 64 * MIB);
}

fn every_length_arrives_whole_in_both_directions(rig: &Rig) {
    let [stream] = rig.streams();
    for len in [0, 1, 5000, 2 * MIB, 2 * MIB + 1, 8 * MIB, 37 * MIB + 3] {
        round_trip(rig, Config::new(), &stream, len);
    }
}

fn a_low_limit_or_a_threads_own_stream_only_slows_it(rig: &Rig) {
    let [stream] = rig.streams();
    for limit in [100 * KIB, 2 * MIB, 7 * MIB] {
        round_trip(rig, Config::new().limit(limit), &stream, 9 * MIB);
    }
    round_trip(rig, Config::new().staging_threads(0), &stream, 9 * MIB);
    round_trip(rig, Config::new(), &rig.device.per_thread_stream().unwrap(), 9 * MIB);
}

fn a_short_upload_does_not_wait_for_the_stream(rig: &Rig) {
    let (cache, [stream], dst) =
        (rig.cache(Config::new()), rig.streams(), rig.on_device(3 * MIB, 0));
    let (mut data, gate) = (vec![1_u8; 3 * MIB], hold(&stream));
    let completion = unsafe { cache.upload(&stream, &data, dst) }.unwrap();
    data.fill(2);
    assert!(completion.is_done() == Ok(false) && gate.is_holding());
    gate.open();
    assert!(fetch(&stream, dst, 3 * MIB) == vec![1; 3 * MIB]);
}

fn it_is_refused_during_a_capture(rig: &Rig) {
    let (cache, [stream], ptr) = (rig.cache(Config::new()), rig.streams(), rig.on_device(4, 0));
    assert_eq!(
        kind(unsafe { cache.upload(&stream, &[0_u8; 4], u64::MAX - 2) }),
        ErrorKind::SizeOverflow
    );
    let capture = stream.begin_capture(CaptureMode::Global).unwrap();
    let errors = unsafe {
        [
            cache.upload(&stream, &[0_u8; 4], ptr).err(),
            cache.download(&stream, ptr, &mut [0_u8; 4]).err(),
        ]
    };
    assert_eq!(errors.map(|error| error?.driver_kind()), [Some(gpu_sys::ErrorKind::Capturing); 2]);
    capture.end().unwrap();
}

#[test]
fn it_is_right_whenever_the_gpu_gets_to_a_chunk() {
    for seed in 0..4 {
        let rig = Rig::sim_with(sim::Config::new().progress(Progress::Seeded(seed)));
        round_trip(&rig, Config::new(), &rig.streams::<1>()[0], 19 * MIB);
    }
}
