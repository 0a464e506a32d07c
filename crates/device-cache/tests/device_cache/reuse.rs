//! Reuse on one stream.

use device_cache::Config;

use crate::rig::*;

on_both_backends![reuse_on_the_same_stream_is_immediate];

fn reuse_on_the_same_stream_is_immediate(rig: &Rig) {
    let (cache, [a]) = rig.cache(Config::new());
    let gate = hold(&a);
    for len in [1000, 50 * MIB] {
        let ptr = filled(&a, len, 1).ptr();
        assert_eq!(filled(&a, len, 2).ptr(), ptr);
        assert_eq!(cache.instance(a.stream()).unwrap().alloc(len).unwrap().ptr(), ptr);
    }
    assert!(gate.is_holding());
}

#[test]
fn a_stream_finds_its_busy_memory_again_after_its_last_instance_has_gone() {
    let rig = Rig::sim();
    let ((cache, []), stream) = (rig.cache(Config::new()), rig.device.new_stream().unwrap());
    let ptrs = [(); 3].map(|()| filled(&cache.instance(&stream).unwrap(), 64 * MIB, 1).ptr());
    assert_eq!((ptrs, cache.stats().reserved_bytes), ([ptrs[0]; 3], 64 * MIB));
}

#[test]
fn phases_of_small_and_of_large_blocks_share_their_memory() {
    let rig = Rig::sim();
    let (cache, [a]) = rig.cache(Config::new());
    let cycle = || {
        for len in [700 * KIB, 100 * MIB] {
            drop((0..2 * GIB / len).map(|_| a.alloc(len).unwrap()).collect::<Vec<_>>());
        }
        cache.check_invariants().unwrap();
        cache.stats()
    };
    let settled = [(); 8].map(|()| cycle())[7];
    assert!(settled.peak_reserved_bytes < 2 * GIB + 256 * MIB, "{settled:?}");
}

#[test]
fn trimming_and_growing_again_does_not_use_up_addresses() {
    let rig = Rig::sim();
    let (cache, [a]) = rig.cache(Config::new());
    let mut survivor = None;
    for _ in 0..100 {
        let huge = a.alloc(40 * GIB).unwrap();
        survivor.replace(a.alloc(300 * MIB).unwrap());
        drop(huge);
        cache.trim().unwrap();
    }
    assert!(rig.simulator().ledger().address_ranges <= 3);
}
