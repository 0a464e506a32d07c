//! A cache to test on, whose device is checked for hazards and leaks at the end.

use device_cache::{Buffer, Config, DeviceCache, Instance};
use gpu_sleep::Region;
use gpu_sys::sim::Simulator;
use gpu_sys::{Device, Resources};

pub const MIB: usize = 1 << 20;

pub struct Rig {
    pub cache: DeviceCache,
    /// Last, so that the cache has gone by the time of its check.
    pub machine: Machine,
}

pub struct Machine {
    pub device: Device,
    pub simulator: Option<Simulator>,
    baseline: Resources,
}

impl Rig {
    pub fn sim() -> Self {
        Self::sim_with(Config::new())
    }

    pub fn sim_with(config: Config) -> Self {
        let simulator = Simulator::new();
        Self::on(simulator.driver().device(0).unwrap(), Some(simulator), config)
    }

    #[cfg(feature = "cuda")]
    pub fn cuda() -> Self {
        Self::on(gpu_sys::Driver::cuda().unwrap().device(0).unwrap(), None, Config::new())
    }

    fn on(device: Device, simulator: Option<Simulator>, config: Config) -> Self {
        device.synchronize().unwrap();
        let machine = Machine { baseline: device.resources(), device, simulator };
        Self { cache: DeviceCache::with_config(&machine.device, config).unwrap(), machine }
    }

    /// A region with one buffer of each length, which holds its index plus one.
    pub fn region(&self, name: &str, lens: &[usize]) -> (Region<Vec<Buffer>>, Instance) {
        let mut region = Region::new(&self.cache, name, Vec::new()).unwrap();
        let instance = region.cache().new_instance().unwrap();
        region.set_contents(
            lens.iter().zip(1..).map(|(&len, value)| filled(&instance, len, value)).collect(),
        );
        (region, instance)
    }
}

impl Drop for Machine {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            self.device.synchronize().unwrap();
            assert_eq!(self.device.resources(), self.baseline);
            self.simulator
                .iter()
                .for_each(|it| assert_eq!((it.hazards(), it.ledger().total()), (vec![], 0)));
        }
    }
}

pub fn filled(instance: &Instance, len: usize, value: u8) -> Buffer {
    let mut buffer = instance.alloc(len).unwrap();
    buffer.fill(value).unwrap();
    buffer
}

/// The one value of all its bytes.
#[track_caller]
pub fn value_of(buffer: &Buffer) -> u8 {
    let mut bytes = vec![0; buffer.len()];
    buffer.download(0, &mut bytes).unwrap();
    assert!(bytes == vec![bytes[0]; bytes.len()], "{buffer:?} holds several values");
    bytes[0]
}

#[track_caller]
pub fn values_in(region: &Region<Vec<Buffer>>) -> Vec<u8> {
    region.cache().check_invariants().unwrap();
    region.contents().unwrap().iter().map(value_of).collect()
}

/// Adds a buffer of nines that lies in an alias of the holes which it makes first.
pub fn add_stitched(region: &mut Region<Vec<Buffer>>, instance: &Instance) {
    let all = Vec::from_iter((0..4).map(|_| filled(instance, 10 * MIB, 8)));
    let (cache, contents) = (region.cache().clone(), region.contents_mut().unwrap());
    contents.extend(all.into_iter().skip(1).step_by(2));
    cache.set_limit(Some(cache.reserved_by_all_pools()));
    contents.push(filled(instance, 20 * MIB, 9));
    cache.set_limit(None);
    assert!(cache.stats().pages_moved > 0);
}
