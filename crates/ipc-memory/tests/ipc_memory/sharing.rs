//! Hand-offs within one process, where both sides' streams can be held.

use std::time::Duration;

use device_cache::Buffer;
use ipc_memory::{Backing, Config, ErrorKind, Ticket};

use crate::rig::*;

on_both_backends![
    a_ticket_opens_only_after_the_producers_work,
    memory_is_reused_only_after_every_consumers_work,
    a_ticket_opens_once_and_expires_if_nobody_opens_it,
    an_import_in_the_same_process_shares_the_mapping,
    only_buffers_of_the_pool_can_be_shared,
    a_new_segment_shows_nothing_of_private_memory,
    at_the_limit_an_allocation_waits_for_a_release,
    a_lost_consumers_unopened_tickets_are_reported_and_can_be_revoked,
    what_an_aborted_consumer_could_see_is_never_reused,
    buffers_outlive_the_pool_and_the_importer,
    a_graph_keeps_an_imported_buffer_and_its_own_is_not_shared,
    what_a_graph_dropped_in_flight_has_kept_comes_back_on_both_sides,
];

fn a_ticket_opens_only_after_the_producers_work(rig: &Rig) {
    let (pool, [own, side, consumer]) = (rig.pool(Config::new()), [(); 3].map(|()| rig.instance()));
    let (mut importer, ready) = (rig.importer(hasty()), ticket_for(&pool, &own, KIB, 1));
    let mut buffer = pool.alloc(&own, MIB).unwrap();
    let gate = hold(&side);
    buffer.record_use(&side).unwrap();
    unsafe { side.stream().fill(buffer.ptr(), MIB, 2) }.unwrap();
    let ticket = pool.share(buffer).unwrap().ticket().unwrap();
    assert_eq!((ticket.size(), ticket.device_uuid()), (MIB, rig.device.uuid()));

    assert_eq!(refusal(importer.open(&ticket, &consumer)), ErrorKind::Timeout);
    assert_eq!(ends(&importer.open(&ready, &consumer).unwrap()), [1; 2]);
    gate.open();
    assert_eq!(ends(&importer.open(&ticket, &consumer).unwrap()), [2; 2]);
}

fn memory_is_reused_only_after_every_consumers_work(rig: &Rig) {
    let (pool, [own, quick, slow, slower]) = (rig.pool(hasty()), [(); 4].map(|()| rig.instance()));
    let shared = pool.share(marked(&pool, &own, MIB, 1)).unwrap();
    let [first, mut second] = [&quick, &slow]
        .map(|on| rig.importer(Config::new()).open(&shared.ticket().unwrap(), on).unwrap());
    let (ptr, copy, gate) = (shared.ptr(), slower.alloc(MIB).unwrap(), hold(&slower));
    second.record_use(&slower).unwrap();
    unsafe { slower.stream().copy(copy.ptr(), second.ptr(), MIB) }.unwrap();
    drop((first, second));

    let refused = shared.reclaim().unwrap_err();
    assert_eq!(refused.error().kind(), &ErrorKind::Timeout);
    drop(refused.into_inner());
    pause();
    assert_ne!(marked(&pool, &own, MIB, 2).ptr(), ptr);
    gate.open();
    assert_eq!(ends(&copy), [1; 2]);
    eventually(|| pool.stats().held_blocks + pool.stats().peers == 0);

    let shared = pool.share(marked(&pool, &own, MIB, 3)).unwrap();
    drop(rig.importer(Config::new()).open(&shared.ticket().unwrap(), &quick).unwrap());
    assert_eq!((shared.reclaim().unwrap().ptr(), pool.stats().lost_peers), (ptr, 0));
}

fn a_ticket_opens_once_and_expires_if_nobody_opens_it(rig: &Rig) {
    let (pool, own) =
        (rig.pool(Config::new().ticket_lifetime(Duration::from_secs(2))), rig.instance());
    let mut importer = rig.importer(Config::new());
    let [opened, forgotten] = [1, 2].map(|value| ticket_for(&pool, &own, KIB, value));
    let buffer = importer.open(&opened, &own).unwrap();
    assert_eq!(refusal(importer.open(&opened, &own)), ErrorKind::StaleTicket);
    eventually(|| pool.stats().held_blocks == 1);
    assert_eq!((pool.stats().expired_tickets, pool.stats().unopened_tickets), (1, 0));

    let successor = ticket_for(&pool, &own, KIB, 3);
    assert!(
        successor.offset() == forgotten.offset() && successor.generation() > forgotten.generation()
    );
    assert_eq!(refusal(importer.open(&forgotten, &own)), ErrorKind::StaleTicket);
    assert_eq!(ends(&buffer), [1; 2]);
}

