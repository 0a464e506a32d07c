//! The segments that this process has mapped, so that none is mapped twice.

use std::sync::{Arc, Weak};

use gpu_sys::lock::rank;
use gpu_sys::{Device, LegacyHandle, ProcessMutex};

use crate::Result;
use crate::segment::Segment;

/// Neither kind of name is ever used again for other memory.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Name {
    InPool { process: i32, pool: u64, segment: u64 },
    Legacy(LegacyHandle),
}

type Mapped = Vec<(Name, Weak<Segment>)>;

static MAPPED: ProcessMutex<rank::MappedSegments, Mapped> = ProcessMutex::new();

fn find_in(mapped: &Mapped, name: Name, device: &Device) -> Option<Arc<Segment>> {
    let named = mapped.iter().filter(|(known, _)| *known == name);
    named.filter_map(|(_, segment)| segment.upgrade()).find(|segment| &segment.device == device)
}

pub(crate) fn find(name: Name, device: &Device) -> Option<Arc<Segment>> {
    find_in(&MAPPED.lock(), name, device)
}

pub(crate) fn find_or_add(
    name: Name,
    device: &Device,
    map: impl FnOnce() -> Result<Segment>,
) -> Result<Arc<Segment>> {
    let mut mapped = MAPPED.lock();
    if let Some(segment) = find_in(&mapped, name, device) {
        return Ok(segment);
    }
    let segment = Arc::new(map()?);
    mapped.retain(|(_, segment)| segment.strong_count() > 0);
    mapped.push((name, Arc::downgrade(&segment)));
    Ok(segment)
}
