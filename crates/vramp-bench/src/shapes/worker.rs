//! Memory and time of one allocator on a GPU.

use anyhow::{Context, Result};
use cudarc::driver::CudaContext;
use gpu_sys::Device;
use serde::{Deserialize, Serialize};

use crate::allocator::Allocator;
use crate::args::Args;
use crate::cache::figures::Replayed;
use crate::cache::replay::{self, Trace};
use crate::subjects::Subject;
use crate::subjects::ours::{Ours, as_under_pytorch};
use crate::subjects::shim::Shim;

#[derive(Serialize, Deserialize)]
pub struct Figures {
    pub replayed: Replayed,
    /// What a trim at the end of the first pass leaves.
    pub after_trim: usize,
}

/// For each trace, `None` if it ran out of memory.
pub fn measure(
    allocator: Allocator,
    args: &Args,
    traces: &[Trace],
) -> Result<Vec<Option<Figures>>> {
    let device = args.driver()?.device(0)?;
    let _context = (!args.simulated).then(|| CudaContext::new(0)).transpose()?;
    let stream_count = traces.iter().map(|trace| trace.streams).fold(1, usize::max);
    let streams = (0..stream_count).map(|_| device.new_stream()).collect::<Result<_, _>>()?;
    match allocator {
        Allocator::Vramp => run(Ours::new(streams, as_under_pytorch()?)?, &device, traces),
        _ => run(Shim::load(args.shim.as_deref().context("no shim")?, streams)?, &device, traces),
    }
}

fn run(
    mut subject: impl Subject,
    device: &Device,
    traces: &[Trace],
) -> Result<Vec<Option<Figures>>> {
    let all = replay::measure(&mut subject, device, traces, false)?;
    let with_trim = |(trace, replayed): (&Trace, Option<Replayed>)| {
        subject.reset(0)?;
        let free_before = device.memory_info()?.free;
        let after_trim = trace.before_cleanup(&subject, || {
            subject.trim()?;
            Ok(free_before.saturating_sub(device.memory_info()?.free))
        })?;
        Ok(replayed.zip(after_trim).map(|(replayed, after_trim)| Figures { replayed, after_trim }))
    };
    traces.iter().zip(all.into_iter().map(|it| it.replayed)).map(with_trim).collect()
}