fn an_import_in_the_same_process_shares_the_mapping(rig: &Rig) {
    for backing in [Backing::Pages, Backing::Legacy] {
        let config = || Config::new().backing(backing);
        let (pool, own) = (rig.pool(config()), rig.instance());
        let shared = pool.share(marked(&pool, &own, 5 * MIB, 1)).unwrap();
        let ticket: Ticket = shared.ticket().unwrap().to_string().parse().unwrap();
        let imported = rig.importer(config()).open(&ticket, &own).unwrap();
        assert_eq!((imported.ptr(), ends(&imported)), (shared.ptr(), [1; 2]));
        let empty = pool.share(pool.alloc(&own, 0).unwrap()).unwrap().ticket().unwrap();
        assert!(rig.importer(config()).open(&empty, &own).unwrap().is_empty());
    }
}

fn only_buffers_of_the_pool_can_be_shared(rig: &Rig) {
    let (pool, own) = (rig.pool(Config::new()), rig.instance());
    let other =
        ipc_memory::SharedPool::bind(rig.path("other"), &rig.device, Config::new()).unwrap();
    let _ours = pool.alloc(&own, KIB).unwrap();
    for mut buffer in [own.alloc(KIB).unwrap(), other.alloc(&own, KIB).unwrap()] {
        mark(&mut buffer, 1).unwrap();
        let refused = pool.share(buffer).unwrap_err();
        assert!(matches!(refused.error().kind(), ErrorKind::InvalidArgument(_)));
        assert_eq!(ends(&refused.into_inner()), [1; 2]);
    }
    let foreign = ticket_for(&other, &own, KIB, 1);
    assert_eq!(refusal(rig.importer(Config::new()).open(&foreign, &own)), ErrorKind::WrongService);
}

fn a_new_segment_shows_nothing_of_private_memory(rig: &Rig) {
    let own = rig.instance();
    for backing in [Backing::Pages, Backing::Legacy] {
        let mut private = rig.device.alloc(2 * MIB).unwrap();
        unsafe { own.stream().fill(private.ptr(), 2 * MIB, 9) }.unwrap();
        private.free().unwrap();
        let fills = || rig.simulator.as_ref().map(|it| it.calls(gpu_sys::Call::Fill));
        let (pool, before) =
            (rig.pool(Config::new().backing(backing).segment_size(2 * MIB)), fills());
        let mut bytes = vec![1; 2 * MIB];
        pool.alloc(&own, 2 * MIB).unwrap().download(0, &mut bytes).unwrap();
        assert!(bytes.iter().all(|&byte| byte == 0));
        // The simulator's memory is always new, so there the call must show.
        assert_eq!(fills(), before.map(|fills| fills + 1));
    }
}

fn at_the_limit_an_allocation_waits_for_a_release(rig: &Rig) {
    let (pool, own) = (rig.pool(Config::new().limit(64 * MIB)), rig.instance());
    let mut importer = rig.importer(Config::new());
    let tickets = [1, 2].map(|value| ticket_for(&pool, &own, 30 * MIB, value));
    let held = tickets.map(|ticket| importer.open(&ticket, &own).unwrap());
    let whole = std::thread::scope(|scope| {
        let waiter = scope.spawn(|| pool.alloc(&own, 64 * MIB).unwrap());
        pause();
        assert!(!waiter.is_finished());
        drop(held);
        waiter.join().unwrap()
    });
    eventually(|| rig.device.resources().pages == 1);
    assert_eq!((pool.stats().reserved_bytes, whole.len()), (64 * MIB, 64 * MIB));
    for len in [1, 65 * MIB, usize::MAX] {
        assert_eq!(refusal(pool.alloc(&own, len)), ErrorKind::OutOfMemory);
    }
}

fn what_an_aborted_consumer_could_see_is_never_reused(rig: &Rig) {
    let (pool, own) = (rig.pool(Config::new()), rig.instance());
    let (mut importer, shared) =
        (rig.importer(Config::new()), pool.share(marked(&pool, &own, MIB, 1)).unwrap());
    let imported = importer.open(&shared.ticket().unwrap(), &own).unwrap();
    importer.abort();
    let refused = shared.reclaim().unwrap_err();
    assert_eq!((refused.error().kind(), pool.stats().lost_peers), (&ErrorKind::PeerGone, 1));
    drop(refused);
    eventually(|| pool.stats().reserved_bytes == 0);

    let _next: Vec<Buffer> = (0..4).map(|_| marked(&pool, &own, MIB, 2)).collect();
    assert_eq!((pool.stats().segments_created, ends(&imported)), (2, [1; 2]));
}

