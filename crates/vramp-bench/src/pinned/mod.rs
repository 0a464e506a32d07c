//! The suite for pinned host memory.

mod measure;
mod subjects;

use std::path::Path;

use anyhow::{Context, Result};
use clap::ValueEnum;
use cudarc::driver::CudaContext;
use gpu_sys::Driver;
use numa_host::{Backing, Config, PinnedCache};
use serde::Serialize;

use crate::args::{Args, Pinner};
use crate::markdown::{Bound, print_table, print_verdicts};
use crate::output::print_line;
use crate::process::run_process;
use crate::shims;
use measure::{Figures, Speeds};
use subjects::{Raw, Torch};

impl Pinner {
    fn name(self) -> String {
        self.to_possible_value().expect("no variant is skipped").get_name().into()
    }

    /// `None` if it is not PyTorch.
    fn torch_settings(self) -> Option<&'static str> {
        match self {
            Self::Torch => Some(""),
            Self::TorchRegister => {
                Some("pinned_use_cuda_host_register:True,pinned_num_register_threads:16")
            }
            _ => None,
        }
    }

    fn measure(self, shim: Option<&Path>) -> Result<Figures> {
        let device = Driver::cuda()?.device(0)?;
        match self {
            Self::Vramp => measure::all(&PinnedCache::new(&device)?, &device),
            Self::VrampRaw => measure::all(&Raw(PinnedCache::new(&device)?), &device),
            Self::HostAlloc => measure::all(&device, &device),
            Self::Cudarc => measure::all(&CudaContext::new(0)?, &device),
            Self::Torch | Self::TorchRegister => {
                // As in a PyTorch program, whose threads have a current context.
                let _context = CudaContext::new(0)?;
                measure::all(&Torch::load(shim.context("no shim")?)?, &device)
            }
        }
    }
}

#[derive(Serialize)]
struct Run {
    measured: Vec<(Pinner, Figures)>,
    by_driver: Speeds,
    staged: Speeds,
}

pub fn run(args: &Args) -> Result<()> {
    if let (Some(pinner), Some(json)) = (args.pinner, &args.json) {
        return Ok(std::fs::write(
            json,
            serde_json::to_vec(&pinner.measure(args.shim.as_deref())?)?,
        )?);
    }
    let device = args.driver()?.device(0)?;
    if args.simulated {
        let held = measure::held(
            &PinnedCache::with_config(&device, Config::new().backing(Backing::Mapped))?,
            8,
        )?;
        print_line(format!("Device: {}\nResident / requested: {:.3}", device.name(), held.ratio));
        return Ok(());
    }
    let (cache, folder) = (PinnedCache::new(&device)?, tempfile::tempdir()?);
    print_line(format!(
        "Device: {}\nPlacement: {}\n\n{}",
        cache.device().name(),
        cache.binding(),
        cache.host().topology()
    ));
    let shim = match shims::build_torch_pinned(folder.path()) {
        Ok(shim) => Some(shim),
        Err(shims::Unbuilt::Failed(error)) => return Err(error),
        Err(shims::Unbuilt::NotInstalled(why)) => {
            print_line(format!("\ntorch: skipped, {why}"));
            None
        }
    };
    let mut measured = Vec::new();
    for &pinner in
        Pinner::value_variants().iter().filter(|it| shim.is_some() || it.torch_settings().is_none())
    {
        eprintln!("running {}", pinner.name());
        let (role, settings) =
            (["--pinner", &pinner.name()], pinner.torch_settings().unwrap_or_default());
        measured.push((pinner, run_process(args, role, settings, shim.as_deref(), folder.path())?));
    }
    let [by_driver, staged] = measure::pageable(&cache)?;
    let run = Run { measured, by_driver, staged };
    print(&run);
    if let Some(json) = &args.json {
        std::fs::write(json, serde_json::to_vec_pretty(&run)?)?;
    }
    judge(&run)
}

fn print(run: &Run) {
    let row = |name: &str, digits: usize, figure: fn(&Figures) -> Option<f64>| {
        let cell = |(_, it): &(_, Figures)| {
            figure(it).map_or(String::new(), |it| format!("{it:.digits$}"))
        };
        [name.to_string()].into_iter().chain(run.measured.iter().map(cell)).collect()
    };
    let rows = [
        row("Getting 2 GiB, ms", 0, |it| Some(it.cold_ms)),
        row("The same, first in the process", 0, |it| Some(it.first_cold_ms)),
        row("Giving it back, ms", 0, |it| Some(it.release_ms)),
        row("28 x 129.5 MiB, resident / requested", 3, |it| Some(it.held.ratio)),
        row("The same, ms", 0, |it| Some(it.held.ms)),
        row("Alloc + free of 4 to 32 KiB, ns", 0, |it| Some(it.small_pair_ns)),
        row("The same, 256 live at a time", 0, |it| it.batch_pair_ns),
        row("Alloc + free of 8 to 64 MiB, ns", 0, |it| it.large_pair_ns),
        row("Upload, GB/s", 1, |it| Some(it.copies.upload)),
        row("Download, GB/s", 1, |it| Some(it.copies.download)),
    ];
    let names = run.measured.iter().map(|(pinner, _)| pinner.name());
    print_table("Pinned memory", [String::new()].into_iter().chain(names).collect(), rows);

    let row = |(name, it): (&str, Speeds)| {
        vec![name.into(), format!("{:.1}", it.upload), format!("{:.1}", it.download)]
    };
    let rows = [("The driver's own copy", run.by_driver), ("Staged", run.staged)].map(row);
    print_table(
        "1 GiB of pageable memory, GB/s",
        ["", "Upload", "Download"].map(Into::into).into(),
        rows,
    );
}

fn judge(run: &Run) -> Result<()> {
    let of = |pinner, figure: fn(&Figures) -> f64| {
        run.measured.iter().find(|(known, _)| *known == pinner).map(|(_, figures)| figure(figures))
    };
    let times_less = |peer, figure| Some(of(peer, figure)? / of(Pinner::Vramp, figure)?);
    let share = |figure| times_less(Pinner::HostAlloc, figure).map(f64::recip);
    print_verdicts([
        (
            "Getting 2 GiB, times faster than cuMemHostAlloc",
            Bound::AtLeast(6.0),
            times_less(Pinner::HostAlloc, |it| it.cold_ms),
        ),
        (
            "Pinned / requested, 28 x 129.5 MiB",
            Bound::AtMost(1.02),
            of(Pinner::Vramp, |it| it.held.ratio),
        ),
        (
            "Cached alloc + free, times faster than PyTorch",
            Bound::AtLeast(5.0),
            times_less(Pinner::Torch, |it| it.small_pair_ns),
        ),
        (
            "Upload speed / that of cuMemHostAlloc memory",
            Bound::AtLeast(0.95),
            share(|it| it.copies.upload),
        ),
        ("Download speed / the same", Bound::AtLeast(0.95), share(|it| it.copies.download)),
        (
            "Staged upload, times faster than the driver's",
            Bound::AtLeast(3.0),
            Some(run.staged.upload / run.by_driver.upload),
        ),
    ])
}
