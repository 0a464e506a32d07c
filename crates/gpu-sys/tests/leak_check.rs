//! Planted leaks. A check counts the whole process's resources, so each test here has it alone.
#![allow(clippy::undocumented_unsafe_blocks, reason = "the test owns the memory that it maps")]
#![cfg(any(feature = "cuda", feature = "sim"))]

use std::any::Any;
use std::convert::Infallible;

use gpu_sys::leak_check::{Error, LeakCheck, Measure, Report};
use gpu_sys::{Device, HostCaching};

type Resource = Box<dyn Any>;

/// Ends when it is dropped.
fn thread() -> Resource {
    let (sender, receiver) = std::sync::mpsc::channel::<()>();
    std::thread::spawn(move || receiver.recv());
    Box::new(sender)
}

fn mapping(flags: libc::c_int) -> Resource {
    struct Mapped(*mut libc::c_void);
    impl Drop for Mapped {
        fn drop(&mut self) {
            unsafe { libc::munmap(self.0, 1 << 20) };
        }
    }
    let flags = flags | libc::MAP_ANONYMOUS;
    Box::new(Mapped(unsafe {
        libc::mmap(std::ptr::null_mut(), 1 << 20, libc::PROT_READ, flags, -1, 0)
    }))
}

/// Gets a resource in every cycle, and keeps it in those that are `chosen`.
fn check(device: &Device, get: &dyn Fn() -> Resource, chosen: impl Fn(usize) -> bool) -> Report {
    let (mut kept, mut cycles) = (Vec::with_capacity(64), 0..);
    let cycle = || {
        kept.extend(Some(get()).filter(|_| cycles.next().is_some_and(&chosen)));
        Ok::<(), Infallible>(())
    };
    LeakCheck::new().warm_up(4).cycles(16).run(device, cycle).unwrap()
}

fn leaks_are_told_from_one_time_growth(device: &Device) {
    let plants: [(Measure, f64, &dyn Fn() -> Resource); 7] = [
        (Measure::DeviceBytes, 2097152.0, &|| Box::new(device.alloc(2 << 20).unwrap())),
        (Measure::PinnedRanges, 1.0, &|| {
            Box::new(device.alloc_pinned(4096, HostCaching::Cached).unwrap())
        }),
        (Measure::DriverObjects, 1.0, &|| Box::new(device.new_event().unwrap())),
        (Measure::Descriptors, 1.0, &|| Box::new(std::fs::File::open("/dev/null").unwrap())),
        (Measure::Mappings, 1.0, &|| mapping(libc::MAP_SHARED)),
        (Measure::MappedBytes, 1048576.0, &|| mapping(libc::MAP_PRIVATE)),
        (Measure::Threads, 1.0, &thread),
    ];
    for (measure, per_cycle, get) in plants {
        let growth =
            |report: &Report| *report.growth().iter().find(|it| it.measure == measure).unwrap();
        // Once in the warm-up, and once after the baseline.
        let twice = check(device, get, |cycle| [0, 9].contains(&cycle));
        assert!(
            !twice.has_leak() && growth(&twice).last > growth(&twice).baseline,
            "{measure:?}: {twice:?}"
        );

        let always = growth(&check(device, get, |_| true));
        assert!(
            always.is_leak && always.per_cycle >= per_cycle && always.per_cycle < 1.5 * per_cycle,
            "{always:?}"
        );
    }
    let run = |cycles, outcome| LeakCheck::new().cycles(cycles).run(device, || outcome);
    assert!(matches!(
        (run(3, Ok(())), run(4, Err(7))),
        (Err(Error::TooFewCycles), Err(Error::Cycle(7)))
    ));
}

#[test]
#[cfg(feature = "sim")]
fn on_the_simulator() {
    leaks_are_told_from_one_time_growth(
        &gpu_sys::sim::Simulator::new().driver().device(0).unwrap(),
    );
}

#[test]
#[cfg(feature = "cuda")]
#[ignore = "needs a GPU"]
fn on_a_gpu() {
    leaks_are_told_from_one_time_growth(&gpu_sys::Driver::cuda().unwrap().device(0).unwrap());
}
