//! Sharing a cache's pages where they are.

use device_cache::{DeviceCache, Instance};
use ipc_memory::{Config, ErrorKind, MappedPages, PageImporter, PageServer};

use crate::rig::*;

on_both_backends![
    pages_are_seen_in_order_and_stay_mapped_under_queued_work,
    an_importer_keeps_pages_until_they_are_recalled_and_closed
];

fn exportable(rig: &Rig) -> device_cache::Result<(DeviceCache, Instance)> {
    let config = device_cache::Config::new().exportable(true);
    let cache = DeviceCache::with_config(&rig.device, config)?;
    cache.new_instance().map(|instance| (cache, instance))
}

fn pages_are_seen_in_order_and_stay_mapped_under_queued_work(rig: &Rig) {
    let ((_cache, own), config) = (exportable(rig).unwrap(), Config::new());
    let server = PageServer::start(&rig.device, config.clone()).unwrap();
    let (_before, mut buffer) = (own.alloc(3 * MIB).unwrap(), own.alloc(40 * MIB).unwrap());
    mark(&mut buffer, 1).unwrap();
    let (handle, offset) = server.share(buffer.ptr(), buffer.len()).unwrap();
    assert_eq!(
        server.share(buffer.ptr() + 1, buffer.len() - 1).unwrap(),
        (handle.clone(), offset + 1)
    );

    let pages = MappedPages::open(&rig.device, &handle, config).unwrap();
    assert!(pages.size() >= offset + buffer.len());
    let gate = hold(&own);
    let last = pages.ptr() + (offset + buffer.len() - 1) as u64;
    unsafe { own.stream().fill(last, 1, 2) }.unwrap();
    drop((pages, server));
    pause();
    gate.open();
    assert_eq!(ends(&buffer), [1, 2]);
}

fn an_importer_keeps_pages_until_they_are_recalled_and_closed(rig: &Rig) {
    let ((_cache, own), _hidden) = (exportable(rig).unwrap(), rig.device.expect_hidden_captures());
    let server = PageServer::start(&rig.device, Config::new()).unwrap();
    let importer = PageImporter::new(&rig.device, Config::new());
    let buffers = [20, 40].map(|it| own.alloc(it * MIB).unwrap());
    let [idle, held] = buffers.each_ref().map(|it| server.share(it.ptr(), it.len()).unwrap().0);
    let before = rig.device.resources().mappings;
    let mapped = || rig.device.resources().mappings - before;

    let ptr = importer.open(&idle).unwrap();
    assert!(importer.close(ptr).unwrap() && !importer.close(ptr).unwrap() && server.has_served());
    let kept = mapped();
    assert!(kept > 0 && importer.open(&idle) == Ok(ptr) && mapped() == kept);
    unsafe { own.stream().fill(ptr, 1, 2) }.unwrap();
    assert!(importer.close(ptr).unwrap());
    let ptr = importer.open(&held).unwrap();
    let in_use = mapped() - kept;
    server.recall();
    assert_eq!((mapped(), importer.open(&held)), (in_use, Ok(ptr)));
    unsafe { own.stream().fill(ptr, 1, 3) }.unwrap();
    assert!(importer.close(ptr).unwrap() && mapped() == in_use);
    assert!(importer.close(ptr).unwrap() && mapped() == 0);

    assert!(importer.close(importer.open(&idle).unwrap()).unwrap() && mapped() == kept);
    drop(server);
    eventually(|| mapped() == 0);
}

#[test]
fn a_failing_call_of_an_importer_loses_nothing() {
    crate::faults::fail_each_call(|rig, _| {
        let ((_cache, own), server) =
            (exportable(rig)?, PageServer::start(&rig.device, Config::new())?);
        let (buffer, importer) =
            (own.alloc(40 * MIB)?, PageImporter::new(&rig.device, Config::new()));
        let ptr = importer.open(&server.share(buffer.ptr(), buffer.len())?.0)?;
        importer.close(ptr).map(|_| server.recall())
    });
}

#[test]
fn a_bad_stale_or_orphaned_handle_is_refused() {
    let (rig, config) = (Rig::sim(), Config::new());
    let ((cache, own), open) = (exportable(&rig).unwrap(), |it: &[u8]| {
        refusal(MappedPages::open(&rig.device, it, config.clone()))
    });
    let server = PageServer::start(&rig.device, config.clone()).unwrap();
    let private = rig.instance().alloc(MIB).unwrap();
    assert!(matches!(refusal(server.share(private.ptr(), MIB)), ErrorKind::Cache(_)));

    let (handle, _) = server.share(own.alloc(20 * MIB).unwrap().ptr(), 20 * MIB).unwrap();
    for at in 0..handle.len() {
        let mut altered = handle.clone();
        altered[at] ^= 1;
        for bad in [&altered, &handle[..at]] {
            assert!(matches!(open(bad), ErrorKind::Malformed(_) | ErrorKind::Version(_)));
        }
    }
    cache.trim().unwrap();
    assert_eq!(open(&handle), ErrorKind::StaleTicket);
    drop(server);
    eventually(|| matches!(open(&handle), ErrorKind::NoService(_)));
}

#[test]
fn a_failing_call_loses_nothing() {
    crate::faults::fail_each_call(|rig, _| {
        let ((_cache, own), server) =
            (exportable(rig)?, PageServer::start(&rig.device, Config::new())?);
        let buffer = own.alloc(20 * MIB)?;
        MappedPages::open(&rig.device, &server.share(buffer.ptr(), buffer.len())?.0, Config::new())
            .map(drop)
    });
}

#[test]
fn an_old_driver_unmaps_them_at_the_next_synchronisation() {
    let rig = Rig::without_device_events();
    let ((_cache, own), config) = (exportable(&rig).unwrap(), Config::new());
    let (server, buffer) =
        (PageServer::start(&rig.device, config.clone()), own.alloc(MIB).unwrap());
    let (handle, _) = server.as_ref().unwrap().share(buffer.ptr(), MIB).unwrap();
    let before = rig.device.resources().mappings;
    drop(MappedPages::open(&rig.device, &handle, config).unwrap());
    assert!(rig.device.resources().mappings > before);
    rig.device.synchronize().unwrap();
    assert_eq!(rig.device.resources().mappings, before);
}
