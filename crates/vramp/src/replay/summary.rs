//! The result of a replay, as text and as JSON.

use std::fmt;

use device_cache::Strategy;
use vramp_trace::Reader;

use crate::gpu::{Backend, Gpu};
use crate::output::{counted, size};
use crate::player::Outcome;

#[derive(serde::Serialize)]
pub struct Summary {
    backend: Backend,
    device: String,
    #[serde(skip)]
    ran_on: String,
    #[serde(skip)]
    fallback_reason: Option<String>,
    strategy: String,
    format: String,
    rows: u64,
    streams: usize,
    peak_requested_bytes: u64,
    peak_allocated_bytes: u64,
    peak_reserved_bytes: u64,
    peak_spilled_bytes: u64,
    pytorch_peak_reserved_bytes: Option<u64>,
    driver_calls: u64,
    pages_moved: u64,
    out_of_memory: u64,
    first_refusal: Option<String>,
    verified: bool,
    hazards: u64,
    first_hazard: Option<String>,
    leaked_resources: usize,
    notes: Vec<String>,
}

impl Summary {
    pub fn new(gpu: &Gpu, reader: &Reader<'_>, verified: bool, outcome: Outcome) -> Self {
        let mut notes: Vec<_> = reader.notes().iter().map(ToString::to_string).collect();
        if outcome.refusals > 0 {
            let advice = gpu.simulator.as_ref().map_or("", |_| "; see --capacity and --limit");
            notes.push(format!("the peaks leave out the requests that were refused{advice}"));
        }
        if gpu.simulator.is_some() && outcome.strategy == Strategy::DriverPool {
            notes.push("only a real driver can say what driver-pool reserves".into());
        }
        Self {
            backend: gpu.backend(),
            device: gpu.device.name().into(),
            ran_on: gpu.describe(),
            fallback_reason: gpu.fallback_reason.as_ref().map(ToString::to_string),
            strategy: outcome.strategy.to_string(),
            format: reader.format().to_string(),
            rows: outcome.rows,
            streams: reader.stream_ids().len(),
            peak_requested_bytes: outcome.peak_requested,
            peak_allocated_bytes: outcome.totals.peak.allocated,
            peak_reserved_bytes: outcome.totals.peak.reserved,
            peak_spilled_bytes: outcome.totals.peak_spilled,
            pytorch_peak_reserved_bytes: reader.original().map(|it| it.peak_reserved_bytes),
            driver_calls: outcome.totals.driver_calls,
            pages_moved: outcome.totals.pages_moved,
            out_of_memory: outcome.refusals,
            first_refusal: outcome.first_refusal,
            verified,
            hazards: outcome.hazards,
            first_hazard: outcome.first_hazard,
            leaked_resources: outcome.leaked_resources,
            notes,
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
        let requested = self.peak_requested_bytes;
        let reserved = |bytes: u64| {
            let ratio = (requested > 0)
                .then(|| format!("{:.3} x requested", bytes as f64 / requested as f64));
            format!("{}{}", size(bytes), aside(&ratio))
        };
        let backend = match self.backend {
            Backend::Cuda => format!("cuda, {}", self.ran_on),
            Backend::Sim => format!("sim, {}{}", self.ran_on, aside(&self.fallback_reason)),
        };
        let hazards = match (self.backend, self.verified) {
            (Backend::Cuda, false) => "not checked (see --verify)".into(),
            _ => format!("{}{}", self.hazards, aside(&self.first_hazard)),
        };
        let (calls, streams) = (counted(self.rows, "call"), counted(self.streams as u64, "stream"));
        let mut lines = vec![
            ("backend", backend),
            ("strategy", self.strategy.clone()),
            ("file", format!("{}, {calls} on {streams}", self.format)),
            ("peak requested", size(requested)),
            ("peak reserved", reserved(self.peak_reserved_bytes)),
        ];
        let spilled = self.peak_spilled_bytes;
        lines.extend(
            (spilled > 0).then(|| ("peak spilled", format!("{} on the host", size(spilled)))),
        );
        lines.extend(self.pytorch_peak_reserved_bytes.map(|it| ("PyTorch's peak", reserved(it))));
        lines.extend([
            ("driver calls", self.driver_calls.to_string()),
            ("pages moved", self.pages_moved.to_string()),
            ("out of memory", format!("{}{}", self.out_of_memory, aside(&self.first_refusal))),
            ("hazards", hazards),
            ("leaked", self.leaked_resources.to_string()),
        ]);
        lines.extend(self.notes.iter().map(|note| ("note", note.clone())));
        lines.iter().try_for_each(|(label, value)| writeln!(f, "{label:<16}{value}"))
    }
}
