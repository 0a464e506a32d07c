//! What every backend must do with exported memory. Tests across processes are in `ipc-memory`.

use std::os::fd::{AsFd, AsRawFd};
use std::time::{Duration, Instant};

use gpu_sys::{Device, Driver, Mapping, Page};

use crate::contract::read;

const LEN: usize = 64 << 20;

contract![
    an_imported_page_shows_the_same_bytes,
    a_descriptor_keeps_the_memory_and_is_not_inherited,
    what_is_not_an_exported_page_is_refused,
];

fn map(device: &Device, page: &Page) -> gpu_sys::Result<Mapping> {
    let addresses = device.reserve_addresses(page.size())?;
    addresses.map(addresses.start(), page)
}

fn an_imported_page_shows_the_same_bytes(_: &Driver, device: &Device) {
    let (stream, page) =
        (device.new_stream().unwrap(), device.create_exportable_page(LEN).unwrap());
    let own = map(device, &page).unwrap();
    unsafe { stream.upload(own.ptr() + 5, &[1, 2, 3]) }.unwrap();
    let imported =
        map(device, &device.import_page(page.export().unwrap().as_fd(), LEN).unwrap()).unwrap();
    unsafe { stream.fill_words(imported.ptr() + 8, 1, 0x0706_0504) }.unwrap();
    for mapping in [own, imported] {
        assert_eq!(read(&stream, mapping.ptr() + 5, 7), [1, 2, 3, 4, 5, 6, 7]);
    }
}

fn a_descriptor_keeps_the_memory_and_is_not_inherited(_: &Driver, device: &Device) {
    let free = || device.memory_info().unwrap().free;
    let (before, descriptor) =
        (free(), device.create_exportable_page(LEN).unwrap().export().unwrap());
    assert_eq!(unsafe { libc::fcntl(descriptor.as_raw_fd(), libc::F_GETFD) }, libc::FD_CLOEXEC);
    assert!(free() <= before - LEN);
    drop(descriptor);
    let start = Instant::now();
    while free() <= before - LEN {
        assert!(start.elapsed() < Duration::from_secs(5));
    }
}

fn what_is_not_an_exported_page_is_refused(_: &Driver, device: &Device) {
    assert!(device.create_page(LEN).unwrap().export().is_err());
    assert!(device.import_page(std::fs::File::open("/dev/null").unwrap().as_fd(), LEN).is_err());
    let descriptor = device.create_exportable_page(LEN).unwrap().export().unwrap();
    for len in [LEN / 2, 2 * LEN] {
        assert!(
            map(device, &device.import_page(descriptor.as_fd(), len).unwrap()).is_err(),
            "{len}"
        );
    }
}
