//! The suite for sharing between processes.

mod hand_offs;
mod kills;
mod roles;

use std::process::Command;

use anyhow::{Result, ensure};
use gpu_sys::Device;
use gpu_sys::sim::{self, Progress, Simulator};

use crate::args::Args;
use crate::markdown::{Bound, print_table, print_verdicts};
use crate::output::print_line;

const TORCH: &str = include_str!("../../peers/torch_handoff.py");

fn device(args: &Args) -> Result<Device> {
    let simulated = || Simulator::with_config(sim::Config::new().progress(Progress::Seeded(1)));
    Ok(if args.simulated { simulated().driver() } else { args.driver()? }.device(0)?)
}

pub fn run(args: &Args) -> Result<()> {
    let device = device(args)?;
    if let Some(role) = args.ipc_role {
        return role.play(&device);
    }
    print_line(format!("Device: {}", device.name()));
    let ours = hand_offs::measure(args, &device, if args.simulated { 2_000 } else { 100_000 })?;
    let kills = if args.simulated { 1000 } else { 20 };
    let slowest_return = kills::slowest_return(args, &device, kills)?.as_secs_f64();
    let torch = if args.simulated { None } else { torch_rate()? };
    let row = |name: String, value: Option<f64>| {
        vec![name, value.map_or("skipped".into(), |it| format!("{it:.0}"))]
    };
    let rows = [
        row("Hand-offs a second, vramp".into(), Some(ours.per_second)),
        row("Hand-offs a second, torch.multiprocessing".into(), torch),
        row(
            format!("Slowest return of all memory after {kills} kills, ms"),
            Some(slowest_return * 1e3),
        ),
    ];
    print_table("Between processes", ["Figure", "Value"].map(Into::into).into(), rows);
    ensure!(ours.wrong_words == 0, "{} words were wrong", ours.wrong_words);
    if !args.simulated {
        let none = |name, value: i64| (name, Bound::AtMost(0.0), Some(value as f64));
        print_verdicts([
            none("Wrong words in 100,000 hand-offs", ours.wrong_words),
            none("Growth of device memory after the warm-up, bytes", ours.growth.device_bytes),
            none("Growth of both sides' descriptors", ours.growth.descriptors),
            none("New mappings on both sides", ours.growth.mappings_made),
            (
                "Hand-offs, times torch.multiprocessing's",
                Bound::AtLeast(5.0),
                torch.map(|it| ours.per_second / it),
            ),
            (
                "Seconds until all memory returns after a kill, worst case",
                Bound::AtMost(1.0),
                Some(slowest_return),
            ),
        ])?;
    }
    Ok(())
}

/// `None` if PyTorch is not installed.
fn torch_rate() -> Result<Option<f64>> {
    let python = || Command::new("python3");
    let is_found = "import importlib.util as u, sys; sys.exit(not u.find_spec('torch'))";
    if !python().args(["-c", is_found]).status().is_ok_and(|status| status.success()) {
        return Ok(None);
    }
    let folder = tempfile::tempdir()?;
    let script = folder.path().join("torch_handoff.py");
    std::fs::write(&script, TORCH)?;
    let output = python()
        .arg(script)
        .args([roles::WORDS, roles::WINDOW].map(|it| it.to_string()))
        .output()?;
    ensure!(output.status.success(), "PyTorch failed: {}", String::from_utf8_lossy(&output.stderr));
    Ok(Some(String::from_utf8(output.stdout)?.trim().parse()?))
}
