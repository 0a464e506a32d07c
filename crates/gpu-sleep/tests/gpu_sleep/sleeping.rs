//! What a sleep gives back, and what a wake restores.

use std::time::Duration;

use device_cache::{Buffer, Config, ErrorKind, Strategy};
use gpu_sleep::{Backup, Error, Region};
use gpu_sys::Call;

use crate::rig::{MIB, Rig, add_stitched, filled, value_of, values_in};

on_both_backends!(
    each_backup_restores_every_address_and_alias,
    bytes_keep_their_order_across_chunks_and_gaps,
    a_sleep_waits_for_queued_work_and_other_memory_stays_usable,
    sleeping_buffers_are_freed_and_a_trim_forgets_their_pages,
    cycles_leak_nothing,
);

fn each_backup_restores_every_address_and_alias(rig: &Rig) {
    let folder = tempfile::tempdir().unwrap();
    let (mut region, instance) = rig.region("weights", &[700, 20 * MIB, 512]);
    add_stitched(&mut region, &instance);
    let addresses =
        |it: &Region<Vec<Buffer>>| Vec::from_iter(it.contents().unwrap().iter().map(Buffer::ptr));
    let (before, stats) = (addresses(&region), region.cache().stats());
    for backup in [
        Backup::Host,
        Backup::KeptPinned,
        Backup::Host,
        Backup::File(folder.path().into()),
        Backup::None,
    ] {
        region.set_backup(backup.clone());
        (0..2).for_each(|_| region.sleep().unwrap());
        let asleep = region.cache().stats();
        assert_eq!((asleep.reserved_bytes, asleep.sleeping_bytes), (0, stats.reserved_bytes));
        assert_eq!(rig.cache.reserved_by_all_pools(), 0);
        let saved = if backup == Backup::None { 0 } else { stats.allocated_bytes as u64 };
        assert_eq!(region.backup_bytes(), saved);
        let snapshot = rig.cache.snapshot().unwrap();
        assert!(snapshot.check().is_ok() && snapshot.to_string().contains("0 B reserved and"));

        (0..2).for_each(|_| region.wake().unwrap());
        let expected = if backup == Backup::None { [0; 6] } else { [1, 2, 3, 8, 8, 9] };
        assert_eq!((values_in(&region), addresses(&region)), (expected.into(), before.clone()));
        assert_eq!(region.backup_bytes(), if backup == Backup::KeptPinned { saved } else { 0 });
        assert_eq!(region.cache().stats().reserved_bytes, stats.reserved_bytes);
    }
    assert_eq!(folder.path().read_dir().unwrap().count(), 0);
}

fn bytes_keep_their_order_across_chunks_and_gaps(rig: &Rig) {
    let folder = tempfile::tempdir().unwrap();
    let (mut region, _) = rig.region("weights", &[5 * MIB, 3 * MIB, 270 * MIB]);
    let contents = region.contents_mut().unwrap();
    contents.remove(1);
    let offsets = Vec::from_iter((0..270 * MIB - 8).step_by(MIB - 1));
    offsets.iter().for_each(|&at| contents[1].upload(at, &at.to_le_bytes()).unwrap());
    for backup in [Backup::Host, Backup::KeptPinned, Backup::File(folder.path().into())] {
        region.set_backup(backup);
        region.sleep().and_then(|()| region.wake()).unwrap();
        for &at in &offsets {
            let mut bytes = [0; 8];
            region.contents().unwrap()[1].download(at, &mut bytes).unwrap();
            assert_eq!(usize::from_le_bytes(bytes), at);
        }
        region.release_backup().unwrap();
        assert_eq!(region.backup_bytes(), 0);
    }
}

fn a_sleep_waits_for_queued_work_and_other_memory_stays_usable(rig: &Rig) {
    let (mut region, instance) = rig.region("weights", &[4 * MIB]);
    let (other, _) = rig.region("other", &[MIB]);
    instance.stream().delay(Duration::from_millis(30)).unwrap();
    region.contents_mut().unwrap()[0].fill(5).unwrap();
    drop(instance.alloc(512).unwrap());
    region.sleep().unwrap();

    assert!(matches!(region.contents_mut(), Err(Error::Asleep)));
    let late = region.cache().new_instance().unwrap();
    for (instance, len) in [(&instance, 512), (&instance, 64 * MIB), (&late, 512)] {
        let error = instance.alloc(len).unwrap_err();
        assert!(matches!(error.kind(), ErrorKind::Asleep(_)));
        assert_eq!(error.to_string(), "pool \"weights\" is asleep: wake it first");
    }
    assert_eq!(value_of(&filled(&rig.cache.new_instance().unwrap(), MIB, 6)), 6);
    assert_eq!(values_in(&other), [1]);
    region.wake().unwrap();
    assert_eq!((values_in(&region), value_of(&filled(&late, 512, 7))), (vec![5], 7));
}

fn sleeping_buffers_are_freed_and_a_trim_forgets_their_pages(rig: &Rig) {
    let (mut region, instance) = rig.region("weights", &[512, 30 * MIB]);
    add_stitched(&mut region, &instance);
    region.sleep().unwrap();
    region.set_contents(Vec::new());
    assert_eq!(region.cache().trim().unwrap(), 0);
    assert_eq!(region.cache().stats().sleeping_bytes, 0);
    region.wake().unwrap();
    assert_eq!((rig.cache.reserved_by_all_pools(), values_in(&region)), (0, vec![]));

    let (mut dropped, _) = rig.region("dropped", &[30 * MIB]);
    dropped.set_backup(Backup::KeptPinned);
    dropped.sleep().unwrap();
}

