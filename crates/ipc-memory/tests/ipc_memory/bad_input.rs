//! Bad tickets, bad messages and bad manners. The service refuses them, and carries on.

use std::os::fd::OwnedFd;
use std::path::Path;

use ipc_memory::{AllocationClient, Config, ErrorKind, Importer, Listener, SharedPool, Ticket};
use rustix::net::{
    self, AddressFamily, RecvFlags, SendFlags, SocketAddrUnix, SocketFlags, SocketType,
};

use crate::rig::*;

const HELLO: u16 = 2;
const REFUSED: u16 = 3;
const OPEN: u16 = 5;

fn unconnected() -> OwnedFd {
    net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)
        .unwrap()
}

pub fn raw_socket(path: &Path) -> OwnedFd {
    let socket = unconnected();
    net::sockopt::set_socket_timeout(&socket, net::sockopt::Timeout::Recv, Some(LONG)).unwrap();
    net::connect(&socket, &SocketAddrUnix::new(path).unwrap()).map(|()| socket).unwrap()
}

fn frame(version: u16, kind: u16, fields: &[u8]) -> Vec<u8> {
    let mut frame = [b"VRMP", &version.to_le_bytes()[..], &kind.to_le_bytes(), fields].concat();
    frame.extend(crc32fast::hash(&frame).to_le_bytes());
    frame
}

fn hello(version: u16, role: u8) -> Vec<u8> {
    frame(version, HELLO, &[&[role, 0][..], &[0; 24]].concat())
}

/// The kind of the next message, or `None` after a hang-up.
fn next_kind(socket: &OwnedFd) -> Option<u16> {
    let mut bytes = [0; 128];
    let receive = |bytes: &mut [u8]| net::recv(socket, bytes, RecvFlags::empty());
    let (len, _) = receive(&mut bytes).or_else(|_| receive(&mut bytes)).unwrap();
    (len > 0).then(|| u16::from_le_bytes([bytes[6], bytes[7]]))
}

fn greeted(path: &Path, role: u8) -> OwnedFd {
    let socket = raw_socket(path);
    net::send(&socket, &hello(1, role), SendFlags::empty()).unwrap();
    assert_eq!(next_kind(&socket), Some(HELLO));
    socket
}

#[track_caller]
fn assert_serves(rig: &Rig, pool: &SharedPool) {
    let own = rig.instance();
    let buffer = rig.importer(Config::new()).open(&ticket_for(pool, &own, KIB, 7), &own).unwrap();
    assert_eq!(ends(&buffer), [7; 2]);
}

#[test]
fn a_cut_altered_or_newer_ticket_is_refused_and_the_true_one_still_opens() {
    let rig = Rig::alone();
    let (pool, own) = (rig.pool(Config::new()), rig.instance());
    let (ticket, mut importer) = (ticket_for(&pool, &own, KIB, 1), rig.importer(Config::new()));
    let (bytes, text) = (ticket.to_bytes(), ticket.to_string());
    let fields = &bytes[8..Ticket::LEN - 4];
    let damaged = [&bytes[1..], &bytes[..67], &[], &[&bytes[..], &[0]].concat(), &hello(1, 1)];
    let outcomes =
        damaged.map(Ticket::from_bytes).into_iter().chain([&text[1..], "é1", "xy"].map(str::parse));
    outcomes.for_each(|outcome| assert!(matches!(refusal(outcome), ErrorKind::Malformed(_))));
    assert_eq!(refusal(Ticket::from_bytes(&frame(2, 1, fields))), ErrorKind::Version(2));

    // With a right checksum, only the pool can tell.
    for index in 0..fields.len() {
        let mut forged = fields.to_vec();
        forged[index] ^= 1;
        let kind =
            refusal(importer.open(&Ticket::from_bytes(&frame(1, 1, &forged)).unwrap(), &own));
        assert!(
            matches!(kind, ErrorKind::StaleTicket | ErrorKind::WrongService),
            "{index}: {kind:?}"
        );
    }
    assert_eq!(ends(&importer.open(&ticket, &own).unwrap()), [1; 2]);
}

