//! Captured copies from pinned memory.

use device_cache::Config;
use numa_host::PinnedCache;

use crate::helpers::*;
use crate::rig::*;

on_both_backends![
    each_captured_upload_keeps_its_source_until_the_graph_dies,
    the_host_refills_a_source_between_launches_and_never_during_one,
];

fn each_captured_upload_keeps_its_source_until_the_graph_dies(rig: &Rig) {
    let ((cache, pool, [a]), pinned) =
        (pooled(rig, Config::new()), PinnedCache::new(&rig.device).unwrap());
    let (mut graph, mut outputs) = captured(&pool, &a, || {
        [1_u8, 2].map(|value| {
            let (source, output) = (pinned.alloc_copy(&[value; 64]).unwrap(), a.alloc(64).unwrap());
            unsafe { source.upload(a.stream(), output.ptr()) }.unwrap();
            output
        })
    });
    for _ in 0..100 {
        drop([64; 3].map(|len| pinned.alloc_copy(&vec![0xff_u8; len]).unwrap()));
        assert_eq!(pinned.trim(), Ok(0));
        outputs.iter_mut().for_each(|output| output.fill(0).unwrap());
        graph.launch(&a).unwrap();
        assert_holds(&outputs[0], 1);
        assert_holds(&outputs[1], 2);
    }
    assert_eq!(pinned.stats().pending_bytes, 2 * numa_host::ALIGNMENT);

    drop((graph, outputs, pool));
    assert_eq!((pinned.trim(), pinned.stats().pinned_bytes), (Ok(2 * MIB), 0));
    assert_all_goes(&cache);
}

fn the_host_refills_a_source_between_launches_and_never_during_one(rig: &Rig) {
    let ((_, pool, [a]), pinned) =
        (pooled(rig, Config::new()), PinnedCache::new(&rig.device).unwrap());
    let (mut source, output) = (pinned.alloc_copy(&[1_u8; 64]).unwrap(), a.alloc(64).unwrap());
    let capture = pool.capture(&a).unwrap();
    capture.keep(&output).unwrap();
    unsafe { source.upload(a.stream(), output.ptr()) }.unwrap();
    let mut graph = capture.finish().unwrap();
    for value in 1..4 {
        a.stream().delay(std::time::Duration::from_millis(10)).unwrap();
        graph.launch(&a).unwrap();
        let mut guard = source.write().unwrap();
        guard.fill(value + 1);
        assert!(graph.launch(&a).is_err());
        assert_holds(&output, value);
    }
}
