//! Hand-offs and remote allocations, over real sockets within this process.

use ipc_memory::{AllocationClient, Importer};

use super::Actor;
use crate::refusal::Result;
use crate::site::{CheckedStream, Item, MIB, sharing_config};

/// Connections, which are made when needed and dropped after a refusal.
#[derive(Default)]
pub struct Peer {
    importer: Option<Importer>,
    client: Option<AllocationClient>,
}

impl Actor<'_> {
    pub fn hand_over(&mut self, producer: &CheckedStream) -> Result {
        let Some(services) = &self.site.services else { return self.copy(producer) };
        let connect =
            || Importer::connect(&services.pool_path, self.site.device(), sharing_config());
        let mut importer = self.peer.importer.take().map_or_else(connect, Ok)?;
        let buffer = services.pool.alloc(&producer.instance, self.len().min(MIB))?;
        let Item { buffer, value, .. } = self.filled(buffer, producer)?;
        let ticket = services.pool.share(buffer).map_err(ipc_memory::Error::from)?.ticket()?;
        // The wait is by the clock, which a simulated GPU does not follow, so it is kept rare.
        if self.random.u8(..8) > 0 {
            producer.stream().synchronize()?;
        }
        let consumer = self.any_stream();
        let imported = importer.open(&ticket, &consumer.instance);
        services.pool.revoke(&ticket);
        // SAFETY: it is the imported buffer's own stream.
        unsafe { consumer.check(&*imported?, value) }?;
        self.tally.hand_offs += 1;
        self.peer.importer = Some(importer);
        Ok(())
    }

    pub fn allocate_remotely(&mut self, checked: &CheckedStream) -> Result {
        let Some(services) = &self.site.services else { return self.copy(checked) };
        let (path, device) = (&services.service_path, self.site.device());
        let connect = || AllocationClient::connect(path, device, sharing_config());
        let mut client = self.peer.client.take().map_or_else(connect, Ok)?;
        let buffer = client.alloc(&checked.instance, self.len().min(MIB))?;
        let item = self.filled(buffer, checked)?;
        self.items.push(item);
        self.peer.client = Some(client);
        Ok(())
    }

    pub fn reconnect(&mut self) {
        let Peer { importer, client } = std::mem::take(&mut self.peer);
        if self.random.bool() {
            if let Some(importer) = importer {
                importer.abort();
            }
            if let Some(client) = client {
                client.abort();
            }
        }
    }
}
