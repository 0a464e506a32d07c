//! Typed buffers in cudarc's calls. cudarc has no simulator, so all of these need a GPU.

use std::sync::Arc;
use std::time::Duration;

use cudarc::cublas::{CudaBlas, Gemv, GemvConfig, sys::cublasOperation_t};
use cudarc::driver::sys::{CUgraphInstantiate_flags, CUstreamCaptureMode};
use cudarc::driver::{CudaContext, CudaStream, LaunchConfig, PushKernelArg};
use device_cache::cudarc::CudaInstance;
use device_cache::{Config, DeviceCache, Error, ErrorKind};

use crate::rig::*;

type Adopted = (Arc<CudaStream>, CudaInstance);

const FLAGS: CUgraphInstantiate_flags =
    CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH;
const SLOW: Duration = Duration::from_millis(30);

fn adopted<const N: usize>(rig: &Rig) -> (Arc<CudaContext>, DeviceCache, [Adopted; N]) {
    let context = CudaContext::new(rig.device.ordinal()).unwrap();
    let cache = DeviceCache::from_context_with_config(&context, Config::new()).unwrap();
    let streams = [(); N].map(|()| context.new_stream().unwrap());
    let streams = streams.map(|stream| (stream.clone(), unsafe { cache.adopt(&stream) }.unwrap()));
    (context, cache, streams)
}

#[test]
#[ignore = "needs a GPU"]
fn buffers_and_views_work_in_copies_and_launches() {
    let rig = Rig::cuda();
    let (context, _, [(stream, instance)]) = adopted(&rig);
    drop(filled(&instance, 16, 0xff));
    let mut y = instance.alloc_zeros::<f32>(4).unwrap();
    let x = instance.upload(&[1.0_f32, 2.0, 3.0, 4.0]).unwrap();
    stream.memcpy_htod(&[10.0], &mut y.slice_mut(3..).unwrap()).unwrap();
    stream.memcpy_dtod(&x.slice(..1).unwrap(), &mut y).unwrap();
    assert_eq!(stream.clone_dtoh(&y).unwrap(), [1.0, 0.0, 0.0, 10.0]);

    let module = context.load_module(include_str!("../../examples/add.ptx").into()).unwrap();
    let add = module.load_function("add").unwrap();
    let (sum, addend) = (y.on_mut(&stream), x.on(&stream));
    unsafe {
        stream
            .launch_builder(&add)
            .arg(&sum)
            .arg(&addend)
            .arg(&4_u32)
            .launch(LaunchConfig::for_num_elems(4))
    }
    .unwrap();
    drop(sum);
    assert_eq!(y.download().unwrap(), [2.0, 2.0, 3.0, 14.0]);

    assert!(matches!(x.slice(2..5).map_err(Error::into_kind), Err(ErrorKind::OutOfBounds { .. })));
    assert!(matches!(
        instance.alloc_zeros::<f32>(usize::MAX / 2).map_err(Error::into_kind),
        Err(ErrorKind::SizeOverflow(_))
    ));
    assert_eq!(instance.upload::<u8>(&[]).unwrap().download().unwrap(), [0_u8; 0]);
}

#[test]
#[ignore = "needs a GPU and cuBLAS"]
fn buffers_and_views_work_in_cublas() {
    let rig = Rig::cuda();
    let (_, _, [(stream, instance)]) = adopted(&rig);
    let [x, y] =
        [[1.0_f32, 2.0, 3.0, 4.0], [0.0, 0.0, 3.0, 14.0]].map(|it| instance.upload(&it).unwrap());
    let (trans, mut product) =
        (cublasOperation_t::CUBLAS_OP_N, instance.alloc_zeros::<f32>(2).unwrap());
    let config = GemvConfig { trans, m: 2, n: 2, alpha: 1.0, lda: 2, incx: 1, beta: 0.0, incy: 1 };
    unsafe {
        CudaBlas::new(stream.clone()).unwrap().gemv(
            config,
            &x,
            &y.slice(2..).unwrap(),
            &mut product,
        )
    }
    .unwrap();
    assert_eq!(product.download().unwrap(), [45.0, 62.0]);
}

