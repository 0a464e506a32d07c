//! `vramp compare`.

use std::path::Path;
use std::process::Stdio;

use crate::job::Job;
use crate::{Folder, Ran, command, repository, vramp};

#[test]
fn the_table_has_pytorchs_own_figures_and_no_simulated_driver_pool() {
    insta::assert_snapshot!(vramp("compare", &repository("samples/train.pickle"), "").stdout);
}

/// Returns the peak of requested bytes, on which `compare` and every replay agree.
fn assert_rows_are_replays(file: &Path, flags: &str) -> u64 {
    let json = vramp("compare", file, &format!("{flags} --json")).json();
    let rows = json["allocators"].as_array().unwrap();
    let names: Vec<_> = rows.iter().map(|row| row["name"].as_str().unwrap()).collect();
    assert_eq!(names, ["paged", "segments", "binned", "direct"]);
    let requested = json["peak_requested_bytes"].as_u64().unwrap();
    for (row, name) in rows.iter().zip(names) {
        let alone = vramp("replay", file, &format!("{flags} --json --strategy {name}")).json();
        for key in ["peak_reserved_bytes", "driver_calls", "out_of_memory"] {
            assert_eq!(row[key], alone[key], "{name}, {flags}: {key}");
        }
        assert_eq!(alone["peak_requested_bytes"], requested, "{name}, {flags}");
        let waste = alone["peak_reserved_bytes"].as_u64().unwrap() - requested;
        assert_eq!(row["waste_bytes"], waste);
        assert_eq!(alone["hazards"], 0, "{name}, {flags}");
    }
    requested
}

#[test]
fn each_row_is_what_a_replay_under_that_strategy_gives() {
    let file = repository("samples/rmm_log.csv");
    assert_eq!(assert_rows_are_replays(&file, "--lag 30"), 24_320_971);
}

/// `compare` queues no work for most strategies here, and `replay` does.
#[test]
fn the_rows_are_the_same_on_an_idle_gpu_with_blocks_that_other_streams_use() {
    let block = |id: u64| format!("{id},{},{}", (id * 7 % 23 + 1) * 300_000, id % 4);
    let step = |id: u64| {
        let free = id.checked_sub(9).map(|old| format!(" free,{}", block(old)));
        format!("alloc,{} use,{id},,{}{}", block(id), (id + 1) % 4, free.unwrap_or_default())
    };
    let rows: Vec<_> = (0..300).map(step).collect();
    assert_rows_are_replays(&Folder::new().trace(&rows.join(" ")), "--backend sim");
}

#[test]
fn a_strategy_that_does_not_fit_has_refusals_and_no_figure_for_waste() {
    let ran = vramp("compare", &Folder::new().trace("alloc,0,600000000,0"), "--limit 573MiB");
    assert_eq!(ran.code, 0);
    insta::assert_snapshot!(ran.stdout);
}

#[test]
fn the_limit_is_shown_wherever_it_was_set() {
    let folder = Folder::new();
    let file = folder.trace("alloc,0,8,0");
    let limit =
        |args| vramp("compare", &file, &format!("{args} --json")).json()["limit_bytes"].clone();
    for args in ["--limit 33MiB", "--conf limit:33MiB", "VRAMP_CONF=limit:33MiB,strategy:direct"] {
        assert_eq!(limit(args), 33 << 20, "{args}");
    }
    assert!(limit("").is_null() && limit("VRAMP_CONF=limit:33MiB --conf limit:none").is_null());
}

#[test]
fn a_job_of_a_larger_gpu_gets_a_larger_simulated_one() {
    let ran = vramp("compare", &Folder::new().trace("alloc,0,107374182400,0"), "--json");
    assert_eq!(ran.json()["ran_on"], "a simulated GPU of 200 GiB");
    assert_eq!(ran.json()["allocators"][0]["out_of_memory"], 0);
}

#[test]
fn bad_input_exits_with_2_before_anything_is_printed() {
    let piped = command().args(["compare", "/dev/stdin"]).stdin(Stdio::piped()).output();
    let runs = [
        vramp("compare", &Folder::new().trace("alloc,0,8,0 alloc,1,1.2E+09,0"), ""),
        vramp("compare", &repository("samples/no_history.pickle"), ""),
        Ran::from(piped.unwrap()),
    ];
    assert!(runs.iter().all(|ran| ran.code == 2 && ran.stdout.is_empty()));
    insta::assert_snapshot!(runs.map(|ran| ran.stderr).concat());
}

#[test]
fn the_last_refused_request_is_tried_in_the_memory_that_pytorch_had() {
    let folder = Folder::new();
    let verdict = |refused| {
        let file = Job::fragmented().refuse(refused, 10, &[]).write(&folder);
        let json = vramp("compare", &file, "--json").json();
        assert!(json["allocators"][0]["out_of_memory"].is_null());
        format!("{:#}\n{}\n", json["recorded_refusals"], json["notes"][0])
    };
    insta::assert_snapshot!([150, 251].map(verdict).concat());
}

#[test]
fn a_pool_that_pytorch_released_is_released_under_every_strategy() {
    let (folder, mut job) = (Folder::new(), Job::default());
    for pool in 1..=8 {
        job.segment(0, 256, 0).in_pool(pool).alloc(0, 256, &[]).in_pool(pool).free(0);
        job.release(0).in_pool(pool);
    }
    let json = vramp("compare", &job.write(&folder), "--json").json();
    let peaks = json["allocators"].as_array().unwrap().iter().map(|it| &it["peak_reserved_bytes"]);
    assert_eq!(Vec::from_iter(peaks), [256 << 20; 5]);
}
