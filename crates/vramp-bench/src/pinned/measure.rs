//! The loops that every source of pinned memory goes through.

use std::hint::black_box;
use std::time::Instant;

use anyhow::{Result, ensure};
use gpu_sys::{Device, Stream};
use numa_host::PinnedCache;
use serde::{Deserialize, Serialize};

use super::subjects::Subject;
use crate::sampling::{ROUND, ROUNDS, median, resident_bytes};

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;
const GIB: usize = 1 << 30;

#[derive(Serialize, Deserialize)]
pub struct Figures {
    /// Getting 2 GiB with nothing cached: the first time in the process, and the median.
    pub first_cold_ms: f64,
    pub cold_ms: f64,
    pub release_ms: f64,
    pub held: Held,
    pub small_pair_ns: f64,
    pub large_pair_ns: Option<f64>,
    pub batch_pair_ns: Option<f64>,
    pub copies: Speeds,
}

/// 28 blocks of 129.5 MiB.
#[derive(Serialize, Deserialize)]
pub struct Held {
    /// The rise in resident memory over the bytes requested.
    pub ratio: f64,
    pub ms: f64,
}

/// In GB/s.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Speeds {
    pub upload: f64,
    pub download: f64,
}

fn seconds<T>(body: impl FnOnce() -> Result<T>) -> Result<(T, f64)> {
    let start = Instant::now();
    body().map(|value| (value, start.elapsed().as_secs_f64()))
}

fn median_of(mut round: impl FnMut() -> Result<f64>) -> Result<f64> {
    Ok(median((0..ROUNDS).map(|_| round()).collect::<Result<_>>()?))
}

pub fn all<S: Subject>(subject: &S, device: &Device) -> Result<Figures> {
    // So that no subject's first figure pays for starting it.
    subject.free(subject.alloc(1)?);
    let (mut cold, mut release) = (Vec::new(), Vec::new());
    for _ in 0..3 {
        let (block, time) = seconds(|| subject.alloc(2 * GIB))?;
        cold.push(time * 1e3);
        let give_back = || {
            subject.free(block);
            subject.trim()
        };
        release.push(seconds(give_back)?.1 * 1e3);
    }
    let if_cached = |least, live| S::IS_CACHED.then(|| pair_ns(subject, least, live)).transpose();
    Ok(Figures {
        first_cold_ms: cold[0],
        cold_ms: median(cold),
        release_ms: median(release),
        held: held(subject, 1)?,
        small_pair_ns: pair_ns(subject, 4 * KIB, 1)?,
        large_pair_ns: if_cached(8 * MIB, 1)?,
        batch_pair_ns: if_cached(4 * KIB, 256)?,
        copies: copies(subject, device)?,
    })
}

/// Each block is divided by `scale`.
pub fn held<S: Subject>(subject: &S, scale: usize) -> Result<Held> {
    let (count, bytes, before) = (28, 259 * MIB / 2 / scale, resident_bytes()?);
    let (blocks, time) =
        seconds(|| (0..count).map(|_| subject.alloc(bytes)).collect::<Result<Vec<_>>>())?;
    let ratio = (resident_bytes()? - before) / (count * bytes) as f64;
    blocks.into_iter().for_each(|block| subject.free(block));
    subject.trim()?;
    Ok(Held { ratio, ms: time * 1e3 })
}

/// Blocks of 1, 2, 4 and 8 times `least_bytes` in turn, `live` of them at a time.
fn pair_ns<S: Subject>(subject: &S, least_bytes: usize, live: usize) -> Result<f64> {
    let (mut blocks, batch) = (Vec::with_capacity(live), if S::IS_CACHED { 1024 } else { 4 });
    let time = median_of(|| {
        let (start, mut pairs) = (Instant::now(), 0);
        while start.elapsed() < ROUND {
            for index in 0..batch {
                let mut block = subject.alloc(black_box(least_bytes << (index % 4)))?;
                black_box(S::ptr(&mut block));
                if live == 1 {
                    subject.free(block);
                    continue;
                }
                blocks.push(block);
                if blocks.len() == live {
                    blocks.drain(..).for_each(|block| subject.free(block));
                }
            }
            pairs += batch;
        }
        Ok(start.elapsed().as_nanos() as f64 / f64::from(pairs))
    });
    subject.trim().and(time)
}

/// Of 1 GiB, after one round to warm up.
fn speed(stream: &Stream, mut copy: impl FnMut() -> Result<()>) -> Result<f64> {
    let mut round = || {
        let ((), time) = seconds(|| copy().and_then(|()| Ok(stream.synchronize()?)))?;
        Ok(GIB as f64 / time / 1e9)
    };
    round()?;
    median_of(round)
}

fn copies<S: Subject>(subject: &S, device: &Device) -> Result<Speeds> {
    let (stream, memory, mut block) =
        (device.new_stream()?, device.alloc(GIB)?, subject.alloc(GIB)?);
    let (host, ptr) = (S::ptr(&mut block), memory.ptr());
    // SAFETY: both sides are this long, and each copy has finished before the next step.
    let speeds = unsafe {
        Speeds {
            upload: speed(&stream, || Ok(stream.upload_pinned(ptr, host, GIB)?))?,
            download: speed(&stream, || Ok(stream.download_pinned(ptr, host, GIB)?))?,
        }
    };
    subject.free(block);
    Ok(speeds)
}

/// Pageable memory by the driver's own copy, and through `cache`. The latter's bytes are checked.
pub fn pageable(cache: &PinnedCache) -> Result<[Speeds; 2]> {
    let (stream, memory) = (cache.device().new_stream()?, cache.device().alloc(GIB)?);
    let (mut data, mut back, ptr) = (vec![0_u8; GIB], vec![0_u8; GIB], memory.ptr());
    fastrand::fill(&mut data);
    // SAFETY: the device's memory is this long, and only this stream uses it.
    unsafe {
        let upload = speed(&stream, || Ok(cache.upload(&stream, &data, ptr).map(drop)?))?;
        let download = speed(&stream, || Ok(cache.download(&stream, ptr, &mut back)?))?;
        ensure!(back == data, "a staged copy changed the data");
        let by_driver = Speeds {
            upload: speed(&stream, || Ok(stream.upload(ptr, &data)?))?,
            download: speed(&stream, || Ok(stream.download(ptr, &mut back)?))?,
        };
        Ok([by_driver, Speeds { upload, download }])
    }
}
