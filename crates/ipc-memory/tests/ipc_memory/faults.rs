//! Each driver call fails in turn, on either side.

use gpu_sys::sim::Fault;
use ipc_memory::{
    AllocationClient, AllocationService, Backing, Config, ErrorKind, Importer, Result, SharedPool,
    Stage,
};

use crate::peer::Peer;
use crate::rig::*;

/// Fails each call of `flow` in turn. The rig then checks that nothing is left.
pub fn fail_each_call(flow: impl Fn(&Rig, &device_cache::Instance) -> Result<()>) {
    for calls in 0.. {
        let rig = Rig::sim();
        let (simulator, own) = (rig.simulator.as_ref().unwrap(), rig.instance());
        simulator.inject(Fault::after(calls));
        let outcome = flow(&rig, &own);
        let fired = simulator.clear_faults();
        if let Err(error) = &outcome {
            use ErrorKind::*;
            assert!(
                matches!(error.kind(), Cache(_) | PeerFailed | PeerGone),
                "after {calls} calls: {error}"
            );
        }
        if fired == 0 {
            return assert!(outcome.is_ok() && calls > 10);
        }
    }
}

#[test]
fn a_failing_call_of_a_pool_loses_nothing() {
    for backing in [Backing::Pages, Backing::Legacy] {
        fail_each_call(|rig, own| {
            let pool =
                SharedPool::bind(rig.path("pool"), &rig.device, Config::new().backing(backing))?;
            let mut buffer = pool.alloc(own, MIB)?;
            mark(&mut buffer, 1)?;
            let ticket = pool.share(buffer)?.ticket()?;
            let mut importer =
                Importer::connect(rig.path("pool"), &rig.device, Config::new().backing(backing))?;
            Ok(importer.open(&ticket, own)?.download(0, &mut [0])?)
        });
    }
}

#[test]
fn a_failing_call_of_a_service_or_a_connection_loses_nothing() {
    fail_each_call(|rig, own| {
        let _service = AllocationService::bind(rig.path("service"), &rig.device, Config::new())?;
        mark(
            &mut AllocationClient::connect(rig.path("service"), &rig.device, Config::new())?
                .alloc(own, MIB)?,
            1,
        )
    });
    fail_each_call(|rig, own| {
        let [mut sender, mut receiver] =
            crate::connections::pair_at(rig, [Stage::Ready; 2], Config::new())?;
        let mut message = own.alloc(KIB)?;
        sender.send(&message).and_then(|()| receiver.receive(&mut message))?;
        sender.destroy()
    });
}

#[test]
fn a_ticket_that_could_not_be_mapped_opens_at_the_next_try() {
    use gpu_sys::Call::*;
    let rig = Rig::sim();
    let (mut producer, own) = (Peer::start(&rig), rig.instance());
    producer.run("pool");
    let (mut importer, ticket) =
        (rig.importer(Config::new()), producer.ask("share 100 7").parse().unwrap());
    for call in [ImportPage, ReserveAddresses, Map, SetAccess] {
        rig.simulator.as_ref().unwrap().inject(Fault::after(0).of(call));
        assert!(matches!(refusal(importer.open(&ticket, &own)), ErrorKind::Cache(_)));
    }
    assert_eq!(ends(&importer.open(&ticket, &own).unwrap()), [7; 2]);
}