fn buffers_outlive_the_pool_and_the_importer(rig: &Rig) {
    let (pool, own) = (rig.pool(Config::new()), rig.instance());
    let (mut importer, shared) =
        (rig.importer(Config::new()), pool.share(marked(&pool, &own, MIB, 1)).unwrap());
    let [opened, late] = [(); 2].map(|()| shared.ticket().unwrap());
    let (imported, mut unshared) =
        (importer.open(&opened, &own).unwrap(), pool.alloc(&own, MIB).unwrap());
    drop(pool);
    assert!(!rig.path("pool").exists());
    eventually(|| !importer.is_connected());
    assert_eq!(
        (refusal(importer.open(&late, &own)), refusal(shared.ticket())),
        (ErrorKind::PeerGone, ErrorKind::Closed)
    );

    let gate = hold(&own);
    unshared.copy_from(&imported).unwrap();
    drop((importer, imported, shared, unshared));
    pause();
    assert!(gate.is_holding() && rig.device.resources().mappings == 1);
    gate.open();
    rig.assert_memory_returns();
}

fn a_graph_keeps_an_imported_buffer_and_its_own_is_not_shared(rig: &Rig) {
    let (pool, own) = (rig.pool(Config::new()), rig.instance());
    let imported =
        rig.importer(Config::new()).open(&ticket_for(&pool, &own, MIB, 1), &own).unwrap();
    let capture = own.stream().begin_capture(gpu_sys::CaptureMode::Global).unwrap();
    let mut output = pool.alloc(&own, 40 * MIB).unwrap();
    output.copy_from(&imported).unwrap();
    drop(imported);
    pause();
    let mut graph = capture.end().unwrap().instantiate().unwrap();
    unsafe { graph.launch(own.stream()) }.unwrap();
    let output = pool.share(output).unwrap_err().into_inner();
    assert_eq!((pool.stats().held_blocks, ends(&output)[0]), (2, 1));
    drop(graph);
    eventually(|| pool.stats().held_blocks == 1);
    pool.share(output).unwrap();
}

fn a_lost_consumers_unopened_tickets_are_reported_and_can_be_revoked(rig: &Rig) {
    let (pool, own) = (rig.pool(Config::new().limit(4 * MIB)), rig.instance());
    let (importer, tickets) =
        (rig.importer(Config::new()), [1, 2].map(|value| ticket_for(&pool, &own, 2 * MIB, value)));
    std::thread::scope(|scope| {
        let waiter = scope.spawn(|| refusal(pool.alloc(&own, 1)));
        pause();
        importer.abort();
        assert_eq!(waiter.join().unwrap(), ErrorKind::PeerGone);
    });
    assert!(pool.revoke(&tickets[0]) && !pool.revoke(&tickets[0]));
    assert_eq!((pool.alloc(&own, 1).unwrap().len(), pool.revoke_unopened()), (1, 1));
    assert_eq!(
        refusal(rig.importer(Config::new()).open(&tickets[1], &own)),
        ErrorKind::StaleTicket
    );
}

fn what_a_graph_dropped_in_flight_has_kept_comes_back_on_both_sides(rig: &Rig) {
    let (pool, own) = (rig.pool(Config::new().limit(2 * MIB)), rig.instance());
    let run_and_drop = |work: Box<dyn FnOnce() + '_>| {
        let capture = own.stream().begin_capture(gpu_sys::CaptureMode::ThreadLocal).unwrap();
        work();
        let (mut graph, gate) = (capture.end().unwrap().instantiate().unwrap(), hold(&own));
        unsafe { graph.launch(own.stream()) }.unwrap();
        drop((graph, gate));
        own.stream().synchronize().unwrap();
    };
    let mut all = pool.alloc(&own, 2 * MIB).unwrap();
    run_and_drop(Box::new(move || all.fill(1).unwrap()));

    let (mut importer, mut copy) = (rig.importer(Config::new()), own.alloc(KIB).unwrap());
    let imported = importer.open(&ticket_for(&pool, &own, KIB, 2), &own).unwrap();
    run_and_drop(Box::new(|| copy.copy_from(&imported).map(|()| drop(imported)).unwrap()));
    assert_eq!((importer.close(), ends(&copy)), (Ok(()), [2; 2]));
}