fn cycles_leak_nothing(rig: &Rig) {
    let (mut region, instance) = rig.region("weights", &[512]);
    add_stitched(&mut region, &instance);
    let mut cycle = || {
        region.sleep().unwrap();
        let free = rig.machine.device.memory_info().unwrap().free;
        region.wake().unwrap();
        // How many events the staged copies keep depends on how their threads took turns.
        let resources = rig.machine.device.resources();
        assert!(resources.events < 20);
        (free, resources.total() - resources.events)
    };
    let [_, early] = [cycle(), cycle()];
    assert_eq!((0..20).map(|_| cycle()).last(), Some(early));
    assert_eq!(values_in(&region), [1, 8, 8, 9]);
}

#[test]
fn a_kept_backup_is_not_pinned_again_and_long_blocks_get_long_pages() {
    let rig = Rig::sim();
    let registrations = || rig.machine.simulator.as_ref().unwrap().calls(Call::Register);
    let (mut region, _) = rig.region("weights", &[8 * MIB]);
    region.set_backup(Backup::KeptPinned);
    (0..3).for_each(|_| region.sleep().and_then(|()| region.wake()).unwrap());
    assert_eq!(registrations(), 1);
    assert_eq!(rig.region("kv", &[1024 * MIB]).0.cache().stats().driver_allocations, 8);
}

#[test]
fn a_whole_cache_sleeps_and_its_freed_buffers_get_no_poison() {
    let rig = Rig::sim_with(Config::new().poison(true));
    let instance = rig.cache.new_instance().unwrap();
    drop(instance.scratch(MIB).unwrap());
    let mut whole = Region::of_whole(&rig.cache, Some(filled(&instance, MIB, 1))).unwrap();
    whole.sleep().unwrap();
    let error = Region::of_whole(&rig.cache, ()).unwrap().sleep().unwrap_err();
    assert_eq!(error.to_string(), "the main pool is asleep: wake it first");
    whole.set_contents(None);
    whole.wake().unwrap();
}

#[test]
fn segments_cannot_sleep() {
    let rig = Rig::sim_with(Config::new().strategy(Strategy::Segments));
    let (mut region, _) = rig.region("weights", &[MIB]);
    assert_eq!(region.sleep().unwrap_err().to_string(), "only the strategy `paged` can sleep");
    assert_eq!(values_in(&region), [1]);
}

#[test]
fn threads_that_allocate_meanwhile_are_served_or_refused() {
    let rig = Rig::sim();
    let (mut region, _) = rig.region("weights", &[MIB]);
    let cache = region.cache().clone();
    std::thread::scope(|scope| {
        let sleeper = scope.spawn(|| {
            let mut sleeps = 0;
            while sleeps < 100 {
                match region.sleep() {
                    Err(Error::StrayBuffers { .. }) => {}
                    outcome => sleeps += outcome.and_then(|()| region.wake()).map(|()| 1).unwrap(),
                }
            }
        });
        let instance = cache.new_instance().unwrap();
        while !sleeper.is_finished() {
            match instance.alloc(3 * MIB) {
                Ok(mut buffer) => buffer.fill(4).unwrap(),
                Err(error) => assert!(matches!(error.kind(), ErrorKind::Asleep(_)), "{error}"),
            }
            cache.trim().unwrap();
        }
    });
    assert_eq!(values_in(&region), [1]);
}

#[cfg(feature = "cuda")]
#[test]
#[ignore = "needs a GPU"]
fn typed_buffers_sleep() {
    let rig = Rig::cuda();
    let mut region = Region::new(&rig.cache, "weights", None).unwrap();
    let stream = cudarc::driver::CudaContext::new(0).unwrap().new_stream().unwrap();
    region.set_contents(Some(
        // SAFETY: cudarc makes no call on it.
        unsafe { region.cache().adopt(&stream) }.unwrap().upload(&[1.5_f32, 2.5]).unwrap(),
    ));
    region.sleep().and_then(|()| region.wake()).unwrap();
    assert_eq!(region.contents().unwrap().as_ref().unwrap().download().unwrap(), [1.5, 2.5]);
}

#[test]
fn a_growable_buffer_sleeps_and_grows_on() {
    let rig = Rig::sim();
    let (mut region, instance) = rig.region("kv", &[]);
    let mut buffer = instance.alloc_growable(1 << 30).unwrap();
    buffer
        .resize(50 * MIB)
        .and_then(|()| buffer.fill(1))
        .and_then(|()| buffer.resize(3 * MIB))
        .unwrap();
    region.set_contents(vec![buffer, instance.alloc_growable(MIB).unwrap()]);
    region.sleep().unwrap();
    assert_eq!((rig.cache.reserved_by_all_pools(), region.backup_bytes()), (0, 3 * MIB as u64));
    region.wake().unwrap();
    let (buffer, mut last) = (&mut region.contents_mut().unwrap()[0], [0]);
    buffer.resize(80 * MIB).and_then(|()| buffer.download(3 * MIB - 1, &mut last)).unwrap();
    assert_eq!(last, [1]);
    buffer.fill(2).unwrap();
}
