//! The host's time for a launch, and for the hot pair around graphs.

use std::hint::black_box;
use std::time::{Duration, Instant};

use anyhow::Result;
use cudarc::driver::{CudaContext, sys};
use device_cache::{Buffer, DeviceCache, Instance};
use graph_pool::{Graph, GraphPool};

use crate::sampling::median;

/// Few enough that the launch queue never fills, which would hide the host's time.
const LAUNCHES: u32 = 50;
const PAIRS: u32 = 20_000;
const ROUNDS: usize = 1001;

/// In nanoseconds.
pub struct Times {
    pub bare_launch: f64,
    pub launch: f64,
    pub launch_elsewhere: f64,
    pub pair_without_graphs: f64,
    pub pair_with_graphs: f64,
    pub pair_beside_capture: f64,
    pub pair_in_capture: f64,
}

pub fn measure(cache: &DeviceCache) -> Result<Times> {
    let _current = CudaContext::new(0)?;
    let (instance, other) = (cache.new_instance()?, cache.new_instance()?);
    let (input, raw) = (instance.alloc(4096)?, instance.stream().as_raw().as_ptr().cast());

    // The cases take turns, so that a drift in the machine's speed falls on all alike.
    let mut times = [const { Vec::new() }; 7];
    let (mut graph, _output) = small_graph(cache, &instance, &input)?;
    let (mut roaming, _its_output) = small_graph(cache, &instance, &input)?;
    for _ in 0..ROUNDS {
        let exec = graph.as_raw().cast();
        // SAFETY: the graph and the stream are live, and all its launches are on that stream.
        let mut bare = || Ok(unsafe { sys::cuGraphLaunch(exec, raw) }.result()?);
        let cases: [&mut dyn FnMut() -> Result<()>; 3] =
            [&mut bare, &mut || Ok(graph.launch(&instance)?), &mut || Ok(roaming.launch(&other)?)];
        for (launch, times) in cases.into_iter().zip(&mut times) {
            // The first launch after a wait is slower.
            launch()?;
            times.push(time(LAUNCHES, launch)?);
            instance.stream().synchronize()?;
        }
    }
    drop((graph, _output, roaming, _its_output, input));

    for _ in 0..ROUNDS / 10 {
        cache.device().synchronize()?;
        let input = instance.alloc(4096)?;
        times[3].push(pair(&instance, PAIRS)?);
        let _graph = small_graph(cache, &instance, &input)?;
        times[4].push(pair(&instance, PAIRS)?);
        let _capture = GraphPool::new(cache)?.capture(&other)?;
        times[5].push(pair(&instance, PAIRS / 10)?);
        drop(other.alloc(1)?);
        times[6].push(pair(&other, PAIRS / 10)?);
    }
    let [bare_launch, launch, launch_elsewhere, pairs @ ..] = times.map(median);
    let [pair_without_graphs, pair_with_graphs, pair_beside_capture, pair_in_capture] = pairs;
    Ok(Times {
        bare_launch,
        launch,
        launch_elsewhere,
        pair_without_graphs,
        pair_with_graphs,
        pair_beside_capture,
        pair_in_capture,
    })
}

/// Eight empty kernels, which keep an earlier buffer and leave an output. No graph is quicker to
/// launch, so our share is the largest here.
fn small_graph(
    cache: &DeviceCache,
    instance: &Instance,
    input: &Buffer,
) -> Result<(Graph, Buffer)> {
    let capture = GraphPool::new(cache)?.capture(instance)?;
    capture.keep(input)?;
    let output = instance.alloc(4096)?;
    (0..8).try_for_each(|_| instance.stream().delay(Duration::ZERO))?;
    Ok((capture.finish()?, output))
}

#[inline(never)]
fn pair(instance: &Instance, count: u32) -> Result<f64> {
    let mut index = 0_u32;
    time(count, || {
        index += 1;
        black_box(instance.alloc(black_box(4096 << (index % 4)))?.ptr());
        Ok(())
    })
}

fn time(count: u32, mut step: impl FnMut() -> Result<()>) -> Result<f64> {
    let start = Instant::now();
    (0..count).try_for_each(|_| step())?;
    Ok(start.elapsed().as_nanos() as f64 / f64::from(count))
}
