//! What an instance owns, and when it lets go.

use std::sync::Barrier;

use device_cache::Config;

use crate::rig::*;

on_both_backends![
    the_last_clone_frees_the_scratch_and_destroys_only_an_owned_stream,
    the_default_instance_is_never_finalised,
];

fn the_last_clone_frees_the_scratch_and_destroys_only_an_owned_stream(rig: &Rig) {
    let ((cache, []), theirs) = (rig.cache(Config::new()), rig.device.new_stream().unwrap());
    let streams = rig.device.resources().streams;
    for round in 0..50 {
        let instance = match round % 2 {
            0 => cache.new_instance().unwrap(),
            _ => cache
                .instance(&unsafe { rig.device.borrow_stream(theirs.as_raw()) }.unwrap())
                .unwrap(),
        };
        instance.scratch(32 * MIB).unwrap().fill(1).unwrap();
        let (clones, start) = ([(); 4].map(|()| instance.clone()), &Barrier::new(4));
        drop(instance);
        assert_eq!(cache.stats().live_buffers, 1);
        std::thread::scope(|scope| {
            clones
                .into_iter()
                .for_each(|clone| drop(scope.spawn(move || (start.wait(), drop(clone)))));
        });
        assert_eq!((cache.stats().live_buffers, rig.device.resources().streams), (0, streams));
        rig.device.synchronize().unwrap();
    }
    assert_eq!(cache.stats().peak_reserved_bytes, 32 * MIB);
    assert!(theirs.is_idle().unwrap());
}

fn the_default_instance_is_never_finalised(rig: &Rig) {
    let (cache, []) = rig.cache(Config::new());
    let ptr =
        cache.instance(&rig.device.default_stream().unwrap()).unwrap().scratch(MIB).unwrap().ptr();
    cache.trim().unwrap();
    assert_eq!(cache.stats().live_buffers, 1);
    let again = cache.default_instance().unwrap();
    assert_eq!(again.scratch(1).unwrap().ptr(), ptr);
}

#[test]
fn scratch_keeps_its_address_grows_and_is_never_lent_twice() {
    let rig = Rig::sim();
    let (cache, [a, b]) = rig.cache(Config::new());
    let first = a.scratch(1000).unwrap().ptr();
    let (outer, inner) = (a.scratch(10).unwrap(), a.scratch(10).unwrap());
    assert!(outer.ptr() == first && inner.ptr() != first);
    drop((outer, inner));
    assert_eq!([5000, 1].map(|len| a.scratch(len).unwrap().len()), [5000; 2]);
    assert_eq!(cache.stats().live_buffers, 1);

    *a.scratch(1).unwrap() = b.alloc(9000).unwrap();
    assert_eq!(a.scratch(1).unwrap().stream().id(), a.stream().id());
}

#[test]
fn an_instance_keeps_its_stream_though_another_has_only_borrowed_it() {
    let rig = Rig::sim();
    let ((cache, []), stream) = (rig.cache(Config::new()), rig.device.new_stream().unwrap());
    let borrowed = unsafe { rig.device.borrow_stream(stream.as_raw()) }.unwrap();
    let [first, second] = [&borrowed, &stream].map(|it| cache.instance(it).unwrap());
    drop((first, borrowed, stream));
    assert_holds(&filled(&second, KIB, 1), 1);
}
