//! Awaiting work and memory, under a runtime that knows nothing of the crate.

use std::time::Duration;

use device_cache::Config;
use futures_lite::future::{block_on, poll_once};

use crate::rig::*;

on_both_backends![a_fence_is_awaited_and_covers_no_later_work];

fn a_fence_is_awaited_and_covers_no_later_work(rig: &Rig) {
    let (_cache, [a]) = rig.cache(Config::new());
    let (gate, buffer) = (hold(&a), filled(&a, MIB, 1));
    let (mut fence, later) = (a.fence().unwrap(), hold(&a));
    assert_eq!(block_on(poll_once(&mut fence)), None);
    assert_eq!(
        (block_on(poll_once(fence.clone())), fence.wait_timeout(Duration::ZERO)),
        (None, Ok(false))
    );
    gate.open();
    block_on(fence).unwrap();
    assert!(later.is_holding());
    later.open();
    block_on(buffer.fence().unwrap()).unwrap();
}

#[cfg(feature = "async")]
mod memory {
    use super::*;

    on_both_backends![an_allocation_waits_for_a_free_and_a_dropped_one_keeps_nothing];

    fn an_allocation_waits_for_a_free_and_a_dropped_one_keeps_nothing(rig: &Rig) {
        let (cache, [a, b]) = rig.cache(limited(40 * MIB));
        let held = filled(&a, 30 * MIB, 1);
        let (mut waiting, mut dropped) =
            (Box::pin(b.alloc_async(30 * MIB)), Box::pin(a.alloc_async(20 * MIB)));
        for _ in 0..5 {
            assert!(
                block_on(poll_once(&mut waiting)).is_none()
                    && block_on(poll_once(&mut dropped)).is_none()
            );
            std::thread::sleep(Duration::from_millis(5));
        }
        drop((dropped, held));
        let mut buffer = block_on(waiting).unwrap();
        buffer.fill(2).unwrap();
        assert_holds(&buffer, 2);
        assert_eq!((cache.stats().requested_bytes, cache.metrics().out_of_memory), (30 * MIB, 0));
        assert_eq!(refusal(block_on(a.alloc_async(41 * MIB))).requested, 41 * MIB);
    }
}
