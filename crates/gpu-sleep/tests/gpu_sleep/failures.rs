//! No failure loses a byte.

use device_cache::Buffer;
use gpu_sleep::internal::Sleeper;
use gpu_sleep::{Backup, Error, Region};
use gpu_sys::ErrorKind;
use gpu_sys::sim::Fault;
use numa_host::{Host, Kernel, PinnedCache};

use crate::rig::{MIB, Rig, add_stitched, filled, value_of, values_in};

use graph_pool::GraphPool;

on_both_backends!(a_wake_with_no_room_says_what_is_missing_and_a_later_one_works);

fn a_wake_with_no_room_says_what_is_missing_and_a_later_one_works(rig: &Rig) {
    let (mut region, _) = rig.region("weights", &[100 * MIB]);
    region.sleep().unwrap();
    let other = rig.cache.new_instance().unwrap();
    let rival = other.alloc(60 * MIB).unwrap();
    rig.cache.set_limit(Some(130 * MIB));
    let error = region.wake().unwrap_err().to_string();
    assert_eq!(
        error,
        "out of memory on device 0: waking needs 100.0 MiB, of which 30.0 MiB is missing"
    );
    rig.cache.set_limit(None);

    let device = &rig.machine.device;
    let mut ballast =
        device.alloc((device.memory_info().unwrap().free / MIB - 70) / 2 * 2 * MIB).unwrap();
    assert!(region.wake().unwrap_err().is_out_of_memory());
    let Err(Error::OutOfMemory { missing, .. }) = region.wake() else { panic!("it had room") };
    assert!((26..=34).contains(&(missing >> 20)), "{missing}");
    assert!(region.is_asleep() && region.cache().stats().reserved_bytes == 0);
    // The wake itself trims what this leaves in the cache.
    drop(rival);
    region.wake().unwrap();
    ballast.free().unwrap();
    assert_eq!(values_in(&region), [1]);
}

#[test]
fn with_no_room_on_the_host_or_the_disk_nothing_sleeps() {
    struct Container;
    impl Kernel for Container {
        fn room_in_cgroups(&self) -> Option<u64> {
            Some(266 << 20)
        }
    }
    let rig = Rig::sim();
    let (mut region, instance) = rig.region("weights", &[20 * MIB]);
    let config = numa_host::Config::new().host(Host::new().unwrap().with_kernel(Container));
    let pinned = PinnedCache::with_config(&rig.machine.device, config).unwrap();
    let mut sleeper = Sleeper::new(region.cache().clone(), pinned);
    // SAFETY: nothing is queued meanwhile.
    let error = unsafe {
        sleeper.begin_sleep().unwrap().unwrap().back_up(&Backup::Host, vec![], |_| false)
    };
    let expected = "the backup needs 20.0 MiB of host memory, and only 10.0 MiB is available";
    assert!(error.unwrap_err().to_string().starts_with(expected));

    region.set_backup(Backup::File("/proc".into()));
    assert!(matches!(region.sleep(), Err(Error::File { .. })));
    assert_eq!((values_in(&region), value_of(&filled(&instance, 512, 2))), (vec![1], 2));
}

