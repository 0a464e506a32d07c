//! Prints the topology, pins a buffer near the GPU, says where it is, and uploads it.
//!
//! Usage: `pinned_upload [--backend cuda|sim]`. With no argument it uses a GPU if there is one.

use std::error::Error;
use std::process::ExitCode;
use std::time::Instant;

use gpu_sys::Driver;
use gpu_sys::sim::Simulator;
use numa_host::PinnedCache;

const ROUNDS: usize = 8;

fn main() -> ExitCode {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let driver = match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        [] => Driver::cuda().or_else(|error| {
            println!("Using the simulator: {error}");
            Ok(Simulator::new().driver())
        }),
        ["--backend", "cuda"] => Driver::cuda(),
        ["--backend", "sim"] => Ok(Simulator::new().driver()),
        ref other => {
            eprintln!("usage: pinned_upload [--backend cuda|sim]");
            return ExitCode::from(if other == ["--help"] { 0 } else { 2 });
        }
    };
    let outcome = driver.map_err(Into::into).and_then(|driver| run(&driver));
    outcome
        .inspect_err(|error| eprintln!("error: {error}"))
        .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

fn run(driver: &Driver) -> Result<(), Box<dyn Error>> {
    let (device, is_real) = (driver.device(0)?, driver.name() == "cuda");
    let cache = PinnedCache::new(&device)?;
    let topology = cache.host().topology();
    let node = topology.node_of_gpu(&device).map_or("unknown".into(), |node| node.to_string());
    println!("{topology}\n");
    println!(
        "device:    {}, PCI {}, node {node}",
        device.name(),
        device.pci_bus_id().unwrap_or("unknown")
    );

    let bytes = if is_real { 256 << 20 } else { 16 << 20 };
    let mut source = cache.alloc::<u32>(bytes / size_of::<u32>())?;
    source.write()?.fill_with(|index| index as u32);
    println!("placement: {}\npages:     {}", cache.binding(), source.location());

    let (stream, on_device) = (device.new_stream()?, device.alloc(bytes)?);
    // SAFETY: the device's memory is as long as the buffer, and only this stream uses it.
    let upload = || unsafe { source.upload(&stream, on_device.ptr()) };
    upload()?.wait()?;
    if is_real {
        let start = Instant::now();
        (0..ROUNDS).try_for_each(|_| upload().map(drop))?;
        stream.synchronize()?;
        println!(
            "upload:    {:.1} GB/s",
            (ROUNDS * bytes) as f64 / start.elapsed().as_secs_f64() / 1e9
        );
    }

    let mut copy = cache.alloc_zeroed::<u32>(source.len())?;
    // SAFETY: as above.
    unsafe { copy.download(&stream, on_device.ptr()) }?;
    if !copy.read()?.iter().eq(source.read()?.iter()) {
        return Err("the data came back changed".into());
    }
    println!("checked:   {} MiB came back unchanged", bytes >> 20);
    Ok(())
}
