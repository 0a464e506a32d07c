//! The verdict on a refused request, and the moments that a report keeps.

use std::fmt::Write;
use std::path::Path;

use device_cache::{Config, DeviceCache};
use gpu_sys::sim::{self, Simulator};
use serde_json::{Value, json};

use crate::job::Job;
use crate::report::{check_map, data, items, moment, number};
use crate::{Folder, repository, vramp};

const MIB: u64 = 1 << 20;

/// The lines of `compare` on the last refusal, after checking that the page has the same verdict.
fn verdict(file: &Path, args: &str, cause: &str, would_fit: Option<bool>) -> String {
    let json = &vramp("compare", file, &format!("{args} --json")).json()["recorded_refusals"];
    assert_eq!((&json["cause"], json["would_fit"].as_bool()), (&cause.into(), would_fit), "{json}");
    let page = data(file, args);
    let shown = &refusals(&page).last().unwrap()["verdict"];
    assert!(shown.as_object().unwrap().iter().all(|(key, value)| json[key] == *value), "{shown}");
    let text = vramp("compare", file, args).stdout;
    format!("{}\n\n", text.split("\n\n").find(|it| it.starts_with("last refusal")).unwrap())
}

fn refusals(data: &Value) -> impl Iterator<Item = &Value> {
    items(&data["moments"]).map(|moment| &moment["refusal"]).filter(|it| !it.is_null())
}

#[test]
fn each_cause_is_told_and_vramp_is_advised_only_where_a_replay_grants_the_request() {
    let folder = Folder::new();
    let of = |job: &Job, cause, would_fit| verdict(&job.write(&folder), "", cause, would_fit);
    let job = Job::fragmented;
    // Every page of 2 MiB holds a block, so vramp cannot join the holes either.
    let mut pinned = Job::default();
    pinned.segment(0, 40, 0);
    (0..40).for_each(|at| _ = pinned.alloc(at, 1, &[]));
    (0..20).for_each(|at| _ = pinned.free(at * 2));
    let mut full = Job::default();
    full.segment(0, 100, 0).alloc(0, 100, &[]);
    let texts = [
        of(job().refuse(150, 10, &[]), "fragmentation", Some(true)),
        of(pinned.refuse(10, 0, &[]), "fragmentation", Some(false)),
        of(job().segment(400, 200, 7).refuse(150, 10, &[]), "fragmentation", Some(true)),
        of(job().refuse(251, 10, &[]), "too_much_live", Some(false)),
        of(job().refuse(500, 10, &[]), "too_much_live", Some(false)),
        of(job().request_free(40).refuse(100, 10, &[]), "pending_frees", None),
        of(job().request_free(40).refuse(280, 10, &[]), "pending_frees", None),
        of(job().refuse(150, 9000, &[]), "limit", Some(true)),
        of(job().refuse(300, 9000, &[]), "limit", Some(false)),
        of(full.refuse(18, 19, &[]), "too_much_live", None),
    ];
    insta::assert_snapshot!(texts.concat());
}

#[test]
fn no_help_is_promised_where_a_replay_has_more_freedom_than_the_job() {
    let folder = Folder::new();
    let of = |job: &Job, cause, would_fit| verdict(&job.write(&folder), "", cause, would_fit);
    let job = Job::fragmented;
    let with_graph = || {
        let mut job = job();
        job.segment(400, 700, 0).in_pool(1).alloc(400, 700, &[]).free(400);
        job
    };
    let texts = [
        // Only the graph's scratch would be enough.
        of(with_graph().refuse(500, 10, &[]), "kept_by_pools", None),
        of(job().refuse(150, 10, &[]).in_pool(1), "fragmentation", None),
        of(job().forget().alloc(0, 8, &[]).refuse(150, 10, &[]), "fragmentation", None),
        // The holes alone are too few, and a memory fraction might forbid more.
        of(job().refuse(260, 100, &[]), "fragmentation", Some(true)),
        of(job().refuse(200, 224, &[]), "limit", Some(true)),
        of(with_graph().refuse(500, 9000, &[]), "limit", None),
    ];
    insta::assert_snapshot!(texts.concat());
}

