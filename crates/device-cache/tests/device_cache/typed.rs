//! Typed buffers without cudarc's streams: their casts, parts and copies, and stand-in kernels.

use device_cache::bytemuck::{cast_slice, pod_read_unaligned};
use device_cache::{Config, Error, ErrorKind, Instance, KernelArg};
use gpu_sys::sim::Hazard;

use crate::rig::*;

on_both_backends![
    buffers_convert_without_a_copy,
    copies_on_any_stream_follow_each_other,
    a_reader_follows_both_parts_whichever_was_queued_last,
    typed_scratch_is_the_instances_and_is_not_kept_once_shared,
];

fn buffers_convert_without_a_copy(rig: &Rig) {
    let (_cache, [a, b]) = rig.cache(Config::new());
    let bytes = filled(&a, 12, 1);
    let (ptr, refused) = (bytes.ptr(), bytes.into_typed::<u64>().unwrap_err());
    assert!(matches!(refused.error().kind(), ErrorKind::BadCast { len: 12, .. }));
    let mut words = refused.into_inner().into_typed::<u16>().unwrap().cast::<u32>().unwrap();
    assert_eq!(words.download().unwrap(), [0x0101_0101; 3]);
    let odd = words.as_view().cast::<u8>().unwrap().slice(1..5).unwrap().cast::<u32>();
    assert!(matches!(odd.map_err(Error::into_kind), Err(ErrorKind::BadCast { .. })));

    let gate = hold(&b);
    words.as_view_mut().zero(&b).unwrap();
    let (fence, mut bytes) = (words.fence().unwrap(), words.into_bytes().unwrap());
    bytes.fill(2).unwrap();
    assert_eq!((bytes.ptr(), fence.is_done()), (ptr, Ok(false)));
    gate.open();
    fence.wait().unwrap();
    assert_holds(&bytes, 2);
}

fn copies_on_any_stream_follow_each_other(rig: &Rig) {
    let (_cache, [a, b, c]) = rig.cache(Config::new());
    let [ones, twos] = [1_u8, 2].map(|it| a.upload(&[it; 100]).unwrap());
    let [mut source, mut copy] = [(); 2].map(|()| a.alloc_zeros::<u8>(100).unwrap());
    let gate = hold(&b);
    source.copy_from(&ones, &b).and_then(|()| copy.copy_from(&source, &c)).unwrap();
    source.copy_from(&twos, &a).unwrap();
    gate.open();
    assert_eq!([copy, source].map(|it| it.download().unwrap()), [[1; 100], [2; 100]]);
    let too_long = a.alloc_zeros::<u8>(99).unwrap().copy_from(&ones, &a);
    assert!(matches!(too_long.map_err(Error::into_kind), Err(ErrorKind::OutOfBounds { .. })));
}

fn a_reader_follows_both_parts_whichever_was_queued_last(rig: &Rig) {
    let (_cache, [a, b, c]) = rig.cache(Config::new());
    for (first, second) in [(&a, &b), (&b, &a), (&b, &c)] {
        let [mut whole, mut copy] = [(); 2].map(|()| a.alloc_zeros::<u8>(4).unwrap());
        let (left, right) = whole.split_at_mut(1).unwrap();
        let (left, right) = (left.write_on(first).unwrap(), right.write_on(second).unwrap());
        let gate = hold(first);
        unsafe {
            first.stream().fill(left.ptr(), 1, 1).and(second.stream().fill(right.ptr(), 3, 2))
        }
        .unwrap();
        drop((left, right));
        copy.copy_from(&whole, second).unwrap();
        gate.open();
        assert_eq!(copy.download().unwrap(), [1, 2, 2, 2]);
        assert!(whole.split_at_mut(5).is_err());
    }
}

fn typed_scratch_is_the_instances_and_is_not_kept_once_shared(rig: &Rig) {
    let (cache, [a, b]) = rig.cache(Config::new());
    let ptr = a.scratch(4096).unwrap().ptr();
    let mut scratch = a.scratch_of::<f32>(10).unwrap();
    assert_eq!((scratch.len(), scratch.write_on(&a).unwrap().ptr()), (10, ptr));
    drop(scratch);
    assert_eq!(cache.stats().live_buffers, 1);
    a.scratch_of::<f32>(10).unwrap().as_view_mut().zero(&b).unwrap();
    assert_eq!(cache.stats().live_buffers, 0);
}

fn add(on: &Instance, addend: &KernelArg<'_>, sum: &KernelArg<'_>) {
    let body = |reads: &[Vec<u8>], writes: &mut [Vec<u8>]| {
        let sum = pod_read_unaligned::<u32>(&reads[0]) + pod_read_unaligned::<u32>(&writes[0]);
        writes[0].copy_from_slice(cast_slice(&[sum]));
    };
    unsafe { on.launch_stand_in(&[addend], &[sum], body) }.unwrap();
}

#[test]
fn a_stand_in_kernel_computes_and_its_races_and_panics_are_found() {
    let simulator = gpu_sys::sim::Simulator::new();
    let cache = device_cache::DeviceCache::with_config(
        &simulator.driver().device(0).unwrap(),
        Config::new(),
    )
    .unwrap();
    let [a, b] = [(); 2].map(|()| cache.new_instance().unwrap());
    let (three, mut sum) = (a.upload(&[3_u32]).unwrap(), a.alloc_zeros::<u32>(1).unwrap());
    for on in [&a, &b, &a] {
        add(on, &three.read_on(on).unwrap(), &sum.write_on(on).unwrap());
    }
    assert_eq!((sum.download().unwrap(), simulator.hazards()), (vec![9], vec![]));

    // The argument is for one stream, and the launch on another.
    add(&a, &three.read_on(&a).unwrap(), &sum.write_on(&a).unwrap());
    add(&b, &three.read_on(&a).unwrap(), &sum.write_on(&a).unwrap());
    assert!(matches!(simulator.hazards()[..], [Hazard::Race { .. }]));
    unsafe { a.launch_stand_in(&[], &[], |_, _| panic!("as the test expects")) }.unwrap();
    simulator.finish_all();
    assert!(matches!(simulator.hazards()[1..], [Hazard::KernelFailed { .. }]));
}

#[test]
fn a_new_reader_of_a_regrown_buffer_follows_its_last_owner() {
    let rig = Rig::sim();
    let (_cache, [a, b]) = rig.cache(Config::new());
    let mut buffer = a.alloc_growable(GIB).unwrap().into_typed::<u32>().unwrap();
    for len in [1000, 10, 2000] {
        buffer.resize(len).unwrap();
        buffer.as_view_mut().zero(&b).unwrap();
    }
    assert_eq!(buffer.download().unwrap(), [0; 2000]);
}
