//! Safe copies from and to the buffers of device-cache, with no cudarc.

use device_cache::DeviceCache;
use futures_lite::future::block_on;
use numa_host::{Config, ErrorKind};

use crate::MIB;
use crate::rig::{Rig, filled, hold, kind, opening};

on_both_backends![untyped_and_typed_buffers_are_copied_safely, a_download_is_awaited_or_dropped];

fn untyped_and_typed_buffers_are_copied_safely(rig: &Rig) {
    let (cache, on_device) = (rig.cache(Config::new()), DeviceCache::new(&rig.device).unwrap());
    let [a, b] = [(); 2].map(|()| on_device.new_instance().unwrap());
    let (data, mut bytes) = (Vec::from_iter(0..MIB as u32), a.alloc(4 * MIB).unwrap());
    let (source, mut copy, gate) =
        (cache.alloc_copy(&data).unwrap(), cache.alloc::<u32>(MIB).unwrap(), hold(a.stream()));
    source.upload_to(&a, &mut bytes).unwrap();
    assert!(matches!(kind(source.upload_to(&b, &mut bytes)), ErrorKind::DeviceSide(_)));
    let mut typed = bytes.into_typed::<u32>().unwrap();
    assert_eq!(copy.download_from(&b, &typed).unwrap().is_done(), Ok(false));
    assert!(opening(gate, || copy.read().unwrap().to_vec()) == data);
    assert!(matches!(
        kind(source.upload_to(&a, &mut typed.slice_mut(1..).unwrap())),
        ErrorKind::LengthMismatch { .. }
    ));

    cache.upload_to(&b, &[7, 8], &mut typed.slice_mut(1..3).unwrap()).unwrap();
    let mut first = [0; 4];
    cache.download_from(&a, &typed.slice(..4).unwrap(), &mut first).unwrap();
    assert_eq!(first, [0, 7, 8, 3]);
}

fn a_download_is_awaited_or_dropped(rig: &Rig) {
    let (cache, a) =
        (rig.cache(Config::new()), DeviceCache::new(&rig.device).unwrap().new_instance().unwrap());
    let (mut bytes, _warm) = (a.alloc(100).unwrap(), filled(&cache, 1, 0));
    let gate = hold(a.stream());
    bytes.fill(1).unwrap();
    drop(cache.download_async::<u8>(&a, &bytes));
    let (bystander, download) = (filled(&cache, 100, 9), cache.download_async::<u8>(&a, &bytes));
    bytes.fill(2).unwrap();
    drop((bytes, gate));
    assert_eq!(
        (block_on(download).unwrap(), bystander.read().unwrap().to_vec()),
        (vec![1; 100], vec![9; 100])
    );
}
