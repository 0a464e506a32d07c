//! Hand-offs between processes.

use ipc_memory::{Config, ErrorKind, Ticket};

use crate::peer::Peer;
use crate::rig::*;

on_both_backends![
    confined_siblings_share_without_privileges,
    small_buffers_share_one_mapping_that_closes_once,
    an_address_exported_again_at_another_size_is_mapped_afresh,
    a_dead_producer_is_reported_and_its_memory_stays_until_the_drop,
    a_dead_consumer_is_reported_and_its_memory_returns,
    a_death_is_seen_though_a_forked_child_keeps_the_socket,
    a_forked_child_gets_errors_and_harms_nothing,
    a_forked_child_keeps_no_ended_service_listening,
];

fn confined_siblings_share_without_privileges(rig: &Rig) {
    let [mut producer, mut consumer] = [(); 2].map(|()| Peer::start_confined(rig));
    producer.run("pool");
    consumer.run("importer");
    for len in [160_000, GIB] {
        let ticket = producer.ask(format!("share {len} 5"));
        assert_eq!(consumer.ask(format!("open {ticket}")), format!("{len} [5, 5]"));
    }
    consumer.run("drop");
    eventually(|| producer.ask("held") == "0");
}

fn small_buffers_share_one_mapping_that_closes_once(rig: &Rig) {
    let (mut consumer, own) = (Peer::start(rig), rig.instance());
    consumer.run("legacy");
    for (backing, seed) in
        [ipc_memory::Backing::Pages, ipc_memory::Backing::Legacy].into_iter().zip(0..)
    {
        let pool = rig.pool(Config::new().backing(backing));
        let [short, long] = [(72, 1), (160, 2)]
            .map(|(len, value)| pool.share(marked(&pool, &own, len, value)).unwrap());
        let mut opens = [(&short, "72 [1, 1]"), (&long, "160 [2, 2]"), (&short, "72 [1, 1]")];
        opens.rotate_left(seed);
        for (shared, expected) in opens {
            // Each replaces the last importer, whose buffer stays open.
            consumer.run("importer");
            assert_eq!(consumer.ask(format!("open {}", shared.ticket().unwrap())), expected);
        }
        assert_eq!(consumer.ask("mapped"), "1");
        drop((short, long));
        consumer.run("drop");
        eventually(|| pool.stats().held_blocks == 0);
        assert_eq!((consumer.ask("mapped"), pool.trim().unwrap()), ("1".into(), 32 * MIB));
        eventually(|| consumer.ask("mapped") == "0" && pool.stats().reserved_bytes == 0);
        assert_eq!(pool.stats().lost_peers, 0);
    }
}

fn an_address_exported_again_at_another_size_is_mapped_afresh(rig: &Rig) {
    let (mut producer, own) = (Peer::start(rig), rig.instance());
    producer.run("pool");
    let mut importer = rig.importer(Config::new());
    for (len, value) in [(40 * MIB, 1), (64 * MIB, 2), (34 * MIB, 3)] {
        let ticket: Ticket = producer.ask(format!("share {len} {value}")).parse().unwrap();
        let buffer = importer.open(&ticket, &own).unwrap();
        assert_eq!((buffer.len(), ends(&buffer)), (len, [value; 2]));
        drop(buffer);
        eventually(|| producer.ask("trim") != "0");
    }
    eventually(|| rig.device.resources().mappings == 0);
}

fn a_dead_producer_is_reported_and_its_memory_stays_until_the_drop(rig: &Rig) {
    let own = rig.instance();
    for value in 1..=20 {
        let mut producer = Peer::start(rig);
        producer.run("pool");
        let mut importer = rig.importer(Config::new());
        let [opened, late] =
            [2 * GIB, KIB].map(|len| producer.ask(format!("share {len} {value}")).parse().unwrap());
        let buffer = importer.open(&opened, &own).unwrap();
        drop(producer);
        eventually(|| !importer.is_connected());
        assert_eq!(
            (ends(&buffer), refusal(importer.open(&late, &own))),
            ([value; 2], ErrorKind::PeerGone)
        );
        drop(buffer);
        rig.assert_memory_returns();
    }
}

fn a_dead_consumer_is_reported_and_its_memory_returns(rig: &Rig) {
    let (pool, own) = (rig.pool(Config::new()), rig.instance());
    for value in 1..=20 {
        let (mut consumer, shared) =
            (Peer::start(rig), pool.share(marked(&pool, &own, 2 * GIB, value)).unwrap());
        consumer.run("importer");
        assert!(
            consumer
                .ask(format!("open {}", shared.ticket().unwrap()))
                .ends_with(&format!("{value}]"))
        );
        drop(consumer);
        eventually(|| pool.stats().lost_peers == u64::from(value));
        assert_eq!(ends(&shared), [value; 2]);
        drop(shared);
        rig.assert_memory_returns();
    }
}

fn a_death_is_seen_though_a_forked_child_keeps_the_socket(rig: &Rig) {
    let (pool, mut consumer) = (rig.pool(Config::new()), Peer::start(rig));
    consumer.run("importer");
    consumer.run("fork");
    unsafe { libc::kill(consumer.pid(), libc::SIGKILL) };
    eventually(|| pool.stats().lost_peers == 1);
}

fn a_forked_child_gets_errors_and_harms_nothing(rig: &Rig) {
    let (pool, own) = (rig.pool(Config::new()), rig.instance());
    let (mut importer, shared) =
        (rig.importer(Config::new()), pool.share(marked(&pool, &own, KIB, 1)).unwrap());
    let [first, second] = [(); 2].map(|()| shared.ticket().unwrap());
    let imported = importer.open(&first, &own).unwrap();
    let child = unsafe { libc::fork() };
    if child == 0 {
        let errors = [
            pool.alloc(&own, 1).err(),
            pool.trim().err(),
            shared.ticket().err(),
            importer.open(&second, &own).err(),
        ];
        let are_typed =
            errors.iter().all(|it| it.as_ref().map(|it| it.kind()) == Some(&ErrorKind::Forked));
        importer.abort();
        drop((pool, shared, imported));
        unsafe { libc::_exit((!are_typed).into()) };
    }
    let mut status = -1;
    unsafe { libc::waitpid(child, &mut status, 0) };
    assert_eq!((status, ends(&importer.open(&second, &own).unwrap())), (0, [1; 2]));
    assert!(rig.path("pool").exists() && pool.stats().lost_peers == 0);
}

fn a_forked_child_keeps_no_ended_service_listening(rig: &Rig) {
    let mut producer = Peer::start(rig);
    producer.run("pool");
    producer.run("fork");
    let _input = producer.kill_and_reap();
    let connect = ipc_memory::Importer::connect(rig.path("pool"), &rig.device, Config::new());
    assert!(matches!(refusal(connect), ErrorKind::NoService(_)));
    let _restarted = rig.pool(Config::new());
    rig.importer(Config::new()).close().unwrap();
}
