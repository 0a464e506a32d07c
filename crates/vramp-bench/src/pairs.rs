//! The cost of an allocation and its free, when the cache is hot.

use std::hint::black_box;
use std::sync::Barrier;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use crate::figures::median;
use crate::subjects::Subject;

pub const THREADS: usize = 16;
const ROUNDS: usize = 5;
const ROUND: Duration = Duration::from_millis(50);
const BATCH: u32 = 1000;

/// Makes pairs of 1, 2, 4 and 8 times `least_bytes` for one round, and counts them.
fn round(subject: &impl Subject, least_bytes: usize, stream: usize) -> Result<f64> {
    let (start, mut pairs) = (Instant::now(), 0.0);
    while start.elapsed() < ROUND {
        for index in 0..BATCH {
            let bytes = black_box(least_bytes << (index % 4));
            let block = subject.alloc(bytes, stream).context("out of memory")?;
            black_box(&block);
            subject.free(block, bytes, stream);
        }
        pairs += f64::from(BATCH);
    }
    Ok(pairs)
}

pub fn pair_ns(subject: &impl Subject, least_bytes: usize) -> Result<f64> {
    let timed = |_| {
        let start = Instant::now();
        round(subject, least_bytes, 0).map(|pairs| start.elapsed().as_nanos() as f64 / pairs)
    };
    Ok(median((0..ROUNDS).map(timed).collect::<Result<_>>()?))
}

/// Small pairs a second over all threads, each with a stream of its own.
pub fn threaded(subject: &impl Subject, enter: &(dyn Fn() -> Result<()> + Sync)) -> Result<f64> {
    let timed = |_| {
        let ready = Barrier::new(THREADS + 1);
        std::thread::scope(|scope| {
            let ready = &ready;
            let work = |stream| {
                scope.spawn(move || {
                    let entered = enter();
                    ready.wait();
                    entered.and_then(|()| round(subject, 4 << 10, stream))
                })
            };
            let threads: Vec<_> = (0..THREADS).map(work).collect();
            // Before the barrier, or the threads might finish while this one waits for a CPU.
            let start = Instant::now();
            ready.wait();
            let pairs =
                threads.into_iter().map(|thread| thread.join().expect("rounds do not panic"));
            Ok(pairs.sum::<Result<f64>>()? / start.elapsed().as_secs_f64())
        })
    };
    Ok(median((0..ROUNDS).map(timed).collect::<Result<_>>()?))
}
