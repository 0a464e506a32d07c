//! Either side is killed at a random moment. The survivor never hangs, and all memory returns.

use std::time::Duration;

use ipc_memory::{AllocationClient, Config, ErrorKind, Importer, Listener, Result};

use crate::allocation::service;
use crate::peer::Peer;
use crate::rig::*;

on_both_backends![the_survivor_of_a_kill_never_hangs_and_all_memory_returns];

/// Runs `survive` while the peer is killed, and checks how that ends.
fn survive_kill(peer: &mut Peer, after: Duration, survive: impl FnOnce(&mut Peer) -> Result<()>) {
    let pid = peer.pid();
    let outcome = std::thread::scope(|scope| {
        scope.spawn(move || {
            std::thread::sleep(after);
            unsafe { libc::kill(pid, libc::SIGKILL) };
        });
        survive(peer)
    });
    let is_expected =
        |kind: &ErrorKind| matches!(kind, ErrorKind::PeerGone | ErrorKind::NoService(_));
    assert!(outcome.as_ref().err().is_none_or(|error| is_expected(error.kind())), "{outcome:?}");
}

fn the_survivor_of_a_kill_never_hangs_and_all_memory_returns(rig: &Rig) {
    let (own, mut random) = (rig.instance(), fastrand::Rng::with_seed(1));
    let (rounds, longest) = if rig.simulator.is_some() { (1000, 5_000) } else { (20, 30_000) };
    let config = Config::new().timeout(LONG);
    for round in 0..rounds {
        let (mut peer, after) = (Peer::start(rig), Duration::from_micros(random.u64(..longest)));
        match round % 5 {
            0 => {
                peer.run("pool");
                survive_kill(&mut peer, after, |peer| {
                    let (mut importer, mut open) = (
                        Importer::connect(rig.path("pool"), &rig.device, config.clone())?,
                        Vec::new(),
                    );
                    while let Some(ticket) = peer.try_ask("share 3000000 7") {
                        open.push(importer.open(&ticket.parse()?, &own)?);
                        assert_eq!(ends(&open[open.len() - 1]), [7; 2]);
                        open.truncate(random.usize(..8));
                    }
                    Ok(())
                });
            }
            1 => {
                let pool = rig.pool(config.clone());
                peer.run("drop");
                survive_kill(&mut peer, after, |peer| {
                    peer.try_ask("importer");
                    while peer
                        .try_ask(format!("open {}", ticket_for(&pool, &own, 3 * MIB, 7)))
                        .is_some()
                    {
                        peer.try_ask(["drop", "mapped"][random.usize(..2)]);
                    }
                    Ok(())
                });
                eventually(|| {
                    pool.revoke_unopened();
                    pool.trim().is_ok()
                        && (pool.stats().peers, pool.stats().reserved_bytes) == (0, 0)
                });
                rig.assert_memory_returns();
            }
            2 => {
                peer.run("service");
                survive_kill(&mut peer, after, |_| {
                    let (mut client, mut held) = (
                        AllocationClient::connect(
                            rig.path("service"),
                            &rig.device,
                            config.clone(),
                        )?,
                        Vec::new(),
                    );
                    loop {
                        held.push(client.alloc(&own, 3 * MIB)?);
                        held.iter_mut().try_for_each(|buffer| mark(buffer, 1))?;
                        held.truncate(random.usize(..8));
                    }
                });
            }
            3 => {
                let service = service(rig, config.clone());
                peer.run("drop");
                survive_kill(&mut peer, after, |peer| {
                    assert_eq!(
                        peer.try_ask("client").and_then(|_| peer.try_ask("keep allocating")),
                        None
                    );
                    Ok(())
                });
                eventually(|| (service.stats().peers, service.stats().reserved_bytes) == (0, 0));
            }
            _ => {
                let listener = Listener::bind(rig.path("listener"), config.clone()).unwrap();
                peer.tell("echo");
                let mut connection = listener.accept(&own).unwrap();
                let private = rig.instance();
                survive_kill(&mut peer, after, |_| {
                    let mut message = private.alloc(64 * KIB)?;
                    connection.establish()?;
                    loop {
                        connection
                            .send(&message)
                            .and_then(|()| connection.receive(&mut message))?;
                    }
                });
                // An ordinary cache that is dropped while busy would wait to be collected.
                private.stream().synchronize().unwrap();
            }
        }
        drop(peer);
        rig.assert_memory_returns();
    }
}
