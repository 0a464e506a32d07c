//! All measurements of one allocator.

use anyhow::{Context, Result};
use cudarc::driver::CudaContext;
use gpu_sys::Device;
use serde::{Deserialize, Serialize};

use super::library::CLibrary;
use super::scale;
use crate::allocator::Allocator;
use crate::args::Args;
use crate::cache::pairs::pair_ns;
use crate::cache::replay::{LATER_PASSES, Trace, roomy_pool};
use crate::cache::threads::{Enter, THREADS, side_by_side};
use crate::sampling::{ROUNDS, median};
use crate::subjects::Subject;
use crate::subjects::{driver_pool::DriverPool, shim::Shim};

pub const THREAD_COUNTS: [usize; 2] = [4, THREADS];

#[derive(Serialize, Deserialize)]
pub struct Figures {
    /// For each trace, the median time of an operation in the passes after the first.
    pub later_ns: Vec<f64>,
    pub pair_ns: f64,
    /// For each of `THREAD_COUNTS`.
    pub pairs_per_second: [f64; 2],
    /// Measured for vramp alone.
    pub by_count: Vec<(String, [f64; 2])>,
}

pub fn measure(allocator: Allocator, args: &Args, traces: &[Trace]) -> Result<Figures> {
    let (device, shim) =
        (args.driver()?.device(0)?, args.shim.as_deref().context("it needs a library"));
    // Every thread has the context current, as in a program that launches kernels.
    let context = (!args.simulated).then(|| CudaContext::new(0)).transpose()?;
    let enter = || Ok(context.iter().try_for_each(|context| context.bind_to_thread())?);
    let stream_count = traces.iter().map(|trace| trace.streams).fold(THREADS, usize::max);
    let streams: Vec<_> =
        (0..stream_count).map(|_| device.new_stream()).collect::<Result<_, _>>()?;
    match allocator {
        Allocator::Vramp => {
            let mut library = CLibrary::load(shim?, &streams, args.simulated)?;
            let figures = time(&mut library, &device, traces, &enter)?;
            let by_count = scale::measure(&library, (!args.simulated).then(|| &streams[1]))?;
            Ok(Figures { by_count, ..figures })
        }
        Allocator::DriverPool => time(&mut DriverPool(streams), &device, traces, &enter),
        _ => time(&mut Shim::load(shim?, streams)?, &device, traces, &enter),
    }
}

fn time(
    subject: &mut impl Subject,
    device: &Device,
    traces: &[Trace],
    enter: Enter<'_>,
) -> Result<Figures> {
    let mut later_ns = Vec::new();
    for trace in traces {
        subject.reset(roomy_pool(device))?;
        let pass = |_| -> Result<_> {
            let time = trace.pass(subject, device, |_, _, _| ())?.context("out of memory")?;
            Ok(time.as_nanos() as f64 / trace.operations() as f64)
        };
        let passes: Vec<_> = (0..=LATER_PASSES).map(pass).collect::<Result<_>>()?;
        later_ns.push(median(passes[1..].to_vec()));
    }
    subject.reset((8 << 30).min(device.total_memory() / 2))?;
    let pair_ns = pair_ns(subject, 4 << 10)?;
    let per_second = |count| -> Result<f64> {
        let round = |_| side_by_side(subject, (count, enter), |thread| thread);
        Ok(median((0..ROUNDS).map(round).collect::<Result<_>>()?))
    };
    let pairs_per_second = [per_second(THREAD_COUNTS[0])?, per_second(THREAD_COUNTS[1])?];
    Ok(Figures { later_ns, pair_ns, pairs_per_second, by_count: Vec::new() })
}
