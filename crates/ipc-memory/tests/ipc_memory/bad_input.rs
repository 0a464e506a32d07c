//! Bad tickets, bad messages and bad manners. The service refuses them, and carries on.

use std::os::fd::OwnedFd;
use std::path::Path;

use ipc_memory::{AllocationClient, Config, ErrorKind, Importer, Listener, SharedPool, Ticket};
use rustix::net::{
    self, AddressFamily, RecvFlags, SendFlags, SocketAddrUnix, SocketFlags, SocketType,
};

use crate::rig::*;

const VERSION: u16 = 2;

// The kinds of message.
const TICKET: u8 = 0;
const HELLO: u8 = 1;
const REFUSED: u8 = 2;
const OPEN: u8 = 4;
const ALLOCATE: u8 = 5;
const GRANTED: u8 = 6;
const CANCELLED: u8 = 7;
const RELEASED: u8 = 8;
const UNMAPPED: u8 = 10;

// What a socket is for.
const POOL: u8 = 0;
const SERVICE: u8 = 1;
const CONNECTION: u8 = 2;

fn unconnected() -> OwnedFd {
    net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)
        .unwrap()
}

pub fn raw_socket(path: &Path) -> OwnedFd {
    let socket = unconnected();
    net::sockopt::set_socket_timeout(&socket, net::sockopt::Timeout::Recv, Some(LONG)).unwrap();
    net::connect(&socket, &SocketAddrUnix::new(path).unwrap()).map(|()| socket).unwrap()
}

fn frame_of(version: u16, kind: u8, fields: &[u8]) -> Vec<u8> {
    let mut frame = [b"VRMP", &version.to_le_bytes()[..], &[kind], fields].concat();
    frame.extend(crc32fast::hash(&frame).to_le_bytes());
    frame
}

fn frame(kind: u8, fields: &[u8]) -> Vec<u8> {
    frame_of(VERSION, kind, fields)
}

fn number(value: u64) -> Vec<u8> {
    postcard::to_allocvec(&value).unwrap()
}

fn hello(version: u16, role: u8) -> Vec<u8> {
    frame_of(version, HELLO, &[&[role][..], &[0; 17]].concat())
}

/// A greeting to a pool as version 1 lays it out: kind 2 and role 1, in two bytes each.
fn hello_of_version_1() -> Vec<u8> {
    frame_of(1, 2, &[&[0, 1, 0][..], &[0; 24]].concat())
}

/// The kind of the next message, or `None` after a hang-up.
fn next_kind(socket: &OwnedFd) -> Option<u8> {
    let mut bytes = [0; 128];
    let receive = |bytes: &mut [u8]| net::recv(socket, bytes, RecvFlags::empty());
    let (len, _) = receive(&mut bytes).or_else(|_| receive(&mut bytes)).unwrap();
    (len > 0).then_some(bytes[6])
}

fn greeted(path: &Path, role: u8) -> OwnedFd {
    let socket = raw_socket(path);
    net::send(&socket, &hello(VERSION, role), SendFlags::empty()).unwrap();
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
    let rig = Rig::sim();
    let (pool, own) = (rig.pool(Config::new()), rig.instance());
    let (ticket, mut importer) = (ticket_for(&pool, &own, KIB, 1), rig.importer(Config::new()));
    let (bytes, text) = (ticket.to_bytes(), ticket.to_string());
    let fields = &bytes[8..Ticket::LEN - 4];
    let damaged =
        [&bytes[1..], &bytes[..67], &[], &[&bytes[..], &[0]].concat(), &hello(VERSION, POOL)];
    let outcomes =
        damaged.map(Ticket::from_bytes).into_iter().chain([&text[1..], "é1", "xy"].map(str::parse));
    outcomes.for_each(|outcome| assert!(matches!(refusal(outcome), ErrorKind::Malformed(_))));
    let ticket_of = |version, kind, fields: &[u8]| {
        Ticket::from_bytes(&frame_of(version, kind, &[&[0], fields].concat()))
    };
    assert_eq!(refusal(ticket_of(1, 1, fields)), ErrorKind::Version(1));
    assert_eq!(refusal(ticket_of(3, TICKET, fields)), ErrorKind::Version(3));

    // With a right checksum, only the pool can tell.
    for index in 0..fields.len() {
        let mut forged = fields.to_vec();
        forged[index] ^= 1;
        let kind = refusal(importer.open(&ticket_of(VERSION, TICKET, &forged).unwrap(), &own));
        assert!(
            matches!(kind, ErrorKind::StaleTicket | ErrorKind::WrongService),
            "{index}: {kind:?}"
        );
    }
    assert_eq!(ends(&importer.open(&ticket, &own).unwrap()), [1; 2]);
}

