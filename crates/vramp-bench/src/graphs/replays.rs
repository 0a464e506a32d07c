//! Replays of real kernels between eager work, compared bit by bit with eager runs.

use anyhow::{Result, ensure};
use cudarc::driver::{CudaContext, CudaFunction, LaunchConfig, PushKernelArg};
use device_cache::DeviceCache;
use device_cache::cudarc::{CudaInstance, TypedBuffer};
use graph_pool::GraphPool;

use super::steps::{BATCHES, HIDDEN, Step};

const REPLAYS: usize = 1000;
/// The host reads results only this often, so that launches and eager work really overlap.
const GROUP: usize = 20;

type Tensor = TypedBuffer<f32>;

/// Launches seven graphs of one pool in random order on random streams, each with a new input.
pub fn count_differing(cache: &DeviceCache) -> Result<usize> {
    let context = CudaContext::new(0)?;
    let mix = context.load_module(include_str!("mix.ptx").into())?.load_function("mix")?;
    // SAFETY: one thread makes all calls, and cudarc only launches on typed buffers.
    let adopt = |_| Ok(unsafe { cache.adopt(&context.new_stream()?) }?);
    let streams = (0..4).map(adopt).collect::<Result<Vec<_>>>()?;
    let step = |on: &CudaInstance, batch, input: &Tensor| {
        Step::Decode.run(batch, input, &|bytes, from| mixed(&mix, on, bytes, from))
    };
    let (pool, mut buckets) = (GraphPool::new(cache)?, Vec::new());
    for (batch, on) in BATCHES.into_iter().zip(streams.iter().cycle()) {
        let input = on.alloc_zeros(batch * HIDDEN / 4)?;
        let capture = pool.capture(on)?;
        let output = step(on, batch, &input)?;
        buckets.push((capture.finish()?, batch, input, output));
    }

    let mut random = fastrand::Rng::with_seed(1);
    let noise = streams[0].upload(&(0..4099).map(|_| random.f32()).collect::<Vec<_>>())?;
    let mut seed = mixed(&mix, &streams[0], HIDDEN, [&noise, &noise])?;
    let (mut differing, mut last) = (0, Vec::new());
    for _ in 0..REPLAYS / GROUP {
        let mut results = Vec::new();
        for _ in 0..GROUP {
            let (graph, batch, input, output) = &mut buckets[random.usize(..BATCHES.len())];
            let [feeder, launcher, reader, eager] = [(); 4].map(|()| &streams[random.usize(..4)]);
            seed = mixed(&mix, feeder, *batch * HIDDEN, [&seed, &noise])?;
            feeder.cuda_stream().memcpy_dtod(&seed, input)?;
            graph.launch(launcher)?;
            let mut replayed = reader.alloc_zeros(output.len())?;
            reader.cuda_stream().memcpy_dtod(output, &mut replayed)?;
            results.push([replayed, step(eager, *batch, &seed)?]);
        }
        for [replayed, eager] in results {
            let bits = |tensor: Tensor| -> Result<Vec<u32>> {
                Ok(tensor.download()?.into_iter().map(f32::to_bits).collect())
            };
            let (replayed, eager) = (bits(replayed)?, bits(eager)?);
            differing += usize::from(replayed != eager);
            ensure!(eager[0] != eager[1] && eager != last, "the step's result shows nothing");
            last = eager;
        }
    }
    Ok(differing)
}

fn mixed(
    mix: &CudaFunction,
    on: &CudaInstance,
    bytes: usize,
    [a, b]: [&Tensor; 2],
) -> Result<Tensor> {
    let (stream, lens) = (on.cuda_stream(), [bytes / 4, a.len(), b.len()].map(|len| len as u32));
    // SAFETY: any bytes are a valid `f32`.
    let mut out = unsafe { on.alloc_uninit(bytes / 4) }?;
    let (written, a, b) = (out.on_mut(stream), a.on(stream), b.on(stream));
    let mut launch = stream.launch_builder(mix);
    launch.arg(&written).arg(&lens[0]).arg(&a).arg(&lens[1]).arg(&b).arg(&lens[2]);
    // SAFETY: the arguments are the kernel's, which stays within the three lengths.
    unsafe { launch.launch(LaunchConfig::for_num_elems(lens[0])) }?;
    drop(written);
    Ok(out)
}
