//! The remote allocation service.

use ipc_memory::{AllocationClient, AllocationService, Config, ErrorKind};

use crate::peer::Peer;
use crate::rig::*;

on_both_backends![
    memory_comes_zeroed_and_is_freed_after_the_clients_work,
    a_close_an_abort_or_a_kill_frees_all_that_a_peer_held,
    the_quota_is_per_process_and_the_limit_for_all,
    the_service_stops_with_peers_stalled_and_the_gpu_busy,
];

pub fn service(rig: &Rig, config: Config) -> AllocationService {
    AllocationService::bind(rig.path("service"), &rig.device, config).unwrap()
}

pub fn client(rig: &Rig) -> AllocationClient {
    AllocationClient::connect(rig.path("service"), &rig.device, Config::new()).unwrap()
}

fn memory_comes_zeroed_and_is_freed_after_the_clients_work(rig: &Rig) {
    let (service, own, mut client) = (service(rig, Config::new()), rig.instance(), client(rig));
    let mut buffer = client.alloc(&own, 3 * MIB).unwrap();
    assert_eq!((ends(&buffer), client.device_uuid()), ([0; 2], rig.device.uuid()));
    assert!(client.alloc(&own, 0).unwrap().is_empty());
    let gate = hold(&own);
    buffer.fill(1).unwrap();
    drop((buffer, client));
    pause();
    assert_eq!((service.stats().reserved_bytes, service.stats().peers), (4 * MIB, 1));
    gate.open();
    eventually(|| service.stats().peers == 0);
    assert_eq!(service.stats(), Default::default());
    rig.assert_memory_returns();
}

fn a_close_an_abort_or_a_kill_frees_all_that_a_peer_held(rig: &Rig) {
    let service = service(rig, Config::new());
    for (commands, lost_so_far) in [(&["close", "drop"][..], 0), (&["abort"], 1), (&[], 2)] {
        let mut peer = Peer::start(rig);
        ["client", "alloc 100000000", "alloc 1"].into_iter().for_each(|command| peer.run(command));
        eventually(|| service.stats().allocations == 2);
        commands.iter().for_each(|command| peer.run(command));
        let alive = (!commands.is_empty()).then_some(peer);
        eventually(|| (service.stats().peers, service.stats().reserved_bytes) == (0, 0));
        assert_eq!(service.stats().lost_peers, lost_so_far);
        drop(alive);
        rig.assert_memory_returns();
    }
}

fn the_quota_is_per_process_and_the_limit_for_all(rig: &Rig) {
    let (_service, own) =
        (service(rig, Config::new().quota(10 * MIB).limit(16 * MIB)), rig.instance());
    let ([mut first, mut second], mut peer) = ([client(rig), client(rig)], Peer::start(rig));
    let held = first.alloc(&own, 7 * MIB).unwrap();
    for len in [3 * MIB, usize::MAX] {
        assert_eq!(refusal(second.alloc(&own, len)), ErrorKind::Quota);
        assert!(second.alloc(&own, len).unwrap_err().is_out_of_memory());
    }
    peer.run("client");
    assert_eq!(peer.ask(format!("alloc {}", 10 * MIB)), "OutOfMemory");
    peer.run(format!("alloc {}", 6 * MIB));
    drop(held);
    eventually(|| second.alloc(&own, 10 * MIB).is_ok());
}

fn the_service_stops_with_peers_stalled_and_the_gpu_busy(rig: &Rig) {
    let (service, own, mut client) = (service(rig, Config::new()), rig.instance(), client(rig));
    let (mut buffer, mut stalled) = (client.alloc(&own, MIB).unwrap(), Peer::start(rig));
    stalled.run("client");
    let _silent = crate::bad_input::raw_socket(&rig.path("service"));
    let gate = hold(&own);
    buffer.fill(1).unwrap();
    unsafe { libc::kill(stalled.pid(), libc::SIGSTOP) };
    service.stop();
    assert!(gate.is_holding() && !rig.path("service").exists());
    assert_eq!(refusal(client.alloc(&own, 1)), ErrorKind::PeerGone);
    gate.open();
    assert_eq!(ends(&buffer), [1; 2]);
}

#[test]
fn memory_that_is_given_up_during_its_zeroing_counts_until_it_returns() {
    let rig = Rig::with_manual_progress();
    // With no wait for it, the zeroing does not run.
    let no_waits = gpu_sys::sim::Fault::after(0).of(gpu_sys::Call::SynchronizeEvent).lasting();
    rig.simulator.as_ref().unwrap().inject(no_waits);
    let (service, own) = (service(&rig, Config::new().limit(2 * GIB)), rig.instance());
    let mut client = AllocationClient::connect(rig.path("service"), &rig.device, hasty()).unwrap();
    let refusals = [(); 3].map(|()| refusal(client.alloc(&own, GIB)));
    assert_eq!(refusals, [ErrorKind::Timeout, ErrorKind::Timeout, ErrorKind::OutOfMemory]);
    service.stop();
    assert_eq!(rig.device.resources().pages, 2);
    rig.simulator.as_ref().unwrap().finish_all();
    rig.assert_memory_returns();
}

#[test]
fn what_has_been_dropped_and_has_finished_counts_against_no_quota() {
    let rig = Rig::sim();
    let (_service, own) = (service(&rig, Config::new().quota(2 * MIB)), rig.instance());
    let mut client = client(&rig);
    (0..100).for_each(|_| drop(client.alloc(&own, MIB).unwrap()));
}
