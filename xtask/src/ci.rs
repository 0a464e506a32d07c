//! Every check, as rows of a matrix.

use anyhow::Result;
use xshell::{Cmd, Shell, cmd};

use crate::matrix::{self, Cost, Row, row};
use crate::needs::Need;
use crate::{LIBRARIES, PORTABLE_FEATURES, UNOPTIMISED, python, skipping};

/// The oldest bindings of cudarc that we support, a common one, and the newest, in which
/// `CUmemLocation` has other fields. `.cargo/config.toml` pins one more.
const BINDINGS: [&str; 3] = ["12030", "12080", "13040"];

const ALL: [&str; 3] = ["--locked", "--workspace", PORTABLE_FEATURES];

// Ignored tests that need more than a GPU, or something else.
const CUBLAS: &str = "work_in_cublas";
const SERVER: &str = "with_compiled_kernels";
const HOPPER: &str = "an_early_started_kernel";
const ROOT: &str = "another_user_gets_in";
const BROWSER: &str = "browser::";
const MILLION: &str = "browser::a_million";
const PICKLE: &str = "python_reads_the_pickle";

/// Tests of ten seconds or more, which a quick run leaves out.
const LONG_TESTS: [&str; 8] = [
    "eight_gpus_have_every_pair_checked",
    "one_wrong_bit_fails_the_check",
    "a_program_sees_the_same_by_every_route",
    "a_reader_that_has_gone_is_no_failure_and_a_full_disk",
    "random_worlds_never_race_hang_or_leak",
    "the_survivor_of_a_kill_never_hangs",
    "whichever_call_fails",
    "whichever_driver_call_fails",
];

/// The loom model that takes longer than all others together.
const THREE_THREADS: &str = "loom_model::a_third_thread";

pub fn run(shell: &Shell, require_gpu: bool, up_to: Cost) -> Result<()> {
    if require_gpu {
        let needs = [Need::Gpu, Need::WHEEL, Need::PyTorch, Need::Python(&["cupy"])];
        needs.iter().try_for_each(|need| need.check(shell))?;
    }
    // First, or the builds beside the tests would hold it up.
    cmd!(shell, "cargo test {ALL...} --no-run").run()?;
    let tests = tests(shell).into_iter().chain(gpu_tests(shell)?).collect();
    matrix::run(shell, tests, builds(shell), up_to)
}

fn tests(shell: &Shell) -> Vec<Row> {
    // The tests have built it. Cargo would build it anew, for one package's features.
    let example = cmd!(shell, "target/debug/examples/producer_consumer --backend sim");
    let library = ["--library", "target/debug/examples/libsimulated_runtime.so"];
    let c_suite = ["--suite", "c-library", "--simulated", "traces/gnn_sampled.csv.gz"];
    let c_suite = cmd!(shell, "target/debug/vramp-bench {c_suite...} {library...}");
    let short_ones = skipping(&LONG_TESTS);
    vec![
        row("tests", [cmd!(shell, "cargo test {ALL...} --no-fail-fast -- {short_ones...}")]),
        row(
            "long tests",
            [cmd!(shell, "cargo test {ALL...} --no-fail-fast --tests -- {LONG_TESTS...}")],
        )
        .slow(),
        row("producer and consumer", [example]),
        row("the C library's benchmark, on the simulator", [c_suite]),
        row("the wheel, in a clean environment", python::check_wheel(shell)).needs(&[Need::WHEEL]),
        row("PyTorch on the simulator", python::test(shell, true))
            .needs(&[Need::WHEEL, Need::PyTorch])
            .slow(),
        row("Python reading a snapshot", ignored(shell, &[PICKLE])).needs(&[Need::Python(&[])]),
        row("the report in a browser", ignored(shell, &[BROWSER, "--skip", MILLION]))
            .needs(&[Need::Chromium])
            .slow(),
        row("a million calls in a browser", ignored(shell, &[MILLION]))
            .needs(&[Need::Chromium])
            .slowest(),
        row("another user's process", ignored(shell, &[ROOT])).needs(&[Need::Root]),
        row("placement on 2 and 8 nodes", [cmd!(shell, "cargo xtask numa")])
            .needs(&[Need::Qemu])
            .slow(),
    ]
}

