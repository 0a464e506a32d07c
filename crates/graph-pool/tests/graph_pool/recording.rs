//! Private pools in traces and snapshots.

use device_cache::snapshot::{PoolKind, Snapshot};
use device_cache::{Config, tag};
use graph_pool::persistent;

use crate::helpers::*;
use crate::rig::*;
use crate::trace::Trace;

on_both_backends![a_recording_a_snapshot_and_a_refusal_break_no_capture];

#[test]
fn a_capture_and_a_restored_layout_have_their_rows() {
    let (rig, folder) = (Rig::sim(), tempfile::tempdir().unwrap());
    let path = folder.path().join("trace.csv");
    let (cache, pool, [a, b]) = pooled(&rig, Config::new().record(&path));
    let (graph, (output, kept)) = captured(&pool, &a, || {
        b.wait_for(&a).unwrap();
        drop(b.alloc(3 * MIB));
        a.wait_for(&b).unwrap();
        (a.alloc(100).unwrap(), persistent(|| a.alloc(200)).unwrap())
    });
    let layout = pool.save_layout().unwrap();
    drop((output, kept));
    drop((pool.restore_layout(&layout).unwrap(), layout, graph, pool));
    assert_all_goes(&cache);
    drop((cache, a, b));
    insta::assert_snapshot!(Trace::read(path).text);
}

fn a_recording_a_snapshot_and_a_refusal_break_no_capture(rig: &Rig) {
    for config in backings() {
        let folder = tempfile::tempdir().unwrap();
        let config = config.limit(256 * MIB).track(true).record(folder.path().join("trace.csv"));
        let (cache, pool, [a]) = pooled(rig, config.oom_snapshot(folder.path().join("oom.json")));
        let (mut graph, (output, snapshot, report)) = captured(&pool, &a, || {
            let _tag = tag("logits");
            (filled(&a, 3 * MIB + 1, 7), cache.snapshot().unwrap(), refusal(a.alloc(GIB)))
        });
        graph.launch(&a).unwrap();
        assert_holds(&output, 7);

        let kind = PoolKind::private(pool.stats().id.get(), None);
        let [block] = &snapshot.pools[1].blocks[..] else { panic!("{snapshot}") };
        assert_eq!((&snapshot.pools[1].kind, block.ptr), (&kind, output.ptr()));
        assert_eq!(block.requested_bytes, Some(output.len() as u64));
        assert_eq!(block.site.as_ref().unwrap().tag.as_deref(), Some("logits"));
        let written = Snapshot::open(report.snapshot.unwrap()).unwrap();
        assert_eq!((written.refusal.unwrap().pool, &written.pools[1]), (kind, &snapshot.pools[1]));
        // A refusal flushes the trace by itself.
        let trace = Trace::read(cache.recording_path().unwrap());
        assert!(trace.text.contains("\nrefuse,,1073741824,0,1,logits,"), "{trace:?}");
    }
}
