//! A forked child cannot use its parent's graphs, and harms nothing by dropping them.

use device_cache::Config;
use graph_pool::{ErrorKind, GraphPool};

use crate::helpers::*;
use crate::rig::*;

on_both_backends![a_forked_child_gets_errors_and_drops_nothing];

fn a_forked_child_gets_errors_and_drops_nothing(rig: &Rig) {
    let (cache, pool, [a, b]) = pooled(rig, Config::new());
    let (mut graph, output) = captured(&pool, &a, || filled(&a, MIB, 1));
    let layout = pool.save_layout().unwrap();
    let capture = GraphPool::new(&cache).unwrap().capture(&b).unwrap();
    let child = unsafe { libc::fork() };
    if child == 0 {
        let errors = [
            graph.launch(&a).err(),
            pool.capture(&a).err(),
            pool.restore_raw_layout(&layout).err(),
            b.alloc(1).err(),
            capture.keep(&output).err(),
            capture.retain(1).err(),
            capture.finish().err(),
        ];
        let are_typed =
            errors.iter().all(|it| it.as_ref().map(|it| it.kind()) == Some(&ErrorKind::Forked));
        drop((graph, output, layout, pool, cache, a, b));
        unsafe { libc::_exit((!are_typed).into()) };
    }
    let mut status = -1;
    unsafe { libc::waitpid(child, &mut status, 0) };
    assert_eq!(status, 0);
    capture.finish().unwrap();
    graph.launch(&a).unwrap();
    assert_holds(&output, 1);
}
