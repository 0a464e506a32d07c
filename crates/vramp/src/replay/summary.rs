//! The result of a replay, as text and as JSON.

use std::fmt;

use bytesize::ByteSize;

use super::player::Outcome;
use crate::gpu::{Backend, Gpu};

#[derive(serde::Serialize)]
pub struct Summary {
    backend: Backend,
    device: String,
    #[serde(skip)]
    fallback_reason: Option<String>,
    strategy: String,
    rows: u64,
    streams: usize,
    peak_requested_bytes: usize,
    peak_allocated_bytes: usize,
    peak_reserved_bytes: usize,
    driver_calls: u64,
    pages_moved: u64,
    out_of_memory: u64,
    first_refusal: Option<String>,
    verified: bool,
    hazards: u64,
    first_hazard: Option<String>,
    leaked_resources: usize,
}

impl Summary {
    pub fn new(gpu: &Gpu, verified: bool, outcome: Outcome, leaked_resources: usize) -> Self {
        let Outcome { stats, wrong_words, .. } = outcome;
        let simulator = gpu.simulator.as_ref();
        let first_hazard = simulator
            .and_then(|simulator| simulator.hazards().first().map(ToString::to_string))
            .or_else(|| (wrong_words > 0).then(|| format!("{wrong_words} words were overwritten")));
        Self {
            backend: gpu.backend(),
            device: gpu.device.name().into(),
            fallback_reason: gpu.fallback_reason.as_ref().map(ToString::to_string),
            strategy: outcome.strategy.to_string(),
            rows: outcome.rows,
            streams: outcome.streams,
            peak_requested_bytes: stats.peak_requested_bytes,
            peak_allocated_bytes: stats.peak_allocated_bytes,
            peak_reserved_bytes: stats.peak_reserved_bytes,
            driver_calls: stats.driver_calls,
            pages_moved: stats.pages_moved,
            out_of_memory: outcome.refusals,
            first_refusal: outcome.first_refusal,
            verified,
            hazards: wrong_words + simulator.map_or(0, |simulator| simulator.hazard_count()),
            first_hazard,
            leaked_resources,
        }
    }

    pub fn is_clean(&self) -> bool {
        self.out_of_memory == 0 && self.hazards == 0 && self.leaked_resources == 0
    }
}

impl fmt::Display for Summary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let aside =
            |text: &Option<String>| text.as_ref().map_or(String::new(), |it| format!(" ({it})"));
        let size = |bytes: usize| format!("{:.2}", ByteSize(bytes as u64));
        let (requested, reserved) = (self.peak_requested_bytes, self.peak_reserved_bytes);
        let ratio = (requested > 0)
            .then(|| format!("{:.3} x requested", reserved as f64 / requested as f64));
        let backend = match self.backend {
            Backend::Cuda => format!("cuda, {}", self.device),
            Backend::Sim => format!("sim, a simulated GPU{}", aside(&self.fallback_reason)),
        };
        let hazards = match (self.backend, self.verified) {
            (Backend::Cuda, false) => "not checked (see --verify)".into(),
            _ => format!("{}{}", self.hazards, aside(&self.first_hazard)),
        };
        let plural = if self.streams == 1 { "" } else { "s" };
        let lines = [
            ("backend", backend),
            ("strategy", self.strategy.clone()),
            ("trace", format!("{} rows on {} stream{plural}", self.rows, self.streams)),
            ("peak requested", size(requested)),
            ("peak reserved", format!("{}{}", size(reserved), aside(&ratio))),
            ("driver calls", self.driver_calls.to_string()),
            ("pages moved", self.pages_moved.to_string()),
            ("out of memory", format!("{}{}", self.out_of_memory, aside(&self.first_refusal))),
            ("hazards", hazards),
            ("leaked", self.leaked_resources.to_string()),
        ];
        lines.iter().try_for_each(|(label, value)| writeln!(f, "{label:<16}{value}"))
    }
}
