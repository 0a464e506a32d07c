//! Lists the GPUs of this machine, and whether each can map memory.

use gpu_sys::{Driver, Result};

fn main() -> Result<()> {
    let driver = match Driver::cuda() {
        Ok(driver) => driver,
        Err(error) => {
            println!("no GPU: {error}");
            return Ok(());
        }
    };
    for ordinal in 0..driver.device_count() {
        let device = driver.device(ordinal)?;
        let free = device.memory_info()?.free >> 20;
        let mapping =
            device.probe_mapping().map_or_else(|error| error.to_string(), |()| "works".into());
        println!("{ordinal}: {}, {free} MiB free, mapped memory: {mapping}", device.name());
    }
    Ok(())
}
