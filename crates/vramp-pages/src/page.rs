//! What the table keeps for one page.

use gpu_sys::{DevicePtr, Mapping, PlainMemory, SuppliedMemory};

use crate::budget::Charge;

/// Where a page's bytes are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Location {
    /// In the memory of the device with this ordinal.
    Device(usize),
}

/// The driver call that made a page, with the handle to give back.
#[derive(Debug)]
pub(crate) enum Source {
    /// `cuMemCreate`. The primary mapping is missing only while the page is made or released.
    Created { page: gpu_sys::Page, primary: Option<Mapping> },
    /// `cuMemAlloc`.
    Plain(PlainMemory),
    /// Other code. It is missing only while the segment is released.
    Supplied(Option<SuppliedMemory>),
}

/// The driver's resources behind a [`Page`](vramp_placement::Page).
#[derive(Debug)]
pub struct Memory {
    /// Where its bytes are.
    pub location: Location,
    pub(crate) source: Source,
    /// Its mappings in aliases, each with the first address of that alias.
    pub(crate) aliases: Vec<(DevicePtr, Mapping)>,
    _charge: Charge,
}

impl Memory {
    pub(crate) fn new(location: Location, source: Source, charge: Charge) -> Self {
        Self { location, source, aliases: Vec::new(), _charge: charge }
    }

    /// Whether it is mapped memory, and not a segment.
    pub fn is_mapped(&self) -> bool {
        matches!(self.source, Source::Created { .. })
    }
}
