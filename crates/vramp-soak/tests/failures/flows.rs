//! Each crate's main flows, from set-up to teardown.

use std::path::Path;
use std::time::Duration;

use device_cache::{Buffer, Config, DeviceCache, Instance};
use gpu_sleep::{Backup, Region};
use gpu_sys::Device;
use graph_pool::GraphPool;
use ipc_memory::{
    AllocationClient, AllocationService, Backing, Connection, Importer, Listener, SharedPool, Stage,
};
use numa_host::{PinnedCache, Placement};

pub type Outcome = Result<(), Box<dyn std::error::Error + Send + Sync>>;
pub type Flow = fn(&Device, &Path) -> Outcome;

const MIB: usize = 1 << 20;
/// Short, because a lasting fault makes a peer wait it out.
const PATIENCE: Duration = Duration::from_millis(40);

pub const FLOWS: [(&str, Flow); 8] = [
    ("grow, move, free across streams, trim and record", use_the_cache),
    ("capture", capture),
    ("pin", pin),
    ("sleep and wake", sleep),
    ("export and import pages", |device, folder| share(device, folder, Backing::Pages)),
    ("export and import legacy memory", |device, folder| share(device, folder, Backing::Legacy)),
    ("allocate remotely", allocate_remotely),
    ("connect", connect),
];

/// A cache whose invariants are checked however its flow ends.
struct Checked(DeviceCache);

impl Drop for Checked {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            self.0.check_invariants().unwrap();
        }
    }
}

fn cache(device: &Device, config: Config) -> device_cache::Result<(Checked, Instance)> {
    let cache = Checked(DeviceCache::with_config(device, config.max_wait(PATIENCE))?);
    cache.0.new_instance().map(|instance| (cache, instance))
}

fn sharing() -> ipc_memory::Config {
    ipc_memory::Config::new().timeout(PATIENCE).segment_size(2 * MIB)
}

fn sevens(mut buffer: Buffer) -> device_cache::Result<Buffer> {
    buffer.fill(7).map(|()| buffer)
}

/// A call that succeeds must have done its work.
fn check(buffer: &Buffer) -> Outcome {
    let mut last = [0];
    buffer.download(buffer.len() - 1, &mut last)?;
    assert_eq!(last, [7]);
    Ok(())
}

fn use_the_cache(device: &Device, folder: &Path) -> Outcome {
    let config = Config::new().limit(28 * MIB).record(folder.join("trace"));
    let (Checked(cache), own) = &cache(device, config)?;
    let third = || sevens(own.alloc(8 * MIB)?);
    let [_, _between, _] = [third()?, third()?, third()?];
    let (joined, other) = (sevens(own.alloc(14 * MIB)?)?, cache.new_instance()?);
    let mut copy = other.alloc(MIB)?;
    copy.copy_from(&sevens(own.alloc(MIB)?)?)?;
    check(&joined)?;
    joined.free_on(&other)?;
    cache.trim()?;
    cache.snapshot()?.save(folder.join("snapshot"))?;
    cache.flush_recording()?;
    check(&copy)?;
    // An error is accepted only from a run in which a call failed.
    if cache.stats().pages_moved > 0 { Ok(()) } else { Err("no page was moved".into()) }
}

fn capture(device: &Device, _: &Path) -> Outcome {
    let (Checked(cache), own) = &cache(device, Config::new())?;
    let (input, launcher) = (sevens(own.alloc(MIB)?)?, cache.new_instance()?);
    let capture = GraphPool::new(cache)?.capture(own)?;
    let mut output = own.alloc(MIB)?;
    output.copy_from(&input)?;
    capture.finish()?.launch(&launcher)?;
    check(&output)
}

fn sleep(device: &Device, folder: &Path) -> Outcome {
    let (Checked(cache), own) = &cache(device, Config::new())?;
    let mut region = Region::of_whole(cache, sevens(own.alloc(64)?)?)?;
    for backup in [Backup::Host, Backup::File(folder.into())] {
        region.set_backup(backup);
        region.sleep()?;
        region.wake()?;
        check(region.contents()?)?;
    }
    Ok(())
}

fn pin(device: &Device, _: &Path) -> Outcome {
    let config = numa_host::Config::new().placement(Placement::Interleaved).max_wait(PATIENCE);
    let pinned = PinnedCache::with_config(device, config.staging_threads(2))?;
    let (_checked, own) = cache(device, Config::new())?;
    let buffer = own.alloc(64)?;
    let (large, mut registered) = (pinned.alloc::<u8>(9 * MIB)?, pinned.register(vec![0_u8; 64])?);
    // SAFETY: the buffer has that length, and this is its stream.
    unsafe {
        pinned.alloc_copy(&[7_u8; 64])?.upload(buffer.stream(), buffer.ptr())?;
        registered.download(buffer.stream(), buffer.ptr())?;
        pinned.upload(buffer.stream(), &[7_u8; 64], buffer.ptr())?;
    }
    assert_eq!(registered.read()?.get(63), Some(7));
    drop(large);
    pinned.trim()?;
    check(&buffer)
}

fn share(device: &Device, folder: &Path, backing: Backing) -> Outcome {
    let ((_checked, own), path) = (cache(device, Config::new())?, folder.join("socket"));
    let pool = SharedPool::bind(&path, device, sharing().backing(backing))?;
    let shared = pool.share(sevens(pool.alloc(&own, MIB)?)?).map_err(ipc_memory::Error::from)?;
    let mut importer = Importer::connect(&path, device, sharing().backing(backing))?;
    check(&*importer.open(&shared.ticket()?, &own)?)?;
    Ok(importer.close()?)
}

fn allocate_remotely(device: &Device, folder: &Path) -> Outcome {
    let ((_checked, own), path) = (cache(device, Config::new())?, folder.join("socket"));
    let _service = AllocationService::bind(&path, device, sharing())?;
    check(&sevens(AllocationClient::connect(&path, device, sharing())?.alloc(&own, MIB)?)?)
}

fn connect(device: &Device, folder: &Path) -> Outcome {
    let ((_checked, own), path) = (cache(device, Config::new())?, folder.join("socket"));
    let listener = Listener::bind(&path, sharing())?;
    let (mut left, mut right) =
        (Connection::connect(&path, &own, sharing())?, listener.accept(&own)?);
    while left.advance()?.min(right.advance()?) < Stage::Ready {}
    let mut received = own.alloc(64)?;
    left.send(&sevens(own.alloc(64)?)?)?;
    right.receive(&mut received)?;
    left.destroy()?;
    check(&received)
}
