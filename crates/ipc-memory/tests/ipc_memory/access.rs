//! Who can reach a socket.

use std::os::unix::fs::PermissionsExt;

use ipc_memory::{Config, ErrorKind, Listener, SharedPool};

use crate::peer::{NOBODY, Peer};
use crate::rig::*;

#[test]
fn a_socket_is_private_and_replaces_only_a_dead_one() {
    let rig = Rig::sim();
    let mut producer = Peer::start(&rig);
    producer.run("pool");
    assert_eq!(rig.path("pool").metadata().unwrap().permissions().mode() & 0o777, 0o600);
    std::fs::write(rig.path("file"), "kept").unwrap();
    for path in [rig.path("pool"), rig.path("file")] {
        assert_eq!(
            refusal(SharedPool::bind(&path, &rig.device, Config::new())),
            ErrorKind::PathInUse(path)
        );
    }
    drop(producer);
    drop(rig.pool(Config::new()));
    assert!(!rig.path("pool").exists() && rig.path("file").exists());
}

#[test]
#[ignore = "needs root"]
fn another_user_gets_in_only_if_both_sides_allow_it() {
    let rig = Rig::sim();
    assert_eq!(unsafe { libc::geteuid() }, 0, "only root can start another user's process");
    let (own, mut stranger) = (rig.instance(), Peer::start_confined(&rig));
    let pool = rig.pool(Config::new().allow_user(NOBODY));
    assert_eq!(stranger.ask("importer"), "AccessDenied");
    stranger.run("allow 0");
    stranger.run("importer");
    assert_eq!(stranger.ask(format!("open {}", ticket_for(&pool, &own, 1, 7))), "1 [7, 7]");
    drop(pool);

    // The file's mode stops it by default, and its credentials when the file is open to all.
    for config in [hasty(), hasty().allow_user(NOBODY - 1)] {
        let (_pool, listener) =
            (rig.pool(config.clone()), Listener::bind(rig.path("listener"), config).unwrap());
        assert_eq!(stranger.ask("importer"), "AccessDenied");
        stranger.tell("echo");
        assert_eq!(refusal(listener.accept(&own)), ErrorKind::Timeout);
        assert_eq!(stranger.answer(), "AccessDenied");
    }
}
