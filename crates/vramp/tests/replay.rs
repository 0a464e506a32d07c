//! `vramp replay`, as a user runs it.

use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::Value;

struct Ran {
    code: i32,
    stdout: String,
    stderr: String,
}

impl Ran {
    fn json(&self) -> Value {
        serde_json::from_str(&self.stdout).unwrap()
    }
}

/// `args` may begin with `VRAMP_CONF=...`, as in a shell.
fn replay(file: &Path, args: &str) -> Ran {
    let (conf, args) =
        args.strip_prefix("VRAMP_CONF=").and_then(|it| it.split_once(' ')).unwrap_or(("", args));
    let mut command = Command::new(env!("CARGO_BIN_EXE_vramp"));
    // With no device visible, these tests give the same on a machine with a GPU.
    command
        .env("CUDA_VISIBLE_DEVICES", "")
        .env("VRAMP_CONF", conf)
        .current_dir(file.parent().unwrap());
    let output = command
        .arg("replay")
        .arg(file.file_name().unwrap())
        .args(args.split_whitespace())
        .output()
        .unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    Ran {
        code: output.status.code().unwrap(),
        stdout: text(output.stdout),
        stderr: text(output.stderr),
    }
}

fn replay_rows(rows: &str, args: &str) -> Ran {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("job.csv");
    std::fs::write(&file, format!("op,id,bytes,stream\n{}", rows.replace(' ', "\n"))).unwrap();
    replay(&file, args)
}

fn bundled(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("../../traces/{name}.csv.gz"))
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
    assert!(replay_rows("", "").stdout.starts_with("backend         sim, a simulated GPU ("));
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
    let rows = "alloc,0,600000000,0 use,0,,1 free,0,600000000,0 alloc,1,18446744073709551615,0 alloc,2,5,0";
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
fn bad_input_exits_with_2_and_names_the_cause() {
    let runs = [
        replay_rows("alloc,0,8,0 free,1,8,0", "--json"),
        replay(&bundled("absent"), ""),
        replay_rows("", "--limit lots"),
        replay_rows("", "--limit 99999999999999999999GiB"),
        replay_rows("", "--backend cuda --lag 1"),
        replay_rows("", "--strategy best"),
        replay_rows("", "--conf limt:1GiB"),
    ];
    assert!(runs.iter().all(|ran| ran.code == 2 && ran.stdout.is_empty()));
    insta::assert_snapshot!(
        runs.map(|ran| ran.stderr.lines().next().unwrap().to_string()).join("\n")
    );
}
