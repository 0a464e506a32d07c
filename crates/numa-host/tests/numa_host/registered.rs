//! Memory that the caller owns.

use std::ptr::NonNull;
use std::sync::Arc;

use gpu_sys::Call;
use gpu_sys::sim::Fault;
use numa_host::{Config, ErrorKind, Host, NumaMemory, Placement, Strictness};

use crate::MIB;
use crate::rig::{Rig, download, hold, kind, opening};

on_both_backends![
    a_vector_is_pinned_in_place_and_given_back,
    an_owner_lives_until_its_memory_is_unregistered,
];

fn a_vector_is_pinned_in_place_and_given_back(rig: &Rig) {
    let (cache, [stream], src) = (rig.cache(Config::new()), rig.streams(), rig.on_device(MIB, 7));
    for len in [1, MIB - 1] {
        let vec = vec![1_u8; len];
        let (address, gate) = (vec.as_ptr(), hold(&stream));
        let mut buffer = cache.register(vec).unwrap();
        download(&mut buffer, &stream, src);
        let refused = buffer.unregister::<String>().unwrap_err();
        assert_eq!(refused.error().kind(), &ErrorKind::NotRegistered);
        let vec: Vec<u8> = opening(gate, || refused.into_inner().unregister().unwrap());
        assert_eq!((vec.as_ptr(), &vec, cache.stats().pinned_bytes), (address, &vec![7; len], 0));
    }
    assert_eq!(
        cache.register(Vec::<u8>::new()).unwrap().unregister::<Vec<u8>>().unwrap(),
        [0_u8; 0]
    );
    assert_eq!(
        kind(cache.alloc::<u8>(1).unwrap().unregister::<Vec<u8>>()),
        ErrorKind::NotRegistered
    );
}

fn an_owner_lives_until_its_memory_is_unregistered(rig: &Rig) {
    let cache = rig.cache(Config::new());
    let mut memory =
        Host::new().unwrap().alloc(MIB, Placement::None, Strictness::Preferred).unwrap();
    let (bytes, owner) = (NonNull::from(&mut *memory), Arc::<NumaMemory>::new(memory));
    let register = || unsafe { cache.register_raw(bytes, owner.clone()) };
    let first = register().unwrap();
    let error = numa_host::Error::from(register().unwrap_err());
    assert_eq!(error.driver_kind(), Some(gpu_sys::ErrorKind::AlreadyRegistered));

    drop(first);
    assert_eq!(Arc::strong_count(&owner), 2);
    drop(register().expect("the dropped registration makes way"));
    assert_eq!((cache.trim(), Arc::strong_count(&owner)), (Ok(MIB), 1));
}

#[test]
fn a_failed_call_gives_back_what_it_was_given() {
    let rig = Rig::sim();
    let cache = rig.cache(Config::new());
    rig.simulator().inject(Fault::after(0).of(Call::Register));
    let refused = cache.register(vec![1_u32, 2]).unwrap_err();
    assert!(matches!(refused.error().kind(), ErrorKind::PinningFailed { requested: 8, .. }));
    let buffer = cache.register(refused.into_inner()).unwrap();

    rig.simulator().inject(Fault::after(0).of(Call::Unregister));
    let buffer = buffer.unregister::<Vec<u32>>().unwrap_err().into_inner();
    assert_eq!((buffer.read().unwrap().to_vec(), cache.stats().live_bytes), (vec![1, 2], 8));
    assert_eq!(buffer.unregister::<Vec<u32>>().unwrap(), [1, 2]);
}

#[test]
fn an_owner_that_panics_harms_no_trim() {
    struct Grumpy(Vec<u8>);

    impl Drop for Grumpy {
        fn drop(&mut self) {
            panic!("as planned");
        }
    }

    let (rig, mut owner) = (Rig::sim(), Grumpy(vec![0; 8]));
    let cache = rig.cache(Config::new());
    drop(unsafe { cache.register_raw(NonNull::from(&mut owner.0[..]), owner) }.unwrap());
    assert_eq!((cache.trim(), cache.stats().pinned_bytes), (Ok(8), 0));
}

#[test]
fn an_empty_vector_keeps_its_alignment() {
    #[derive(Clone, Copy)]
    #[repr(C, align(4096))]
    struct Page([u8; 4096]);
    unsafe impl numa_host::bytemuck::Zeroable for Page {}
    unsafe impl numa_host::Pod for Page {}

    let rig = Rig::sim();
    let buffer = rig.cache(Config::new()).register(Vec::<Page>::new()).unwrap();
    assert!(buffer.as_ptr().is_aligned() && buffer.read().unwrap().to_vec().is_empty());
}

#[test]
fn an_overlap_unpins_no_cached_block() {
    let (rig, mut vec) = (Rig::sim(), vec![0_u8; 8]);
    let (cache, bytes) = (rig.cache(Config::new()), NonNull::from(&mut vec[..]));
    drop(cache.alloc::<u8>(MIB));
    let _first = unsafe { cache.register_raw(bytes, vec) }.unwrap();
    unsafe { cache.register_raw(bytes, ()) }.unwrap_err();
    assert_eq!(cache.stats().cached_bytes, MIB);
}