/// Fails the driver's calls in `step` from each in turn on, and returns how many it makes.
fn fail_each_call(
    backup: &Backup,
    fault: impl Fn(Fault) -> Fault,
    step: impl Fn(&mut Region<Vec<Buffer>>) -> gpu_sleep::Result<()>,
    is_asleep_first: bool,
) -> u64 {
    let survives_a_failure = |&passing: &u64| {
        let rig = Rig::sim();
        let simulator = rig.machine.simulator.as_ref().unwrap();
        let (mut region, instance) = rig.region("weights", &[512]);
        add_stitched(&mut region, &instance);
        region.contents_mut().unwrap().drain(1..3);
        let capture = GraphPool::new(region.cache()).unwrap().capture(&instance).unwrap();
        drop(filled(&instance, 512, 2));
        let mut graph = capture.finish().unwrap();
        region.set_backup(backup.clone());
        is_asleep_first.then(|| region.sleep().unwrap());
        simulator.inject(fault(Fault::after(passing)));
        let (outcome, has_failed) = (step(&mut region), simulator.clear_faults() > 0);
        assert!(outcome.is_ok() || has_failed);
        assert!(outcome.is_err() || region.is_asleep() != is_asleep_first);
        assert!(outcome.is_ok() || region.is_asleep() || !is_asleep_first);
        rig.machine.device.synchronize().unwrap();
        if passing % 2 == 0 {
            region.sleep().unwrap();
            assert_eq!(rig.cache.reserved_by_all_pools(), 0);
        }
        region.wake().unwrap();
        graph.launch(&instance).unwrap();
        let last_byte = |buffer: &Buffer| {
            let mut byte = [0];
            buffer.download(buffer.len() - 1, &mut byte).map(|()| byte[0]).unwrap()
        };
        let found = Vec::from_iter(region.contents().unwrap().iter().map(last_byte));
        assert_eq!(found, [1, 9], "after {passing} calls: {outcome:?}");
        region.cache().check_invariants().unwrap();
        has_failed
    };
    (0..).take_while(survives_a_failure).count() as u64
}

#[test]
fn whichever_call_fails_the_region_stays_whole() {
    let folder = tempfile::tempdir().unwrap();
    let out_of_memory = |fault: Fault| fault.with(ErrorKind::OutOfMemory);
    let trials: [(_, &dyn Fn(Fault) -> Fault); 4] = [
        (Backup::Host, &|fault| fault),
        (Backup::KeptPinned, &Fault::lasting),
        (Backup::KeptPinned, &out_of_memory),
        (Backup::File(folder.path().into()), &|fault| fault),
    ];
    for (backup, fault) in trials {
        assert!(fail_each_call(&backup, fault, Region::sleep, false) > 15);
        assert!(fail_each_call(&backup, fault, Region::wake, true) > 15);
    }
}

#[test]
fn a_wake_that_cannot_wait_for_its_copies_leaks_nothing() {
    let rig = Rig::sim();
    let (simulator, (mut region, instance)) =
        (rig.machine.simulator.as_ref().unwrap(), rig.region("engine", &[]));
    let capture = GraphPool::new(region.cache()).unwrap().capture(&instance).unwrap();
    drop(filled(&instance, 20 * MIB, 2));
    let _graph = capture.finish().unwrap();
    region.sleep().unwrap();
    for call in [gpu_sys::Call::SynchronizeStream, gpu_sys::Call::SynchronizeDevice] {
        simulator.inject(Fault::after(0).of(call).lasting());
    }
    assert!(region.wake().is_err() && region.is_asleep());
    simulator.clear_faults();
}

#[test]
fn a_wake_takes_idle_scratch() {
    let rig = Rig::sim_with(device_cache::Config::new().limit(130 * MIB));
    let (mut region, _) = rig.region("weights", &[100 * MIB]);
    region.sleep().unwrap();
    let other = rig.cache.new_instance().unwrap();
    drop(other.scratch(60 * MIB).unwrap());
    region.wake().unwrap();
}

#[test]
fn a_region_that_another_process_has_open_stays_awake() {
    use ipc_memory::{Config, MappedPages, PageImporter, PageServer};
    let rig = Rig::sim_with(device_cache::Config::new().exportable(true));
    let (device, (mut region, _)) = (&rig.machine.device, rig.region("weights", &[MIB]));
    let (server, importer) = (
        PageServer::start(device, Config::new()).unwrap(),
        PageImporter::new(device, Config::new()),
    );
    let share = |region: &Region<Vec<Buffer>>| {
        server.share(region.contents().unwrap()[0].ptr(), MIB).unwrap().0
    };
    let ptr = importer.open(&share(&region)).unwrap();
    assert!(matches!(region.sleep(), Err(Error::Shared)));
    importer.close(ptr).unwrap();
    region.sleep().and_then(|()| region.wake()).unwrap();
    // Nothing tells the owner of this drop.
    drop(MappedPages::open(device, &share(&region), Config::new()).unwrap());
    assert!(matches!(region.sleep(), Err(Error::Shared)));
    assert_eq!(values_in(&region), [1]);
}
