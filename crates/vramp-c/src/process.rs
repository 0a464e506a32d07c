//! What the process has once: the driver, the settings, and each device's memory.

use std::ffi::c_int;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Mutex, OnceLock};

use device_cache::Config;
use gpu_sys::Driver;

use crate::memory::Memory;
use crate::status::Result;
use crate::{Status, lock};

const MAX_DEVICES: usize = 64;
/// Programs count on what PyTorch's allocator does: they order streams and capture graphs unseen,
/// replay graphs that name freed blocks, and may share any block. `max_pending` has an effect only
/// for those who choose `reuse:finished`.
const DEFAULTS: &str = "reuse:never,hidden_waits:true,hidden_captures:true,max_wait_ms:none,\
                        exportable:true,max_pending:40%";

static DRIVER: OnceLock<Result<Driver>> = OnceLock::new();
/// Held while a device is opened.
static SETTINGS: Mutex<String> = Mutex::new(String::new());
static MEMORIES: [OnceLock<Memory>; MAX_DEVICES] = [const { OnceLock::new() }; MAX_DEVICES];
/// A bit for each of those that is set.
static OPENED: AtomicU64 = AtomicU64::new(0);

/// Makes the library run on `driver`, such as a simulated one. It is refused once one is in use.
pub fn use_driver(driver: Driver) -> bool {
    DRIVER.set(Ok(driver)).is_ok()
}

pub(crate) fn configure(text: &str) -> Result<()> {
    // Before the lock, which another thread may have held at a fork.
    opened().try_for_each(Memory::check_not_forked)?;
    let mut settings = lock(&SETTINGS);
    let joined = format!("{settings},{text}");
    drop(config_from(&joined)?);
    if !text.is_empty() && opened().next().is_some() {
        return Err(Status::InUse.because("settings must come before the first use of a device"));
    }
    *settings = joined;
    Ok(())
}

/// Opens the device if need be, which creates its primary context.
#[inline(always)]
pub(crate) fn memory(device: c_int) -> Result<&'static Memory> {
    let memory = if_opened(device).map_or_else(|| open(device), Ok)?;
    memory.check_not_forked().map(|()| memory)
}

/// As `memory`, for calls that have nothing to do on a device that was never used.
pub(crate) fn used_memory(device: c_int) -> Result<Option<&'static Memory>> {
    slot(device)?.get().map(|memory| memory.check_not_forked().map(|()| memory)).transpose()
}

#[inline(always)]
pub(crate) fn if_opened(device: c_int) -> Option<&'static Memory> {
    MEMORIES.get(device as usize)?.get()
}

#[inline(always)]
pub(crate) fn opened() -> impl Iterator<Item = &'static Memory> {
    let mut left = OPENED.load(Ordering::Acquire);
    std::iter::from_fn(move || {
        let device = left.trailing_zeros();
        left &= left.wrapping_sub(1);
        if_opened(device as c_int)
    })
}

fn slot(device: c_int) -> Result<&'static OnceLock<Memory>> {
    let missing = || Status::NoDevice.because(format_args!("there is no device {device}"));
    MEMORIES.get(device as usize).ok_or_else(missing)
}

#[cold]
fn open(device: c_int) -> Result<&'static Memory> {
    let slot = slot(device)?;
    // Before the lock, which another thread may have held at a fork: this fails in the child.
    let opened = DRIVER.get_or_init(start_driver).clone()?.device(device as usize)?;
    let settings = lock(&SETTINGS);
    if let Some(memory) = slot.get() {
        return Ok(memory);
    }
    let memory = Memory::new(&opened, config_from(&settings)?)?;
    // The bit is set last, since a search of the opened devices ends at the first gap.
    let memory = slot.get_or_init(|| memory);
    OPENED.fetch_or(1 << device, Ordering::Release);
    Ok(memory)
}

fn start_driver() -> Result<Driver> {
    #[cfg(feature = "cuda")]
    return Ok(Driver::cuda()?);
    #[cfg(not(feature = "cuda"))]
    Err(Status::NoDevice.because("the library was built without the feature `cuda`"))
}

fn config_from(settings: &str) -> Result<Config> {
    let from_env = std::env::var_os("VRAMP_CONF").unwrap_or_default();
    let sources = [("", DEFAULTS), ("", settings), ("VRAMP_CONF: ", &from_env.to_string_lossy())];
    sources.into_iter().try_fold(Config::new(), |config, (source, text)| {
        let refuse = |error| Status::InvalidArgument.because(format_args!("{source}{error}"));
        config.apply(text).map_err(refuse)
    })
}
