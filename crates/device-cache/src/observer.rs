//! What a shard tells of each buffer, if its pool keeps exact peaks or records.

use std::sync::Arc;

use gpu_sys::StreamId;

use crate::holding::Key;
use crate::record::padding::unpadded;
use crate::record::{Event, Tap};
use crate::stats::Usage;
use crate::tracking::CallSite;

/// It is called under the shard's lock, so no other thread can see a block before it has.
#[derive(Debug)]
pub(crate) struct Observer {
    /// The whole pool's.
    pub usage: Arc<Usage>,
    pub stream: StreamId,
    pub tap: Option<Tap>,
}

impl Observer {
    #[inline(never)]
    pub fn allocated(&self, key: Key, len: usize, size: u64, site: Option<&Arc<CallSite>>) {
        let Self { usage, stream, tap } = self;
        let Some(tap) = tap else { return usage.add_shared(len, size) };
        if len > 0 {
            // Counted under the queue's lock, so that the trace has the very same peak.
            let mut entry = tap.entry();
            usage.add_locked(len, size);
            entry.push_site(site);
            entry.push(Event::Alloc { key, len: unpadded(len), stream: *stream, pool: tap.pool });
        }
    }

    #[inline(never)]
    pub fn freed(&self, key: Key, len: usize, size: u64) {
        let Some(tap) = &self.tap else { return self.usage.sub_shared(len, size) };
        if len > 0 {
            let mut entry = tap.entry();
            self.usage.sub_locked(len, size);
            entry.push(Event::Free { key });
        }
    }
}
