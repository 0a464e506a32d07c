//! The result of a leak check, for people and for programs.

use std::collections::BTreeMap;
use std::fmt;
use std::process::ExitCode;

use gpu_sys::leak_check::Report;
use serde::Serialize;

use crate::gpu::{Backend, Gpu};

#[derive(Serialize)]
pub struct Summary {
    backend: Backend,
    device: String,
    cycles: u32,
    subjects: Vec<Checked>,
}

#[derive(Serialize)]
struct Checked {
    name: String,
    leaked: bool,
    growth: BTreeMap<&'static str, Growth>,
}

#[derive(Serialize)]
struct Growth {
    baseline: u64,
    last: u64,
    per_cycle: f64,
    leaked: bool,
}

impl Summary {
    pub fn new(gpu: &Gpu, cycles: u32) -> Self {
        Self {
            backend: gpu.backend(),
            device: gpu.device.name().into(),
            cycles,
            subjects: Vec::new(),
        }
    }

    pub fn add(&mut self, name: String, report: &Report) {
        let growth = report.growth().iter().map(|it| {
            (
                it.measure.name(),
                Growth {
                    baseline: it.baseline,
                    last: it.last,
                    per_cycle: it.per_cycle,
                    leaked: it.is_leak,
                },
            )
        });
        self.subjects.push(Checked { name, leaked: report.has_leak(), growth: growth.collect() });
    }

    pub fn exit_code(&self) -> ExitCode {
        if self.subjects.iter().any(|subject| subject.leaked) {
            ExitCode::FAILURE
        } else {
            ExitCode::SUCCESS
        }
    }
}

impl fmt::Display for Summary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{} cycles on {}", self.cycles, self.device)?;
        for Checked { name, leaked, growth } in &self.subjects {
            writeln!(f, "{name:10} {}", if *leaked { "LEAKS" } else { "clean" })?;
            for (measure, growth) in growth.iter().filter(|(_, it)| it.last > it.baseline) {
                match growth.leaked {
                    true => writeln!(f, "  {measure}: {:+.2} a cycle", growth.per_cycle)?,
                    false => writeln!(
                        f,
                        "  {measure}: +{} in all, and not growing",
                        growth.last - growth.baseline
                    )?,
                }
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use gpu_sys::leak_check::LeakCheck;

    use super::*;

    #[test]
    fn a_leak_is_shown_with_its_rate_and_fails_the_command() {
        let gpu = Gpu::open(Some(Backend::Sim), Default::default()).unwrap();
        let leak = || gpu.device.alloc(512).map(std::mem::forget);
        let mut summary = Summary::new(&gpu, 4);
        assert_eq!(summary.exit_code(), ExitCode::SUCCESS);
        summary.add("planted".into(), &LeakCheck::new().cycles(4).run(&gpu.device, leak).unwrap());
        assert_eq!(summary.exit_code(), ExitCode::FAILURE);
        assert_eq!(serde_json::to_value(&summary).unwrap()["subjects"][0]["leaked"], true);
        let text = summary.to_string();
        assert!(
            text.contains("planted    LEAKS") && text.contains("device_bytes: +512.00 a cycle"),
            "{text}"
        );
    }
}
