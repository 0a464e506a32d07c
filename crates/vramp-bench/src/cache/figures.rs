//! What is measured.

use serde::{Deserialize, Serialize};

use crate::allocator::Allocator;
use crate::sampling::median;

#[derive(Default, Serialize)]
pub struct Run {
    pub measured: Vec<(Allocator, Figures)>,
    pub skipped: Vec<(Allocator, String)>,
    pub failed: Vec<(Allocator, String)>,
}

impl Run {
    pub fn of(&self, wanted: Allocator) -> Option<&Figures> {
        self.measured.iter().find(|(allocator, _)| *allocator == wanted).map(|(_, figures)| figures)
    }

    pub fn peers(&self) -> impl Iterator<Item = &Figures> {
        self.measured
            .iter()
            .filter(|(allocator, _)| *allocator != Allocator::Vramp)
            .map(|(_, it)| it)
    }
}

#[derive(Serialize, Deserialize)]
pub struct Figures {
    pub device: String,
    pub traces: Vec<TraceFigures>,
    pub small_pair_ns: f64,
    pub large_pair_ns: f64,
    pub threaded: Threaded,
    /// For the first trace of several streams.
    pub busy: Option<Busy>,
    /// The rest is measured for vramp alone.
    pub busy_with_waits: Option<Busy>,
    pub scale: Option<Scale>,
    pub launches: Option<Launches>,
}

/// Pairs a second.
#[derive(Serialize, Deserialize)]
pub struct Threaded {
    pub stream_each: f64,
    pub one_stream: f64,
    pub freed_elsewhere: f64,
}

#[derive(Serialize, Deserialize)]
pub struct Busy {
    pub trace: String,
    /// Peak reserved over peak requested: the median, and that of each run.
    pub ratio: f64,
    pub ratios: Vec<f64>,
    /// The share of changes of stream at which the GPU had not finished the last one.
    pub behind: f64,
}

#[derive(Serialize, Deserialize)]
pub struct Launches {
    pub bare_pointer_ns: f64,
    pub kept_buffer_ns: f64,
    pub fresh_buffer_ns: f64,
    pub fresh_cudarc_slice_ns: f64,
    pub overlap_kept_ms: f64,
    pub overlap_fresh_ms: f64,
}

#[derive(Serialize, Deserialize)]
pub struct TraceFigures {
    pub name: String,
    pub streams: usize,
    pub peak_requested: usize,
    /// `None` if the allocator ran out of memory.
    pub replayed: Option<Replayed>,
}

#[derive(Serialize, Deserialize)]
pub struct Replayed {
    /// In the first pass, by the driver's count of free memory.
    pub peak_reserved: usize,
    /// After all passes, counted in the same way.
    pub final_reserved: usize,
    pub first_pass_ms: f64,
    /// Nanoseconds per operation in each pass after the first.
    pub later_passes_ns: Vec<f64>,
    /// Only vramp counts these.
    pub driver_calls: Option<DriverCalls>,
}

impl Replayed {
    pub fn later_ns(&self) -> f64 {
        median(self.later_passes_ns.clone())
    }
}

#[derive(Serialize, Deserialize)]
pub struct DriverCalls {
    pub per_pass: Vec<u64>,
    /// The share of the first pass that lies before its last driver call.
    pub last_at: f64,
}

/// Costs with a thousand live blocks, then with a million.
#[derive(Serialize, Deserialize)]
pub struct Scale {
    pub few_sizes_ns: [f64; 2],
    pub many_sizes_ns: [f64; 2],
    pub host_bytes_per_block: f64,
}

pub fn geometric_mean(values: impl Iterator<Item = f64>) -> Option<f64> {
    let logs: Vec<_> = values.map(f64::ln).collect();
    (!logs.is_empty()).then(|| (logs.iter().sum::<f64>() / logs.len() as f64).exp())
}
