//! A cache whose segments come from other code.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use device_cache::{Config, DeviceCache, ErrorKind, Strategy};
use gpu_sys::{Device, DevicePtr, PlainMemory, SegmentSource};

use crate::rig::*;

on_both_backends![
    all_memory_comes_from_the_source_and_goes_back_after_its_work,
    a_source_with_no_room_gets_the_idle_segments_back_before_a_refusal,
];

/// Hands out plain memory, up to a number of bytes.
struct Source {
    device: Device,
    capacity: usize,
    given: Mutex<BTreeMap<DevicePtr, PlainMemory>>,
}

impl Source {
    fn new(rig: &Rig, capacity: usize) -> Arc<Self> {
        Arc::new(Self { device: rig.device.clone(), capacity, given: Mutex::default() })
    }

    fn bytes(&self) -> usize {
        self.given.lock().unwrap().values().map(PlainMemory::size).sum()
    }
}

unsafe impl SegmentSource for Source {
    fn alloc(&self, len: usize) -> Option<DevicePtr> {
        assert!(len < GIB, "a panic counts as having no room");
        let memory =
            (self.bytes() + len <= self.capacity).then(|| self.device.alloc(len).unwrap())?;
        Some(self.given.lock().unwrap().entry(memory.ptr()).or_insert(memory).ptr())
    }

    unsafe fn free(&self, ptr: DevicePtr, len: usize) {
        assert!(self.device.is_idle().unwrap());
        let mut memory = self.given.lock().unwrap().remove(&ptr).unwrap();
        assert_eq!(memory.size(), len);
        memory.free().unwrap();
    }
}

fn all_memory_comes_from_the_source_and_goes_back_after_its_work(rig: &Rig) {
    let source = Source::new(rig, GIB);
    let (cache, [own]) = rig.cache(Config::new().source(source.clone()));
    let buffers = [KIB, 3 * MIB, 64 * MIB].map(|len| filled(&own, len, 1));
    assert_eq!(
        (cache.strategy(), cache.stats().reserved_bytes),
        (Strategy::Segments, source.bytes())
    );
    buffers.iter().for_each(|buffer| assert_holds(buffer, 1));
    let [small, _, _] = { buffers };
    cache.trim().unwrap();
    assert_eq!(source.bytes(), 2 * MIB);

    let gate = hold(&own);
    drop((filled(&own, 64 * MIB, 2), small, own, cache));
    assert_eq!(source.bytes(), 66 * MIB);
    gate.open();
    rig.device.synchronize().unwrap();
    assert_eq!(source.bytes(), 0);
}

fn a_source_with_no_room_gets_the_idle_segments_back_before_a_refusal(rig: &Rig) {
    let (_cache, [own]) = rig.cache(Config::new().source(Source::new(rig, 100 * MIB)));
    drop(filled(&own, 60 * MIB, 1));
    let _kept = filled(&own, 80 * MIB, 2);
    assert_eq!(refusal(own.alloc(40 * MIB)).live, 80 * MIB);
    assert_eq!(refusal(own.alloc(2 * GIB)).requested, 2 * GIB);
}

#[test]
fn the_drivers_own_pool_takes_no_source() {
    let rig = Rig::sim();
    let config = Config::new().source(Source::new(&rig, 0)).strategy(Strategy::DriverPool);
    let error = DeviceCache::with_config(&rig.device, config).unwrap_err();
    assert!(matches!(error.kind(), ErrorKind::Config(_)), "{error}");
}
