//! What the table keeps for one page.

use gpu_sys::{DevicePtr, Mapping, PlainMemory, SuppliedMemory};

use crate::budget::Charge;

/// The driver call that made a page, with the handle to give back.
#[derive(Debug)]
pub(crate) enum Source {
    /// `cuMemCreate`. The primary mapping is missing only while the page is made or returned.
    Created { page: gpu_sys::Page, primary: Option<Mapping> },
    /// `cuMemAlloc`.
    Plain(PlainMemory),
    /// Other code. It is missing only while the segment is released.
    Supplied(Option<SuppliedMemory>),
    /// `cuMemCreate`, but the driver has it back until the table wakes.
    Asleep,
}

/// A page's place in an alias.
#[derive(Debug)]
pub(crate) struct AliasMapping {
    /// The first address of the alias.
    pub alias: DevicePtr,
    /// That of the page in it.
    pub at: DevicePtr,
    /// It is missing while the page sleeps.
    pub mapping: Option<Mapping>,
}

/// The driver's resources behind a [`Page`](vramp_placement::Page).
#[derive(Debug)]
pub struct Memory {
    pub(crate) source: Source,
    pub(crate) aliases: Vec<AliasMapping>,
    /// It is missing while the page sleeps.
    pub(crate) charge: Option<Charge>,
}

impl Memory {
    pub(crate) fn new(source: Source, charge: Charge) -> Self {
        Self { source, aliases: Vec::new(), charge: Some(charge) }
    }

    /// Whether it is mapped memory, and not a segment.
    pub fn is_mapped(&self) -> bool {
        matches!(self.source, Source::Created { .. } | Source::Asleep)
    }

    pub(crate) fn is_asleep(&self) -> bool {
        matches!(self.source, Source::Asleep)
    }

    /// What to map of it. Only a page that is awake has that.
    pub(crate) fn handle(&self) -> &gpu_sys::Page {
        match &self.source {
            Source::Created { page, .. } => page,
            _ => unreachable!("segments and sleeping pages are never mapped"),
        }
    }
}
