//! Killing either side in the middle of its hand-offs.

use std::io::{Read, Write};
use std::path::Path;
use std::process::Child;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use gpu_sys::Device;
use ipc_memory::ErrorKind;

use super::roles::{self, Consumer, Producer, REPORT};
use crate::args::{Args, Role};

const HANG: Duration = Duration::from_secs(20);

/// The longest time from the survivor's letting go until the device has all its memory back, that
/// of the dead process's context included.
pub fn slowest_return(args: &Args, device: &Device, kills: u32) -> Result<Duration> {
    let (mut random, mut slowest) = (fastrand::Rng::with_seed(1), Duration::ZERO);
    let free = || device.memory_info().map(|info| info.free);
    let mut baseline = None;
    // The first two load kernels, whose memory stays.
    for round in 0..kills + 2 {
        let (folder, role) =
            (tempfile::tempdir()?, [Role::Producer, Role::Consumer][round as usize % 2]);
        let after =
            Duration::from_micros(random.u64(..if args.simulated { 3_000 } else { 50_000 }));
        let (mut victim, start) = match role {
            Role::Producer => outlive_producer(args, device, folder.path(), after)?,
            Role::Consumer => outlive_consumer(args, device, folder.path(), after)?,
        };
        while device.resources().pages > 0 || free()? < baseline.unwrap_or(0) {
            ensure!(start.elapsed() < HANG, "the memory never returned in round {round}");
            std::thread::sleep(Duration::from_micros(200));
        }
        slowest = slowest.max(start.elapsed());
        victim.wait()?;
        if round == 1 {
            std::thread::sleep(Duration::from_millis(500));
            baseline = Some(free()?);
        }
    }
    Ok(slowest)
}

/// Kills `victim` after a while, and returns when `work` has noticed.
fn kill_during(
    victim: &mut Child,
    after: Duration,
    work: impl FnOnce() -> Result<()>,
) -> Result<()> {
    std::thread::scope(|scope| {
        scope.spawn(|| {
            std::thread::sleep(after);
            victim.kill()
        });
        work()
    })
}

fn outlive_producer(
    args: &Args,
    device: &Device,
    folder: &Path,
    after: Duration,
) -> Result<(Child, Instant)> {
    let (mut victim, mut ticket) = (Role::Producer.start(args, folder)?, REPORT);
    let mut tickets = victim.stdout.take().context("no pipe")?;
    tickets.read_exact(&mut ticket)?;
    let mut consumer = Consumer::new(device, folder)?;
    kill_during(&mut victim, after, || {
        loop {
            match consumer.check(&ticket) {
                Ok(()) if tickets.read_exact(&mut ticket).is_ok() => {}
                Err(error) if error.kind() != &ErrorKind::PeerGone => return Err(error.into()),
                _ => return Ok(()),
            }
        }
    })?;
    ensure!(consumer.counts()?.wrong_words == 0, "a buffer was wrong");
    Ok((victim, Instant::now()))
}

fn outlive_consumer(
    args: &Args,
    device: &Device,
    folder: &Path,
    after: Duration,
) -> Result<(Child, Instant)> {
    let (producer, mut victim) =
        (Producer::new(device, folder)?, Role::Consumer.start(args, folder)?);
    roles::report_of(&mut victim)?;
    let (mut tickets, mut index) = (victim.stdin.take().context("no pipe")?, 0);
    kill_during(&mut victim, after, || {
        while producer.pool.stats().lost_peers == 0 {
            match producer.ticket(index) {
                Ok(ticket) => drop(tickets.write_all(&ticket)),
                Err(error) if producer.pool.stats().lost_peers == 0 => return Err(error),
                Err(_) => {}
            }
            index += 1;
        }
        Ok(())
    })?;
    // The pool lives on, so its drop cannot be what returns the memory.
    let start = Instant::now();
    producer.pool.revoke_unopened();
    while producer.pool.trim().map(|_| producer.pool.stats().reserved_bytes)? > 0 {
        ensure!(start.elapsed() < HANG, "the pool never let go");
        std::thread::yield_now();
    }
    Ok((victim, start))
}
