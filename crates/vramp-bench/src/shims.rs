//! Finding the installed peers, and compiling a shim against each.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, anyhow};

use crate::allocator::Allocator;

/// Built in, so that the benchmark is one file to carry.
const HEADER: &str = include_str!("../peers/peer.h");
const TORCH: &str = include_str!("../peers/torch.cpp");
const TORCH_PINNED: &str = include_str!("../peers/torch_pinned.cpp");
const RMM: &str = include_str!("../peers/rmm.cpp");
const CUB: &str = include_str!("../peers/cub.cu");

pub enum Unbuilt {
    NotInstalled(String),
    Failed(anyhow::Error),
}

impl<E: Into<anyhow::Error>> From<E> for Unbuilt {
    fn from(error: E) -> Self {
        Self::Failed(error.into())
    }
}

/// The shim of each allocator, or `None` for one that needs none.
pub fn build_all(allocators: &[Allocator], folder: &Path) -> Vec<Result<Option<PathBuf>, Unbuilt>> {
    std::thread::scope(|scope| {
        let start = |&allocator| scope.spawn(move || build(allocator, folder));
        let builds: Vec<_> = allocators.iter().map(start).collect();
        builds.into_iter().map(|build| build.join().expect("building does not panic")).collect()
    })
}

fn build(allocator: Allocator, folder: &Path) -> Result<Option<PathBuf>, Unbuilt> {
    let (command, source, text) = match allocator {
        Allocator::Vramp | Allocator::DriverPool => return Ok(None),
        Allocator::Torch | Allocator::TorchExpandable => (torch()?, "peer.cpp", TORCH),
        Allocator::RmmPool => (rmm("-UARENA")?, "peer.cpp", RMM),
        Allocator::RmmArena => (rmm("-DARENA")?, "peer.cpp", RMM),
        Allocator::Cub => (cub()?, "peer.cu", CUB),
    };
    compile(command, (source, text), &folder.join(allocator.to_string())).map(Some)
}

/// The shim of PyTorch's cache of pinned memory.
pub fn build_torch_pinned(folder: &Path) -> Result<PathBuf, Unbuilt> {
    let mut command = torch()?;
    command.args(["-ltorch_cpu", "-ltorch_cuda"]);
    compile(command, ("peer.cpp", TORCH_PINNED), &folder.join("torch-pinned"))
}

fn compile(
    mut command: Command,
    (source, text): (&str, &str),
    folder: &Path,
) -> Result<PathBuf, Unbuilt> {
    std::fs::create_dir_all(folder)?;
    std::fs::write(folder.join("peer.h"), HEADER)?;
    std::fs::write(folder.join(source), text)?;
    command.args(["-O2", "-std=c++20", "-shared", "-o", "peer.so", source]).current_dir(folder);
    let output = command.output().context("cannot start the compiler")?;
    if !output.status.success() {
        return Err(anyhow!(
            "its shim did not compile: {}",
            String::from_utf8_lossy(&output.stderr)
        )
        .into());
    }
    Ok(folder.join("peer.so"))
}

fn torch() -> Result<Command, Unbuilt> {
    let (torch, mut command) = (python_package("torch")?, cxx()?);
    command.arg("-DC10_CUDA_NO_CMAKE_CONFIGURE_FILE").arg("-I").arg(torch.join("include"));
    link(&mut command, &torch.join("lib"), &["c10", "c10_cuda"]);
    Ok(command)
}

fn rmm(variant: &str) -> Result<Command, Unbuilt> {
    let (rmm, logger) = (python_package("librmm")?, python_package("rapids_logger")?);
    let mut command = cxx()?;
    for folder in [rmm.join("include/rapids"), rmm.join("include"), logger.join("include")] {
        command.arg("-I").arg(folder);
    }
    link(command.arg(variant), &rmm.join("lib64"), &["rmm"]);
    link(&mut command, &logger.join("lib64"), &["rapids_logger"]);
    Ok(command)
}

fn cub() -> Result<Command, Unbuilt> {
    let mut command = Command::new(program("nvcc")?);
    command.args(["-Xcompiler", "-fPIC,-fno-semantic-interposition"]);
    Ok(command)
}

/// The C++ compiler, with the toolkit that `nvcc` belongs to.
fn cxx() -> Result<Command, Unbuilt> {
    let toolkit = program("nvcc")?.canonicalize()?.with_file_name("..");
    let mut command = Command::new(program("g++")?);
    // The libraries are named before the source that needs them.
    command.args(["-fPIC", "-fno-semantic-interposition", "-Wl,--no-as-needed", "-isystem"]);
    link(command.arg(toolkit.join("include")), &toolkit.join("lib64"), &["cudart"]);
    Ok(command)
}

fn link(command: &mut Command, folder: &Path, libraries: &[&str]) {
    command.arg("-L").arg(folder).args(["-Xlinker", "-rpath", "-Xlinker"]).arg(folder);
    command.args(libraries.iter().map(|library| format!("-l{library}")));
}

fn program(name: &str) -> Result<PathBuf, Unbuilt> {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let found =
        std::env::split_paths(&path).map(|folder| folder.join(name)).find(|it| it.is_file());
    found.ok_or_else(|| Unbuilt::NotInstalled(format!("`{name}` is not on the PATH")))
}

/// The folder of a package that `python3` can import.
fn python_package(name: &str) -> Result<PathBuf, Unbuilt> {
    let script = "import importlib.util as u, sys; print(*u.find_spec(sys.argv[1]).submodule_search_locations)";
    let output = Command::new(program("python3")?).args(["-c", script, name]).output()?;
    if !output.status.success() {
        return Err(Unbuilt::NotInstalled(format!("python3 has no package `{name}`")));
    }
    Ok(Path::new(String::from_utf8(output.stdout)?.trim()).canonicalize()?)
}
