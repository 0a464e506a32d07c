//! A thousand exports leave nothing behind. This counts the whole process's resources, and so has it alone.

use std::process::Command;

use device_cache::DeviceCache;
use gpu_sys::Device;
use gpu_sys::leak_check::LeakCheck;
use gpu_sys::sim::{self, Progress, Simulator};
use ipc_memory::{AllocationClient, AllocationService, Config, Importer, SharedPool};

const LEN: usize = 64 << 20;

/// What a program that starts now has open, besides its standard streams and the listing itself.
fn inherited() -> Vec<String> {
    let listing = Command::new("ls").args(["-l", "/proc/self/fd/"]).output().unwrap().stdout;
    let listing = String::from_utf8(listing).unwrap();
    let entries = listing.lines().filter_map(|line| line.split_once(" -> "));
    let is_standard = |name: &str| [" 0", " 1", " 2"].iter().any(|it| name.ends_with(it));
    entries
        .filter(|(name, target)| !is_standard(name) && !target.starts_with("/proc/"))
        .map(|(_, target)| target.into())
        .collect()
}

fn exports_leave_nothing(open: impl FnOnce() -> Device) {
    let (from_the_start, device, folder) = (inherited(), open(), tempfile::tempdir().unwrap());
    let own = DeviceCache::with_config(&device, device_cache::Config::new())
        .unwrap()
        .new_instance()
        .unwrap();
    let [pools, services] = ["pool", "service"].map(|name| folder.path().join(name));
    let _service = AllocationService::bind(&services, &device, Config::new()).unwrap();
    let mut round = 0;
    let cycle = || -> ipc_memory::Result<()> {
        round += 1;
        let pool = SharedPool::bind(&pools, &device, Config::new())?;
        let mut importer = Importer::connect(&pools, &device, Config::new())?;
        let mut client = AllocationClient::connect(&services, &device, Config::new())?;
        let ticket = pool.share(pool.alloc(&own, LEN)?)?.ticket()?;
        let _buffers = (importer.open(&ticket, &own)?, client.alloc(&own, LEN)?);
        if round == 500 {
            let page = device.create_exportable_page(LEN)?;
            let _descriptor = page.export()?;
            assert_eq!(inherited(), from_the_start);
        }
        if round % 2 == 0 {
            importer.abort();
            client.abort();
        }
        Ok(())
    };
    let report = LeakCheck::new().cycles(1000).run(&device, cycle).unwrap();
    let must_not_grow = ["device_bytes", "driver_objects", "descriptors", "threads"];
    for growth in report.growth() {
        let is_flat =
            growth.last <= growth.baseline || !must_not_grow.contains(&growth.measure.name());
        assert!(is_flat && !growth.is_leak, "{growth:?}");
    }
}

#[test]
fn on_the_simulator() {
    let config = sim::Config::new().progress(Progress::Seeded(1));
    exports_leave_nothing(|| Simulator::with_config(config).driver().device(0).unwrap());
}

#[test]
#[cfg(feature = "cuda")]
#[ignore = "needs a GPU"]
fn on_a_gpu() {
    exports_leave_nothing(|| gpu_sys::Driver::cuda().unwrap().device(0).unwrap());
}
