//! A graph's hold on a buffer that it copies.

use std::sync::Arc;

use gpu_sys::{Attachment, CaptureId, Device, OpenCapture, Stream};

use super::{Access, Holder, Usage};
use crate::Result;

pub(super) struct GraphUse {
    id: CaptureId,
    pub device: Device,
    pub access: Access,
    /// Other code launches it, at times that cannot be known.
    pub is_foreign: bool,
}

/// The graph drops this once it is destroyed and its launches have finished.
struct Hold {
    usage: Arc<Usage>,
    id: CaptureId,
    device: Device,
}

pub(super) fn tie(
    usage: &Arc<Usage>,
    capture: &OpenCapture,
    device: &Device,
    access: Access,
) -> Result<()> {
    let (id, mut users) = (capture.id(), usage.users());
    if let Some(known) = users.graphs.iter_mut().find(|graph| graph.id == id) {
        known.access = known.access.max(access);
        return Ok(());
    }
    capture.attach(Arc::new(Hold { usage: usage.clone(), id, device: device.clone() }))?;
    users.graphs.push(GraphUse {
        id,
        device: device.clone(),
        access,
        is_foreign: capture.is_foreign(),
    });
    Ok(())
}

impl Hold {
    fn access(&self, graphs: &[GraphUse]) -> Access {
        graphs.iter().find(|graph| graph.id == self.id).map_or(Access::Write, |graph| graph.access)
    }
}

impl Attachment for Hold {
    fn before_launch(&self, stream: &Stream) -> gpu_sys::Result<()> {
        let mut users = self.usage.users();
        let access = self.access(&users.graphs);
        if users.host.iter().any(|host| host.conflicts_with(access)) {
            let reason = "the host is using a pinned buffer that it copies; drop that guard first";
            return Err(gpu_sys::Error::launch_refused(reason));
        }
        let ordered = users.order(stream, access, Holder::Graph);
        ordered.map_err(|error| gpu_sys::Error::launch_refused(&error.to_string()))?;
        users.launching += 1;
        Ok(())
    }

    fn after_launch(&self, stream: &Stream, was_queued: bool) {
        let mut users = self.usage.users();
        users.launching -= 1;
        if was_queued {
            let access = self.access(&users.graphs);
            users.fence(stream, access);
        }
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        if !self.device.origin().is_forked() {
            self.usage.users().graphs.retain(|graph| graph.id != self.id);
        }
    }
}