#[test]
fn a_bad_message_ends_only_its_own_connection() {
    let rig = Rig::sim();
    let (pool, _service) =
        (rig.pool(Config::new()), crate::allocation::service(&rig, Config::new()));
    let mut altered = hello(VERSION, POOL);
    altered[10] ^= 1;
    let never_lent = frame(RELEASED, &number(7));
    let messages = [
        hello(VERSION + 1, POOL),
        hello(VERSION, CONNECTION),
        hello_of_version_1(),
        altered,
        hello(VERSION, POOL)[..20].into(),
        vec![0; 60_000],
        frame(99, &[]),
        never_lent,
    ];
    for (path, role) in [(rig.path("pool"), POOL), (rig.path("service"), SERVICE)] {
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
fn a_peer_of_version_1_is_answered_with_this_version() {
    let rig = Rig::sim();
    let _pool = rig.pool(Config::new());
    let (socket, mut answer) = (raw_socket(&rig.path("pool")), [0; 6]);
    net::send(&socket, &hello_of_version_1(), SendFlags::empty()).unwrap();
    net::recv(&socket, &mut answer, RecvFlags::empty()).unwrap();
    assert_eq!(&answer, b"VRMP\x02\0");
}

#[test]
fn random_conversations_leave_the_services_whole() {
    let rig = Rig::sim();
    let (pool, own) = (rig.pool(Config::new()), rig.instance());
    let (service, mut random) =
        (crate::allocation::service(&rig, Config::new().quota(GIB)), fastrand::Rng::with_seed(1));
    for _ in 0..500 {
        let (name, role) = [("pool", POOL), ("service", SERVICE)][random.usize(..2)];
        let (socket, ticket) =
            (greeted(&rig.path(name), role), ticket_for(&pool, &own, KIB, 1).to_bytes());
        for _ in 0..random.usize(..12) {
            let (request, len) =
                (number(random.u64(..4)), number(random.u64(..) >> random.u32(..64)));
            let message = match random.u8(..10) {
                0..4 if role == POOL => {
                    frame(OPEN, &[&request, &ticket[8..64], &[random.u8(..2)]].concat())
                }
                0..4 => frame(ALLOCATE, &[request, len].concat()),
                4..9 => frame([CANCELLED, RELEASED, UNMAPPED][random.usize(..3)], &request),
                _ => frame(random.u8(..17), &request[..random.usize(..2)]),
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
    let rig = Rig::sim();
    let (pool, path) = (rig.pool(Config::new().max_peers(3)), rig.path("pool"));
    let deaf = greeted(&path, POOL);
    let stale = |request: u64| frame(OPEN, &[&number(request)[..], &[0; 57]].concat());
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
    let rig = Rig::sim();
    let _pool = rig.pool(hasty());
    assert_eq!(next_kind(&raw_socket(&rig.path("pool"))), None);
}

#[test]
fn a_wrong_silent_or_newer_service_gives_a_typed_error() {
    let rig = Rig::sim();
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
    let granted = frame(GRANTED, &[number(1), number(2 << 20), vec![0]].concat());
    std::thread::scope(|scope| {
        scope.spawn(|| {
            for answers in [
                vec![hello_of_version_1()],
                vec![hello(VERSION + 1, SERVICE)],
                vec![hello(VERSION, SERVICE), granted],
            ] {
                let socket = net::accept_with(&mock, SocketFlags::CLOEXEC).unwrap();
                for answer in answers {
                    next_kind(&socket);
                    net::send(&socket, &answer, SendFlags::empty()).unwrap();
                }
                next_kind(&socket);
            }
        });
        assert_eq!([connect("mock"), connect("mock")], [1, 3].map(ErrorKind::Version));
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
    let rig = Rig::sim();
    let service = crate::allocation::service(&rig, Config::new().quota(16 * MIB));
    let deaf = greeted(&rig.path("service"), SERVICE);
    for request in (1..20).map(number) {
        let allocate = frame(ALLOCATE, &[request.clone(), number(8 << 20)].concat());
        for (message, allocations) in [(allocate, 1), (frame(CANCELLED, &request), 0)] {
            net::send(&deaf, &message, SendFlags::empty()).unwrap();
            eventually(|| service.stats().allocations == allocations);
        }
    }
    assert!(rig.simulator.as_ref().unwrap().peak_memory(0) <= 16 * MIB);
}

#[test]
fn one_process_cannot_take_every_place() {
    let rig = Rig::sim();
    let _pool = rig.pool(Config::new().max_peers(8));
    let connect = || Importer::connect(rig.path("pool"), &rig.device, Config::new()).ok();
    let ours: Vec<_> = std::iter::from_fn(connect).collect();
    assert_eq!(ours.len(), 6);
    crate::peer::Peer::start(&rig).run("importer");
}

#[test]
fn one_process_cannot_take_every_place_by_greeting_late() {
    let rig = Rig::sim();
    let _pool = rig.pool(Config::new().max_peers(8));
    let sockets = [(); 8].map(|()| raw_socket(&rig.path("pool")));
    pause();
    sockets.iter().for_each(|it| _ = net::send(it, &hello(VERSION, POOL), SendFlags::NOSIGNAL));
    assert_eq!(sockets.iter().filter(|it| next_kind(it) == Some(HELLO)).count(), 6);
}

#[test]
fn a_second_connection_that_is_refused_leaves_the_first() {
    let rig = Rig::sim();
    let _pool = rig.pool(Config::new().max_peers(4));
    let mut others = [(); 3].map(|()| crate::peer::Peer::start(&rig));
    others.iter_mut().for_each(|it| it.run("importer"));
    let sockets = [(); 2].map(|()| raw_socket(&rig.path("pool")));
    assert_eq!(next_kind(&sockets[1]), Some(REFUSED));
    net::send(&sockets[0], &hello(VERSION, POOL), SendFlags::NOSIGNAL).unwrap();
    assert_eq!(next_kind(&sockets[0]), Some(HELLO));
}