#[test]
fn a_bad_message_ends_only_its_own_connection() {
    let rig = Rig::alone();
    let (pool, _service) =
        (rig.pool(Config::new()), crate::allocation::service(&rig, Config::new()));
    let mut altered = hello(1, 1);
    altered[10] ^= 1;
    let never_lent = frame(1, 9, &7_u64.to_le_bytes());
    let messages = [
        hello(2, 1),
        hello(1, 3),
        altered,
        hello(1, 1)[..20].into(),
        vec![0; 60_000],
        frame(1, 99, &[]),
        never_lent,
    ];
    for (path, role) in [(rig.path("pool"), 1), (rig.path("service"), 2)] {
        for message in &messages {
            for socket in [raw_socket(&path), greeted(&path, role)] {
                net::send(&socket, message, SendFlags::empty()).unwrap();
                assert_eq!([next_kind(&socket), next_kind(&socket)], [Some(REFUSED), None]);
            }
        }
    }
    assert_serves(&rig, &pool);
    crate::allocation::client(&rig).alloc(&rig.instance(), 1).unwrap();
}

#[test]
fn random_conversations_leave_the_services_whole() {
    let rig = Rig::alone();
    let (pool, own) = (rig.pool(Config::new()), rig.instance());
    let (service, mut random) =
        (crate::allocation::service(&rig, Config::new().quota(GIB)), fastrand::Rng::with_seed(1));
    for _ in 0..500 {
        let (name, role) = [("pool", 1), ("service", 2)][random.usize(..2)];
        let (socket, ticket) =
            (greeted(&rig.path(name), role), ticket_for(&pool, &own, KIB, 1).to_bytes());
        for _ in 0..random.usize(..12) {
            let (request, len) =
                (random.u64(..4).to_le_bytes(), (random.u64(..) >> random.u32(..64)).to_le_bytes());
            let message = match random.u8(..10) {
                0..4 if role == 1 => {
                    frame(1, OPEN, &[&request, &ticket[8..64], &[random.u8(..2)]].concat())
                }
                0..4 => frame(1, 6, &[request, len].concat()),
                4..9 => frame(1, [8, 9, 11][random.usize(..3)], &request),
                _ => frame(1, random.u16(..17), &request[..random.usize(..2) * 8]),
            };
            let _ = net::send(&socket, &message, SendFlags::NOSIGNAL);
            std::thread::yield_now();
        }
    }
    eventually(|| pool.stats().peers + service.stats().peers + service.stats().allocations == 0);
    assert_eq!(pool.stats().held_blocks, pool.stats().unopened_tickets);
    assert_serves(&rig, &pool);
}

#[test]
fn silent_and_deaf_peers_stall_nobody_and_their_number_is_bounded() {
    let rig = Rig::alone();
    let (pool, path) = (rig.pool(Config::new().max_peers(3)), rig.path("pool"));
    let deaf = greeted(&path, 1);
    let stale = |request: u64| frame(1, OPEN, &[&request.to_le_bytes()[..], &[0; 57]].concat());
    let mut requests = (1..).map(stale);
    // The service stops hearing it once its answers pile up.
    eventually(|| {
        let sent = requests
            .by_ref()
            .take(100_000)
            .take_while(|it| net::send(&deaf, it, SendFlags::DONTWAIT).is_ok())
            .count();
        pause();
        sent == 0
    });
    let silent: Vec<_> = (0..10).map(|_| raw_socket(&path)).collect();
    assert_serves(&rig, &pool);
    assert_eq!(next_kind(&silent[0]), Some(REFUSED));

    eventually(|| pool.stats().peers == 1);
    let _two_more = [rig.importer(Config::new()), rig.importer(Config::new())];
    assert_eq!(refusal(Importer::connect(&path, &rig.device, Config::new())), ErrorKind::Busy);
}

#[test]
fn a_peer_that_never_greets_is_dropped() {
    let rig = Rig::alone();
    let _pool = rig.pool(hasty());
    assert_eq!(next_kind(&raw_socket(&rig.path("pool"))), None);
}

