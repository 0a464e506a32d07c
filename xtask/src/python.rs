//! Building and checking the Python package.

use std::path::Path;

use xshell::{Cmd, Shell, cmd};

use crate::{PORTABLE_FEATURES, TEST_PROGRAMS};

pub const PACKAGE: &str = "crates/vramp-python";
const WHEELS: &str = "target/wheels";
const SITE: &str = "target/site";
/// Python outside the package.
const PEERS: &str = "crates/vramp-bench/peers";

/// Packs the library, the command and any shims that are in `built`.
pub fn build_wheel<'a>(shell: &'a Shell, built: &Path, folder: &Path) -> Cmd<'a> {
    cmd!(shell, "python3 -m pip wheel -q --no-deps --no-build-isolation -w {folder} ./{PACKAGE}")
        .env("VRAMP_PREBUILT", shell.current_dir().join(built))
}

/// Installs the wheel that is in the folder `wheels`, for a `PYTHONPATH` of `site`.
pub fn install_into<'a>(shell: &'a Shell, wheels: &Path, site: &Path) -> Cmd<'a> {
    let flags = ["-q", "--no-index", "--upgrade"];
    cmd!(shell, "python3 -m pip install {flags...} --find-links {wheels} --target {site} vramp")
}

/// Builds what [`pytest`] preloads in place of CUDA.
pub fn build_simulated_runtime(shell: &Shell) -> Cmd<'_> {
    cmd!(
        shell,
        "cargo build --locked -p vramp-c --features=vramp-c/sim --example simulated_runtime"
    )
}

pub fn lint(shell: &Shell) -> Vec<Cmd<'_>> {
    // Without installed packages, so that the result is the same on every machine.
    let mypy =
        ["--strict", "--no-site-packages", "--ignore-missing-imports", "--cache-dir=target/mypy"];
    let sources = ["src", "benchmark", "examples", "hatch_build.py", "tests/c10/build.py"]
        .map(|it| format!("{PACKAGE}/{it}"));
    vec![
        cmd!(shell, "ruff check --no-cache {PEERS} {PACKAGE} {TEST_PROGRAMS}"),
        cmd!(shell, "ruff format --no-cache --check {PEERS} {PACKAGE} {TEST_PROGRAMS}"),
        cmd!(shell, "mypy {mypy...} {PEERS} {sources...}"),
    ]
}

/// Builds the wheel from the tests' own build, and tries it where nothing else is installed.
pub fn check_wheel(shell: &Shell) -> Vec<Cmd<'_>> {
    let mut commands = vec![
        cmd!(shell, "cargo build --locked --workspace {PORTABLE_FEATURES} --lib --bins --examples"),
        build_wheel(shell, Path::new("target/debug"), Path::new(WHEELS)),
    ];
    commands.extend(try_wheel(shell, Path::new(WHEELS)));
    commands
}

/// Tries the wheel that is in the folder `wheels` where nothing else is installed.
pub fn try_wheel<'a>(shell: &'a Shell, wheels: &Path) -> [Cmd<'a>; 4] {
    let wheels = format!("--find-links={}", wheels.display());
    try_alone(shell, "target/clean", &["--no-index", &wheels, "vramp"])
}

/// Installs the package as the README says, so that pip runs cargo.
pub fn check_folder(shell: &Shell) -> [Cmd<'_>; 4] {
    try_alone(shell, "target/clean-folder", &[&format!("./{PACKAGE}")])
}

fn try_alone<'a>(shell: &'a Shell, clean: &str, what: &[&str]) -> [Cmd<'a>; 4] {
    [
        cmd!(shell, "python3 -m venv --clear {clean}"),
        cmd!(shell, "{clean}/bin/pip install -q {what...}").env_remove("VRAMP_PREBUILT"),
        cmd!(shell, "{clean}/bin/vramp doctor"),
        cmd!(shell, "{clean}/bin/python {PACKAGE}/tests/scripts/alone.py"),
    ]
}

/// Runs the tests on that wheel, which compiles the shim.
pub fn test(shell: &Shell, is_simulated: bool) -> Vec<Cmd<'_>> {
    vec![
        install_into(shell, Path::new(WHEELS), Path::new(SITE)),
        pytest(shell, Path::new("python3"), is_simulated)
            .env("PYTHONPATH", shell.current_dir().join(SITE)),
    ]
}

/// Runs the tests with a Python that can import the package.
pub fn pytest<'a>(shell: &'a Shell, python: &Path, is_simulated: bool) -> Cmd<'a> {
    let runner = format!("{PACKAGE}/tests/on-simulator.sh");
    let runner = [&runner, "target/debug/examples/libsimulated_runtime.so"];
    let runner = &runner[..2 * usize::from(is_simulated)];
    cmd!(shell, "env {runner...} {python} -m pytest -q -p no:cacheprovider {PACKAGE}")
        .env("VRAMP_CACHE_DIR", shell.current_dir().join("target/shims"))
        // Many tests start a Python. Without bytecode, each would compile PyTorch's sources anew.
        .env("PYTHONPYCACHEPREFIX", shell.current_dir().join("target/pycache"))
        .env_remove("PYTHONDONTWRITEBYTECODE")
}
