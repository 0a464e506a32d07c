//! A driver and its list of devices.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use crate::backend::Backend;
use crate::lock::{Mutex, rank};
use crate::{Device, Error, ErrorKind, Origin, Result};

type OpenDevice = dyn Fn(usize) -> Result<Box<dyn Backend>> + Send + Sync;

/// The CUDA driver, or a simulated one. Clones share their devices.
#[derive(Clone)]
pub struct Driver(Arc<Inner>);

struct Inner {
    id: u64,
    name: &'static str,
    origin: Origin,
    open: Box<OpenDevice>,
    devices: Vec<Mutex<rank::Devices, Option<Device>>>,
}

impl Driver {
    pub(crate) fn new(
        name: &'static str,
        origin: Origin,
        device_count: usize,
        open: Box<OpenDevice>,
    ) -> Self {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        let id = NEXT_ID.fetch_add(1, Ordering::Relaxed);
        let devices = (0..device_count).map(|_| Mutex::default()).collect();
        Self(Arc::new(Inner { id, name, origin, open, devices }))
    }

    /// `"cuda"` or `"sim"`.
    pub fn name(&self) -> &'static str {
        self.0.name
    }

    /// How many devices the driver sees.
    pub fn device_count(&self) -> usize {
        self.0.devices.len()
    }

    #[cfg(feature = "sim")]
    pub(crate) fn owns(&self, device: &Device) -> bool {
        self.0
            .devices
            .get(device.ordinal())
            .is_some_and(|slot| slot.lock().as_ref() == Some(device))
    }

    /// Fails with [`Forked`](ErrorKind::Forked) in a child of the process that started it.
    pub fn check_not_forked(&self) -> Result<()> {
        self.0.origin.check_not_forked()
    }

    /// Opens a device, or returns it if it is open already.
    ///
    /// On CUDA this retains the device's primary context for the rest of the process.
    pub fn device(&self, ordinal: usize) -> Result<Device> {
        let slot = self.0.devices.get(ordinal).ok_or_else(|| {
            let message = format!("no device {ordinal}: the driver sees {}", self.device_count());
            Error::new(ErrorKind::NoDevice, message)
        })?;
        let _admission = self.0.origin.admit()?;
        let mut slot = slot.lock();
        if let Some(device) = &*slot {
            return Ok(device.clone());
        }
        Ok(slot
            .insert(Device::new(self.0.id, self.0.origin, ordinal, (self.0.open)(ordinal)?))
            .clone())
    }
}

impl fmt::Debug for Driver {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Driver({}, {} devices)", self.name(), self.device_count())
    }
}
