//! The command, and the two processes of the server.

use std::path::PathBuf;
use std::process::Command;
use std::sync::{Arc, OnceLock, Weak};

use anyhow::{Result, ensure};
use clap::{Parser, Subcommand};
use cudarc::driver::CudaContext;
use device_cache::gpu_sys::sim::Simulator;
use device_cache::gpu_sys::{Device, Driver};
use device_cache::{Config, DeviceCache};
use ipc_memory::{AsyncImporter, SharedPool, Ticket};
use llm_server::decoder::{Decoder, Model};
use llm_server::kernels::{self, Kernels};
use llm_server::model::Shape;
use llm_server::protocol::Settings;
use llm_server::server::Server;
use llm_server::{check, weights};
use numa_host::PinnedCache;

/// A small inference server on vramp. VRAMP_CONF can give its KV caches a limit
#[derive(Parser)]
struct Args {
    /// Use the simulator, and not a GPU
    #[arg(long, global = true)]
    simulated: bool,
    #[command(subcommand)]
    task: Task,
}

#[derive(Subcommand)]
enum Task {
    /// Write a model with random weights
    MakeModel {
        path: PathBuf,
        #[command(flatten)]
        shape: Shape,
    },
    /// Answer lines such as {"session": 0, "prompt": [1, 2, 3], "count": 20}
    Serve {
        #[command(flatten)]
        settings: Settings,
        /// Be the worker, which opens the weights at this socket
        #[arg(long, hide = true, requires = "ticket")]
        socket: Option<PathBuf>,
        #[arg(long, hide = true)]
        ticket: Option<Ticket>,
    },
    /// Serve a small model short of memory, and compare the answers with the CPU's
    Check,
}

#[tokio::main]
async fn main() -> Result<()> {
    let Args { simulated, task } = Args::parse();
    let (settings, worker) = match task {
        Task::MakeModel { path, shape } => return shape.write_random(&path),
        Task::Check => {
            let mut serve = Command::new(std::env::current_exe()?);
            serve.arg("serve").args(simulated.then_some("--simulated"));
            return check::run(serve);
        }
        Task::Serve { settings, socket, ticket } => (settings, socket.zip(ticket)),
    };
    let simulator = simulated.then(Simulator::new);
    let device = simulator.as_ref().map_or_else(Driver::cuda, |it| Ok(it.driver()))?.device(0)?;
    match worker {
        None => share_weights(&device, &settings).await?,
        Some(weights) => work(&device, settings, weights, simulated).await?,
    }
    let hazards = simulator.map(|it| it.hazards()).unwrap_or_default();
    ensure!(hazards.is_empty(), "the simulator has found: {hazards:?}");
    Ok(())
}

/// Loads the weights, and lends them to a worker that gets this process's input and output.
async fn share_weights(device: &Device, settings: &Settings) -> Result<()> {
    let ((shape, file), folder) = (Shape::open(&settings.model)?, tempfile::tempdir()?);
    let (socket, instance) = (
        folder.path().join("weights"),
        DeviceCache::with_config(device, Config::new())?.new_instance()?,
    );
    let pool = SharedPool::bind(&socket, device, ipc_memory::Config::new())?;
    let weights = weights::load(&pool, &instance, shape, &file).await?;
    let mut worker = Command::new(std::env::current_exe()?);
    worker.args(std::env::args_os().skip(1)).arg("--socket").arg(socket);
    worker.args(["--ticket", &weights.ticket()?.to_string()]);
    ensure!(tokio::task::block_in_place(|| worker.status())?.success(), "the worker has failed");
    Ok(())
}

async fn work(
    device: &Device,
    settings: Settings,
    (socket, ticket): (PathBuf, Ticket),
    simulated: bool,
) -> Result<()> {
    // The cache needs its callback before there is a server to call.
    let to_evict_from = Arc::new(OnceLock::<Weak<Server<Decoder>>>::new());
    let found = to_evict_from.clone();
    let evict = move |_: &_| found.get().and_then(Weak::upgrade).is_some_and(|it| it.evict_one());
    let cache = DeviceCache::with_config(device, Config::from_env()?.on_pressure(evict))?;

    let mut importer = AsyncImporter::connect(socket, device, ipc_memory::Config::new()).await?;
    let weights = importer.open(&ticket, &cache.new_instance()?).await?;
    let kernels = match (!simulated).then(|| CudaContext::new(device.ordinal())).transpose()? {
        Some(context) => Kernels::OnGpu(context.clone(), kernels::compile(&context)?),
        None => Kernels::Simulated,
    };
    let model = Model { shape: Shape::open(&settings.model)?.0, weights: weights.view()?, kernels };
    let (pinned, context) = (PinnedCache::new(device)?, settings.context as usize);
    // Pinning takes a millisecond, which the first request should not pay.
    drop(pinned.alloc::<u32>(context)?);
    let decoders = (0..settings.slots)
        .map(|it| Decoder::new(&format!("slot {it}"), &model, context, &cache, &pinned));
    let server = Server::new(decoders.collect::<Result<_>>()?, settings, model.shape.vocabulary);
    to_evict_from.get_or_init(|| Arc::downgrade(&server));
    server.run(|| serde_json::json!(cache.metrics())).await?;

    drop((server, model));
    drop(weights);
    device.synchronize()?;
    Ok(importer.close().await?)
}
