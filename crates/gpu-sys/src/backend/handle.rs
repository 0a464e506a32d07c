//! The handle of any driver resource.

use super::{RawEvent, RawExec, RawGraph, RawPage, RawPool, RawStream};
use crate::{Call, DevicePtr};

#[derive(Clone, Copy, Debug)]
pub(crate) enum Handle {
    Stream(RawStream),
    Event(RawEvent),
    Graph(RawGraph),
    GraphExec(RawExec),
    Plain(DevicePtr),
    Addresses { start: DevicePtr, len: usize },
    Page(RawPage),
    Mapping { start: DevicePtr, len: usize },
    Pool(RawPool),
    PoolMemory(DevicePtr),
    Opened(DevicePtr),
    Pinned(usize),
    Registration(usize),
}

impl Handle {
    pub fn release_call(self) -> Call {
        match self {
            Self::Stream(_) => Call::DestroyStream,
            Self::Event(_) => Call::DestroyEvent,
            Self::Graph(_) => Call::DestroyGraph,
            Self::GraphExec(_) => Call::DestroyGraphExec,
            Self::Plain(_) | Self::PoolMemory(_) => Call::Free,
            Self::Pool(_) => Call::DestroyPool,
            Self::Addresses { .. } => Call::FreeAddresses,
            Self::Page(_) => Call::ReleasePage,
            Self::Mapping { .. } => Call::Unmap,
            Self::Opened(_) => Call::CloseLegacy,
            Self::Pinned(_) => Call::FreePinned,
            Self::Registration(_) => Call::Unregister,
        }
    }
}
