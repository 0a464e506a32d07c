//! The PyTorch tests on the simulator, once for each release of PyTorch.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use xshell::{Cmd, Shell, cmd};

use crate::matrix::{self, Row, row};
use crate::needs::Need;
use crate::python::{self, PACKAGE};

/// A virtual environment with one release of PyTorch.
struct Environment<'a> {
    shell: &'a Shell,
    release: &'a str,
    folder: PathBuf,
    /// uv links the files of packages from its cache, so environments share CUDA's libraries.
    has_uv: bool,
}

pub fn run(shell: &Shell, releases: &[String], pytest_flags: &[String]) -> Result<()> {
    Need::Python(&[]).check(shell)?;
    Need::Programs(&["c++"]).check(shell)?;
    let targets = ["--lib", "--bins", "--example", "simulated_runtime"];
    cmd!(shell, "cargo build --locked -p vramp -p vramp-c --features=vramp-c/sim {targets...}")
        .run()?;
    let has_uv = Need::Programs(&["uv"]).check(shell).is_ok();
    let test = |release| {
        let folder = shell.current_dir().join("target/torch").join(release);
        Environment { shell, release, folder, has_uv }.test(pytest_flags)
    };
    matrix::run(shell, releases.iter().map(String::as_str).map(test).collect(), Vec::new(), false)
}

/// Builds the program that checks the shim on PyTorch's `c10` libraries alone, with the PyTorch of
/// `python`. It is put in `folder` with every library that it needs but the driver.
pub fn pack_c10(shell: &Shell, python: &Path, library: &Path, folder: &Path) -> Result<()> {
    ensure!(shell.path_exists(python), "there is no Python at {}", python.display());
    let (built, root) = (shell.create_temp_dir()?, shell.current_dir());
    let built = built.path();
    cmd!(shell, "{python} -B {PACKAGE}/tests/c10/build.py {built} {library}")
        .env("PYTHONPATH", root.join(PACKAGE).join("src"))
        .env("CPATH", root.join("crates/vramp-c/include"))
        .run()
        .context("building the c10 checks needs a supported PyTorch and a C++ compiler")?;
    let folder = shell.create_dir(folder)?;
    // This follows the links to the libraries.
    Ok(shell.read_dir(built)?.iter().try_for_each(|file| shell.copy_file(file, &folder))?)
}

impl<'a> Environment<'a> {
    fn test(&self, pytest_flags: &[String]) -> Row {
        let (Self { shell, release, folder, .. }, python) = (self, &self.python());
        let (torch, wheels) = (format!("torch=={release}.*"), folder.join("wheels"));
        let mut commands = Vec::new();
        if !python.exists() {
            commands.push(match self.has_uv {
                true => cmd!(shell, "uv venv -q --clear --python python3 {folder}"),
                false => cmd!(shell, "python3 -m venv --clear {folder}"),
            });
        }
        if !self.has_uv {
            // uv may have made the environment, and leaves pip out.
            commands.push(cmd!(shell, "{python} -m ensurepip"));
        }
        let reinstall = if self.has_uv { "--reinstall" } else { "--force-reinstall" };
        let prebuilt = shell.current_dir().join("target/debug");
        commands.extend([
            self.install().args([&torch, "pytest", "numpy", "hatchling"]),
            cmd!(
                shell,
                "env -C {PACKAGE} {python} -m hatchling build -t wheel --clean -d {wheels}"
            )
            .env("VRAMP_PREBUILT", prebuilt),
            self.install().args([reinstall, "--no-index", "vramp", "--find-links"]).arg(&wheels),
            python::pytest(shell, python, true).args(pytest_flags),
        ]);
        row(format!("PyTorch {release}"), commands)
    }

    fn python(&self) -> PathBuf {
        self.folder.join("bin/python")
    }

    fn install(&self) -> Cmd<'a> {
        let python = self.python();
        match self.has_uv {
            true => cmd!(self.shell, "uv pip install -q --python {python}"),
            false => cmd!(self.shell, "{python} -m pip install -q --no-compile"),
        }
    }
}
