//! Snapshots of a live cache. The random programs of `model.rs` check them too.

use device_cache::snapshot::{PoolKind, Snapshot, State};
use device_cache::{Config, Strategy, tag};

use crate::rig::*;

on_both_backends![
    a_stitched_block_shows_its_pointer_and_its_pieces,
    a_block_is_pending_while_another_stream_may_use_it,
    each_strategy_shows_its_blocks,
];

fn a_stitched_block_shows_its_pointer_and_its_pieces(rig: &Rig) {
    let (cache, [a, b]) = rig.cache(Config::new());
    let _survivors = every_second(&a, 4, 256 * MIB);
    let joined = a.alloc(500 * MIB + 1).unwrap();
    let snapshot = cache.snapshot().unwrap();
    snapshot.check().unwrap();
    let pool = &snapshot.pools[0];
    let block = pool.blocks.iter().find(|block| block.ptr == joined.ptr()).unwrap();
    assert!(block.is_stitched() && block.pieces.len() >= 2);
    assert_eq!((block.requested_bytes, block.size()), (Some((500 << 20) + 1), (500 << 20) + 256));
    let handle = snapshot.streams[block.stream].handle;
    assert_eq!(handle, Some(a.stream().as_raw().as_ptr() as u64));

    let [run] = &pool.runs()[..] else { panic!("large pages lie side by side") };
    let own = run.parts.iter().filter(|part| part.state == State::Live(block));
    assert!(own.map(|part| &part.range).eq(&block.pieces));
    joined.free_on(&b).unwrap();
    let snapshot = cache.snapshot().unwrap();
    assert!(snapshot.pools[0].blocks.iter().all(|block| block.requested_bytes.is_none()));
}

fn a_block_is_pending_while_another_stream_may_use_it(rig: &Rig) {
    let (cache, [a, b]) = rig.cache(Config::new());
    let mut buffer = filled(&a, 4 * MIB, 1);
    let (gate, ptr) = (hold(&b), buffer.ptr());
    write_on(&b, &mut buffer, 2);
    drop(buffer);
    let waits = rig.calls(HOST_WAITS);
    let snapshot = cache.snapshot().unwrap();
    assert!(gate.is_holding() && rig.calls(HOST_WAITS) == waits);
    let [pending] = &snapshot.pools[0].pending[..] else { panic!("{snapshot}") };
    assert_eq!((pending.stream, &pending.awaited[..]), (0, &[1][..]));
    assert_eq!(pending.pieces, std::slice::from_ref(&(ptr..ptr + (4 << 20))));
}

fn each_strategy_shows_its_blocks(rig: &Rig) {
    for strategy in STRATEGIES {
        let (cache, [a]) = rig.cache(Config::new().strategy(strategy).track(true));
        let (_tag, line) = (tag("weights"), line!() + 1);
        let mut buffers = [100, 3 * MIB, 200].map(|len| a.alloc(len).unwrap()).map(Some);
        buffers[2] = None;
        let snapshot = cache.snapshot().unwrap();
        snapshot.check().unwrap();
        let pool = &snapshot.pools[0];
        assert_eq!((pool.blocks.len(), &pool.strategy), (2, &strategy.to_string()));
        for buffer in buffers.iter().flatten() {
            let block = pool.blocks.iter().find(|block| block.ptr == buffer.ptr()).unwrap();
            let site = block.site.as_ref().unwrap();
            assert_eq!(block.requested_bytes, Some(buffer.len() as u64));
            assert_eq!(
                (site.tag.as_deref(), &*site.file, site.line),
                (Some("weights"), file!(), line)
            );
        }
    }
}

#[test]
fn a_refusal_leaves_a_snapshot_and_says_where() {
    let (rig, folder) = (Rig::sim(), tempfile::tempdir().unwrap());
    let path = folder.path().join("oom.json");
    let (cache, [a]) = rig.cache(limited(256 * MIB).headroom(GIB).oom_snapshot(&path));
    let kv = cache.create_pool("kv", Config::new().strategy(Strategy::Segments)).unwrap();
    let kv = kv.instance(a.stream()).unwrap();
    let _live = [a.alloc(100 * MIB), a.alloc(1000), kv.alloc(60 * MIB)].map(Result::unwrap);
    assert_eq!(refusal(a.try_alloc(200 * MIB)).snapshot, None);
    assert!(!path.exists());

    refusal(a.alloc(150 * MIB));
    let report = refusal(kv.alloc(120 * MIB));
    assert_eq!(report.snapshot.as_ref(), Some(&path));
    assert_eq!(folder.path().read_dir().unwrap().count(), 1, "the second replaces the first");
    let snapshot = Snapshot::open(&path).unwrap();
    assert_eq!(snapshot.refusal.as_ref().unwrap().pool, PoolKind::Named("kv".into()));
    assert_eq!(snapshot.pools, cache.snapshot().unwrap().pools);
    let message = report.to_string().replace(folder.path().to_str().unwrap(), "FOLDER");
    insta::assert_snapshot!(format!("{message}\n\n{snapshot}"));
}

#[test]
fn a_snapshot_takes_a_new_name_and_one_that_fails_changes_no_refusal() {
    let (rig, folder) = (Rig::sim(), tempfile::tempdir().unwrap());
    let at = |name| folder.path().join(name);
    std::fs::write(at("oom.pickle"), "another rank's").unwrap();
    let (_, [a]) = rig.cache(limited(MIB).oom_snapshot(at("oom.pickle")));
    assert_eq!(refusal(a.alloc(GIB)).snapshot, Some(at("oom.2.pickle")));
    assert!(std::fs::read(at("oom.2.pickle")).unwrap().starts_with(b"\x80\x02"));
    assert_eq!(std::fs::read(at("oom.pickle")).unwrap(), b"another rank's");
    folder.close().unwrap();
    assert_eq!(refusal(a.alloc(GIB)).snapshot, None);
}
