//! The C library on a simulated GPU, with as much of CUDA's runtime as PyTorch needs to allocate,
//! fill, copy and capture. Kernels do nothing.
//!
//! Preloaded into a process, it lets the tests run PyTorch where there is no GPU, with every race
//! and bad access reported. It serves programs built with the headers of CUDA 12.8 to 13.2.
#![allow(non_snake_case, missing_docs, reason = "the functions are CUDA's")]
#![allow(clippy::undocumented_unsafe_blocks, reason = "each trusts its arguments as CUDA does")]

mod aliases;
mod conditionals;
mod devices;
mod graphs;
mod memory;
mod pages;
mod streams;

use std::cell::Cell;
use std::ffi::c_int;
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};

use gpu_sys::sim::{Config, Fault, Progress, Simulator};
use gpu_sys::{Device, ErrorKind};

const DEVICES: usize = 2;
const NOT_READY: c_int = 600;

static SIMULATOR: LazyLock<Simulator> = LazyLock::new(|| {
    let config = Config::new().devices(DEVICES).progress(Progress::Seeded(1));
    let simulator = Simulator::with_config(config);
    assert!(vramp::use_driver(simulator.driver()), "the library has a driver already");
    simulator
});

thread_local!(static CURRENT_DEVICE: Cell<usize> = const { Cell::new(0) });

fn device() -> gpu_sys::Result<Device> {
    SIMULATOR.driver().device(CURRENT_DEVICE.get())
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The `cudaError_t` of a call, whose result may be a code too.
fn code_of(call: impl FnOnce() -> gpu_sys::Result<c_int>) -> c_int {
    call().unwrap_or_else(|error| match error.kind() {
        ErrorKind::Exiting => 0,
        ErrorKind::OutOfMemory => 2,
        ErrorKind::Forked => 3,
        ErrorKind::Capturing | ErrorKind::CaptureOpen => 900,
        ErrorKind::CaptureBroken => 901,
        ErrorKind::CaptureUnjoined => 904,
        _ => {
            eprintln!("simulated runtime: {error}");
            1
        }
    })
}

/// Exports functions whose bodies may use `?`. They succeed unless they return another code.
macro_rules! export {
    ($(fn $name:ident($($argument:tt: $type:ty),* $(,)?) $body:block)*) => {$(
        #[unsafe(no_mangle)]
        #[allow(unused_unsafe, unreachable_code)]
        pub(crate) unsafe extern "C" fn $name($($argument: $type),*) -> c_int {
            crate::code_of(|| {
                unsafe { $body };
                Ok(0)
            })
        }
    )*};
}
use export;

/// Prints the hazards so far, and gives their number.
#[unsafe(no_mangle)]
extern "C" fn simulated_hazards() -> u64 {
    SIMULATOR.hazards().iter().for_each(|hazard| eprintln!("{hazard}"));
    SIMULATOR.hazard_count()
}

/// Lets so many driver calls pass, and fails the next one or all later ones.
#[unsafe(no_mangle)]
extern "C" fn simulated_failure(passing: u64, is_lasting: bool) {
    let fault = Fault::after(passing);
    SIMULATOR.inject(if is_lasting { fault.lasting() } else { fault });
}

/// Gives the number of calls that failed.
#[unsafe(no_mangle)]
extern "C" fn simulated_end_of_failures() -> u64 {
    SIMULATOR.clear_faults()
}
