//! The futures, on a simulator whose work finishes only when it is waited for. Each is dropped half-way once.

use std::sync::Arc;
use std::time::Duration;

use device_cache::Buffer;
use futures_lite::future::{block_on, poll_once, zip};
use ipc_memory::{
    AllocationService, AsyncAllocationClient, AsyncConnection, AsyncImporter, AsyncListener,
    Config, Listener,
};

use crate::rig::Rig;

/// Starts a call, and drops it while it waits.
fn abandon(call: impl Future) {
    let mut call = Box::pin(call);
    assert!(block_on(poll_once(&mut call)).is_none());
    std::thread::sleep(Duration::from_millis(20));
}

fn first_byte(buffer: &Buffer) -> u8 {
    let mut byte = [0];
    buffer.download(0, &mut byte).unwrap();
    byte[0]
}

#[test]
fn a_ticket_that_a_dropped_call_has_spent_still_opens() {
    let rig = Rig::with_manual_progress();
    let (pool, [a, b]) = (rig.pool(Config::new()), [(); 2].map(|()| rig.instance()));
    let mut buffer = block_on(pool.alloc_async(&a, 100)).unwrap();
    let gate = a.stream().hold(Duration::from_secs(20)).unwrap();
    buffer.fill(7).unwrap();
    let shared = pool.share(buffer).unwrap();
    let ticket = shared.ticket().unwrap();
    let mut importer =
        block_on(AsyncImporter::connect(rig.path("pool"), &rig.device, Config::new())).unwrap();
    abandon(importer.open(&ticket, &b));
    abandon(shared.released());
    gate.open();
    assert_eq!(first_byte(&block_on(importer.open(&ticket, &b)).unwrap()), 7);
    block_on(shared.released()).and(block_on(importer.close())).unwrap();
    assert_eq!(first_byte(&shared.reclaim().unwrap()), 7);
}

#[test]
fn a_dropped_call_loses_no_peer_and_no_message_and_holds_up_no_send() {
    let rig = Rig::with_manual_progress();
    let [a, b] = [(); 2].map(|()| rig.instance());
    let mut listener =
        AsyncListener::new(Listener::bind(rig.path("link"), Config::new()).unwrap(), &a);
    abandon(listener.accept());
    let mut theirs =
        block_on(AsyncConnection::connect(rig.path("link"), &b, Config::new())).unwrap();
    let mut ours = block_on(listener.accept()).unwrap();
    assert_eq!(block_on(zip(ours.establish(), theirs.establish())), (Ok(()), Ok(())));
    let message = |instance: &device_cache::Instance, value| {
        let mut buffer = instance.alloc(10).unwrap();
        buffer.fill(value).map(|()| Arc::new(buffer)).unwrap()
    };

    abandon(ours.receive());
    block_on(ours.send(message(&a, 1))).unwrap();
    abandon(ours.send(message(&a, 2)));
    // Whenever these are dropped, they may have taken a message.
    let early = block_on(poll_once(theirs.receive()));
    let first = early.unwrap_or_else(|| block_on(theirs.receive())).unwrap();
    assert_eq!(
        [first, block_on(theirs.receive()).unwrap()].map(|it| (it.len(), first_byte(&it))),
        [(10, 1), (10, 2)]
    );
    assert_eq!(block_on(zip(ours.destroy(), theirs.destroy())), (Ok(()), Ok(())));
}

#[test]
fn a_client_allocates_and_closes() {
    let rig = Rig::with_manual_progress();
    let service = AllocationService::bind(rig.path("service"), &rig.device, Config::new()).unwrap();
    let client =
        block_on(AsyncAllocationClient::connect(rig.path("service"), &rig.device, Config::new()))
            .unwrap();
    assert_eq!(first_byte(&block_on(client.alloc(&rig.instance(), 100)).unwrap()), 0);
    block_on(client.close()).unwrap();
    service.stop();
}
