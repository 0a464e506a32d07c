//! All measurements of one allocator.

use anyhow::{Context, Result};
use cudarc::driver::CudaContext;
use device_cache::{Config, Reuse};
use gpu_sys::Stream;

use super::figures::{Busy, Figures};
use super::replay::{self, Trace};
use super::{busy, launches, pairs, scale, threads};
use crate::allocator::Allocator;
use crate::args::Args;
use crate::subjects::Subject;
use crate::subjects::{driver_pool::DriverPool, ours::Ours, shim::Shim};

pub fn measure(allocator: Allocator, args: &Args, traces: &[Trace]) -> Result<Figures> {
    let (device, shim) = (args.driver()?.device(0)?, args.shim.as_deref());
    // Every thread has the context current, as in a program that launches kernels.
    let context = (!args.simulated).then(|| CudaContext::new(0)).transpose()?;
    let enter = || Ok(context.iter().try_for_each(|context| context.bind_to_thread())?);
    let stream_count = traces.iter().map(|trace| trace.streams).fold(threads::THREADS, usize::max);
    let streams: Vec<_> =
        (0..stream_count).map(|_| device.new_stream()).collect::<Result<_, _>>()?;

    let bench =
        Bench { streams: &streams, traces, enter: &enter, fixed_size: allocator.has_fixed_size() };
    match allocator {
        Allocator::Vramp => {
            // First, while the process has no freed host memory for the million blocks to hide in.
            let scale = Some(scale::measure(&device)?);
            let figures = bench.run(Ours::new(streams.clone(), Config::new())?)?;
            let busy_with_waits =
                bench.busy(&mut Ours::new(streams.clone(), Config::new().reuse(Reuse::Wait))?)?;
            let launches = context.as_ref().map(launches::measure).transpose()?;
            Ok(Figures { scale, busy_with_waits, launches, ..figures })
        }
        Allocator::DriverPool => bench.run(DriverPool(streams.clone())),
        _ => bench.run(Shim::load(shim.context("this allocator needs a shim")?, streams.clone())?),
    }
}

struct Bench<'a> {
    streams: &'a [Stream],
    traces: &'a [Trace],
    enter: threads::Enter<'a>,
    fixed_size: bool,
}

impl Bench<'_> {
    fn run(&self, mut subject: impl Subject) -> Result<Figures> {
        let device = self.streams[0].device();
        let traces = replay::measure(&mut subject, device, self.traces, self.fixed_size)?;
        let busy = self.busy(&mut subject)?;
        subject.reset((8 << 30).min(device.total_memory() / 2))?;
        Ok(Figures {
            device: device.name().into(),
            traces,
            busy,
            small_pair_ns: pairs::pair_ns(&subject, 4 << 10)?,
            large_pair_ns: pairs::pair_ns(&subject, 2 << 20)?,
            threaded: threads::measure(&subject, self.enter)?,
            busy_with_waits: None,
            scale: None,
            launches: None,
        })
    }

    fn busy(&self, subject: &mut impl Subject) -> Result<Option<Busy>> {
        let Some(trace) = self.traces.iter().find(|trace| trace.streams > 1) else {
            return Ok(None);
        };
        busy::measure(subject, self.streams, trace, self.fixed_size)
    }
}
