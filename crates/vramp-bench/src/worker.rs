//! All measurements of one allocator.

use std::path::Path;

use anyhow::{Context, Result};
use cudarc::driver::CudaContext;
use gpu_sys::sim::Simulator;
use gpu_sys::{Device, Driver};

use crate::allocator::Allocator;
use crate::figures::Figures;
use crate::replay::{self, Trace};
use crate::subjects::Subject;
use crate::subjects::{driver_pool::DriverPool, ours::Ours, shim::Shim};
use crate::{pairs, scale};

pub fn measure(
    allocator: Allocator,
    shim: Option<&Path>,
    simulated: bool,
    traces: &[Trace],
) -> Result<Figures> {
    let device = if simulated { Simulator::new().driver() } else { Driver::cuda()? }.device(0)?;
    // Every thread has the context current, as in a program that launches kernels.
    let context = (!simulated).then(|| CudaContext::new(0)).transpose()?;
    let enter = || Ok(context.iter().try_for_each(|context| context.bind_to_thread())?);
    let stream_count = traces.iter().map(|trace| trace.streams).fold(pairs::THREADS, usize::max);
    let streams = (0..stream_count).map(|_| device.new_stream()).collect::<Result<_, _>>()?;

    let bench =
        Bench { device: &device, traces, enter: &enter, fixed_size: allocator.has_fixed_size() };
    match allocator {
        Allocator::Vramp => {
            // First, while the process has no freed host memory for the million blocks to hide in.
            let scale = Some(scale::measure(&device)?);
            Ok(Figures { scale, ..bench.run(Ours::new(streams))? })
        }
        Allocator::DriverPool => bench.run(DriverPool(streams)),
        _ => bench.run(Shim::load(shim.context("this allocator needs a shim")?, streams)?),
    }
}

struct Bench<'a> {
    device: &'a Device,
    traces: &'a [Trace],
    enter: &'a (dyn Fn() -> Result<()> + Sync),
    fixed_size: bool,
}

impl Bench<'_> {
    fn run(&self, mut subject: impl Subject) -> Result<Figures> {
        let replay = |trace| replay::measure(&mut subject, self.device, trace, self.fixed_size);
        let traces = self.traces.iter().map(replay).collect::<Result<_>>()?;
        subject.reset((8 << 30).min(self.device.total_memory() / 2))?;
        Ok(Figures {
            device: self.device.name().into(),
            traces,
            small_pair_ns: pairs::pair_ns(&subject, 4 << 10)?,
            large_pair_ns: pairs::pair_ns(&subject, 2 << 20)?,
            threaded_pairs_per_second: pairs::threaded(&subject, self.enter)?,
            scale: None,
        })
    }
}