#[test]
fn a_wrong_silent_or_newer_service_gives_a_typed_error() {
    let rig = Rig::alone();
    let connect =
        |name: &str| refusal(AllocationClient::connect(rig.path(name), &rig.device, hasty()));
    let (_pool, _idle) =
        (rig.pool(Config::new()), Listener::bind(rig.path("idle"), Config::new()).unwrap());
    assert_eq!([connect("pool"), connect("idle")], [ErrorKind::WrongService, ErrorKind::Timeout]);
    assert_eq!(connect("absent"), ErrorKind::NoService(rig.path("absent")));
    assert!(matches!(connect(&"long".repeat(30)), ErrorKind::InvalidArgument(_)));

    let mock = unconnected();
    net::bind(&mock, &SocketAddrUnix::new(rig.path("mock")).unwrap())
        .and(net::listen(&mock, 1))
        .unwrap();
    let granted =
        frame(1, 7, &[&1_u64.to_le_bytes()[..], &(2_u64 << 20).to_le_bytes(), &[0]].concat());
    std::thread::scope(|scope| {
        scope.spawn(|| {
            for answers in [vec![hello(2, 2)], vec![hello(1, 2), granted]] {
                let socket = net::accept_with(&mock, SocketFlags::CLOEXEC).unwrap();
                for answer in answers {
                    next_kind(&socket);
                    net::send(&socket, &answer, SendFlags::empty()).unwrap();
                }
                next_kind(&socket);
            }
        });
        assert_eq!(connect("mock"), ErrorKind::Version(2));
        let mut client =
            AllocationClient::connect(rig.path("mock"), &rig.device, Config::new()).unwrap();
        assert_eq!(
            refusal(client.alloc(&rig.instance(), 1)),
            ErrorKind::Malformed("without its descriptor")
        );
    });
}

#[test]
fn a_deaf_peer_pins_one_allocation_at_most() {
    let rig = Rig::alone();
    let service = crate::allocation::service(&rig, Config::new().quota(16 * MIB));
    let deaf = greeted(&rig.path("service"), 2);
    for request in (1..20_u64).map(u64::to_le_bytes) {
        let allocate = frame(1, 6, &[request, (8_u64 << 20).to_le_bytes()].concat());
        for (message, allocations) in [(allocate, 1), (frame(1, 8, &request), 0)] {
            net::send(&deaf, &message, SendFlags::empty()).unwrap();
            eventually(|| service.stats().allocations == allocations);
        }
    }
    assert!(rig.simulator.as_ref().unwrap().peak_memory(0) <= 16 * MIB);
}

#[test]
fn one_process_cannot_take_every_place() {
    let rig = Rig::sim("::bad_input::one_process_cannot_take_every_place");
    let _pool = rig.pool(Config::new().max_peers(8));
    let connect = || Importer::connect(rig.path("pool"), &rig.device, Config::new()).ok();
    let ours: Vec<_> = std::iter::from_fn(connect).collect();
    assert_eq!(ours.len(), 6);
    crate::peer::Peer::start(&rig).run("importer");
}

#[test]
fn one_process_cannot_take_every_place_by_greeting_late() {
    let rig = Rig::alone();
    let _pool = rig.pool(Config::new().max_peers(8));
    let sockets = [(); 8].map(|()| raw_socket(&rig.path("pool")));
    pause();
    sockets.iter().for_each(|it| _ = net::send(it, &hello(1, 1), SendFlags::NOSIGNAL));
    assert_eq!(sockets.iter().filter(|it| next_kind(it) == Some(HELLO)).count(), 6);
}

#[test]
fn a_second_connection_that_is_refused_leaves_the_first() {
    let rig = Rig::sim("::bad_input::a_second_connection_that_is_refused_leaves_the_first");
    let _pool = rig.pool(Config::new().max_peers(4));
    let mut others = [(); 3].map(|()| crate::peer::Peer::start(&rig));
    others.iter_mut().for_each(|it| it.run("importer"));
    let sockets = [(); 2].map(|()| raw_socket(&rig.path("pool")));
    assert_eq!(next_kind(&sockets[1]), Some(REFUSED));
    net::send(&sockets[0], &hello(1, 1), SendFlags::NOSIGNAL).unwrap();
    assert_eq!(next_kind(&sockets[0]), Some(HELLO));
}
