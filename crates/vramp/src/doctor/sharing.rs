//! Passing a buffer to a second process, which is this program again.

use std::error::Error;
use std::path::PathBuf;
use std::process::{Command, ExitCode};

use device_cache::{DeviceCache, Instance};
use gpu_sys::{Device, Driver};
use ipc_memory::{Backing, Config, Importer, SharedPool};

const MESSAGE: &[u8] = b"from the first process";

type Outcome<T = ()> = Result<T, Box<dyn Error>>;

pub fn share(driver: &Driver, device: &Device, backing: Backing) -> Outcome {
    let (folder, instance) = (tempfile::tempdir()?, instance(device)?);
    let socket = folder.path().join("pool");
    let pool = SharedPool::bind(&socket, device, Config::new().backing(backing).segment_size(1))?;
    let mut buffer = pool.alloc(&instance, MESSAGE.len())?;
    buffer.upload(0, MESSAGE)?;
    let shared = pool.share(buffer)?;
    let output = Command::new(std::env::current_exe()?)
        .args(["doctor", "--backend", driver.name(), "--import"])
        .arg(socket)
        .args([device.ordinal().to_string(), shared.ticket()?.to_string()])
        .output()?;
    match String::from_utf8_lossy(&output.stderr).trim() {
        _ if output.status.success() => Ok(()),
        "" => Err(format!("the second process ended with {}", output.status).into()),
        cause => Err(format!("in the second process: {cause}").into()),
    }
}

/// The second process's part.
pub fn import(driver: gpu_sys::Result<Driver>, request: &[PathBuf]) -> ExitCode {
    let read = || -> Outcome {
        let [socket, ordinal, ticket] = request else { return Err("expected three values".into()) };
        let device = driver?.device(ordinal.to_string_lossy().parse()?)?;
        let mut importer =
            Importer::connect(socket, &device, Config::new().backing(Backing::Legacy))?;
        let mut bytes = [0; MESSAGE.len()];
        let buffer = importer.open(&ticket.to_string_lossy().parse()?, &instance(&device)?)?;
        buffer.download(0, &mut bytes)?;
        drop(buffer);
        importer.close()?;
        if bytes == MESSAGE { Ok(()) } else { Err("the buffer held other bytes".into()) }
    };
    read()
        .inspect_err(|error| eprintln!("{error}"))
        .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

/// It ignores `VRAMP_CONF`, which is judged by itself.
fn instance(device: &Device) -> Outcome<Instance> {
    Ok(DeviceCache::with_config(device, device_cache::Config::new())?.new_instance()?)
}
