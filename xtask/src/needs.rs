//! What a check needs of the machine.

use anyhow::{Result, ensure};
use cudarc::driver::CudaContext;
use xshell::{Shell, cmd};

use crate::qemu::Tools;

/// The releases of PyTorch that the shim supports, as `_releases.py` in the package says.
pub const RELEASES: [&str; 7] = ["2.10", "2.11", "2.12", "2.13", "2.14", "2.15", "2.16"];

/// Reads torch's file of versions, since importing all of torch takes seconds.
const TORCH_VERSION: &str = "import importlib.util, runpy
folder = importlib.util.find_spec('torch').submodule_search_locations[0]
found = runpy.run_path(folder + '/version.py')
print(found['__version__'], found['cuda'])";

#[derive(Clone, Copy)]
pub enum Need {
    Gpu,
    Cublas,
    Nvrtc,
    Chromium,
    /// Compute capability 9.0 or later.
    Hopper,
    Hwloc,
    /// Python with these modules.
    Python(&'static [&'static str]),
    /// These on the `PATH`. Each must know `--version`.
    Programs(&'static [&'static str]),
    /// A release that the shim supports, with CUDA's headers, and a compiler.
    PyTorch,
    Qemu,
    Root,
}

impl Need {
    pub const WHEEL: Self = Self::Python(&["pip", "ensurepip", "hatchling"]);

    /// The error says what is missing.
    pub fn check(self, shell: &Shell) -> Result<()> {
        if matches!(self, Self::Gpu | Self::Cublas | Self::Nvrtc | Self::Hopper) {
            gpu_sys::Driver::cuda()?;
        }
        match self {
            Self::Gpu => {}
            Self::Hwloc => {
                let found = cmd!(shell, "pkg-config --exists hwloc libudev").quiet().run();
                ensure!(found.is_ok(), "pkg-config, libhwloc-dev or libudev-dev is not installed");
            }
            Self::Python(modules) => {
                let run = |code| cmd!(shell, "python3 -c {code}").quiet().ignore_stderr().run();
                ensure!(run("pass".into()).is_ok(), "python3 is not on the PATH");
                for module in modules {
                    let find =
                        format!("import importlib.util as it; assert it.find_spec('{module}')");
                    ensure!(run(find).is_ok(), "python3 lacks the module {module}");
                }
            }
            Self::Programs(names) => {
                for name in names {
                    let version = cmd!(shell, "{name} --version").quiet().ignore_stdout().run();
                    ensure!(version.is_ok(), "{name} is not on the PATH");
                }
            }
            Self::PyTorch => {
                Self::Python(&["torch", "pytest"]).check(shell)?;
                Self::Programs(&["c++"]).check(shell)?;
                let version = cmd!(shell, "python3 -c {TORCH_VERSION}").quiet().read()?;
                let is_supported = RELEASES.iter().any(|it| version.starts_with(&format!("{it}.")))
                    && [" 12.", " 13."].iter().any(|cuda| version.contains(cuda));
                let [oldest, .., newest] = RELEASES;
                ensure!(
                    is_supported,
                    "torch and its CUDA are {version}, not {oldest} to {newest} for CUDA 12 or 13"
                );
            }
            Self::Chromium => {
                let program = shell.var("CHROMIUM").unwrap_or("chromium".into());
                let version = cmd!(shell, "{program} --version").quiet().ignore_stderr().read();
                ensure!(version.is_ok(), "chromium is not on the PATH, nor named by CHROMIUM");
            }
            Self::Root => ensure!(cmd!(shell, "id -u").read()? == "0", "this user is not root"),
            Self::Qemu => drop(Tools::find(shell)?),
            Self::Cublas => {
                // SAFETY: loading the library runs only its own initialisers.
                let is_present = unsafe { cudarc::cublas::sys::is_culib_present() };
                ensure!(is_present, "cuBLAS is not on the library path");
            }
            Self::Nvrtc => {
                // SAFETY: as above.
                let is_present = unsafe { cudarc::nvrtc::sys::is_culib_present() };
                ensure!(is_present, "NVRTC is not on the library path");
            }
            Self::Hopper => {
                let (major, minor) = CudaContext::new(0)?.compute_capability()?;
                ensure!(major >= 9, "compute capability {major}.{minor} is below 9.0");
            }
        }
        Ok(())
    }
}
