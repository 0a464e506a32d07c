//! Recorded traces. Exits, kills, forks and full disks are in `process.rs`.

use std::io::ErrorKind::{InvalidInput, NotADirectory, NotFound};
use std::sync::Mutex;

use device_cache::{Buffer, Config, DeviceCache, Error, ErrorKind, tag};
use gpu_sys::sim::{self, Progress};

use crate::rig::*;
use crate::trace::Trace;

on_both_backends![the_last_drop_completes_the_file_and_does_not_wait_for_the_gpu];

#[test]
fn each_kind_of_call_has_its_row() {
    let (rig, folder) = (Rig::sim(), tempfile::tempdir().unwrap());
    let path = folder.path().join("trace.csv");
    let (cache, [a, b]) =
        rig.cache(format!("limit:1GiB,record:{}", path.display()).parse().unwrap());
    let [mut shared, moved, _empty] = [1000, 3 * MIB, 0].map(|len| a.alloc(len).unwrap());
    b.wait_for(&a).unwrap();
    shared.record_use(&b).and(shared.record_use(&b)).and(shared.record_use(&a)).unwrap();
    shared.record_last_use(&b).unwrap();
    moved.free_on(&b).unwrap();
    refusal(b.alloc(2 * GIB));

    let named = cache.create_pool("kv, \"hot\"\n", Config::new()).unwrap();
    drop(named.instance(b.stream()).unwrap().alloc(5 * MIB));
    named.trim().unwrap();
    drop(named);
    drop((shared, _empty, a, b, cache));
    insta::assert_snapshot!(Trace::read(path).text);
}

#[test]
fn tracking_adds_tags_and_call_sites() {
    let (rig, folder) = (Rig::sim(), tempfile::tempdir().unwrap());
    let (cache, [a]) = rig.cache(limited(GIB).track(true).record(folder.path().join("trace.csv")));
    let (line, alloc) = (line!(), |len| drop(a.alloc(len)));
    alloc(1);
    let _tag = tag("a,b");
    alloc(2 * GIB);
    let _tag = tag("é".repeat(100_000));
    alloc(3);
    cache.flush_recording().unwrap();

    let Trace { text, is_complete, .. } = Trace::read(cache.recording_path().unwrap());
    let rows =
        ["alloc,0,1,0,,", "refuse,,2147483648,0,,\"a,b\"", &format!("3,0,,{}", "é".repeat(512))];
    for row in rows {
        assert!(text.contains(&format!("{row},{}:{line}:", file!())), "{row} is not in {text}");
    }
    assert!(!is_complete);
    assert_eq!(cache.sites().len(), 2, "a refused request is no site");
}

#[test]
fn with_several_threads_the_trace_has_the_peak_that_the_cache_counted() {
    let folder = tempfile::tempdir().unwrap();
    for (strategy, seed) in STRATEGIES.into_iter().zip(0..) {
        let rig = Rig::sim_with(sim::Config::new().progress(Progress::Seeded(seed)));
        let config = Config::new().strategy(strategy).track(seed == 1);
        let (cache, instances) = rig.cache::<4>(config.record(folder.path().join("trace.csv")));
        let live = Mutex::new(Vec::<Buffer>::new());
        let work = |mut random: fastrand::Rng| {
            for _ in 0..1000 {
                let [own, other] = [(); 2].map(|()| &instances[random.usize(..4)]);
                let longest = 1 << random.u32(8..26);
                let buffer = own.alloc(random.usize(1..longest)).unwrap();
                let mut live = live.lock().unwrap();
                live.push(buffer);
                let at = random.usize(..40);
                let Some(mut buffer) = (at < live.len()).then(|| live.swap_remove(at)) else {
                    continue;
                };
                drop(live);
                match random.u8(..8) {
                    0 => buffer.free_on(other).unwrap(),
                    1 => buffer.record_use(other).unwrap(),
                    2 if at == 0 => cache.snapshot().unwrap().check().unwrap(),
                    _ => {}
                }
            }
        };
        std::thread::scope(|scope| {
            (0..4).for_each(|seed| drop(scope.spawn(move || work(fastrand::Rng::with_seed(seed)))));
        });
        cache.flush_recording().unwrap();
        let (trace, stats) = (Trace::read(cache.recording_path().unwrap()), cache.stats());
        assert_eq!(trace.allocations, 4000);
        assert_eq!(trace.peak, stats.peak_requested_bytes as u64, "{strategy}");
        assert_eq!(trace.requested[&0], stats.requested_bytes as u64);
    }
}

fn the_last_drop_completes_the_file_and_does_not_wait_for_the_gpu(rig: &Rig) {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("trace.csv");
    let (cache, [a]) = rig.cache(Config::new().record(&path));
    drop(filled(&a, 8 * MIB, 1));
    let (gate, waits) = (hold(&a), rig.calls(HOST_WAITS));
    drop((cache, filled(&a, 7 * MIB, 2), a));
    assert!(gate.is_holding() && rig.calls(HOST_WAITS) == waits);
    let trace = Trace::read(path);
    assert!(trace.is_complete && trace.allocations == 2 && trace.peak == 8 << 20, "{trace:?}");
}

#[test]
fn no_file_is_overwritten() {
    let (rig, folder) = (Rig::sim(), tempfile::tempdir().unwrap());
    let at = |name: &str| folder.path().join(name);
    let taken =
        |name| rig.cache::<0>(Config::new().record(at(name))).0.recording_path().map(Into::into);
    std::fs::write(at("a.csv"), "earlier").unwrap();
    let by_process = format!("{}-0.csv", std::process::id());
    assert_eq!(
        ["a.csv", "a.csv", "b", "b", "{pid}-{device}.csv"].map(taken),
        ["a.2.csv", "a.3.csv", "b", "b.2", &by_process].map(|name| Some(at(name)))
    );
    assert_eq!(std::fs::read_to_string(at("a.csv")).unwrap(), "earlier");
    let off = Config::new().record(at("c.csv")).apply("record:").unwrap();
    assert_eq!(rig.cache::<0>(off).0.recording_path(), None);
}

#[test]
fn a_path_that_cannot_be_written_is_an_error_from_the_start() {
    let (rig, folder) = (Rig::sim(), tempfile::tempdir().unwrap());
    std::fs::write(folder.path().join("file"), "").unwrap();
    let mut messages = String::new();
    for (name, kind) in [("missing/a", NotFound), ("file/a", NotADirectory), (".", InvalidInput)] {
        let path = folder.path().join(name);
        for config in [Config::new().record(&path), Config::new().oom_snapshot(&path)] {
            let made = DeviceCache::with_config(&rig.device, config).map_err(Error::into_kind);
            let Err(ErrorKind::File(error)) = made else { panic!("{name}: {made:?}") };
            assert_eq!((error.kind(), error.path()), (kind, &*path));
            messages += &format!("{error}\n").replace(folder.path().to_str().unwrap(), "FOLDER");
        }
    }
    insta::assert_snapshot!(messages);
}
