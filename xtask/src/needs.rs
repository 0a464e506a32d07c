//! What a check needs of the machine.

use anyhow::{Result, ensure};
use cudarc::driver::CudaContext;
use xshell::{Shell, cmd};

#[derive(Clone, Copy)]
pub enum Need {
    Gpu,
    Cublas,
    Chromium,
    /// Compute capability 9.0 or later.
    Hopper,
    Hwloc,
    /// Python with these modules.
    Python(&'static [&'static str]),
    PythonLinters,
    Qemu,
    Root,
}

impl Need {
    pub const WHEEL: Self = Self::Python(&["pip", "ensurepip", "hatchling"]);
    pub const PYTORCH: Self = Self::Python(&["torch", "pytest"]);

    /// The error says what is missing.
    pub fn check(self, shell: &Shell) -> Result<()> {
        if matches!(self, Self::Gpu | Self::Cublas | Self::Hopper) {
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
            Self::PythonLinters => {
                let runs =
                    |name| cmd!(shell, "{name} --version").quiet().ignore_stdout().run().is_ok();
                ensure!(runs("ruff") && runs("mypy"), "ruff or mypy is not on the PATH");
            }
            Self::Chromium => {
                let program = shell.var("CHROMIUM").unwrap_or("chromium".into());
                let version = cmd!(shell, "{program} --version").quiet().ignore_stderr().read();
                ensure!(version.is_ok(), "chromium is not on the PATH, nor named by CHROMIUM");
            }
            Self::Root => ensure!(cmd!(shell, "id -u").read()? == "0", "this user is not root"),
            Self::Qemu => drop(crate::numa::Tools::find(shell)?),
            Self::Cublas => {
                // SAFETY: loading the library runs only its own initialisers.
                let is_present = unsafe { cudarc::cublas::sys::is_culib_present() };
                ensure!(is_present, "cuBLAS is not on the library path");
            }
            Self::Hopper => {
                let (major, minor) = CudaContext::new(0)?.compute_capability()?;
                ensure!(major >= 9, "compute capability {major}.{minor} is below 9.0");
            }
        }
        Ok(())
    }
}
