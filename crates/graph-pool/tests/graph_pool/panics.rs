//! Callbacks of the user's that panic. The rig checks that nothing races or leaks.

use std::sync::Arc;

use device_cache::{Config, Reservation, Watcher};
use gpu_sys::{Attachment, Deferred, Stream};

use crate::helpers::*;
use crate::rig::*;

/// With whether it panics before a launch, rather than after.
struct Panicky(bool);

impl Deferred for Panicky {
    fn try_release(&mut self, _: bool) -> bool {
        panic!("as planned")
    }
}

impl Attachment for Panicky {
    fn before_launch(&self, _: &Stream) -> gpu_sys::Result<()> {
        assert!(!self.0, "as planned");
        Ok(())
    }

    fn after_launch(&self, _: &Stream, _: bool) {
        panic!("as planned")
    }
}

impl Watcher for Panicky {
    fn reserved(&self, _: &Reservation) {
        panic!("as planned")
    }

    fn released(&self, _: &Reservation) {
        panic!("as planned")
    }
}

#[test]
fn a_deferred_item_takes_no_other_with_it() {
    let rig = Rig::sim();
    let (_, pool, [a]) = pooled(&rig, Config::new());
    let (mut graph, ()) = captured(&pool, &a, || drop(filled(&a, 4 * MIB, 1)));
    graph.launch(&a).unwrap();
    rig.device.defer_untried(Panicky(false));
    drop((pool, graph));
    assert!(!rig.device.poll_deferred());
}

#[test]
fn an_attachment_leaves_the_launch_refused_or_ordered() {
    for is_before in [false, true] {
        let rig = Rig::sim();
        let (_, pool, [a, b]) = pooled(&rig, Config::new());
        let mut buffer = a.alloc(KIB).unwrap();
        let (mut graph, ()) = captured(&pool, &a, || {
            buffer.fill(1).unwrap();
            a.stream().capture().unwrap().unwrap().attach(Arc::new(Panicky(is_before))).unwrap();
        });
        assert_eq!(graph.launch(&b).is_err(), is_before);
        buffer.fill(2).unwrap();
        assert_holds(&buffer, 2);
    }
}

#[test]
fn a_watcher_leaves_the_books_right() {
    let rig = Rig::sim();
    let (cache, [a]) = rig.cache(Config::new().watcher(Arc::new(Panicky(false))));
    drop(filled(&a, 16 * MIB, 1));
    assert_eq!((cache.trim(), cache.check_invariants()), (Ok(16 * MIB), Ok(())));
}
