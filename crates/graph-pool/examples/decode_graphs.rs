//! Captures a small decode step for batch sizes 1 to 64 in one pool, replays the graphs between
//! eager work, and checks every replay against an eager run.
//!
//! The step is made of copies and a counting kernel, which both backends have.

use anyhow::{Result, ensure};
use clap::{Parser, ValueEnum};
use graph_pool::device_cache::{Buffer, DeviceCache, Instance};
use graph_pool::gpu_sys::sim::Simulator;
use graph_pool::gpu_sys::{self, Driver};
use graph_pool::{Graph, GraphPool};

const BATCHES: [usize; 7] = [1, 2, 4, 8, 16, 32, 64];
const LAYERS: usize = 4;
/// The bytes of one token's hidden state, and of its scratch in each layer.
const HIDDEN: usize = 1024;
const SCRATCH: usize = 4 << 20;
const MIB: f64 = (1 << 20) as f64;

/// Capture a decode step for seven batch sizes in one pool
#[derive(Parser)]
struct Args {
    /// [default: cuda if there is a GPU, else sim]
    #[arg(long)]
    backend: Option<Backend>,
    /// How many replays to check
    #[arg(long, default_value_t = 100)]
    replays: usize,
}

#[derive(Clone, Copy, ValueEnum)]
enum Backend {
    Cuda,
    Sim,
}

fn main() -> Result<()> {
    let args = Args::parse();
    let simulator = Simulator::new();
    let driver = match args.backend {
        Some(Backend::Cuda) => cuda()?,
        Some(Backend::Sim) => simulator.driver(),
        None => cuda().unwrap_or_else(|_| simulator.driver()),
    };
    run(&driver.device(0)?, args.replays)?;
    ensure!(simulator.hazards().is_empty(), "{:?}", simulator.hazards());
    Ok(())
}

fn cuda() -> Result<Driver> {
    #[cfg(feature = "cuda")]
    return Ok(Driver::cuda()?);
    #[cfg(not(feature = "cuda"))]
    anyhow::bail!("this build has no feature `cuda`")
}

/// One batch size's graph, and the buffers through which it is fed and read.
struct Bucket {
    graph: Graph,
    input: Buffer,
    output: Buffer,
}

fn run(device: &gpu_sys::Device, replays: usize) -> Result<()> {
    println!("Device: {}", device.name());
    let cache = DeviceCache::new(device)?;
    let (main, eager) = (cache.new_instance()?, cache.new_instance()?);
    let mut random = fastrand::Rng::with_seed(1);
    let mut bytes = |len| std::iter::repeat_with(|| random.u8(..2)).take(len).collect::<Vec<_>>();
    let mut weights = main.alloc(LAYERS * 8)?;
    weights.upload(0, &bytes(LAYERS * 8))?;

    let (pool, mut buckets) = (GraphPool::new(&cache)?, Vec::new());
    for batch in BATCHES {
        let input = main.alloc(batch * HIDDEN)?;
        let capture = pool.capture(&main)?;
        // The step reads the weights by their bare pointer.
        capture.keep(&weights)?;
        let output = step(&main, &weights, &input)?;
        buckets.push(Bucket { graph: capture.finish()?, input, output });
        println!(
            "batch {batch:2}: the pool holds {:5.1} MiB",
            pool.stats().reserved_bytes as f64 / MIB
        );
    }

    for replay in 0..replays {
        let Bucket { graph, input, output } = &mut buckets[replay * 3 % BATCHES.len()];
        input.upload(0, &bytes(input.len()))?;
        graph.launch(&main)?;
        // This runs beside the replay, on memory of the cache.
        let expected = read(&step(&eager, &weights, input)?)?;
        ensure!(read(output)? == expected, "replay {replay} differs from the eager run");
    }
    let stats = pool.stats();
    println!("{replays} replays matched their eager runs.");
    println!(
        "The {} graphs hold {:.1} MiB, and needed {:.1} MiB at once. Eager work holds {:.1} MiB.",
        BATCHES.len(),
        stats.reserved_bytes as f64 / MIB,
        stats.peak_allocated_bytes as f64 / MIB,
        cache.stats().reserved_bytes as f64 / MIB,
    );
    Ok(())
}

/// The same code runs eagerly and under capture.
fn step(instance: &Instance, weights: &Buffer, input: &Buffer) -> Result<Buffer> {
    let (stream, len) = (instance.stream(), input.len());
    let mut hidden = instance.alloc(len)?;
    hidden.copy_from(input)?;
    for layer in 0..LAYERS {
        let mut wide = instance.alloc(len / HIDDEN * SCRATCH)?;
        wide.fill(0)?;
        let next = instance.alloc(len)?;
        let (far_end, half) = (wide.ptr() + (wide.len() - len) as u64, len / 2);
        // SAFETY: all ranges lie in buffers of this stream, or in the weights, which are only read.
        unsafe {
            stream.copy(far_end, hidden.ptr(), len)?;
            stream.copy(next.ptr(), far_end + half as u64, half)?;
            stream.copy(next.ptr() + half as u64, far_end, half)?;
            stream.copy(next.ptr(), weights.ptr() + 8 * layer as u64, 8)?;
            stream.count_unequal_words(wide.ptr(), wide.len() / 4, 0, next.ptr())?;
        }
        hidden = next;
    }
    Ok(hidden)
}

fn read(buffer: &Buffer) -> Result<Vec<u8>> {
    let mut bytes = vec![0; buffer.len()];
    buffer.download(0, &mut bytes)?;
    Ok(bytes)
}

#[test]
fn every_replay_matches_on_the_simulator() {
    let simulator = Simulator::new();
    run(&simulator.driver().device(0).unwrap(), 14).unwrap();
    assert_eq!(simulator.hazards(), []);
}
