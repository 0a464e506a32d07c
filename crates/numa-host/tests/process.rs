//! What concerns the whole process: its resident memory, forks and its exit.
#![allow(clippy::undocumented_unsafe_blocks, reason = "each test owns the memory that it uses")]

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use gpu_sys::sim::Simulator;
use gpu_sys::{Device, Stream};
use numa_host::{Backing, Completion, Config, ErrorKind, PinnedBuffer, PinnedCache};

const MIB: usize = 1 << 20;

fn alone() -> MutexGuard<'static, ()> {
    static TURN: Mutex<()> = Mutex::new(());
    TURN.lock().unwrap_or_else(PoisonError::into_inner)
}

fn simulated() -> Device {
    Simulator::new().driver().device(0).unwrap()
}

#[cfg(feature = "cuda")]
fn real() -> Device {
    gpu_sys::Driver::cuda().unwrap().device(0).unwrap()
}

fn resident_bytes() -> usize {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let kib = status.lines().find_map(|line| line.strip_prefix("VmRSS:")).unwrap();
    kib.trim_end_matches("kB").trim().parse::<usize>().unwrap() << 10
}

/// 28 blocks of 129.5 MiB and one of 4.1 GiB, each divided by `scale`.
fn pins_true_sizes_and_returns_them(device: &Device, scale: usize) {
    let (_turn, cache) = (
        alone(),
        PinnedCache::with_config(device, Config::new().backing(Backing::Mapped)).unwrap(),
    );
    let lens = [vec![259 * MIB / 2 / scale; 28], vec![41 * 1024 * MIB / 10 / scale]].concat();
    let (requested, before) = (lens.iter().sum::<usize>(), resident_bytes());
    let buffers: Vec<_> = lens.iter().map(|&len| cache.alloc::<u8>(len).unwrap()).collect();
    for held in [cache.stats().pinned_bytes, resident_bytes() - before] {
        assert!(held.abs_diff(requested) <= requested / 50, "{held} bytes for {requested}");
    }
    drop(buffers);
    cache.trim().unwrap();
    assert_eq!(cache.stats().pinned_bytes, 0);
    assert!(resident_bytes() <= before + requested / 100);
}

#[test]
fn true_sizes_are_pinned_and_returned_on_the_simulator() {
    pins_true_sizes_and_returns_them(&simulated(), 8);
}

#[cfg(feature = "cuda")]
#[test]
#[ignore = "needs a GPU"]
fn true_sizes_are_pinned_and_returned_on_a_gpu() {
    pins_true_sizes_and_returns_them(&real(), 1);
}

type Inherited = (PinnedCache, Vec<PinnedBuffer<u8>>, Completion);

/// What a forked child does with its parent's memory. It must not panic.
fn is_harmless_in_child((cache, mut buffers, completion): Inherited, stream: &Stream) -> bool {
    let mut errors = vec![
        cache.alloc::<u8>(1).err(),
        cache.raw_alloc(64 * MIB).err(),
        cache.register(vec![0_u8]).err().map(Into::into),
        cache.trim().err(),
        // One whose copy had finished at once knows nothing of processes.
        completion.wait().err().or(Some(ErrorKind::Forked.into())),
        PinnedCache::new(cache.device()).err(),
        unsafe { cache.upload(stream, &[0_u8], 0) }.err(),
    ];
    let mut is_mapped = false;
    for buffer in &mut buffers {
        errors.extend([
            buffer.read().err(),
            buffer.write().err(),
            unsafe { buffer.upload(stream, 0) }.err(),
        ]);
        let page = (buffer.as_ptr().addr() + buffer.len() / 2) & !0xfff;
        is_mapped |= unsafe { libc::msync(page as _, 1, libc::MS_ASYNC) } == 0;
    }
    drop((cache.stats(), cache, buffers, completion));
    !is_mapped && errors.into_iter().all(|error| error == Some(ErrorKind::Forked.into()))
}

