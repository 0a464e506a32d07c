//! Connections, and ending them at every stage.

use ipc_memory::{Config, Connection, ErrorKind, Listener, Stage};

use crate::peer::Peer;
use crate::rig::*;

on_both_backends![
    messages_go_to_another_process_and_back,
    each_sides_remote_mapping_is_the_peers_local_memory,
    destroy_and_abort_free_everything_at_every_pair_of_stages,
    an_abort_waits_for_nothing_and_unmaps_after_the_work,
    a_refused_or_late_call_can_be_repeated,
    a_send_to_a_peer_that_has_gone_fails,
    a_send_whose_copy_is_late_ends_the_connection,
];

const STAGES: [Stage; 5] =
    [Stage::Connected, Stage::Greeted, Stage::Offered, Stage::Mapped, Stage::Ready];

/// Two ends at these stages, which are at most two apart.
pub fn pair_at(
    rig: &Rig,
    stages: [Stage; 2],
    config: Config,
) -> ipc_memory::Result<[Connection; 2]> {
    let instance = || {
        device_cache::DeviceCache::with_config(&rig.device, device_cache::Config::new())?
            .new_instance()
    };
    let listener = Listener::bind(rig.path("listener"), config.clone())?;
    let mut ends = [
        Connection::connect(rig.path("listener"), &instance()?, config)?,
        listener.accept(&instance()?)?,
    ];
    for stage in &STAGES[1..] {
        for (end, _) in ends.iter_mut().zip(stages).filter(|(_, last)| stage <= last) {
            assert_eq!(end.advance()?, *stage);
        }
    }
    Ok(ends)
}

fn messages_go_to_another_process_and_back(rig: &Rig) {
    let (own, mut peer) = (rig.instance(), Peer::start(rig));
    let listener = Listener::bind(rig.path("listener"), Config::new()).unwrap();
    peer.tell("echo");
    let mut connection = listener.accept(&own).unwrap();
    connection.establish().unwrap();
    let [mut message, mut echo] = [(); 2].map(|()| rig.instance().alloc(64 * KIB).unwrap());
    for value in 1..50 {
        message.fill(value).unwrap();
        connection.send(&message).unwrap();
        assert_eq!((connection.receive(&mut echo).unwrap(), ends(&echo)), (64 * KIB, [value; 2]));
    }
    connection.destroy().unwrap();
    assert_eq!(peer.answer(), "Closed");
    assert_eq!(peer.ask("mapped"), "1", "only the page of its own cache is left");
}

fn each_sides_remote_mapping_is_the_peers_local_memory(rig: &Rig) {
    let ([left, right], stream) =
        (pair_at(rig, [Stage::Ready; 2], Config::new()).unwrap(), rig.device.new_stream().unwrap());
    let facing = [(&left, &right), (&right, &left)].into_iter().flat_map(|(one, other)| {
        [(one.send_side(), other.receive_side()), (one.receive_side(), other.send_side())]
    });
    for ((writer, reader), value) in facing.zip(1..) {
        let (remote, local, mut bytes) =
            (writer.remote().unwrap(), reader.local().unwrap(), [9; 2]);
        unsafe { stream.fill(remote.ptr, 1, value).and(stream.download(local.ptr, &mut bytes)) }
            .unwrap();
        assert_eq!((bytes, remote.len), ([value, 0], local.len));
    }
    assert_eq!(rig.device.resources().mappings, 8);
}

fn destroy_and_abort_free_everything_at_every_pair_of_stages(rig: &Rig) {
    let is_reachable = |stage, peers| stage <= Stage::Offered || stage as u8 <= peers as u8 + 1;
    let pairs = STAGES.into_iter().flat_map(|ours| STAGES.map(|theirs| [ours, theirs]));
    for stages in
        pairs.filter(|&[ours, theirs]| is_reachable(ours, theirs) && is_reachable(theirs, ours))
    {
        for is_abort in [false, true] {
            let [leaver, mut survivor] = pair_at(rig, stages, Config::new()).unwrap();
            if is_abort {
                leaver.abort()
            } else {
                leaver.destroy().unwrap()
            }
            let outcome =
                survivor.establish().and_then(|()| survivor.receive(&mut rig.instance().alloc(1)?));
            let expected = if is_abort { ErrorKind::PeerGone } else { ErrorKind::Closed };
            assert_eq!(refusal(outcome), expected, "{stages:?}");
            if is_abort {
                survivor.destroy().unwrap()
            } else {
                survivor.abort()
            }
            rig.assert_memory_returns();
        }
    }
}

