//! Every driver call and system call of each flow fails in turn, once and from then on.

mod flows;
mod system_calls;

use std::path::Path;
use std::time::{Duration, Instant};

use flows::{FLOWS, Flow, Outcome};
use gpu_sys::sim::{Config, Fault, Progress, Simulator};
use gpu_sys::{Device, ErrorKind};

struct Trial<'a> {
    flow: Flow,
    simulator: &'a Simulator,
    device: &'a Device,
    folder: &'a Path,
    /// So many calls pass first.
    passing: u64,
}

fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < Duration::from_secs(20), "{what}");
        std::thread::sleep(Duration::from_micros(200));
    }
}

fn descriptors_and_threads() -> [usize; 2] {
    ["fd", "task"].map(|kind| std::fs::read_dir(format!("/proc/self/{kind}")).unwrap().count())
}

/// `run` gives the flow's outcome, and whether a call was made to fail. Returns the number of trials.
fn sweep(is_lost: bool, run: impl Fn(&Trial<'_>) -> (Outcome, bool)) -> u64 {
    let sweep_one = |(name, flow): (&str, Flow)| {
        let (mut passing, mut slow_runs) = (0, 0);
        loop {
            let (before, folder) = (descriptors_and_threads(), tempfile::tempdir().unwrap());
            let simulator = Simulator::with_config(Config::new().progress(Progress::Lag(0)));
            let (device, path) = (simulator.driver().device(0).unwrap(), folder.path());
            let (outcome, has_failed) =
                run(&Trial { flow, simulator: &simulator, device: &device, folder: path, passing });
            let place = format!("{name}, after {passing} calls: {outcome:?}");
            assert!(!path.join("socket").exists(), "a socket is left by {place}");
            // A lost device takes nothing back, and runs nothing that could race.
            if !is_lost {
                assert_all_returns(&simulator, &device, &place);
            }
            drop((device, simulator));
            eventually(&format!("a descriptor or thread is leaked in {place}"), || {
                let [descriptors, threads] = descriptors_and_threads();
                threads <= before[1] && (is_lost || descriptors <= before[0])
            });
            match (has_failed, outcome) {
                (true, _) => passing += 1,
                (false, Ok(())) => return passing,
                // A busy machine can outlast the flow's timeouts.
                (false, Err(_)) if slow_runs < 50 => slow_runs += 1,
                (false, Err(_)) => panic!("{place}"),
            }
        }
    };
    FLOWS.map(sweep_one).into_iter().sum()
}

fn assert_all_returns(simulator: &Simulator, device: &Device, place: &str) {
    eventually(&format!("memory is leaked in {place}"), || {
        device.synchronize().unwrap();
        simulator.ledger().total() + device.resources().total() == 0
    });
    assert_eq!(simulator.hazards(), [], "{place}");
}

fn fail_driver_calls(kind: ErrorKind, is_lasting: bool) -> u64 {
    let is_lost = kind == ErrorKind::DeviceLost;
    sweep(is_lost, |&Trial { flow, simulator, device, folder, passing }| {
        let fault = Fault::after(passing).with(kind);
        simulator.inject(if is_lasting { fault.lasting() } else { fault });
        let (outcome, has_failed) = (flow(device, folder), simulator.clear_faults() > 0);
        if is_lost {
            simulator.inject(Fault::after(0).with(kind).lasting());
        }
        (outcome, has_failed)
    })
}

fn fail_system_calls(is_lasting: bool) -> u64 {
    sweep(false, |&Trial { flow, device, folder, passing, .. }| {
        let fails = |call| call == passing || is_lasting && call > passing;
        system_calls::run_failing(fails, || flow(device, folder))
    })
}

/// One test, because it counts the process's descriptors and threads.
#[test]
fn each_flow_ends_well_whichever_call_fails() {
    let trials = [
        fail_driver_calls(ErrorKind::Other, false),
        fail_driver_calls(ErrorKind::OutOfMemory, false),
        fail_driver_calls(ErrorKind::Other, true),
        fail_driver_calls(ErrorKind::DeviceLost, true),
        fail_system_calls(false),
        fail_system_calls(true),
    ];
    println!("trials: {trials:?}");
    assert!(trials.into_iter().all(|trials| trials > 100));
}
