//! The flags that say how a file is replayed.

use bytesize::ByteSize;
use device_cache::{Config, Reuse};
use vramp_trace::Format;

use crate::failure::Failure;
use crate::gpu::{Backend, Gpu, MAX_CAPACITY, MIN_CAPACITY, Simulation};

#[derive(clap::Args)]
pub struct Settings {
    /// Where to run [default: a GPU if there is one, else the simulator]
    #[arg(long)]
    backend: Option<Backend>,
    /// Cap reserved memory, as in 16GiB or 512MiB
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    limit: Option<usize>,
    /// Settings as in VRAMP_CONF, which they override
    #[arg(long, value_name = "KEY:VALUE,...")]
    conf: Option<String>,
    /// Keep the simulated GPU this many calls behind the host
    #[arg(long, value_name = "N")]
    lag: Option<u64>,
    /// The simulated GPU's memory [default: that of a recorded trace's GPU, else 80GiB]
    #[arg(long, value_name = "SIZE", value_parser = parse_capacity)]
    capacity: Option<usize>,
}

impl Settings {
    /// As with the one flag `--backend sim`.
    pub fn simulated() -> Self {
        Self { backend: Some(Backend::Sim), limit: None, conf: None, lag: None, capacity: None }
    }

    pub fn config(&self) -> Result<Config, Failure> {
        self.with_flags(config_from_env()?)
    }

    /// As `config`, for saying what vramp would have done for the program that wrote a file. Under
    /// PyTorch, freed memory stays with its stream by default.
    pub fn config_for(&self, format: Format) -> Result<Config, Failure> {
        if format != Format::Torch {
            return self.config();
        }
        let from_env = std::env::var_os("VRAMP_CONF").unwrap_or_default();
        let config = Config::new().reuse(Reuse::Never).apply(&from_env.to_string_lossy())?;
        self.with_flags(without_files(config))
    }

    /// The cap on reserved memory, whether `--limit`, `--conf` or `VRAMP_CONF` set it.
    pub fn limit(&self) -> Result<Option<u64>, Failure> {
        Ok(self.config()?.limit_bytes().map(|limit| limit as u64))
    }

    /// How many calls a simulated GPU is behind the host.
    pub fn lag(&self) -> u64 {
        self.lag.unwrap_or(0)
    }

    /// `memory` is what the file suggests for a simulated GPU.
    pub fn open_gpu(&self, memory: Option<u64>) -> Result<Gpu, Failure> {
        let is_asked_for = self.lag.is_some() || self.capacity.is_some();
        let backend = match self.backend {
            Some(Backend::Cuda) if is_asked_for => {
                return Err(Failure::Usage("--lag and --capacity need --backend sim"));
            }
            backend => backend.or(is_asked_for.then_some(Backend::Sim)),
        };
        let capacity = self.capacity.or(memory.and_then(|memory| memory.try_into().ok()));
        if backend != Some(Backend::Cuda) && capacity.is_some_and(|bytes| bytes < MIN_CAPACITY) {
            return Err(Failure::Usage(
                "the `device` row gives the GPU less than 4 MiB; correct it, or use --capacity",
            ));
        }
        Gpu::open(backend, Simulation { lag: self.lag(), capacity })
    }

    fn with_flags(&self, config: Config) -> Result<Config, Failure> {
        let config = config.apply(self.conf.as_deref().unwrap_or(""))?;
        Ok(self.limit.into_iter().fold(config, Config::limit).exact_peaks(true))
    }
}

pub fn config_from_env() -> Result<Config, Failure> {
    Ok(without_files(Config::from_env()?))
}

/// The variable may still be set from a run that was recorded.
fn without_files(config: Config) -> Config {
    config.record("").oom_snapshot("")
}

fn parse_size(text: &str) -> Result<usize, &'static str> {
    let size = text.parse::<ByteSize>().ok().filter(|size| size.0 < u64::MAX);
    size.and_then(|size| size.0.try_into().ok()).ok_or("expected a size such as 16GiB or 512MiB")
}

fn parse_capacity(text: &str) -> Result<usize, &'static str> {
    let is_in_range = |size: &usize| (MIN_CAPACITY..=MAX_CAPACITY).contains(size);
    Some(parse_size(text)?).filter(is_in_range).ok_or("expected 4MiB to 4TiB")
}
