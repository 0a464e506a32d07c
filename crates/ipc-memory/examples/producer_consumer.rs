//! A producer hands frames to two consumer processes, which check them on the GPU.
//!
//! The tickets travel over each consumer's standard input. Nobody waits for a stream.

use std::io::{Read, Write};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use clap::{Parser, ValueEnum};
use ipc_memory::device_cache::DeviceCache;
use ipc_memory::gpu_sys::sim::{self, Progress, Simulator};
use ipc_memory::gpu_sys::{Device, Driver};
use ipc_memory::{Config, Importer, SharedPool, Ticket};

const WORDS: usize = 16 << 10;

/// Hand frames of GPU memory to two other processes
#[derive(Parser)]
struct Args {
    /// [default: cuda if there is a GPU, else sim]
    #[arg(long)]
    backend: Option<Backend>,
    /// How many frames to hand over
    #[arg(long, default_value_t = 1000)]
    frames: u32,
    /// Be a consumer of the pool at this socket
    #[arg(long, hide = true)]
    consume: Option<PathBuf>,
}

#[derive(Clone, Copy, ValueEnum)]
enum Backend {
    Cuda,
    Sim,
}

fn main() -> Result<()> {
    let args = Args::parse();
    let simulated =
        || Simulator::with_config(sim::Config::new().progress(Progress::Seeded(1))).driver();
    let driver = match args.backend {
        Some(Backend::Cuda) => cuda()?,
        Some(Backend::Sim) => simulated(),
        None => cuda().unwrap_or_else(|_| simulated()),
    };
    match &args.consume {
        Some(socket) => consume(&driver.device(0)?, socket, args.frames),
        None => produce(&driver, args.frames),
    }
}

fn cuda() -> Result<Driver> {
    #[cfg(feature = "cuda")]
    return Ok(Driver::cuda()?);
    #[cfg(not(feature = "cuda"))]
    anyhow::bail!("this build has no feature `cuda`")
}

/// What every word of a frame holds.
fn checksum(frame: u32) -> u32 {
    (frame + 1).wrapping_mul(0x9e37_79b9)
}

fn produce(driver: &Driver, frames: u32) -> Result<()> {
    let (device, folder) = (driver.device(0)?, tempfile::tempdir()?);
    println!("Device: {}", device.name());
    let (socket, instance) =
        (folder.path().join("frames"), DeviceCache::new(&device)?.new_instance()?);
    // At the limit, an allocation waits until the consumers have finished with an earlier frame.
    let pool = SharedPool::bind(&socket, &device, Config::new().limit(4 << 20))?;
    let start = |_| {
        let mut command = Command::new(std::env::current_exe()?);
        command.args(["--backend", driver.name(), "--frames", &frames.to_string(), "--consume"]);
        command.arg(&socket).stdin(Stdio::piped()).spawn()
    };
    let mut consumers = (0..2).map(start).collect::<Result<Vec<_>, _>>()?;

    for frame in 0..frames {
        let buffer = pool.alloc(&instance, 4 * WORDS)?;
        // SAFETY: the words are the buffer's, and this is its stream.
        unsafe { instance.stream().fill_words(buffer.ptr(), WORDS, checksum(frame)) }?;
        let shared = pool.share(buffer)?;
        for consumer in &mut consumers {
            consumer.stdin.as_mut().context("no pipe")?.write_all(&shared.ticket()?.to_bytes())?;
        }
    }
    for mut consumer in consumers {
        ensure!(consumer.wait()?.success(), "a consumer failed");
    }
    println!("{frames} frames went through {} MiB.", pool.stats().reserved_bytes >> 20);
    Ok(())
}

fn consume(device: &Device, socket: &Path, frames: u32) -> Result<()> {
    let instance = DeviceCache::new(device)?.new_instance()?;
    let (mut importer, mut counter) =
        (Importer::connect(socket, device, Config::new())?, instance.alloc(8)?);
    counter.fill(0)?;
    for frame in 0..frames {
        let mut ticket = [0; Ticket::LEN];
        std::io::stdin().read_exact(&mut ticket)?;
        let buffer = importer.open(&Ticket::from_bytes(&ticket)?, &instance)?;
        // SAFETY: both buffers are of this stream, and the imported one is only read.
        unsafe {
            instance.stream().count_unequal_words(
                buffer.ptr(),
                buffer.len() / 4,
                checksum(frame),
                counter.ptr(),
            )
        }?;
    }
    let mut wrong = [0; 8];
    counter.download(0, &mut wrong)?;
    let wrong = u64::from_le_bytes(wrong);
    println!(
        "Process {} checked {frames} frames, and found {wrong} wrong words.",
        std::process::id()
    );
    ensure!(wrong == 0, "a frame was wrong");
    Ok(importer.close()?)
}