#[test]
#[ignore = "needs a GPU"]
fn no_kind_of_stream_sees_a_race_or_early_reuse() {
    let rig = Rig::cuda();
    for tracks_events in [true, false] {
        let (context, _, [(own, instance), (second, _kept)]) = adopted(&rig);
        if !tracks_events {
            unsafe { context.disable_event_tracking() };
        }
        for other in [
            second,
            context.new_stream().unwrap(),
            context.per_thread_stream(),
            context.default_stream(),
        ] {
            let raw = gpu_sys::RawStream::from_ptr(other.cu_stream().cast());
            let slow_other =
                || unsafe { rig.device.borrow_stream(raw) }.unwrap().delay(SLOW).unwrap();
            let [ones, twos] = [1, 2].map(|value| instance.upload(&[value; 1000]).unwrap());
            let [mut source, mut first, mut last] =
                [(); 3].map(|()| instance.alloc_zeros::<u8>(1000).unwrap());

            // A read follows a slow write, a write follows a slow read, and so does the next owner.
            instance.stream().delay(SLOW).unwrap();
            own.memcpy_dtod(&ones, &mut source).unwrap();
            slow_other();
            other.memcpy_dtod(&source, &mut first).unwrap();
            own.memcpy_dtod(&twos, &mut source).unwrap();
            slow_other();
            other.memcpy_dtod(&source, &mut last).unwrap();
            drop(source);
            let _next_owners = [(); 4].map(|()| instance.alloc_zeros::<u8>(1000).unwrap());
            drop(other);
            assert_eq!(
                (first.download().unwrap(), last.download().unwrap()),
                (vec![1; 1000], vec![2; 1000])
            );
        }
    }
}

#[test]
#[ignore = "needs a GPU"]
fn readers_on_other_streams_wait_only_for_the_write() {
    let rig = Rig::cuda();
    let (_, _, [(_, owner), (stream, reader)]) = adopted(&rig);
    let (weights, mut copy) =
        (owner.upload(&[7_u32; 64]).unwrap(), reader.alloc_zeros::<u32>(64).unwrap());
    stream.memcpy_dtod(&weights, &mut copy).unwrap();
    let gate = hold(&owner);
    stream.memcpy_dtod(&weights, &mut copy).unwrap();
    assert_eq!(copy.download().unwrap(), [7; 64]);
    assert!(gate.is_holding());
}

#[test]
#[ignore = "needs a GPU"]
fn a_graph_keeps_the_buffers_that_it_captured() {
    let rig = Rig::cuda();
    let (_, cache, [(stream, instance)]) = adopted(&rig);
    let (weights, mut output) =
        (instance.upload(&[5_u8; 4096]).unwrap(), instance.alloc_zeros::<u8>(4096).unwrap());
    stream.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL).unwrap();
    stream.memcpy_dtod(&weights, &mut output).unwrap();
    drop(filled(&instance, 64 * MIB, 1));
    assert!(output.download().is_err());
    drop(weights);
    let graph = stream.end_capture(FLAGS).unwrap().unwrap();

    let canary = filled(&instance, 4096, 9);
    cache.trim().unwrap();
    graph.launch().unwrap();
    assert_eq!(output.download().unwrap(), [5; 4096]);
    drop((graph, canary, output));
    assert_graphs_let_go(&cache);
}

/// The driver reports a graph's end from a thread of its own.
fn assert_graphs_let_go(cache: &DeviceCache) {
    let is_released = |_| {
        std::thread::sleep(Duration::from_millis(10));
        cache.trim().unwrap();
        cache.stats().live_buffers == 0
    };
    assert!((0..500).any(is_released));
}

#[test]
#[ignore = "needs a GPU"]
fn an_adopted_stream_lives_on_and_what_cannot_be_adopted_is_refused() {
    let rig = Rig::cuda();
    let (context, cache, [(stream, instance)]) = adopted(&rig);
    let (buffer, escaped) = (instance.upload(&[1_u8]).unwrap(), instance.stream().clone());
    drop((stream, instance));
    assert_eq!(buffer.download().unwrap(), [1]);
    drop(buffer);
    escaped.synchronize().unwrap();

    let other = CudaContext::new_non_primary(0, 0).unwrap();
    assert!(matches!(
        DeviceCache::from_context(&other).map_err(Error::into_kind),
        Err(ErrorKind::Unsupported(_))
    ));

    // No later free could be ordered after a copy that runs in such a context.
    let source =
        unsafe { cache.adopt(&context.default_stream()) }.unwrap().upload(&[1_u8]).unwrap();
    let elsewhere = other.new_stream().unwrap();
    assert!(elsewhere.clone_dtod(&source).is_err());
}

