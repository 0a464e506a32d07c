//! One seed's machine: building it, running its threads, and checking what is left.

use std::time::{Duration, Instant};

use device_cache::{Strategy, Unspill};
use fastrand::Rng;
use gpu_sys::sim::{self, Fault, Progress, Simulator};
use gpu_sys::{CaptureMode, Device, Driver, ErrorKind};

use crate::actor::Actor;
use crate::refusal::{Cause, Refusal};
use crate::site::{Counters, MIB, Site, pick};
use crate::tally::Tally;

const THREADS: usize = 3;
const ROUNDS: usize = 10;
/// Of each thread in a round.
const STEPS: usize = 400;
const SETTLING: Duration = Duration::from_secs(20);

#[derive(Clone, Copy)]
struct Plan<'a> {
    /// Otherwise the threads take turns.
    is_parallel: bool,
    /// Set if calls are made to fail.
    faulty: Option<&'a Simulator>,
}

/// Panics if anything is wrong. Without a `driver`, it simulates one.
///
/// An even seed repeats exactly. An odd one starts the threads that share memory, and every second
/// of those lets all threads run at once, so it repeats only the program and not its timing.
pub fn run(seed: u64, driver: Option<Driver>, strategy: Option<Strategy>) -> Tally {
    let random = &mut Rng::with_seed(seed);
    // Drawn on a GPU too, so that a seed gives the same settings there.
    let (capacity, device_events) = (pick(random, &[768 * MIB, 16384 * MIB]), random.u8(..8) > 0);
    let (is_faulty, is_lost) = (random.bool(), random.u8(..8) == 0);
    let simulator = driver.is_none().then(|| {
        let config = sim::Config::new().devices(2).progress(Progress::Seeded(seed));
        Simulator::with_config(config.capacity(capacity).device_events(device_events))
    });
    let driver = driver.or(simulator.as_ref().map(Simulator::driver)).expect("there is one");
    let open = |ordinal| driver.device(ordinal).expect("the device opens");
    let devices: Vec<_> = (0..driver.device_count().min(2)).map(open).collect();
    let counters = Vec::from_iter(devices.iter().map(|it| Counters::new(it).expect("set-up")));
    let folder = (seed % 2 == 1).then(|| tempfile::tempdir().expect("a folder for sockets"));
    let site =
        |it| Site::new(it, folder.as_ref().map(|it| it.path()), strategy, random).expect("set-up");
    let sites: Vec<_> = counters.iter().map(site).collect();

    let faulty = simulator.as_ref().filter(|_| is_faulty);
    let is_lost = faulty.is_some() && is_lost;
    let mut tally = play(&sites, Plan { is_parallel: seed % 4 == 3, faulty }, is_lost, random);
    drop(sites);
    // A lost device runs nothing, so its memory is let go under queued work.
    if !is_lost {
        assert_no_hazard(simulator.as_ref());
        for counters in counters {
            assert!(counters.are_zero().expect("the counters are read"), "a word was overwritten");
        }
        assert_all_returns(&devices, simulator.as_ref());
        assert_no_hazard(simulator.as_ref());
    }
    tally.driver_calls = simulator.map_or(0, |simulator| simulator.total_calls());
    tally
}

/// If the device `is_lost`, that happens before the last round, and lasts through the teardown.
fn play(sites: &[Site], plan: Plan<'_>, is_lost: bool, random: &mut Rng) -> Tally {
    // In any other mode, a capture that fails to end needs its own thread, which may be gone.
    let mode = if plan.faulty.is_some() { CaptureMode::Relaxed } else { CaptureMode::ThreadLocal };
    let mut actor = |site| Actor::new(site, mode, random.fork()).expect("set-up");
    let mut crews = [(); THREADS].map(|()| Vec::from_iter(sites.iter().map(&mut actor)));
    let mut tally = Tally { worlds: 1, ..Tally::default() };
    for round in 1..=ROUNDS {
        let loser = plan.faulty.filter(|_| is_lost && round == ROUNDS);
        loser.inspect(|it| it.inject(Fault::after(0).with(ErrorKind::DeviceLost).lasting()));
        for group in crews.chunks_mut(if plan.is_parallel { THREADS } else { 1 }) {
            std::thread::scope(|scope| {
                let start = |crew| scope.spawn(move || take_turn(crew, plan, loser.is_some()));
                for thread in Vec::from_iter(group.iter_mut().map(Vec::as_mut_slice).map(start)) {
                    tally += thread.join().expect("the thread's turn passes");
                }
            });
        }
        if loser.is_none() {
            tally.faults += plan.faulty.map_or(0, Simulator::clear_faults);
            for cache in sites.iter().flat_map(|site| &site.caches) {
                if random.u8(..4) == 0 {
                    // SAFETY: all threads that use the caches have been joined.
                    let moved = unsafe { cache.unspill(Unspill::All) };
                    tally.unspilled_bytes += moved.expect("no call fails between rounds") as u64;
                }
                cache.check_invariants().expect("the invariants hold");
            }
        }
    }
    crews.iter().flatten().for_each(|actor| tally += actor.tally);
    tally
}

fn take_turn(crew: &mut [Actor<'_>], plan: Plan<'_>, is_lost: bool) -> Tally {
    let (mut tally, mut random) = (Tally::default(), crew[0].random.fork());
    for _ in 0..STEPS {
        if let Some(simulator) = plan.faulty.filter(|_| !is_lost) {
            let kind = pick(&mut random, &[ErrorKind::Other, ErrorKind::OutOfMemory]);
            let fault = Fault::after(random.u64(..40)).with(kind);
            match random.u16(..400) {
                0..16 => simulator.inject(fault),
                16 => simulator.inject(fault.lasting()),
                17..60 => tally.faults += simulator.clear_faults(),
                _ => {}
            }
        }
        tally.operations += 1;
        let actor = &mut crew[random.usize(..crew.len())];
        if let Err(Refusal { message, cause }) = actor.step() {
            let is_explained = match cause {
                Cause::Ordinary => true,
                Cause::Unordered => actor.site.has_hidden_waits || plan.faulty.is_some(),
                Cause::Fault => plan.faulty.is_some(),
                Cause::Bug => false,
            };
            assert!(is_explained, "{message}");
            tally.refusals += 1;
        }
    }
    tally
}

fn assert_no_hazard(simulator: Option<&Simulator>) {
    if let Some(hazard) = simulator.and_then(|simulator| simulator.hazards().into_iter().next()) {
        panic!("{hazard}");
    }
}

/// The threads that share memory let go of it in their own time.
fn assert_all_returns(devices: &[Device], simulator: Option<&Simulator>) {
    let start = Instant::now();
    loop {
        devices.iter().for_each(|device| device.synchronize().expect("the device is sound"));
        let left = devices.iter().map(Device::resources).chain(simulator.map(Simulator::ledger));
        let Some(left) = { left }.find(|resources| resources.total() > 0) else { return };
        assert!(start.elapsed() < SETTLING, "leaked: {left:?}");
        std::thread::sleep(Duration::from_millis(1));
    }
}
