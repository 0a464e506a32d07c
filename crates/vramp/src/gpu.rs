//! Choosing between a real GPU and the simulator.

use gpu_sys::sim::{Config, Progress, Simulator};
use gpu_sys::{Device, Driver, ErrorKind};

use crate::failure::Failure;

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Backend {
    /// The first real GPU
    Cuda,
    /// A simulated GPU of 80 GiB
    Sim,
}

pub struct Gpu {
    pub device: Device,
    pub simulator: Option<Simulator>,
    /// Why the simulator runs, if nobody asked for it.
    pub fallback_reason: Option<gpu_sys::Error>,
}

impl Gpu {
    /// With no `backend`, a lag means the simulator, and otherwise a GPU is used if there is one.
    pub fn open(backend: Option<Backend>, lag: Option<u64>) -> Result<Self, Failure> {
        let fallback_reason = match (backend, lag) {
            (Some(Backend::Cuda), Some(_)) => {
                return Err(Failure::Usage("--lag needs --backend sim"));
            }
            (Some(Backend::Sim), _) | (None, Some(_)) => None,
            (_, None) => match Driver::cuda().and_then(|driver| driver.device(0)) {
                Ok(device) => return Ok(Self { device, simulator: None, fallback_reason: None }),
                Err(error) if backend.is_none() && is_absence(&error) => Some(error),
                Err(error) => return Err(Failure::NoGpu(error)),
            },
        };
        let simulator =
            Simulator::with_config(Config::new().progress(Progress::Lag(lag.unwrap_or(0))));
        Ok(Self {
            device: simulator.driver().device(0)?,
            simulator: Some(simulator),
            fallback_reason,
        })
    }

    pub fn backend(&self) -> Backend {
        if self.simulator.is_some() { Backend::Sim } else { Backend::Cuda }
    }

    /// Waits for the device, and counts what has not been given back.
    pub fn leaked_resources(&self) -> gpu_sys::Result<usize> {
        self.device.synchronize()?;
        let by_driver = self.simulator.as_ref().map_or(0, |simulator| simulator.ledger().total());
        Ok(by_driver.max(self.device.resources().total()))
    }
}

fn is_absence(error: &gpu_sys::Error) -> bool {
    matches!(error.kind(), ErrorKind::NoDriver | ErrorKind::NoDevice)
}
