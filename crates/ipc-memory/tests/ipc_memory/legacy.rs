//! Legacy handles to and from programs that do not use this crate.

use std::any::Any;

use device_cache::Instance;
use gpu_sys::{Device, LegacyHandle};
use ipc_memory::{Backing, Config, ErrorKind, open_legacy};

use crate::peer::Peer;
use crate::rig::*;

on_both_backends![
    another_programs_handle_is_opened_once_and_closed_once,
    another_program_opens_a_legacy_pools_handle,
    legacy_memory_is_freed_only_after_its_consumers_have_closed_it,
];

fn to_text(handle: LegacyHandle) -> String {
    handle.to_bytes().map(|byte| byte.to_string()).join(",")
}

fn from_text(text: &str) -> LegacyHandle {
    let bytes: Vec<u8> = text.split(',').map(|byte| byte.parse().unwrap()).collect();
    LegacyHandle::from_bytes(bytes.try_into().unwrap())
}

/// In a peer: 4 MiB whose halves hold 1 and 2, exported by the driver's call alone.
pub fn make_handle(device: &Device, kept: &mut Vec<Box<dyn Any>>) -> String {
    let (stream, memory) = (device.new_stream().unwrap(), device.alloc(4 * MIB).unwrap());
    unsafe { stream.fill(memory.ptr(), 4 * MIB, 2).and(stream.fill(memory.ptr(), 2 * MIB, 1)) }
        .unwrap();
    let text = stream.synchronize().and_then(|()| memory.legacy_handle()).map(to_text).unwrap();
    kept.push(Box::new(memory));
    text
}

/// In a peer: one byte, by the driver's calls alone.
pub fn read_by_handle(instance: &Instance, handle: &str, offset: usize) -> String {
    let (stream, mut byte) = (instance.stream(), [0]);
    let mut memory = stream.device().open_legacy(from_text(handle)).unwrap();
    unsafe { stream.download(memory.ptr() + offset as u64, &mut byte) }
        .and(memory.close())
        .unwrap();
    byte[0].to_string()
}

fn another_programs_handle_is_opened_once_and_closed_once(rig: &Rig) {
    let (mut program, own) = (Peer::start(rig), rig.instance());
    let handle = from_text(&program.ask("other program"));
    let open = |offset, len| unsafe { open_legacy(&own, handle, offset, len) };
    let (whole, back) = (open(0, 4 * MIB).unwrap(), open(3 * MIB, KIB).unwrap());
    assert_eq!(
        (ends(&whole), ends(&back), rig.device.resources().opened_handles),
        ([1, 2], [2; 2], 1)
    );
    for (offset, len) in [(4 * MIB, 1), (1, usize::MAX)] {
        assert!(matches!(refusal(open(offset, len)), ErrorKind::InvalidArgument(_)));
    }
    let garbage = LegacyHandle::from_bytes([0; 64]);
    assert!(matches!(refusal(unsafe { open_legacy(&own, garbage, 0, 1) }), ErrorKind::Cache(_)));

    drop(whole);
    rig.device.synchronize().unwrap();
    assert_eq!(ends(&back), [2; 2]);
    drop(back);
    eventually(|| rig.device.synchronize().is_ok() && rig.device.resources().opened_handles == 0);
}

fn another_program_opens_a_legacy_pools_handle(rig: &Rig) {
    let (pool, own) = (rig.pool(Config::new().backing(Backing::Legacy)), rig.instance());
    let [_first, second] = [1, 2].map(|value| pool.share(marked(&pool, &own, KIB, value)).unwrap());
    let (handle, offset) =
        own.stream().synchronize().map(|()| second.legacy_handle()).unwrap().unwrap();
    assert_eq!(Peer::start(rig).ask(format!("read {} {offset}", to_text(handle))), "2");
    assert!(rig.device.open_legacy(handle).is_err(), "its maker cannot open it");
}

fn legacy_memory_is_freed_only_after_its_consumers_have_closed_it(rig: &Rig) {
    let (pool, own) = (rig.pool(Config::new().backing(Backing::Legacy)), rig.instance());
    let mut consumer = Peer::start(rig);
    let ticket = ticket_for(&pool, &own, KIB, 1);
    consumer.run("importer");
    assert!(consumer.ask(format!("open {ticket}")).starts_with("InvalidArgument"));
    ["legacy", "importer"].into_iter().for_each(|command| consumer.run(command));
    eventually(|| consumer.ask(format!("open {ticket}")) == "1024 [1, 1]");
    consumer.run("abort");
    drop(pool);
    pause();
    rig.device.synchronize().unwrap();
    assert_eq!(rig.device.resources().plain_allocations, 1);
    consumer.run("drop");
    eventually(|| rig.device.resources().plain_allocations == 0);
    assert_eq!(consumer.ask("mapped"), "0");
}

#[test]
fn an_old_driver_closes_and_frees_legacy_memory_too() {
    let rig = Rig::without_device_events();
    let (pool, own) = (rig.pool(Config::new().backing(Backing::Legacy)), rig.instance());
    let mut consumer = Peer::start(&rig);
    ["legacy", "importer"].into_iter().for_each(|command| consumer.run(command));
    assert_eq!(consumer.ask(format!("open {}", ticket_for(&pool, &own, KIB, 1))), "1024 [1, 1]");
    consumer.run("drop");
    eventually(|| pool.trim().unwrap() > 0);
    eventually(|| pool.stats().reserved_bytes == 0);
    assert_eq!(consumer.ask("mapped"), "0");
}
