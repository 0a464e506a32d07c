//! What works on one GPU.

use gpu_sys::{Device, Driver};
use ipc_memory::Backing;

use super::finding::Finding;
use super::sharing;
use crate::output::size;

const MAPPING: &str = "mapped memory";
const PAGES: &str = "IPC, pages";
const LEGACY: &str = "IPC, legacy";

pub fn examine(driver: &Driver, device: &gpu_sys::Result<Device>) -> Vec<Finding> {
    let advice = "Another process may hold it exclusively or fill it; see `nvidia-smi`.";
    let device = match device {
        Ok(device) => device,
        Err(error) => return vec![Finding::problem("GPU", error, advice)],
    };
    let share = |backing| {
        sharing::share(driver, device, backing).map(|()| "a second process read a buffer")
    };
    vec![
        Finding::of("GPU", describe(device), advice),
        mapping(device),
        Finding::of(
            PAGES,
            share(Backing::Pages),
            "It needs mapped memory and Unix sockets in the temporary folder.\n\
             Where legacy handles work, use `Backing::Legacy`.",
        ),
        Finding::of(
            LEGACY,
            share(Backing::Legacy),
            "Containers must share their IPC and PID namespaces (Docker: --ipc host --pid host).\n\
             `Backing::Pages` needs neither.",
        ),
    ]
}

pub fn untried() -> Vec<Finding> {
    [MAPPING, PAGES, LEGACY].map(|topic| Finding::untried(topic, "there is no GPU")).into()
}

fn describe(device: &Device) -> gpu_sys::Result<String> {
    let memory = device.memory_info()?;
    let (free, total) = (size(memory.free as u64), size(memory.total as u64));
    let bus = device.pci_bus_id().map_or(String::new(), |bus| format!(", at {bus}"));
    let node = numa_host::Host::new().ok().and_then(|host| host.topology().node_of_gpu(device));
    let node = node.map_or(String::new(), |node| format!(", NUMA node {node}"));
    Ok(format!("{}, {free} free of {total}{bus}{node}", device.name()))
}

fn mapping(device: &Device) -> Finding {
    let unit = size(device.page_granularity().unwrap_or(0) as u64);
    Finding::of(
        MAPPING,
        device.probe_mapping().map(|()| format!("mapped a page of {unit}")),
        "The cache falls back to the strategy `segments`, which wastes more.\n\
         Some virtual GPUs lack it. If this one should not, check `ulimit -v` and free memory.",
    )
}

#[cfg(test)]
mod tests {
    use gpu_sys::sim::{Config, Simulator};

    #[test]
    fn a_gpu_that_cannot_map_is_a_problem_with_advice() {
        let simulator = Simulator::with_config(Config::new().virtual_memory(false));
        insta::assert_snapshot!(super::mapping(&simulator.driver().device(0).unwrap()));
    }
}
