//! Every check, as rows of a matrix.

use std::time::Instant;

use anyhow::{Result, ensure};
use xshell::{Cmd, Shell, cmd};

use crate::needs::Need;
use crate::{PORTABLE_FEATURES, python};

/// The oldest bindings of cudarc that we support, a common one, and the newest, in which
/// `CUmemLocation` has other fields. `.cargo/config.toml` pins one more.
const BINDINGS: [&str; 3] = ["12030", "12080", "13040"];

const LIBRARIES: [&str; 5] = ["gpu-sys", "device-cache", "graph-pool", "numa-host", "ipc-memory"];

/// For builds whose tests are over sooner than optimising them would be.
const UNOPTIMISED: [&str; 2] = ["--config", "profile.dev.opt-level=0"];

struct Row<'a> {
    name: String,
    commands: Vec<Cmd<'a>>,
    needs: &'static [Need],
}

fn row<'a>(name: impl Into<String>, commands: impl IntoIterator<Item = Cmd<'a>>) -> Row<'a> {
    Row { name: name.into(), commands: commands.into_iter().collect(), needs: &[] }
}

pub fn run(shell: &Shell) -> Result<()> {
    let (mut report, mut failed) = (Vec::new(), 0);
    for Row { name, commands, needs } in rows(shell)? {
        if let Err(why) = needs.iter().try_for_each(|need| need.check(shell)) {
            report.push(format!("skipped  {name} ({why})"));
            continue;
        }
        let start = Instant::now();
        let passed = commands.iter().all(|command| command.run().is_ok());
        failed += usize::from(!passed);
        let verdict = if passed { "passed" } else { "FAILED" };
        report.push(format!("{verdict}   {name} ({} s)", start.elapsed().as_secs()));
    }
    println!("\n{}", report.join("\n"));
    ensure!(failed == 0, "{failed} of {} rows failed", report.len());
    Ok(())
}

fn rows(shell: &Shell) -> Result<Vec<Row<'_>>> {
    let all = ["--locked", "--workspace", PORTABLE_FEATURES];
    let mut rows = vec![
        row("format", [cmd!(shell, "cargo fmt --all --check")]),
        row("clippy", [cmd!(shell, "cargo clippy {all...} --all-targets -- -D warnings")]),
        row("tests", [cmd!(shell, "cargo test {all...} --no-fail-fast")]),
        row(
            "docs",
            [cmd!(shell, "cargo doc {all...} --no-deps").env("RUSTDOCFLAGS", "-D warnings")],
        ),
    ];
    let gpu_sys = ["-p", "gpu-sys", "--no-default-features", "--lib", "--test", "gpu_sys"];
    for features in ["", "cuda", "sim"] {
        let packages = LIBRARIES.map(|name| format!("--package={name}"));
        let only = [
            &packages[..],
            &["--locked", "--no-default-features", "--features", features].map(String::from),
        ]
        .concat();
        let only = &only;
        let commands = [
            // Without the tests first, since those of the caches always bring the simulator.
            cmd!(shell, "cargo clippy {only...} -- -D warnings"),
            cmd!(shell, "cargo clippy {only...} --all-targets -- -D warnings"),
            cmd!(shell, "cargo test {UNOPTIMISED...} {gpu_sys...} --features {features}"),
        ];
        rows.push(row(format!("features [{features}]"), commands));
    }
    // These builds get folders of their own, or each would make the others start afresh.
    let check_with = |version| {
        cmd!(shell, "cargo check -p gpu-sys --target-dir target/bindings")
            .env("CUDARC_CUDA_VERSION", version)
    };
    rows.push(row(format!("cudarc bindings {}", BINDINGS.join(", ")), BINDINGS.map(check_with)));
    // It links the toolkit's libraries, so it is checked and not built.
    let candle = ["--manifest-path", "crates/device-cache/tests/with-candle-features/Cargo.toml"];
    let lint = cmd!(shell, "cargo clippy {candle...} --target-dir target/bindings -- -D warnings");
    rows.push(row(
        "candle's cudarc features",
        [cmd!(shell, "cargo fmt {candle...} --check"), lint],
    ));
    let loom = cmd!(
        shell,
        "cargo test -p device-cache --no-default-features --features sim --lib --target-dir target/loom lock::model"
    );
    rows.push(row("loom", [loom.env("RUSTFLAGS", "--cfg vramp_loom")]));

    let mut traces = shell.read_dir("traces")?;
    traces.retain(|path| path.extension().is_some_and(|extension| extension == "gz"));
    let replay =
        |trace| cmd!(shell, "cargo run --quiet -p vramp -- replay --backend cuda --verify {trace}");
    // They read the device's free memory, so they must not run side by side.
    let ignored_tests = |filter: &[&str]| {
        [cmd!(shell, "cargo test {all...} --tests -- --ignored --test-threads=1 {filter...}")]
    };
    let (cublas, hopper) = ("work_in_cublas", "an_early_started_kernel");
    let hwloc = ["--locked", "-p", "numa-host", "--features", "sim,hwloc"];
    let with_hwloc = [
        cmd!(shell, "cargo clippy {hwloc...} --lib --test numa_host --test guest -- -D warnings"),
        cmd!(shell, "cargo test {UNOPTIMISED...} {hwloc...} --test numa_host hwloc"),
    ];
    let (root, browser, pickle) = ("another_user_gets_in", "browser::", "python_reads_the_pickle");
    let not_only_a_gpu = [cublas, hopper, root, browser, pickle].map(|it| ["--skip", it]).concat();
    // The tests have built it. Cargo would build it anew, for one package's features.
    let example = cmd!(shell, "target/debug/examples/producer_consumer --backend sim");
    rows.push(row("producer and consumer", [example]));
    let optional: [(_, &[_]); _] = [
        (row("ruff and mypy", python::lint(shell)), &[Need::PythonLinters]),
        (row("the wheel, in a clean environment", python::check_wheel(shell)), &[Need::WHEEL]),
        (row("PyTorch on the simulator", python::test(shell, true)), &[Need::WHEEL, Need::PYTORCH]),
        (row("Python reading a snapshot", ignored_tests(&[pickle])), &[Need::Python(&[])]),
        (row("the report in a browser", ignored_tests(&[browser])), &[Need::Chromium]),
        (row("another user's process", ignored_tests(&[root])), &[Need::Root]),
        (row("feature hwloc", with_hwloc), &[Need::Hwloc]),
        (row("placement on 2 and 8 nodes", [cmd!(shell, "cargo xtask numa")]), &[Need::Qemu]),
        (row("cuda: tests", ignored_tests(&not_only_a_gpu)), &[Need::Gpu]),
        (row("cuda: cuBLAS", ignored_tests(&[cublas])), &[Need::Cublas]),
        (row("cuda: dependent launch", ignored_tests(&[hopper])), &[Need::Hopper]),
        (row("cuda: verified replays", traces.iter().map(replay)), &[Need::Gpu]),
        (
            row("cuda: PyTorch and CuPy", python::test(shell, false)),
            &[Need::Gpu, Need::WHEEL, Need::PYTORCH],
        ),
    ];
    rows.extend(optional.map(|(row, needs)| Row { needs, ..row }));
    Ok(rows)
}
