//! Copies with cudarc's slices and those of device-cache. All need a GPU.

use std::sync::Arc;

use cudarc::driver::sys::{CUgraphInstantiate_flags, CUstreamCaptureMode};
use cudarc::driver::{CudaContext, CudaGraph, CudaStream};
use device_cache::DeviceCache;
use gpu_sys::{Gate, RawStream};
use numa_host::{Config, ErrorKind, PinnedCache};

use crate::MIB;
use crate::rig::{Rig, eventually, filled, kind, opening};

fn start(is_tracking: bool) -> (Rig, PinnedCache, Arc<CudaStream>) {
    let (rig, context) = (Rig::cuda(), CudaContext::new(0).unwrap());
    if !is_tracking {
        unsafe { context.disable_event_tracking() };
    }
    let cache = rig.cache(Config::new());
    (rig, cache, context.new_stream().unwrap())
}

fn hold(rig: &Rig, stream: &CudaStream) -> Gate {
    let raw = RawStream::from_ptr(stream.cu_stream().cast());
    crate::rig::hold(&unsafe { rig.device.borrow_stream(raw) }.unwrap())
}

fn captured(stream: &Arc<CudaStream>, work: impl FnOnce()) -> CudaGraph {
    stream.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL).unwrap();
    work();
    let flags = CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH;
    stream.end_capture(flags).unwrap().unwrap()
}

#[test]
#[ignore = "needs a GPU"]
fn cudarcs_copies_are_tracked_on_adopted_and_default_streams() {
    for is_tracking in [true, false] {
        let (rig, cache, adopted) = start(is_tracking);
        unsafe { cache.adopt(&adopted) }.unwrap();
        for stream in [adopted.context().default_stream(), adopted] {
            let mut on_device = stream.alloc_zeros::<u8>(MIB).unwrap();
            let (mut first, mut second) = (filled(&cache, MIB, 1), filled(&cache, MIB, 0));
            let gate = hold(&rig, &stream);
            stream.memcpy_htod(&first, &mut on_device).unwrap();
            stream.memcpy_dtoh(&on_device, &mut second).unwrap();
            assert!(first.completion().unwrap().is_done() == Ok(false) && gate.is_holding());
            opening(gate, || first.write().unwrap().fill(2));
            assert!(second.read().unwrap().iter().all(|byte| byte == 1));

            let gate = hold(&rig, &stream);
            stream.memcpy_htod(&first.slice(..4).unwrap(), &mut on_device).unwrap();
            drop(first);
            drop(filled(&cache, MIB, 3));
            stream
                .memcpy_dtoh(&on_device.slice(2..6), &mut second.slice_mut(..4).unwrap())
                .unwrap();
            let read = || second.slice(..4).unwrap().read().unwrap().to_vec();
            assert_eq!(opening(gate, read), [2, 2, 1, 1]);
        }
    }
}

#[test]
#[ignore = "needs a GPU"]
fn on_any_other_stream_the_copy_is_refused_until_that_is_adopted() {
    let (_rig, cache, stream) = start(false);
    for stream in [stream.context().per_thread_stream(), stream] {
        let (on_device, mut buffer) =
            (stream.clone_htod(&[7_u8; 4]).unwrap(), filled(&cache, 4, 0));
        assert!(
            stream
                .memcpy_dtoh(&on_device, &mut buffer)
                .and_then(|()| stream.synchronize())
                .is_err()
        );
        let _ = stream.context().check_err();
        assert_eq!(buffer.read().unwrap().to_vec(), [0; 4]);
        unsafe { cache.adopt(&stream) }.unwrap();
        stream.memcpy_dtoh(&on_device, &mut buffer).unwrap();
        assert_eq!(buffer.read().unwrap().to_vec(), [7; 4]);
    }
}

#[test]
#[ignore = "needs a GPU"]
fn a_shared_view_is_never_written() {
    let (_rig, cache, stream) = start(true);
    let (on_device, buffer) = (stream.clone_htod(&[7_u8; 4]).unwrap(), filled(&cache, 4, 0));
    let copied = stream.memcpy_dtoh(&on_device, &mut buffer.as_view());
    assert!(copied.and_then(|()| stream.synchronize()).is_err());
    assert_eq!(buffer.read().unwrap().to_vec(), [0; 4]);
}