fn forks_leave_the_parent_unharmed(device: &Device, backing: Backing) {
    let (_turn, cache) =
        (alone(), PinnedCache::with_config(device, Config::new().backing(backing)).unwrap());
    let (stream, on_device) = (device.new_stream().unwrap(), device.alloc(64 * MIB).unwrap());
    drop(cache.alloc::<u8>(100));
    let mut buffers: Vec<_> = [100, 64 * MIB].map(|len| cache.alloc(len).unwrap()).into();
    buffers.push(cache.register(vec![0; MIB]).unwrap());
    let stop = AtomicBool::new(false);
    std::thread::scope(|scope| {
        let churner = cache.clone();
        scope.spawn(|| {
            let cache = churner;
            while !stop.load(Relaxed) {
                drop(([7, 3 * MIB].map(|len| cache.alloc::<u8>(len)), cache.trim()));
            }
        });
        let rounds = (1..=20).map(|value| {
            let completion =
                unsafe { buffers[1].slice(..4).unwrap().upload(&stream, on_device.ptr()) }.unwrap();
            let child = unsafe { libc::fork() };
            if child == 0 {
                unsafe { libc::alarm(20) };
                let inherited = (cache.clone(), std::mem::take(&mut buffers), completion);
                unsafe { libc::_exit(i32::from(!is_harmless_in_child(inherited, &stream))) };
            }
            // Written while the child lives, when a page that both shared would be copied.
            let arrived = buffers.iter_mut().all(|buffer| {
                let (mut part, mut byte) =
                    (buffer.slice_mut(buffer.len() / 2..).unwrap().into_slice(..1).unwrap(), [0]);
                part.write().unwrap().fill(value);
                unsafe { part.as_view().upload(&stream, on_device.ptr()) }.unwrap();
                unsafe { stream.download(on_device.ptr(), &mut byte) }.is_ok() && byte == [value]
            });
            let mut status = -1;
            unsafe { libc::waitpid(child, &mut status, 0) };
            (status, arrived)
        });
        let outcomes: Vec<_> = rounds.collect();
        stop.store(true, Relaxed);
        assert_eq!(outcomes, [(0, true); 20]);
    });
}

#[test]
fn forks_leave_the_parent_unharmed_on_the_simulator() {
    for backing in [Backing::Mapped, Backing::Driver] {
        forks_leave_the_parent_unharmed(&simulated(), backing);
    }
}

#[cfg(feature = "cuda")]
#[test]
#[ignore = "needs a GPU"]
fn forks_leave_the_parent_unharmed_on_a_gpu() {
    for backing in [Backing::Mapped, Backing::Driver] {
        forks_leave_the_parent_unharmed(&real(), backing);
    }
}

#[test]
fn a_child_inherits_memory_again_once_it_is_unregistered() {
    let (_turn, cache) = (alone(), PinnedCache::new(&simulated()).unwrap());
    let vec: Vec<u8> = cache.register(vec![7_u8; MIB]).unwrap().unregister().unwrap();
    let (child, mut status) = (unsafe { libc::fork() }, -1);
    if child == 0 {
        unsafe { libc::_exit(vec[MIB / 2].into()) };
    }
    unsafe { libc::waitpid(child, &mut status, 0) };
    assert!(libc::WIFEXITED(status) && libc::WEXITSTATUS(status) == 7);
}

/// Runs `test` again as a child, which exits with a copy under way and a thread at work.
fn exits_cleanly(test: &str, open: fn() -> Device) {
    static HELD: Mutex<Option<(PinnedCache, PinnedBuffer<u8>)>> = Mutex::new(None);

    extern "C" fn after_the_librarys_hook() {
        let (cache, mut buffer) = HELD.lock().unwrap().take().unwrap();
        let is_refused = buffer.write().is_err() && cache.alloc::<u8>(9 * MIB).is_err();
        drop((cache.trim(), buffer, cache));
        unsafe { libc::_exit(if is_refused { 42 } else { 1 }) };
    }

    if std::env::var_os("VRAMP_TEST_EXIT").is_none() {
        let (_turn, mut command) =
            (alone(), std::process::Command::new(std::env::current_exe().unwrap()));
        command.args([test, "--exact", "--include-ignored"]).env("VRAMP_TEST_EXIT", "1");
        return (0..3).for_each(|_| assert_eq!(command.output().unwrap().status.code(), Some(42)));
    }
    unsafe { libc::atexit(after_the_librarys_hook) };
    let device = open();
    let (cache, stream) = (PinnedCache::new(&device).unwrap(), device.new_stream().unwrap());
    let (buffer, churner) = (cache.alloc(MIB).unwrap(), cache.clone());
    stream.delay(Duration::from_millis(200)).unwrap();
    unsafe { buffer.upload(&stream, device.alloc(MIB).unwrap().ptr()) }.unwrap();
    *HELD.lock().unwrap() = Some((cache, buffer));
    std::thread::spawn(move || {
        loop {
            drop(churner.alloc::<u8>(fastrand::usize(..MIB)));
        }
    });
}

#[test]
fn exit_is_clean_on_the_simulator() {
    exits_cleanly("exit_is_clean_on_the_simulator", simulated);
}

#[cfg(feature = "cuda")]
#[test]
#[ignore = "needs a GPU"]
fn exit_is_clean_on_a_gpu() {
    exits_cleanly("exit_is_clean_on_a_gpu", real);
}
