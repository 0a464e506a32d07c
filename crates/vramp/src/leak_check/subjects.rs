//! One cycle of each part. None cleans up beyond dropping what it made.

use std::path::Path;

use clap::ValueEnum;
use device_cache::{Config, DeviceCache, Instance};
use gpu_sys::Device;
use graph_pool::GraphPool;
use ipc_memory::{
    AllocationClient, AllocationService, Connection, Importer, Listener, SharedPool, Stage,
};
use numa_host::PinnedCache;

const MIB: usize = 1 << 20;

type Outcome<T = ()> = Result<T, Box<dyn std::error::Error>>;

#[derive(Clone, Copy, ValueEnum)]
pub enum Subject {
    /// A cache whose blocks pass between streams
    Cache,
    /// Instances on owned and borrowed streams, with scratch
    Instance,
    /// A cache of pinned host memory
    Pinned,
    /// A graph that is dropped in flight, and a discarded capture
    Graph,
    /// A shared pool, an allocation service and a connection, closed in good order
    Ipc,
    /// The same, aborted
    IpcAbort,
}

impl Subject {
    pub fn name(self) -> String {
        self.to_possible_value().map_or_else(String::new, |value| value.get_name().into())
    }

    /// Sockets go in `folder`.
    pub fn cycle(self, device: &Device, config: &Config, folder: &Path) -> Outcome {
        let cache = DeviceCache::with_config(device, config.clone())?;
        let own = cache.new_instance()?;
        match self {
            Self::Cache => pass_blocks(&own, &cache.new_instance()?),
            Self::Instance => use_instances(&cache, &own),
            Self::Pinned => pin(&own),
            Self::Graph => capture(&cache, &own),
            Self::Ipc | Self::IpcAbort => {
                let aborts = matches!(self, Self::IpcAbort);
                share(&own, &folder.join("pool"), aborts)?;
                allocate_remotely(&own, &folder.join("service"), aborts)?;
                connect(&own, &folder.join("listener"), aborts)
            }
        }
    }
}

fn pass_blocks(own: &Instance, other: &Instance) -> Outcome {
    let [small, first, between, third] =
        [1024, 16 * MIB, 16 * MIB, 16 * MIB].map(|len| own.alloc(len));
    drop((first?, third?));
    let mut joined = own.alloc(32 * MIB)?;
    joined.copy_from(&between?)?;
    other.alloc(MIB)?.copy_from(&small?)?;
    Ok(joined.free_on(other)?)
}

fn use_instances(cache: &DeviceCache, own: &Instance) -> Outcome {
    let stream = own.stream().clone();
    // SAFETY: the clone keeps the stream alive.
    let borrowed = unsafe { cache.device().borrow_stream_from(stream.as_raw(), stream) }?;
    for instance in [cache.new_instance()?, cache.instance(&borrowed)?, cache.default_instance()?] {
        instance.clone().scratch(4 * MIB)?.fill(1)?;
    }
    Ok(())
}

fn pin(own: &Instance) -> Outcome {
    let (cache, on_device) = (PinnedCache::new(own.stream().device())?, own.alloc(MIB)?);
    let buffer = cache.alloc_zeroed::<u8>(MIB)?;
    // SAFETY: the two are equally long, and this is the stream of the one on the device.
    unsafe { buffer.upload(own.stream(), on_device.ptr()) }?;
    cache.register(vec![0_u8; MIB])?;
    Ok(())
}

fn capture(cache: &DeviceCache, own: &Instance) -> Outcome {
    let (pool, mut input) = (GraphPool::new(cache)?, own.alloc(MIB)?);
    input.fill(1)?;
    for is_finished in [false, true] {
        let capture = pool.capture(own)?;
        own.alloc(8 * MIB)?.copy_from(&input)?;
        if is_finished {
            capture.finish()?.launch(own)?;
        }
    }
    Ok(())
}

fn share(own: &Instance, socket: &Path, aborts: bool) -> Outcome {
    let (device, config) = (own.stream().device(), ipc_memory::Config::new());
    let pool = SharedPool::bind(socket, device, config.clone())?;
    let (mut importer, mut buffer) =
        (Importer::connect(socket, device, config)?, pool.alloc(own, MIB)?);
    buffer.fill(1)?;
    let shared = pool.share(buffer)?;
    let (imported, _never_opened) = (importer.open(&shared.ticket()?, own)?, shared.ticket()?);
    own.alloc(MIB)?.copy_from(&imported)?;
    if aborts {
        importer.abort();
        return Ok(());
    }
    drop(imported);
    Ok(importer.close()?)
}

fn allocate_remotely(own: &Instance, socket: &Path, aborts: bool) -> Outcome {
    let (device, config) = (own.stream().device(), ipc_memory::Config::new());
    let _service = AllocationService::bind(socket, device, config.clone())?;
    let mut client = AllocationClient::connect(socket, device, config)?;
    let mut buffer = client.alloc(own, 4 * MIB)?;
    buffer.fill(1)?;
    if aborts {
        client.abort();
        return Ok(());
    }
    drop(buffer);
    Ok(client.close()?)
}

fn connect(own: &Instance, socket: &Path, aborts: bool) -> Outcome {
    let config = ipc_memory::Config::new().segment_size(2 * MIB);
    let listener = Listener::bind(socket, config.clone())?;
    let stages: &[_] = if aborts {
        &[Stage::Connected, Stage::Offered, Stage::Mapped, Stage::Ready]
    } else {
        &[Stage::Ready]
    };
    for &last in stages {
        let [mut near, mut far] =
            [Connection::connect(socket, own, config.clone())?, listener.accept(own)?];
        while near.stage() < last {
            near.advance().and_then(|_| far.advance())?;
        }
        if last == Stage::Ready {
            let mut message = own.alloc(MIB)?;
            near.send(&message).and_then(|()| far.receive(&mut message))?;
        }
        match aborts {
            true => [near, far].into_iter().for_each(Connection::abort),
            false => near.destroy().and(far.destroy())?,
        }
    }
    Ok(())
}