#[test]
#[ignore = "needs a GPU"]
fn typed_buffers_of_the_device_cache_are_copied_safely() {
    let (rig, cache, stream) = start(false);
    unsafe { cache.adopt(&stream) }.unwrap();
    let device_cache = DeviceCache::from_context(stream.context()).unwrap();
    let instance = unsafe { device_cache.adopt(&stream) }.unwrap();
    let (len, mut on_device) = (5 * MIB, instance.alloc_zeros::<u32>(5 * MIB).unwrap());
    let data: Vec<u32> = (0..len as u32).collect();
    let (source, mut copy) = (cache.alloc_copy(&data).unwrap(), cache.alloc::<u32>(len).unwrap());

    let gate = hold(&rig, &stream);
    source.upload_to(&stream, &mut on_device).unwrap();
    let completion = copy.download_from(&stream, &on_device).unwrap();
    assert!(completion.is_done() == Ok(false) && gate.is_holding());
    assert!(opening(gate, || copy.read().unwrap().to_vec()) == data);
    let short = source.slice(1..).unwrap().upload_to(&stream, &mut on_device);
    assert!(matches!(kind(short), ErrorKind::LengthMismatch { .. }));

    let (reversed, mut back) = (data.iter().rev().copied().collect::<Vec<_>>(), vec![0; len]);
    cache.upload_to(&stream, &reversed, &mut on_device).unwrap();
    stream.memcpy_dtoh(&on_device, &mut copy).unwrap();
    assert!(copy.read().unwrap().to_vec() == reversed);
    stream.memcpy_htod(&source, &mut on_device).unwrap();
    cache.download_from(&stream, &on_device, &mut back).unwrap();
    assert!(back == data);
}

#[test]
#[ignore = "needs a GPU"]
fn a_graph_of_cudarc_keeps_its_blocks_and_keeps_the_host_off_them() {
    let (_rig, cache, stream) = start(false);
    unsafe { cache.adopt(&stream) }.unwrap();
    let (mut on_device, mut output) =
        (stream.alloc_zeros::<u8>(128).unwrap(), filled(&cache, 128, 0));
    let graph = captured(&stream, || {
        stream.memcpy_htod(&filled(&cache, 64, 1), &mut on_device).unwrap();
        filled(&cache, 64, 2).upload_to(&stream, &mut on_device.slice_mut(64..)).unwrap();
        stream.memcpy_dtoh(&on_device, &mut output).unwrap();
        drop(cache.alloc::<u8>(MIB).unwrap());
        assert_eq!(cache.trim(), Ok(MIB));
    });
    let expected = [[1; 64], [2; 64]].concat();
    for _ in 0..100 {
        drop([64; 3].map(|len| filled(&cache, len, 0xff)));
        assert_eq!(cache.trim(), Ok(0));
        stream.memset_zeros(&mut on_device).and_then(|()| graph.launch()).unwrap();
        assert_eq!(stream.clone_dtoh(&on_device).unwrap(), expected);
    }
    assert_eq!(kind(output.read()), ErrorKind::HeldByGraph);
    drop(graph);
    assert_eq!(output.read().unwrap().to_vec(), expected);
    drop(output);
    eventually(|| cache.trim().is_ok() && cache.stats().pinned_bytes == 0);
}

#[test]
#[ignore = "needs a GPU"]
fn a_safe_copy_puts_no_slice_of_cudarc_into_a_graph() {
    let (_rig, cache, stream) = start(false);
    let (mut on_device, mut buffer) = (stream.alloc_zeros::<u8>(4).unwrap(), filled(&cache, 4, 1));
    captured(&stream, || {
        assert!(matches!(
            kind(buffer.upload_to(&stream, &mut on_device)),
            ErrorKind::DeviceSide(_)
        ));
        assert!(matches!(
            kind(buffer.download_from(&stream, &on_device)),
            ErrorKind::DeviceSide(_)
        ));
    });
}
