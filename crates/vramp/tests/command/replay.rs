//! `vramp replay`, as a user runs it.

use std::path::{Path, PathBuf};

use crate::{Folder, Ran, repository, vramp};

fn replay(file: &Path, args: &str) -> Ran {
    vramp("replay", file, args)
}

fn replay_rows(rows: &str, args: &str) -> Ran {
    replay(&Folder::new().trace(rows), args)
}

fn bundled(name: &str) -> PathBuf {
    repository(&format!("traces/{name}.csv.gz"))
}

#[test]
fn every_bundled_trace_replays_cleanly_at_both_lags() {
    let peaks: [(&str, u64); 8] = [
        ("gnn_sampled", 13_782_970_376),
        ("gpt2_fixed", 25_379_906_248),
        ("llama_varlen", 26_403_215_048),
        ("llm_generate", 3_115_061_120),
        ("lora_checkpointed", 18_742_274_136),
        ("moe_train", 26_358_884_584),
        ("resnet_multiscale", 14_458_005_919),
        ("two_models_four_streams", 3_990_445_824),
    ];
    for (name, peak) in peaks {
        for lag in [0, 200] {
            let ran = replay(&bundled(name), &format!("--backend sim --lag {lag} --verify --json"));
            let json = ran.json();
            assert_eq!(
                (ran.code, &json["peak_requested_bytes"]),
                (0, &peak.into()),
                "{name}: {json}"
            );
            // The simulator's memory figures do not vary, so a change that loses the bound shows here.
            let bound = if json["streams"] == 1 || lag == 0 {
                peak + peak / 50 + (192 << 20)
            } else {
                u64::MAX
            };
            assert!(json["peak_reserved_bytes"].as_u64().unwrap() <= bound, "{name}: {json}");
            for key in ["hazards", "out_of_memory", "leaked_resources"] {
                assert_eq!(json[key], 0, "{name} at lag {lag}: {key}");
            }
        }
    }
}

#[test]
fn the_summary_is_short_and_readable() {
    insta::assert_snapshot!(
        replay_rows("alloc,0,33554432,0 alloc,1,100,1 free,0,33554432,0", "--backend sim").stdout
    );
}

#[test]
fn the_json_has_every_figure() {
    insta::assert_snapshot!(
        replay_rows("alloc,0,33554432,0 alloc,1,0,0", "--backend sim --json").stdout
    );
}

#[test]
fn without_a_gpu_the_simulator_runs_and_says_so_unless_cuda_was_asked_for() {
    assert!(
        replay_rows("", "").stdout.starts_with("backend         sim, a simulated GPU of 80 GiB (")
    );
    let ran = replay_rows("", "--backend cuda");
    assert_eq!((ran.code, ran.stdout.as_str()), (2, ""));
    assert!(ran.stderr.contains("--backend sim"));
}

#[test]
fn a_use_holds_a_block_back_until_a_sync() {
    let reserved = |between| {
        let rows =
            format!("alloc,0,67108864,0 use,0,,1 free,0,67108864,0 {between} alloc,1,67108864,0");
        let ran = replay_rows(&rows, "--lag 100 --verify --json");
        assert_eq!(ran.code, 0);
        ran.json()["peak_reserved_bytes"].as_u64().unwrap() >> 20
    };
    assert_eq!((reserved(""), reserved("sync,,,1")), (128, 64));
}

#[test]
fn refused_requests_are_counted_and_the_replay_goes_on() {
    let rows = "alloc,0,600000000,0 use,0,,1 free,0,600000000,0 \
                alloc,1,18446744073709551615,0 free,1,18446744073709551615,0 alloc,2,5,0";
    let ran = replay_rows(rows, "--limit 512MiB --json");
    let json = ran.json();
    assert_eq!(
        (ran.code, &json["out_of_memory"], &json["peak_requested_bytes"]),
        (1, &2.into(), &5.into())
    );
    assert!(json["first_refusal"].as_str().unwrap().starts_with("line 2: out of memory"));
}

#[test]
fn a_limit_caps_reserved_memory_on_a_lagging_gpu() {
    let ran = replay(&bundled("two_models_four_streams"), "--lag 200 --limit 4GiB --verify --json");
    assert_eq!(ran.code, 0, "{}", ran.stdout);
    assert!(ran.json()["peak_reserved_bytes"].as_u64().unwrap() <= 4 << 30);
}

#[test]
fn every_strategy_and_way_of_reuse_replays_four_streams_cleanly() {
    for strategy in ["paged", "segments", "binned", "driver-pool", "direct"] {
        for reuse in ["finished", "wait", "never"] {
            let args =
                format!("--lag 200 --verify --json --strategy {strategy} --conf reuse:{reuse}");
            let ran = replay(&bundled("two_models_four_streams"), &args);
            assert_eq!(
                (ran.code, &ran.json()["strategy"]),
                (0, &strategy.into()),
                "{}",
                ran.stdout
            );
            assert_eq!(ran.stdout.contains("only a real driver"), strategy == "driver-pool");
        }
    }
}

#[test]
fn with_waits_a_lagging_gpu_needs_little_more_memory() {
    let json =
        replay(&bundled("two_models_four_streams"), "--lag 200 --conf reuse:wait --json").json();
    let bytes = |key: &str| json[key].as_f64().unwrap();
    assert!(bytes("peak_reserved_bytes") <= 1.15 * bytes("peak_requested_bytes"), "{json}");
}