fn gpu_tests(shell: &Shell) -> Result<Vec<Row>> {
    let mut traces = shell.read_dir("traces")?;
    traces.retain(|path| path.extension().is_some_and(|extension| extension == "gz"));
    let replay = |trace| cmd!(shell, "target/debug/vramp replay --backend cuda --verify {trace}");
    let others = skipping(&[CUBLAS, SERVER, HOPPER, ROOT, BROWSER, PICKLE]);
    Ok(vec![
        row("cuda: tests", ignored(shell, &others)).needs(&[Need::Gpu]),
        row("cuda: cuBLAS", ignored(shell, &[CUBLAS])).needs(&[Need::Cublas]),
        row("cuda: the server", ignored(shell, &[SERVER])).needs(&[Need::Nvrtc]),
        row("cuda: dependent launch", ignored(shell, &[HOPPER])).needs(&[Need::Hopper]),
        row("cuda: verified replays", traces.iter().map(replay)).needs(&[Need::Gpu]),
        row("cuda: PyTorch and CuPy", python::test(shell, false)).needs(&[
            Need::Gpu,
            Need::WHEEL,
            Need::PyTorch,
        ]),
    ])
}

/// They read the device's free memory, so they must not run side by side.
fn ignored<'a>(shell: &'a Shell, filter: &[&str]) -> [Cmd<'a>; 1] {
    [cmd!(shell, "cargo test {ALL...} --tests -- --ignored --test-threads=1 {filter...}")]
}

/// Those with a folder of their own come first, since they leave cargo's lock to the tests.
fn builds(shell: &Shell) -> Vec<Row> {
    let apart = ["--target-dir", "target/apart"];
    let loom = ["--no-default-features", "--features=sim", "--lib", "--target-dir=target/loom"];
    let loom = |filter: &[&str]| {
        cmd!(shell, "cargo test {UNOPTIMISED...} -p device-cache {loom...} -- {filter...}")
            .env("RUSTFLAGS", "--cfg vramp_loom")
    };
    let check_with = |version| {
        cmd!(shell, "cargo check -p gpu-sys {apart...}").env("CUDARC_CUDA_VERSION", version)
    };
    // It links the toolkit's libraries, so it is checked and not built.
    let candle = ["--manifest-path", "crates/device-cache/tests/with-candle-features/Cargo.toml"];
    let with_candle = [
        cmd!(shell, "cargo fmt {candle...} --check"),
        cmd!(shell, "cargo clippy {candle...} {apart...} -- -D warnings"),
    ];
    let hwloc = ["--locked", "-p", "numa-host", "--features", "sim,hwloc"];
    let with_hwloc = [
        cmd!(shell, "cargo clippy {hwloc...} --lib --test numa_host --test guest -- -D warnings"),
        cmd!(shell, "cargo test {UNOPTIMISED...} {hwloc...} --test numa_host hwloc"),
    ];
    let mut rows = vec![
        row("format", [cmd!(shell, "cargo fmt --all --check")]),
        row("layers", [cmd!(shell, "cargo xtask layers")]),
        row("ruff and mypy", python::lint(shell)).needs(&[Need::Programs(&["ruff", "mypy"])]),
        row("the benchmarks' chart", [cmd!(shell, "cargo xtask chart --check")]),
        row("the crates alone", [cmd!(shell, "cargo xtask alone")])
            .needs(&[Need::Programs(&["git", "tar"])])
            .slow(),
        row("loom, two threads", [loom(&["loom_model", "--skip", THREE_THREADS])]).slow(),
        row("loom, three threads", [loom(&[THREE_THREADS])]).slowest(),
        row(format!("cudarc bindings {}", BINDINGS.join(", ")), BINDINGS.map(check_with)).slowest(),
        row("candle's cudarc features", with_candle).slowest(),
        row("pip install of the folder", python::check_folder(shell))
            .needs(&[Need::WHEEL])
            .slowest(),
        row("clippy", [cmd!(shell, "cargo clippy {ALL...} --all-targets -- -D warnings")]),
        row("docs and the public API", [cmd!(shell, "cargo xtask api")]),
        row("feature hwloc", with_hwloc).needs(&[Need::Hwloc]).slow(),
    ];
    rows.extend(["", "cuda", "sim"].map(|features| with_only(shell, features)));
    rows
}

fn with_only(shell: &Shell, features: &str) -> Row {
    let packages = &LIBRARIES.map(|name| format!("--package={name}"));
    let only = ["--locked", "--no-default-features", "--features", features];
    let commands = [
        // Without the tests first, since those of the caches always bring the simulator.
        cmd!(shell, "cargo clippy {packages...} {only...} -- -D warnings"),
        cmd!(shell, "cargo clippy {packages...} {only...} --all-targets -- -D warnings"),
    ];
    row(format!("features [{features}]"), commands).slowest()
}
