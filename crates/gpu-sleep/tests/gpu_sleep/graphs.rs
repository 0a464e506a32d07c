//! Graphs go on working after a wake, and cannot be launched before it.

use device_cache::ErrorKind;
use gpu_sleep::Error;
use gpu_sys::CaptureMode;
use graph_pool::GraphPool;

use crate::rig::{MIB, Rig, add_stitched, filled, value_of, values_in};

const PAUSE: std::time::Duration = std::time::Duration::from_millis(5);

on_both_backends!(
    a_graph_pool_sleeps_with_its_region,
    a_graph_of_another_pool_is_barred_while_its_input_sleeps,
    nothing_sleeps_during_a_capture_or_under_a_graph_of_other_code,
);

fn is_asleep<T>(outcome: device_cache::Result<T>) -> bool {
    outcome.is_err_and(|error| matches!(error.kind(), ErrorKind::Asleep(_)))
}

fn a_graph_pool_sleeps_with_its_region(rig: &Rig) {
    let (mut region, instance) = rig.region("engine", &[]);
    add_stitched(&mut region, &instance);
    let pool = GraphPool::new(region.cache()).unwrap();
    let capture = pool.capture(&instance).unwrap();
    let [mut scratch, mut output] = [(); 2].map(|()| instance.alloc(20 * MIB).unwrap());
    scratch.copy_from(&region.contents().unwrap()[2]).unwrap();
    output.copy_from(&scratch).unwrap();
    drop(scratch);
    let mut graph = capture.finish().unwrap();
    let layout = pool.save_layout().unwrap();
    (0..2).for_each(|_| graph.launch(&instance).unwrap());

    assert!(matches!(region.sleep(), Err(Error::StrayBuffers { bytes, .. }) if bytes == 20 * MIB));
    graph.launch(&instance).unwrap();
    output.fill(3).unwrap();
    region.contents_mut().unwrap().push(output);
    region.sleep().unwrap();
    assert_eq!((rig.cache.reserved_by_all_pools(), pool.stats().sleeping_bytes), (0, 40 * MIB));
    assert!(is_asleep(graph.launch(&instance)) && is_asleep(pool.restore_layout(&layout)));
    for pool in [&pool, &GraphPool::new(region.cache()).unwrap()] {
        let _capture = pool.capture(&instance).unwrap();
        assert!(is_asleep(instance.alloc(512)));
    }

    region.wake().unwrap();
    assert_eq!(values_in(&region), [8, 8, 9, 3]);
    graph.launch(&instance).unwrap();
    assert_eq!(values_in(&region), [8, 8, 9, 9]);
}

fn a_graph_of_another_pool_is_barred_while_its_input_sleeps(rig: &Rig) {
    let (mut region, _) = rig.region("weights", &[MIB]);
    let (pool, outside) = (GraphPool::new(&rig.cache).unwrap(), rig.cache.new_instance().unwrap());
    let mut output = filled(&outside, MIB, 0);
    let capture = pool.capture(&outside).unwrap();
    output.copy_from(&region.contents().unwrap()[0]).unwrap();
    let mut graph = capture.finish().unwrap();
    // From here on only the graph keeps its input.
    region.set_contents(Vec::new());

    region.sleep().unwrap();
    assert!(is_asleep(graph.launch(&outside)));
    region.wake().unwrap();
    graph.launch(&outside).unwrap();
    assert_eq!(value_of(&output), 1);

    region.sleep().unwrap();
    drop(region);
    assert!(is_asleep(graph.launch(&outside)));
    drop(graph);
    rig.machine.device.synchronize().unwrap();
    let capture = pool.capture(&outside).unwrap();
    output.fill(2).unwrap();
    capture.finish().unwrap().launch(&outside).unwrap();
    assert_eq!(value_of(&output), 2);
}

fn nothing_sleeps_during_a_capture_or_under_a_graph_of_other_code(rig: &Rig) {
    let (mut region, instance) = rig.region("weights", &[MIB]);
    let pools = [region.cache(), &rig.cache].map(|it| GraphPool::new(it).unwrap());
    for (pool, uses_buffer) in [(Some(&pools[0]), false), (Some(&pools[1]), true), (None, true)] {
        let announcement = pool.map(|pool| pool.announce(&instance).unwrap());
        let capture = instance.stream().begin_capture(CaptureMode::ThreadLocal).unwrap();
        match uses_buffer {
            true => region.contents_mut().unwrap()[0].fill(2).unwrap(),
            false => drop(filled(&instance, MIB, 2)),
        }
        assert!(matches!(region.sleep(), Err(Error::Capturing)));
        let graph = capture.end().unwrap();
        drop(announcement);
        assert!(matches!(region.sleep(), Err(Error::UnseenGraph)));
        // SAFETY: that graph is never launched.
        unsafe { region.sleep_unchecked() }.and_then(|()| region.wake()).unwrap();
        drop(graph);
        // The driver reports a graph's end from a thread of its own.
        let has_slept = |_| region.sleep().inspect_err(|_| std::thread::sleep(PAUSE)).is_ok();
        assert!((0..200).any(has_slept));
        region.wake().unwrap();
    }
    assert_eq!(values_in(&region), [1]);
}

#[test]
fn a_wake_never_lifts_the_bars_of_the_next_sleep_of_its_pool() {
    let rig = Rig::sim();
    let (mut first, instance) = rig.region("engine", &[]);
    let capture = GraphPool::new(first.cache()).unwrap().capture(&instance).unwrap();
    drop(filled(&instance, MIB, 1));
    let mut graph = capture.finish().unwrap();
    let mut second = gpu_sleep::Region::of_whole(first.cache(), ()).unwrap();
    for _ in 0..50 {
        first.sleep().unwrap();
        std::thread::scope(|scope| {
            scope.spawn(|| first.wake().unwrap());
            while second.sleep().is_err() {}
        });
        assert!(is_asleep(graph.launch(&instance)));
        second.wake().unwrap();
    }
}
