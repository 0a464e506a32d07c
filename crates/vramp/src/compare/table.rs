//! The figures of each allocator, as text and as JSON.

use std::fmt;

use device_cache::Strategy;
use vramp_trace::Format;

use crate::failure::Failure;
use crate::gpu::Backend;
use crate::output::{counted, size};
use crate::player::Outcome;
use crate::settings::Settings;
use crate::survey::{Refusals, Survey};
use crate::verdict::Verdict;

#[derive(serde::Serialize)]
pub struct Comparison {
    backend: Backend,
    ran_on: String,
    /// The cap on reserved memory in the replays.
    limit_bytes: Option<u64>,
    format: String,
    rows: u64,
    streams: usize,
    peak_requested_bytes: u64,
    allocators: Vec<Row>,
    recorded_refusals: Option<RecordedRefusals>,
    notes: Vec<String>,
    #[serde(skip)]
    strategies: Vec<Strategy>,
}

#[derive(serde::Serialize)]
struct Row {
    name: String,
    /// Whether the figures come from the file, and not from a replay.
    recorded: bool,
    peak_reserved_bytes: u64,
    peak_spilled_bytes: u64,
    /// Unknown if a request was refused or has spilled, since the peak then lacks those bytes.
    waste_bytes: Option<u64>,
    driver_calls: u64,
    /// In the replay, so there is none for a recorded row.
    out_of_memory: Option<u64>,
}

#[derive(serde::Serialize)]
struct RecordedRefusals {
    count: u64,
    last_bytes: u64,
    #[serde(flatten)]
    last: Verdict,
}

impl Comparison {
    /// With PyTorch's own figures, if the file has them. `verdict` is on its last refusal.
    pub fn new(
        survey: &Survey,
        settings: &Settings,
        verdict: Option<Verdict>,
    ) -> Result<Self, Failure> {
        let gpu = &survey.open_gpu(settings)?;
        let original = survey.original.map(|original| Row {
            name: "PyTorch".into(),
            recorded: true,
            peak_reserved_bytes: original.peak_reserved_bytes,
            peak_spilled_bytes: 0,
            waste_bytes: original.peak_reserved_bytes.checked_sub(survey.peak_requested),
            driver_calls: original.segment_changes,
            out_of_memory: None,
        });
        let (strategies, mut notes) = (super::strategies_for(gpu), survey.notes.clone());
        let Refusals { count, ref kept } = survey.refusals;
        let recorded_refusals = (kept.last().zip(verdict))
            .map(|(refusal, last)| RecordedRefusals { count, last_bytes: refusal.bytes, last });
        if count > 0 {
            let requests = counted(count, "request");
            let note =
                format!("the recorded program was refused {requests}, which the table leaves out");
            notes.insert(0, note);
        }
        if survey.format == Format::Rmm {
            notes.push(
                "the log does not say what RMM reserved, so RMM's own waste is unknown".into(),
            );
        }
        if survey.has_graph_pools {
            notes.push("graph pools cache pages under paged, and segments under the others".into());
        }
        if survey.stream_ids.len() > 1 && survey.format == Format::Torch {
            notes.push(
                "by default freed memory stays with its stream, as it does under PyTorch".into(),
            );
        } else if survey.stream_ids.len() > 1 && gpu.lag == 0 {
            notes.push(
                "the GPU is idle here; on a busy one, several streams need more (see --lag)".into(),
            );
        }
        if !strategies.contains(&Strategy::DriverPool) {
            notes.push("driver-pool is left out: only a real driver can give its figures".into());
        }
        if !strategies.contains(&Strategy::Paged) {
            notes.push("paged is left out: this GPU cannot map memory; see `vramp doctor`".into());
        }
        Ok(Self {
            backend: gpu.backend(),
            ran_on: gpu.describe(),
            limit_bytes: settings.limit()?,
            format: survey.format.to_string(),
            rows: survey.calls,
            streams: survey.stream_ids.len(),
            peak_requested_bytes: survey.peak_requested,
            allocators: original.into_iter().collect(),
            recorded_refusals,
            notes,
            strategies,
        })
    }

    pub fn backend(&self) -> Backend {
        self.backend
    }

    /// Those that are to be replayed and added.
    pub fn strategies(&self) -> &[Strategy] {
        &self.strategies
    }

    pub fn add(&mut self, outcome: &Outcome) {
        let (reserved, spilled) = (outcome.totals.peak.reserved, outcome.totals.peak_spilled);
        if spilled > 0 {
            let (strategy, spilled) = (outcome.strategy, size(spilled));
            self.notes.push(format!("{strategy} also spills up to {spilled} to the host"));
        }
        let waste = reserved.checked_sub(self.peak_requested_bytes);
        self.allocators.push(Row {
            name: outcome.strategy.to_string(),
            recorded: false,
            peak_reserved_bytes: reserved,
            peak_spilled_bytes: spilled,
            waste_bytes: waste.filter(|_| outcome.refusals == 0 && spilled == 0),
            driver_calls: outcome.totals.driver_calls,
            out_of_memory: Some(outcome.refusals),
        });
    }

    fn cells(&self, row: &Row) -> [String; 6] {
        let ratio = row.peak_reserved_bytes as f64 / self.peak_requested_bytes as f64;
        let waste = row.waste_bytes.filter(|_| ratio.is_finite());
        [
            format!("{}{}", row.name, if row.recorded { " (recorded)" } else { "" }),
            size(row.peak_reserved_bytes),
            waste.map_or("-".into(), |_| format!("{ratio:.3}")),
            waste.map_or("-".into(), size),
            row.driver_calls.to_string(),
            row.out_of_memory.map_or("-".into(), |count| count.to_string()),
        ]
    }
}

impl fmt::Display for Comparison {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (calls, streams) = (counted(self.rows, "call"), counted(self.streams as u64, "stream"));
        writeln!(f, "file            {}, {calls} on {streams}", self.format)?;
        writeln!(f, "peak requested  {}", size(self.peak_requested_bytes))?;
        writeln!(f, "replayed on     {}", self.ran_on)?;
        if let Some(limit) = self.limit_bytes {
            writeln!(f, "limit           {} reserved, in each replay", size(limit))?;
        }
        writeln!(f)?;
        let header = ["", "peak reserved", "x requested", "waste", "driver calls", "refused"];
        let rows = self.allocators.iter().map(|row| self.cells(row));
        for [name, reserved, ratio, waste, calls, refused] in
            std::iter::once(header.map(String::from)).chain(rows)
        {
            writeln!(f, "{name:<18}{reserved:>15}{ratio:>13}{waste:>13}{calls:>14}{refused:>9}")?;
        }
        if let Some(RecordedRefusals { last_bytes, last, .. }) = &self.recorded_refusals {
            writeln!(f, "\nlast refusal    {}: {}", size(*last_bytes), last.title)?;
            writeln!(f, "why             {}\nwhat helps      {}", last.reason, last.advice)?;
        }
        self.notes.first().map_or(Ok(()), |_| writeln!(f))?;
        self.notes.iter().try_for_each(|note| writeln!(f, "note: {note}"))
    }
}
