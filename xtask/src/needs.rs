//! What a check needs of the machine.

use anyhow::{Result, ensure};
use cudarc::driver::CudaContext;
use xshell::{Shell, cmd};

#[derive(Clone, Copy)]
pub enum Need {
    Gpu,
    Cublas,
    /// Compute capability 9.0 or later.
    Hopper,
    Hwloc,
    Qemu,
}

impl Need {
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
