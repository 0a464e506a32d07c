//! The cost of an allocation and its free, when the cache is hot.

use std::hint::black_box;
use std::time::Instant;

use anyhow::{Result, bail};

use crate::sampling::{ROUND, ROUNDS, median};
use crate::subjects::Subject;

const BATCH: u32 = 1000;

/// Makes pairs of 1, 2, 4 and 8 times `least_bytes` for one round, and counts them.
pub fn round<S: Subject>(subject: &S, least_bytes: usize, stream: usize) -> Result<f64> {
    let (start, mut pairs) = (Instant::now(), 0.0);
    while start.elapsed() < ROUND {
        for index in 0..BATCH {
            let bytes = black_box(least_bytes << (index % 4));
            let Some(block) = subject.alloc(bytes, stream) else { bail!("out of memory") };
            black_box(S::ptr(&block));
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
