//! What the process has once: the driver, the settings, the live blocks, and each device's state.

use std::ffi::c_int;
use std::sync::{LazyLock, OnceLock};

use device_cache::Config;
use gpu_sys::Driver;
use gpu_sys::lock::{Mutex, rank};

use crate::blocks::BlockTable;
use crate::device::DeviceState;
use crate::handles::MAX_DEVICES;
use crate::internals::INTERNALS;
use crate::status::{Result, Status};

/// Programs count on what PyTorch's allocator does: they order streams and capture graphs unseen,
/// replay graphs that name freed blocks, and may share any block. `max_pending` has an effect only
/// for those who choose `reuse:finished`.
const DEFAULTS: &str = "reuse:never,hidden_waits:true,hidden_captures:true,max_wait_ms:none,\
                        exportable:true,max_pending:40%";

static DRIVER: OnceLock<Result<Driver>> = OnceLock::new();
/// Held while a device is opened. A child that is forked before any is opened keeps the settings.
static SETTINGS: LazyLock<Mutex<rank::Settings, String>> = LazyLock::new(Mutex::default);
static STATES: [OnceLock<DeviceState>; MAX_DEVICES] = [const { OnceLock::new() }; MAX_DEVICES];
static BLOCKS: OnceLock<BlockTable> = OnceLock::new();

/// Makes the library run on `driver`, such as a simulated one. It is refused once one is in use.
pub fn use_driver(driver: Driver) -> bool {
    DRIVER.set(Ok(driver)).is_ok()
}

pub(crate) fn configure(text: &str) -> Result<()> {
    // Before the lock, which another thread may have held at a fork.
    check_not_forked()?;
    let mut settings = SETTINGS.lock();
    let joined = format!("{},{text}", *settings);
    drop(config_from(&joined)?);
    if !text.is_empty() && opened().next().is_some() {
        return Err(Status::InUse.because("settings must come before the first use of a device"));
    }
    *settings = joined;
    Ok(())
}

/// The settings that a device has, or will get.
pub(crate) fn config() -> Result<Config> {
    check_not_forked()?;
    let of_opened = opened().next().map(|state| Ok(INTERNALS.pool(state.cache()).config()));
    of_opened.unwrap_or_else(|| config_from(&SETTINGS.lock()))
}

/// Opens the device if need be, which creates its primary context.
pub(crate) fn state_of(device: c_int) -> Result<&'static DeviceState> {
    let state = if_opened(device).map_or_else(|| open(device), Ok)?;
    state.check_not_forked().map(|()| state)
}

/// As `state_of`, for calls that have nothing to do on a device that was never used.
pub(crate) fn if_used(device: c_int) -> Result<Option<&'static DeviceState>> {
    slot(device)?.get().map(|state| state.check_not_forked().map(|()| state)).transpose()
}

/// It may be the parent's, in a forked child.
#[inline(always)]
pub(crate) fn if_opened(device: c_int) -> Option<&'static DeviceState> {
    STATES.get(device as usize)?.get()
}

pub(crate) fn opened() -> impl Iterator<Item = &'static DeviceState> {
    STATES.iter().filter_map(OnceLock::get)
}

/// `None` until a device has been used.
#[inline(always)]
pub(crate) fn blocks() -> Option<&'static BlockTable> {
    BLOCKS.get()
}

pub(crate) fn check_not_forked() -> Result<()> {
    DRIVER.get().and_then(|it| it.as_ref().ok()).map_or(Ok(()), |it| Ok(it.check_not_forked()?))
}

fn slot(device: c_int) -> Result<&'static OnceLock<DeviceState>> {
    let missing = || Status::NoDevice.because(format_args!("there is no device {device}"));
    STATES.get(device as usize).ok_or_else(missing)
}

#[cold]
fn open(device: c_int) -> Result<&'static DeviceState> {
    let slot = slot(device)?;
    // Not inside `get_or_init`, whose end a child that is forked meanwhile would wait for.
    let started = DRIVER.get().cloned().unwrap_or_else(start_driver);
    // Before the lock, which another thread may have held at a fork: this fails in the child.
    let opened = DRIVER.get_or_init(|| started).clone()?.device(device as usize)?;
    let settings = SETTINGS.lock();
    if let Some(state) = slot.get() {
        return Ok(state);
    }
    let blocks = BLOCKS.get_or_init(|| BlockTable::new(opened.origin()));
    let state = DeviceState::new(&opened, config_from(&settings)?, blocks)?;
    Ok(slot.get_or_init(|| state))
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
