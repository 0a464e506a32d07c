//! Memory and driver calls on the simulator, beside the model of expandable segments.

use anyhow::Result;
use device_cache::Config;
use gpu_sys::sim::{self, Simulator};

use super::expandable::Expandable;
use crate::cache::replay::{Action, Trace};
use crate::subjects::Subject;
use crate::subjects::ours::Ours;

/// That of an H200.
const CAPACITY: usize = 140 << 30;

/// What one pass cost an allocator.
pub struct Cost {
    pub peak_reserved: f64,
    pub driver_calls: f64,
    /// What a trim at the end of the pass leaves.
    pub after_trim: f64,
}

/// `None` if a request is refused.
pub fn of_vramp(trace: &Trace, config: Config) -> Result<Option<Cost>> {
    let simulator = Simulator::with_config(sim::Config::new().capacity(CAPACITY));
    let device = simulator.driver().device(0)?;
    let streams = (0..trace.streams).map(|_| device.new_stream()).collect::<Result<_, _>>()?;
    let mut ours = Ours::new(streams, config)?;
    ours.reset(0)?;
    trace.before_cleanup(&ours, || {
        let (stats, _) = (ours.stats(), ours.trim()?);
        Ok(Cost {
            peak_reserved: stats.peak_reserved_bytes as f64,
            driver_calls: stats.driver_calls as f64,
            after_trim: ours.stats().reserved_bytes as f64,
        })
    })
}

/// The same for the model.
pub fn of_peer(trace: &Trace, limit: Option<usize>) -> Option<Cost> {
    let mut model = Expandable::new(limit.unwrap_or(CAPACITY) as u64);
    let mut starts = vec![0; trace.slots];
    for row in &trace.rows {
        let (start, bytes, stream) =
            (&mut starts[row.slot as usize], row.bytes as u64, row.stream.into());
        match row.action {
            Action::Alloc => *start = model.alloc(bytes, stream)?,
            Action::Free => model.free(*start, bytes, stream),
            Action::Trim => model.trim(),
        }
    }
    let (peak_reserved, driver_calls) = (model.peak_reserved as f64, model.driver_calls as f64);
    model.trim();
    Some(Cost { peak_reserved, driver_calls, after_trim: model.reserved as f64 })
}