#[test]
fn without_a_history_the_advice_suits_the_allocator_that_refused() {
    let folder = Folder::new();
    let file = Job::fragmented().forget().refuse(150, 10, &[]).write(&folder);
    let mut snapshot: Value = serde_json::from_slice(&std::fs::read(&file).unwrap()).unwrap();
    snapshot["vramp_message"] = "out of memory".into();
    let ours = folder.file("ours.json", &snapshot.to_string());
    for (file, name, message, advice) in [
        (file, "PyTorch", None, "whether vramp would help."),
        (ours, "vramp", Some("out of memory"), "share a page with a hole."),
    ] {
        let data = data(&file, "");
        let refusal = refusals(&data).next().unwrap();
        assert_eq!(
            (&data["views"][0]["name"], refusal["message"].as_str()),
            (&name.into(), message)
        );
        assert!(refusal["verdict"]["advice"].as_str().unwrap().ends_with(advice), "{refusal}");
    }
}

#[test]
fn a_block_that_the_layout_lacks_is_not_taken_for_a_hole() {
    let (folder, mut job) = (Folder::new(), Job::fragmented());
    job.alloc(1000, 200, &[]).refuse(30, 0, &[]).free(1000);
    verdict(&job.write(&folder), "", "unknown", None);
}

#[test]
fn a_log_has_no_cause_and_is_retried_within_the_limit_that_is_given() {
    let folder = Folder::new();
    let rows =
        "Action,Pointer,Size,Stream\nallocate,0x100,8388608,0\nallocate failure,0,33554432,0\n";
    let log = folder.file("log.csv", rows);
    let cases = [("", None), ("--limit 64MiB", Some(true)), ("--limit 32MiB", Some(false))];
    let texts = cases.map(|(args, would_fit)| verdict(&log, args, "unknown", would_fit));
    insta::assert_snapshot!(texts.concat());
}

#[test]
fn a_recorded_trace_has_the_cause_that_the_cache_saw() {
    // Of 1 GiB, another program holds 400 MiB, and a second pool has 200 MiB live.
    let of = |config: Config, mib: usize, args, cause, would_fit| {
        let folder = Folder::new();
        let simulator = Simulator::with_config(sim::Config::new().capacity(1 << 30));
        let device = simulator.driver().device(0).unwrap();
        let alloc =
            |cache: &DeviceCache, mib: usize| cache.new_instance().unwrap().alloc(mib << 20);
        let _other = alloc(&DeviceCache::new(&device).unwrap(), 400).unwrap();
        let cache =
            DeviceCache::with_config(&device, config.record(folder.path("trace.csv"))).unwrap();
        let _live = alloc(&cache.create_pool("weights", Config::new()).unwrap(), 200).unwrap();
        assert!(alloc(&cache, mib).is_err());
        verdict(&folder.path("trace.csv"), args, cause, would_fit)
    };
    let limited = || Config::new().limit(300 << 20);
    let texts = [
        of(Config::new(), 2048, "", "too_much_live", Some(false)),
        of(Config::new(), 500, "", "too_much_live", Some(false)),
        of(limited(), 200, "", "limit", Some(false)),
        of(limited(), 200, "--limit 300MiB", "limit", Some(false)),
        of(limited(), 200, "--limit 500MiB", "limit", Some(true)),
        of(limited(), 500, "", "too_much_live", Some(false)),
        of(Config::new().limit(600 << 20), 500, "", "too_much_live", Some(false)),
        of(Config::new(), 500, "--limit 900MiB", "too_much_live", Some(false)),
    ];
    insta::assert_snapshot!(texts.concat());
}

#[test]
fn a_trace_without_the_caches_figures_knows_only_the_size_of_its_gpu() {
    let texts = [(2_u64 << 30, "too_much_live", Some(false)), (200 << 20, "unknown", None)].map(
        |(bytes, cause, would_fit)| {
            let folder = Folder::new();
            let head = "op,id,bytes,stream,pool,tag,site,name\nversion,2,,,,,,\ndevice,0,1073741824,,,,,GPU";
            let file = folder.file("trace.csv", &format!("{head}\nrefuse,,{bytes},0,,,,\n"));
            verdict(&file, "", cause, would_fit)
        },
    );
    insta::assert_snapshot!(texts.concat());
}

