//! The address of a PCI device.

use std::fmt;
use std::str::FromStr;

use crate::{Error, ErrorKind};

/// Where a device sits on the PCI bus. Unlike a GPU's ordinal, this does not depend on
/// `CUDA_VISIBLE_DEVICES` or `CUDA_DEVICE_ORDER`.
///
/// It is parsed from the forms of sysfs (`0000:3b:00.0`), `nvidia-smi` (`00000000:3B:00.0`) and
/// `lspci` (`3b:00.0`).
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct PciAddress {
    pub(super) domain: u32,
    pub(super) bus: u8,
    pub(super) device: u8,
    pub(super) function: u8,
}

impl FromStr for PciAddress {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let parse = || {
            let (rest, function) = text.trim().rsplit_once('.')?;
            let (rest, device) = rest.rsplit_once(':')?;
            let (domain, bus) = rest.split_once(':').unwrap_or(("0", rest));
            let byte = |text, max| u8::from_str_radix(text, 16).ok().filter(|&value| value <= max);
            Some(Self {
                domain: u32::from_str_radix(domain, 16).ok()?,
                bus: byte(bus, u8::MAX)?,
                device: byte(device, 31)?,
                function: byte(function, 7)?,
            })
        };
        parse().ok_or_else(|| ErrorKind::BadPciAddress(text.into()).into())
    }
}

impl fmt::Display for PciAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { domain, bus, device, function } = self;
        write!(f, "{domain:04x}:{bus:02x}:{device:02x}.{function}")
    }
}

impl fmt::Debug for PciAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