#[test]
fn flags_override_the_environment() {
    let strategy = |args| {
        replay_rows("", &format!("VRAMP_CONF=strategy:binned --json {args}")).json()["strategy"]
            .clone()
    };
    assert_eq!(
        ["", "--conf strategy:direct", "--strategy paged"].map(strategy),
        ["binned", "direct", "paged"]
    );
}

#[test]
fn each_sample_replays_to_its_known_peak() {
    let known = [
        ("train.pickle", 272_302_376, Some(517_996_544)),
        ("late_start.pickle", 272_302_376, Some(538_968_064)),
        ("graph_and_oom.pickle", 95_600_696, Some(113_246_208)),
        ("rmm_log.csv", 24_320_971, None),
    ];
    for (name, requested, by_pytorch) in known {
        let ran = replay(&repository(&format!("samples/{name}")), "--lag 20 --verify --json");
        let figure = |key: &str| ran.json()[key].as_u64();
        let found = (figure("peak_requested_bytes"), figure("pytorch_peak_reserved_bytes"));
        assert_eq!((ran.code, found), (0, (Some(requested), by_pytorch)), "{name}");
    }
}

#[test]
fn a_free_on_another_stream_hands_the_block_to_that_stream() {
    let log = "Action,Pointer,Size,Stream\nallocate,0x10,67108864,0x1\nfree,0x10,67108864,0x2\n\
               allocate,0x10,67108864,0x2\n";
    let ran = replay(&Folder::new().file("rmm.csv", log), "--lag 100 --verify --json");
    assert_eq!((ran.code, &ran.json()["peak_reserved_bytes"]), (0, &(64 << 20).into()));
}

const TWO_DEVICES: &str = r#"{"segments": [], "device_traces": [
    [{"action": "alloc", "addr": 0, "size": 5, "stream": 0}],
    [{"action": "alloc", "addr": 0, "size": 7, "stream": 0}]]}"#;

#[test]
fn a_device_of_a_snapshot_can_be_chosen() {
    let ran = replay(&Folder::new().file("two.json", TWO_DEVICES), "--device 1 --json");
    assert_eq!(ran.json()["peak_requested_bytes"], 7);
}

#[test]
fn the_simulated_gpu_has_the_memory_of_the_flag_or_else_of_the_recording() {
    let rows = "version,2 device,0,1073741824 alloc,0,2147483648,0";
    let refusals = |args| replay_rows(rows, args).json()["out_of_memory"].clone();
    assert_eq!(["--json", "--json --capacity 3GiB"].map(refusals), [1, 0]);
}

#[test]
fn bad_input_exits_with_2_and_names_the_cause() {
    let runs = [
        replay_rows("alloc,0,8,0 free,1,8,0", "--json"),
        replay(&bundled("absent"), ""),
        replay(&repository("samples"), ""),
        replay(&repository("samples/no_history.pickle"), ""),
        replay(&Folder::new().file("two.json", TWO_DEVICES), ""),
        replay_rows("", "--limit lots"),
        replay_rows("", "--limit 99999999999999999999GiB"),
        replay_rows("", "--backend cuda --lag 1"),
        replay_rows("", "--strategy best"),
        replay_rows("", "--conf limt:1GiB"),
    ];
    assert!(runs.iter().all(|ran| ran.code == 2 && ran.stdout.is_empty()));
    // The list of keys is tested where they are.
    let start = |ran: Ran| {
        let line = ran.stderr.lines().next().unwrap();
        line.split(": expected one of strategy").next().unwrap().to_owned()
    };
    insta::assert_snapshot!(runs.map(start).join("\n"));
}

/// Replays `file` through a pipe, with `temporary` as the folder for temporary files.
fn replay_piped(file: &Path, temporary: &Path) -> Ran {
    let script = r#"cat "$1" | "$0" replay --backend sim --json /dev/stdin"#;
    let mut shell = std::process::Command::new("sh");
    shell.args(["-c", script, env!("CARGO_BIN_EXE_vramp")]).arg(file);
    Ran::from(shell.env_remove("VRAMP_CONF").env("TMPDIR", temporary).output().unwrap())
}

#[test]
fn a_pipe_gives_the_same_result_as_a_file_with_or_without_a_temporary_folder() {
    let folder = Folder::new();
    // So many blocks are live that the rest, which is too long for memory, is checked ahead.
    let (long, note) = (folder.path("long.csv"), "x".repeat(60_000));
    let allocs = (0..=vramp_trace::MANY_LIVE_BLOCKS).map(|id| format!("alloc,{id},8,0,\n"));
    let rest = (0..1200).map(|id| format!("free,{id},8,0,{note}\n"));
    let header = "op,id,bytes,stream,note\n".to_owned();
    std::fs::write(&long, String::from_iter([header].into_iter().chain(allocs).chain(rest)))
        .unwrap();
    for file in [bundled("llm_generate"), repository("samples/train.pickle"), long] {
        let expected = replay(&file, "--backend sim --json").json();
        for temporary in [folder.path(""), folder.path("missing")] {
            assert_eq!(replay_piped(&file, &temporary).json(), expected, "{file:?} {temporary:?}");
        }
    }
}
