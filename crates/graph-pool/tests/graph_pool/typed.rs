//! Typed and growable buffers in graphs.

use device_cache::{CaptureError, Config, Error, ErrorKind};
use graph_pool::GraphPool;

use crate::rig::*;

on_both_backends![
    a_graph_stays_valid_as_a_buffer_grows_and_keeps_what_it_captured,
    a_typed_buffer_is_kept_by_name,
    no_safe_graph_is_made_of_a_stream_that_other_code_can_name,
    a_launch_or_a_wait_beside_other_threads_captures_is_done_or_refused,
];

fn a_graph_stays_valid_as_a_buffer_grows_and_keeps_what_it_captured(rig: &Rig) {
    let (cache, [a]) = rig.cache(Config::new());
    let mut buffer = a.alloc_growable(GIB).unwrap();
    buffer.resize(30 * MIB).unwrap();
    let capture = GraphPool::new(&cache).unwrap().capture(&a).unwrap();
    buffer.fill(7).unwrap();
    assert_eq!(buffer.resize(MIB), Err(CaptureError::Capturing.into()));
    let mut graph = capture.finish().unwrap();

    buffer
        .resize(90 * MIB)
        .and_then(|()| buffer.fill(1))
        .and_then(|()| buffer.resize(30 * MIB))
        .unwrap();
    assert_eq!(buffer.resize(MIB), Err(ErrorKind::KeptByGraph(30 * MIB).into()));
    assert_eq!(cache.trim(), Ok(60 * MIB));
    graph.launch_fenced(&a).unwrap().wait().unwrap();
    assert_holds(&buffer, 7);
    drop(graph);
    a.stream().synchronize().unwrap();
    buffer.resize(MIB).unwrap();
}

fn a_typed_buffer_is_kept_by_name(rig: &Rig) {
    let (cache, [a, b]) = rig.cache(Config::new());
    let (mut source, output) =
        (filled(&a, 100, 7).into_typed::<u32>().unwrap(), filled(&a, 100, 1));
    let ptr = source.read_on(&a).unwrap().ptr();
    let capture = GraphPool::new(&cache).unwrap().capture(&a).unwrap();
    capture.keep_typed(&source).and(capture.keep(&output)).unwrap();
    unsafe { a.stream().copy(output.ptr(), ptr, 100) }.unwrap();
    let (mut graph, gate) = (capture.finish().unwrap(), hold(&b));
    source.as_view_mut().zero(&b).unwrap();
    drop(source);
    let _next_owner = filled(&a, 100, 9);
    graph.launch(&a).unwrap();
    gate.open();
    assert_holds(&output, 0);
}

fn no_safe_graph_is_made_of_a_stream_that_other_code_can_name(rig: &Rig) {
    let (cache, [a]) = rig.cache(Config::new());
    let (pool, of_thread) = (
        GraphPool::new(&cache).unwrap(),
        cache.instance(&rig.device.per_thread_stream().unwrap()).unwrap(),
    );
    let is_refused =
        |outcome: Result<(), Error>| outcome.unwrap_err().to_string().contains("adopt or borrow");
    assert!(is_refused(pool.capture(&of_thread).map(drop)));
    let capture = pool.capture(&a).unwrap();
    assert!(is_refused(of_thread.wait_for(&a)));
    capture.finish().unwrap();

    let borrowed =
        unsafe { rig.device.borrow_stream(gpu_sys::RawStream::PER_THREAD_DEFAULT) }.unwrap();
    pool.capture(&cache.instance(&borrowed).unwrap()).unwrap().finish().unwrap();
}

/// On a GPU each of these races could crash the driver.
fn a_launch_or_a_wait_beside_other_threads_captures_is_done_or_refused(rig: &Rig) {
    let (cache, [a, b]) = rig.cache(Config::new());
    let (pool, mut buffer) = (GraphPool::new(&cache).unwrap(), filled(&b, 100, 0));
    let capture = GraphPool::new(&cache).unwrap().capture(&b).unwrap();
    buffer.fill(7).unwrap();
    let mut graph = capture.finish().unwrap();
    std::thread::scope(|scope| {
        let capturing = scope.spawn(|| {
            for _ in 0..1000 {
                // The other thread's calls may break any of them.
                let Ok(capture) = pool.capture(&a) else { continue };
                let _ =
                    b.wait_for(&a).and_then(|()| a.wait_for(&b)).and_then(|()| capture.finish());
            }
        });
        while !capturing.is_finished() {
            let _ = (graph.launch(&b), b.stream().is_idle(), b.stream().synchronize());
        }
    });
    buffer.fill(0).and_then(|()| graph.launch(&b)).unwrap();
    assert_holds(&buffer, 7);
}
