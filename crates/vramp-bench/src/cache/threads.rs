//! Small pairs a second, with several threads.

use std::sync::{Barrier, mpsc};
use std::time::Instant;

use anyhow::{Context, Result};

use super::figures::Threaded;
use super::pairs::round;
use crate::sampling::{ROUND, ROUNDS, median};
use crate::subjects::Subject;

pub const THREADS: usize = 16;
const BYTES: usize = 4 << 10;
/// Blocks change thread this many at a time, so that the channel costs little.
const PARCEL: usize = 256;

/// Makes the device's context current on the calling thread.
pub type Enter<'a> = &'a (dyn Fn() -> Result<()> + Sync);

pub fn measure(subject: &impl Subject, enter: Enter<'_>) -> Result<Threaded> {
    let per_second = |round: &dyn Fn() -> Result<f64>| -> Result<f64> {
        Ok(median((0..ROUNDS).map(|_| round()).collect::<Result<_>>()?))
    };
    Ok(Threaded {
        stream_each: per_second(&|| side_by_side(subject, (THREADS, enter), |thread| thread))?,
        one_stream: per_second(&|| side_by_side(subject, (THREADS, enter), |_| 0))?,
        freed_elsewhere: per_second(&|| freed_elsewhere(subject, enter))?,
    })
}

pub fn side_by_side(
    subject: &impl Subject,
    (count, enter): (usize, Enter<'_>),
    stream_of: fn(usize) -> usize,
) -> Result<f64> {
    let ready = &Barrier::new(count + 1);
    std::thread::scope(|scope| {
        let work = |thread| {
            scope.spawn(move || {
                let entered = enter();
                ready.wait();
                entered.and_then(|()| round(subject, BYTES, stream_of(thread)))
            })
        };
        let threads: Vec<_> = (0..count).map(work).collect();
        // Before the barrier, or the threads might finish while this one waits for a CPU.
        let start = Instant::now();
        ready.wait();
        let pairs = threads.into_iter().map(|thread| thread.join().expect("rounds do not panic"));
        Ok(pairs.sum::<Result<f64>>()? / start.elapsed().as_secs_f64())
    })
}

/// One thread allocates, and another frees meanwhile.
fn freed_elsewhere<S: Subject>(subject: &S, enter: Enter<'_>) -> Result<f64> {
    let (sender, parcels) = mpsc::sync_channel::<Vec<S::Block>>(4);
    let (start, mut pairs) = (Instant::now(), 0);
    std::thread::scope(|scope| {
        let freer = scope.spawn(move || {
            enter().map(|()| {
                parcels.into_iter().flatten().for_each(|block| subject.free(block, BYTES, 0))
            })
        });
        while start.elapsed() < ROUND {
            let parcel: Option<_> = (0..PARCEL).map(|_| subject.alloc(BYTES, 0)).collect();
            sender
                .send(parcel.context("out of memory")?)
                .ok()
                .context("the freeing thread ended")?;
            pairs += PARCEL;
        }
        drop(sender);
        freer.join().expect("freeing does not panic")
    })?;
    Ok(pairs as f64 / start.elapsed().as_secs_f64())
}