#[test]
fn the_moment_of_a_refusal_has_its_own_holders_and_holes() {
    let folder = Folder::new();
    let mut job = Job::fragmented();
    job.refuse(150, 10, &[("train.py", 50, "step")]).free(40);
    let data = data(&job.write(&folder), "");
    let seen = ["peak", "refusal", "end"].map(|occasion| {
        let at = moment(&data, occasion);
        let (group, idle) =
            (&data["moments"][at]["groups"][0], &data["views"][0]["maps"][at]["idle"]);
        let sizes = [&group["bytes"], &idle["holes"], &idle["longest"], &idle["pending"]];
        (group["label"]["own"].as_str().unwrap(), sizes.map(|it| number(it) / MIB))
    });
    let expected = [
        ("train.py:10 in load", [400, 0, 0, 0]),
        ("train.py:20 in step", [160, 240, 80, 0]),
        // The last free completes after the last call.
        ("train.py:20 in step", [120, 280, 120, 0]),
    ];
    assert_eq!(seen, expected);
}

#[test]
fn of_very_many_refusals_the_first_and_the_last_are_kept() {
    let folder = Folder::new();
    let report = |count: u64| {
        let mut job = Job::fragmented();
        (1..=count).for_each(|line| _ = job.refuse(150, 10, &[("train.py", line, "search")]));
        data(&job.write(&folder), "")
    };
    let numbers = |data| Vec::from_iter(refusals(data).map(|it| number(&it["number"])));
    let (few, many) = (report(50), report(20_000));
    assert_eq!(numbers(&few), Vec::from_iter(1..=50));
    assert_eq!(numbers(&many), Vec::from_iter((1..=10).chain(19_961..=20_000)));
    assert!(refusals(&few).all(|it| it["verdict"]["would_fit"] == true));

    let last = refusals(&many).last().unwrap();
    assert_eq!(last["stack"]["label"]["own"], "train.py:20000 in search");
    // The budget lasts for about 25 retries of 20,000 calls, and for the first ten, which are short.
    let retried = refusals(&many).filter(|it| it["verdict"]["would_fit"] == true).count();
    assert!(last["verdict"]["would_fit"] == true && (26..=36).contains(&retried), "{retried}");
    assert_eq!(many["refusals"], 20_000);
}

#[test]
fn many_blocks_leave_room_for_fewer_refusals_and_coarser_maps() {
    let mut rows = String::from("Action,Pointer,Size,Stream\n");
    (1..=40_000).for_each(|at| writeln!(rows, "allocate,{:#x},256,0", at * 256).unwrap());
    rows += &"allocate failure,0,1024,0\n".repeat(60);
    let data = data(&Folder::new().file("log.csv", &rows), "");
    let numbers = Vec::from_iter(refusals(&data).map(|it| number(&it["number"])));
    assert_eq!(numbers, Vec::from_iter((1..=5).chain(41..=60)));
    for view in items(&data["views"]) {
        let cells: usize = items(&view["maps"]).map(|map| check_map(map, 40_000 * 256)).sum();
        assert!(cells <= 32_000, "{cells}");
    }
}

#[test]
fn a_refusal_before_any_allocation_has_a_verdict_and_maps() {
    let data = data(
        &Folder::new().file("log.csv", "Action,Pointer,Size,Stream\nallocate failure,0,8,0\n"),
        "",
    );
    let occasions = Vec::from_iter(items(&data["moments"]).map(|it| &it["occasion"]));
    assert_eq!(json!(occasions), json!(["peak", "refusal", "end"]));
    assert!(items(&data["views"]).all(|view| items(&view["maps"]).count() == 3));
}

#[test]
fn a_real_refusal_says_how_much_was_missing() {
    let text =
        verdict(&repository("samples/graph_and_oom.pickle"), "", "too_much_live", Some(false));
    assert!(text.contains("At least 887.14 GiB was missing"), "{text}");
}
