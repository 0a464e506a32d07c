//! Exit and fork. The tests of exit run themselves again as child processes.
#![allow(clippy::undocumented_unsafe_blocks, reason = "these are plain process calls")]

mod recording;
#[path = "../device_cache/trace.rs"]
mod trace;

use std::cell::RefCell;
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Mutex, OnceLock};
use std::time::Duration;

use device_cache::{Buffer, Config, DeviceCache, Error, ErrorKind, Instance};
use gpu_sys::sim::Simulator;
use gpu_sys::{Device, ErrorKind as DriverError};

const BLOCK: usize = 64 << 20;
const ROLE: &str = "VRAMP_TEST_EXIT";

type Owners = (DeviceCache, Instance, Buffer);

static SIMULATOR: OnceLock<Simulator> = OnceLock::new();
static STATIC_OWNERS: Mutex<Option<Owners>> = Mutex::new(None);
thread_local!(static LOCAL_OWNERS: RefCell<Option<Owners>> = const { RefCell::new(None) });

fn simulated() -> Device {
    SIMULATOR.get_or_init(Simulator::new).driver().device(0).unwrap()
}

#[cfg(feature = "cuda")]
fn real() -> Device {
    gpu_sys::Driver::cuda().unwrap().device(0).unwrap()
}

/// A cache with one block live, and one freed under another stream's work.
fn owners(device: &Device) -> Owners {
    let cache = DeviceCache::with_config(device, Config::new()).unwrap();
    let [own, other] = [(); 2].map(|()| cache.new_instance().unwrap());
    let [live, mut pending] = [(); 2].map(|()| own.alloc(BLOCK).unwrap());
    other.stream().delay(Duration::from_millis(50)).unwrap();
    pending.record_use(&other).unwrap();
    (cache, own, live)
}

fn churn(cache: &DeviceCache, stop: &AtomicBool) {
    while !stop.load(SeqCst) {
        let allocate = |instance: Instance| [100, BLOCK].map(|len| instance.alloc(len));
        drop((cache.new_instance().map(allocate), cache.trim()));
    }
}

/// It was registered before the driver was opened, so it runs after the library's hook.
extern "C" fn after_the_librarys_hook() {
    let calls = || SIMULATOR.get().map(Simulator::total_calls);
    let before = calls();
    let (cache, instance, buffer) = STATIC_OWNERS.lock().unwrap().take().unwrap();
    let is_refused = matches!(instance.alloc(8 * BLOCK).map_err(Error::into_kind), Err(ErrorKind::Driver(it)) if it.kind() == DriverError::Exiting);
    drop((cache.trim(), cache, instance, buffer));
    std::thread::sleep(Duration::from_millis(2));
    if !is_refused || calls() != before {
        unsafe { libc::_exit(3) };
    }
    println!("checked after the hook");
}

fn exit_with_memory_held(test: &str, open: fn() -> Device) {
    if let Ok(role) = std::env::var(ROLE) {
        unsafe { libc::atexit(after_the_librarys_hook) };
        let device = open();
        *STATIC_OWNERS.lock().unwrap() = Some(owners(&device));
        LOCAL_OWNERS.set(Some(owners(&device)));
        let (cache, ..) = owners(&device);
        std::thread::spawn(move || churn(&cache, &AtomicBool::new(false)));
        if role == "worker" {
            let exit = move || {
                LOCAL_OWNERS.set(Some(owners(&device)));
                std::process::exit(0);
            };
            std::thread::spawn::<_, ()>(exit).join().unwrap();
        }
        return;
    }
    for _ in 0..10 {
        let start = |index: usize| {
            let mut command = Command::new(std::env::current_exe().unwrap());
            command
                .args([test, "--exact", "--include-ignored", "--nocapture"])
                .stdout(Stdio::piped());
            command.env(ROLE, ["main", "worker"][index % 2]).spawn().unwrap()
        };
        for child in std::array::from_fn::<_, 10, _>(start) {
            let output = child.wait_with_output().unwrap();
            assert_eq!(output.status.code(), Some(0));
            assert!(String::from_utf8_lossy(&output.stdout).contains("checked after the hook"));
        }
    }
}

#[test]
fn no_driver_call_follows_the_exit_hook_on_the_simulator() {
    exit_with_memory_held("no_driver_call_follows_the_exit_hook_on_the_simulator", simulated);
}

#[cfg(feature = "cuda")]
#[test]
#[ignore = "needs a GPU"]
fn exit_is_clean_on_a_gpu() {
    exit_with_memory_held("exit_is_clean_on_a_gpu", real);
}

/// What a forked child does with its parent's memory. It must not panic.
fn is_harmless_in_child((cache, instance, buffer): Owners, raw: u64) -> bool {
    let all_refused = [
        instance.alloc(100).err(),
        instance.alloc(BLOCK).err(),
        instance.scratch(1).err(),
        cache.raw_alloc(1).err(),
        cache.new_instance().err(),
        cache.trim().err(),
        cache.snapshot().err(),
        buffer.download(0, &mut [0]).err(),
    ]
    .into_iter()
    .all(|error| error == Some(ErrorKind::Forked.into()));
    let is_quiet = cache.raw_delete(raw).is_ok() && cache.stats().reserved_bytes == 0;
    drop((buffer, instance, cache));
    let fresh = Simulator::new().driver().device(0).unwrap();
    all_refused
        && is_quiet
        && DeviceCache::new(&fresh).and_then(|it| it.new_instance()?.alloc(1)).is_ok()
}

fn fork_while_another_thread_allocates(device: &Device) {
    let (cache, instance, mut buffer) = owners(device);
    buffer.fill(7).unwrap();
    let (raw, stop) = (cache.raw_alloc(100).unwrap(), AtomicBool::new(false));
    let mut held = Some((cache.clone(), instance.clone(), buffer));
    let statuses = std::thread::scope(|scope| {
        scope.spawn(|| churn(&cache, &stop));
        scope.spawn(|| {
            while !stop.load(SeqCst) {
                drop(instance.alloc(100));
            }
        });
        let statuses = [(); 50].map(|()| unsafe {
            let (child, mut status) = (libc::fork(), -1);
            if child == 0 {
                libc::alarm(10);
                libc::_exit(i32::from(
                    !held.take().is_some_and(|held| is_harmless_in_child(held, raw)),
                ));
            }
            libc::waitpid(child, &mut status, 0);
            status
        });
        stop.store(true, SeqCst);
        statuses
    });
    assert_eq!(statuses, [0; 50]);
    let mut byte = [0];
    held.unwrap().2.download(BLOCK - 1, &mut byte).unwrap();
    assert_eq!(byte, [7]);
    cache.check_invariants().unwrap();
}

#[test]
fn a_forked_child_neither_hangs_nor_harms_its_parent_on_the_simulator() {
    fork_while_another_thread_allocates(&simulated());
}

#[cfg(feature = "cuda")]
#[test]
#[ignore = "needs a GPU"]
fn a_forked_child_neither_hangs_nor_harms_its_parent_on_a_gpu() {
    fork_while_another_thread_allocates(&real());
}
