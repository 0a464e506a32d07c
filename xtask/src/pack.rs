//! A folder of prebuilt programs that runs on a GPU host.

use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use xshell::{Shell, cmd};

use crate::needs::Need;
use crate::programs::{self, Kind, Program, RELEASE, release_build};
use crate::{PORTABLE_FEATURES, TEST_PROGRAMS, python, skipping, torch};

const SCRIPT: &str = "run-gpu-checks.sh";

/// `c10` is the Python whose PyTorch the checks of that name are built against.
pub fn run(shell: &Shell, folder: &Path, c10: Option<&Path>, only_c10: bool) -> Result<()> {
    if shell.path_exists(folder) {
        let is_ours = shell.path_exists(folder.join(SCRIPT)) || shell.read_dir(folder)?.is_empty();
        ensure!(is_ours, "{} is neither empty nor an earlier pack", folder.display());
        shell.remove_path(folder)?;
    }
    let script = folder.join(SCRIPT);
    shell.write_file(&script, include_str!("run-gpu-checks.sh"))?;
    std::fs::set_permissions(shell.current_dir().join(&script), PermissionsExt::from_mode(0o755))?;

    if only_c10 {
        release_build(shell).args(["-p", "vramp-c", "--lib"]).run()?;
    } else {
        pack_programs(shell, folder)?;
    }
    if let Some(python) = c10 {
        let library = &Path::new(RELEASE).join("libvramp.so");
        torch::pack_c10(shell, python, library, &folder.join("c10"))?;
    }
    println!("Copy {} to the GPU host, and run {SCRIPT} there.", folder.display());
    Ok(())
}

fn pack_programs(shell: &Shell, folder: &Path) -> Result<()> {
    let selection =
        ["--workspace", "--exclude", "xtask", "--lib", "--bins", "--examples", "--tests"];
    let build = release_build(shell).args(selection).arg(PORTABLE_FEATURES);
    for Program { path: executable, kind } in &programs::built_by(build)? {
        let kind = match kind {
            Kind::Test if !has_gpu_tests(shell, executable)? => continue,
            Kind::Test => "tests",
            Kind::Example => "examples",
            Kind::Binary => "bin",
        };
        let name = executable.file_name().context("an executable has no name")?;
        shell.copy_file(executable, shell.create_dir(folder.join(kind))?.join(name))?;
    }
    let traces = shell.create_dir(folder.join("traces"))?;
    shell.read_dir("traces")?.iter().try_for_each(|trace| shell.copy_file(trace, &traces))?;
    let programs = shell.create_dir(folder.join("programs"))?;
    let mut sources = shell.read_dir(TEST_PROGRAMS)?.into_iter().filter(|path| path.is_file());
    sources.try_for_each(|source| shell.copy_file(source, &programs))?;
    match Need::WHEEL.check(shell) {
        Ok(()) => pack_python(shell, &folder.join("python"))?,
        Err(why) => println!("The Python package and the C library are left out: {why}."),
    }
    Ok(())
}

/// The wheel has the C library and its header too.
fn pack_python(shell: &Shell, folder: &Path) -> Result<()> {
    python::build_wheel(shell, Path::new(RELEASE), folder).run()?;
    let parts = [
        "tests",
        "benchmark",
        "examples",
        "pyproject.toml",
        "../vramp-c/tests/program.c",
        "../vramp-c/tests/spill.c",
    ];
    let parts = parts.map(|part| format!("{}/{part}", python::PACKAGE));
    Ok(cmd!(shell, "cp -r {parts...} {folder}").run()?)
}

fn has_gpu_tests(shell: &Shell, executable: &Path) -> Result<bool> {
    // The script has its own ways to run the contract of `vramp run` and the server, whose tests need the repository.
    let others = skipping(&["python_reads", "browser::", "run::", "compiled_kernels"]);
    Ok(cmd!(shell, "{executable} --list --ignored {others...}").read()?.contains(": test"))
}
