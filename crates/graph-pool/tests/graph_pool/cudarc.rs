//! Typed buffers and cudarc's own captures, on a GPU.

use cudarc::driver::sys::{CUgraphInstantiate_flags, CUstreamCaptureMode};
use cudarc::driver::{CudaContext, LaunchConfig, PushKernelArg};
use device_cache::cudarc::{CudaInstance, TypedBuffer};
use device_cache::{Config, DeviceCache};
use graph_pool::{ErrorKind, GraphPool};

use crate::helpers::*;
use crate::rig::*;

const WORDS: usize = 1 << 20;
const GLOBAL: CUstreamCaptureMode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL;
const FLAGS: CUgraphInstantiate_flags =
    CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH;

fn adopted<const N: usize>() -> (DeviceCache, GraphPool, [CudaInstance; N]) {
    let context = CudaContext::new(0).unwrap();
    let cache = DeviceCache::from_context_with_config(&context, Config::new()).unwrap();
    let instances =
        std::array::from_fn(|_| unsafe { cache.adopt(&context.new_stream().unwrap()) }.unwrap());
    let pool = GraphPool::new(&cache).unwrap();
    (cache, pool, instances)
}

/// Returns a function that adds the sum of two arrays to a new one of zeros.
fn adder() -> impl Fn(&CudaInstance, [&TypedBuffer<f32>; 2]) -> TypedBuffer<f32> {
    let ptx = include_str!("../../../device-cache/examples/add.ptx");
    let add =
        CudaContext::new(0).unwrap().load_module(ptx.into()).unwrap().load_function("add").unwrap();
    move |instance, addends| {
        let (stream, mut sum) = (instance.cuda_stream(), instance.alloc_zeros(WORDS).unwrap());
        for addend in addends {
            let (sum, addend, len) = (sum.on_mut(stream), addend.on(stream), WORDS as u32);
            let mut launch = stream.launch_builder(&add);
            unsafe {
                launch.arg(&sum).arg(&addend).arg(&len).launch(LaunchConfig::for_num_elems(len))
            }
            .unwrap();
        }
        sum
    }
}

#[track_caller]
fn assert_all(buffer: &TypedBuffer<f32>, value: f32) {
    assert_eq!(buffer.download().unwrap().into_iter().find(|&it| it != value), None);
}

#[test]
#[ignore = "needs a GPU"]
fn kernels_on_typed_buffers_replay_on_any_stream() {
    let (_rig, add) = (Rig::cuda(), adder());
    let (cache, pool, [a, side, feeder, launcher]) = adopted();
    let (weights, mut input) =
        (a.upload(&vec![1.0; WORDS]).unwrap(), feeder.alloc_zeros(WORDS).unwrap());
    let (mut graph, output) = captured(&pool, &a, || {
        side.wait_for(&a).unwrap();
        // Each access across the two streams orders itself.
        (0..20).fold(add(&a, [&input, &weights]), |sum, layer| {
            add([&side, &a][layer % 2], [&sum, &weights])
        })
    });
    assert!(pool.stats().reserved_bytes <= 4 * 4 * WORDS, "{:?}", pool.stats());
    drop(weights);
    let canary = a.upload(&vec![9.0; WORDS]).unwrap();
    for (value, on) in [(1.0, &a), (2.0, &launcher), (3.0, &side)] {
        let source = feeder.upload(&vec![value; WORDS]).unwrap();
        feeder.stream().delay(std::time::Duration::from_millis(10)).unwrap();
        feeder.cuda_stream().memcpy_dtod(&source, &mut input).unwrap();
        graph.launch(on).unwrap();
        assert_all(&add(&feeder, [&output, &canary]), value + 21.0 + 9.0);
    }
    drop((graph, pool, input, output, canary));
    assert_all_goes(&cache);
}

#[test]
#[ignore = "needs a GPU"]
fn a_capture_by_cudarc_is_announced_and_may_adopt_a_forked_stream() {
    let (_rig, add) = (Rig::cuda(), adder());
    let (cache, pool, [a]) = adopted();
    let (stream, weights) = (a.cuda_stream(), a.upload(&vec![1.0; WORDS]).unwrap());
    let announcement = pool.announce(&a).unwrap();
    stream.begin_capture(GLOBAL).unwrap();
    let side = unsafe { cache.adopt(&stream.fork().unwrap()) }.unwrap();
    let twice = add(&side, [&weights, &weights]);
    let output = add(&unsafe { cache.adopt(stream) }.unwrap(), [&twice, &weights]);
    assert_eq!(pool.stats().live_buffers, 2);
    drop((twice, side, weights));
    cache.trim().unwrap();
    let graph = stream.end_capture(FLAGS).unwrap().unwrap();
    drop((announcement, pool));

    let canary = a.upload(&vec![9.0; WORDS]).unwrap();
    cache.trim().unwrap();
    graph.launch().unwrap();
    assert_all(&output, 3.0);
    assert_all(&canary, 9.0);
    drop((graph, output, canary));
    assert_all_goes(&cache);
}

#[test]
#[ignore = "needs a GPU"]
fn what_could_be_read_before_it_is_valid_is_refused_in_a_capture() {
    let _rig = Rig::cuda();
    let (_, pool, [a]) = adopted();
    captured(&pool, &a, || {
        assert!(matches!(a.alloc_zeros::<bool>(8).unwrap_err().kind(), ErrorKind::Unsupported(_)));
        assert_eq!(misuse(a.upload(&[1_u8])), graph_pool::CaptureError::Capturing);
    });
    assert_eq!(a.alloc_zeros::<bool>(1).unwrap().download().unwrap(), [false]);
}