#[test]
#[ignore = "needs a GPU"]
fn a_wait_after_the_last_uses_makes_reuse_immediate() {
    let rig = Rig::cuda();
    let (_, cache, [(_, a), (stream, b)]) = adopted(&rig);
    let gate = hold(&a);
    for _ in 0..20 {
        let mut layer = a.alloc_zeros::<u8>(64 * MIB).unwrap();
        stream.memset_zeros(&mut layer).unwrap();
        layer.record_last_uses();
        a.wait_for(&b).unwrap();
    }
    assert!(gate.is_holding());
    assert_eq!(cache.stats().peak_reserved_bytes, 64 * MIB);
}

#[test]
#[ignore = "needs a GPU"]
fn a_drop_during_a_capture_adds_nothing_to_the_graph() {
    let _rig = Rig::cuda();
    let context = CudaContext::new(0).unwrap();
    for config in
        [Config::new().poison(true), Config::new().strategy(device_cache::Strategy::DriverPool)]
    {
        let cache = DeviceCache::from_context_with_config(&context, config).unwrap();
        let stream = context.new_stream().unwrap();
        let instance = unsafe { cache.adopt(&stream) }.unwrap();
        let (older, mut captured) =
            (filled(&instance, 4096, 1), instance.alloc_zeros::<u8>(8).unwrap());
        stream.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL).unwrap();
        stream.memset_zeros(&mut captured).unwrap();
        drop(older);
        let graph = stream.end_capture(FLAGS).unwrap().unwrap();
        let next_owner = filled(&instance, 4096, 2);
        graph.launch().unwrap();
        assert_holds(&next_owner, 2);
        drop((graph, captured, next_owner));
        assert_graphs_let_go(&cache);
    }
}

#[test]
#[ignore = "needs a GPU"]
fn each_thread_adopts_its_own_default_stream() {
    let rig = Rig::cuda();
    let (context, cache, []) = adopted(&rig);
    let stream = context.per_thread_stream();
    let own = unsafe { cache.adopt(&stream) }.unwrap();
    let (ones, mut source) = (own.upload(&[1_u8; 64]).unwrap(), own.alloc_zeros::<u8>(64).unwrap());
    own.stream().delay(SLOW).unwrap();
    stream.memcpy_dtod(&ones, &mut source).unwrap();
    let elsewhere = || {
        let theirs = unsafe { cache.adopt(&stream) }.unwrap();
        assert_ne!(theirs.stream().id(), own.stream().id());
        let mut copy = theirs.alloc_zeros::<u8>(64).unwrap();
        theirs.stream().delay(SLOW).unwrap();
        stream.memcpy_dtod(&source, &mut copy).unwrap();
        copy
    };
    let copy = std::thread::scope(|scope| scope.spawn(elsewhere).join().unwrap());
    stream.memset_zeros(&mut source).unwrap();
    assert_eq!((copy.download().unwrap(), source.download().unwrap()), (vec![1; 64], vec![0; 64]));
}

#[test]
#[ignore = "needs a GPU"]
fn without_an_unsafe_call_cudarc_reaches_no_typed_buffer() {
    let rig = Rig::cuda();
    let (context, (_cache, [a])) = (CudaContext::new(0).unwrap(), rig.cache(Config::new()));
    let (first, _neighbour) = (a.upload(&[1_u8; 256]).unwrap(), a.upload(&[9_u8; 256]).unwrap());
    let (stream, mut host) = (context.new_stream().unwrap(), [0; 1024]);
    assert!(stream.memcpy_dtoh(&first, &mut host).is_err());
    assert_eq!((host, context.check_err().is_err()), ([0; 1024], true));

    let lent = unsafe { a.as_cudarc(&context) }.unwrap();
    assert_eq!(lent.clone_dtoh(&first).unwrap(), [1; 256]);
}