fn an_abort_waits_for_nothing_and_unmaps_after_the_work(rig: &Rig) {
    let (own, mut peer) = (rig.instance(), Peer::start(rig));
    let listener = Listener::bind(rig.path("listener"), hasty()).unwrap();
    for is_abort in [true, false] {
        peer.run("drop");
        peer.tell("echo");
        let mut connection = listener.accept(&own).unwrap();
        eventually(|| connection.establish().is_ok());
        let gate = hold(&own);
        unsafe { own.stream().fill(connection.send_side().remote().unwrap().ptr, KIB, 1) }.unwrap();
        if is_abort {
            connection.abort()
        } else {
            assert_eq!(refusal(connection.destroy()), ErrorKind::Timeout)
        }
        assert_eq!(peer.answer(), "PeerGone");
        assert!(gate.is_holding() && rig.device.resources().mappings == 4);
        gate.open();
        eventually(|| rig.device.resources().pages == 0);
    }
}

fn a_refused_or_late_call_can_be_repeated(rig: &Rig) {
    let [mut sender, mut receiver] =
        pair_at(rig, [Stage::Offered, Stage::Greeted], hasty().segment_size(2 * MIB)).unwrap();
    let [mut message, mut short, long] =
        [KIB, 1, 3 * MIB].map(|len| rig.instance().alloc(len).unwrap());
    assert_eq!(refusal(sender.establish()), ErrorKind::Timeout);
    assert!(matches!(refusal(sender.send(&message)), ErrorKind::InvalidArgument(_)));
    receiver.advance().and(sender.advance()).unwrap();
    receiver.establish().and(sender.establish()).unwrap();

    assert_eq!(refusal(receiver.receive(&mut message)), ErrorKind::Timeout);
    assert!(matches!(refusal(sender.send(&long)), ErrorKind::InvalidArgument(_)));
    message.fill(1).unwrap();
    sender.send(&message).unwrap();
    assert_eq!(refusal(sender.send(&message)), ErrorKind::Timeout);
    sender.abort();
    assert!(matches!(refusal(receiver.receive(&mut short)), ErrorKind::Cache(_)));
    message.fill(2).unwrap();
    assert_eq!((receiver.receive(&mut message).unwrap(), ends(&message)), (KIB, [1; 2]));
}

fn a_send_to_a_peer_that_has_gone_fails(rig: &Rig) {
    let [leaver, mut survivor] = pair_at(rig, [Stage::Ready; 2], Config::new()).unwrap();
    assert!(survivor.is_connected());
    leaver.abort();
    assert!(!survivor.is_connected());
    assert_eq!(refusal(survivor.send(&rig.instance().alloc(1).unwrap())), ErrorKind::PeerGone);
}

#[test]
fn a_capture_that_begins_during_a_receive_does_not_get_the_inbox() {
    let rig = Rig::sim();
    let [mut sender, mut receiver] = pair_at(&rig, [Stage::Ready; 2], Config::new()).unwrap();
    let (own, mut message) = (rig.instance(), rig.instance().alloc(KIB).unwrap());
    let mut received = own.alloc(KIB).unwrap();
    mark(&mut message, 7).unwrap();
    std::thread::scope(|scope| {
        let receiving = scope.spawn(|| receiver.receive(&mut received));
        pause();
        let _capture = own.stream().begin_capture(gpu_sys::CaptureMode::Relaxed).unwrap();
        sender.send(&message).unwrap();
        assert!(matches!(refusal(receiving.join().unwrap()), ErrorKind::Cache(_)));
    });
    assert_eq!((receiver.receive(&mut received), ends(&received)), (Ok(KIB), [7; 2]));
}

fn a_send_whose_copy_is_late_ends_the_connection(rig: &Rig) {
    let [mut sender, _receiver] = pair_at(rig, [Stage::Ready; 2], hasty()).unwrap();
    let own = rig.instance();
    let (message, gate) = (own.alloc(KIB).unwrap(), hold(&own));
    assert_eq!(refusal(sender.send(&message)), ErrorKind::Timeout);
    gate.open();
    assert_eq!(refusal(sender.send(&message)), ErrorKind::Closed);
}

#[test]
fn a_refused_bind_leaves_the_listener_no_connection() {
    let (rig, config) = (Rig::sim(), Config::new());
    let (path, own) = (rig.path("listener"), rig.instance());
    let listener = Listener::bind(&path, config.clone()).unwrap();
    assert!(matches!(refusal(Listener::bind(&path, config.clone())), ErrorKind::PathInUse(_)));
    let _theirs = Connection::connect(&path, &own, config).unwrap();
    assert_eq!(listener.accept(&own).unwrap().advance(), Ok(Stage::Greeted));
}
