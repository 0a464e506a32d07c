//! Checksummed buffers, one after another, to a second process.

use std::io::Write;
use std::ops::Range;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use gpu_sys::Device;

use super::roles::{self, Producer, WORDS};
use crate::args::{Args, Role};

const WARM_UP: u32 = 500;

pub struct HandOffs {
    pub per_second: f64,
    pub wrong_words: i64,
    pub growth: Held,
}

/// What both sides hold together.
pub struct Held {
    pub device_bytes: i64,
    pub descriptors: i64,
    pub mappings_made: i64,
}

pub fn measure(args: &Args, device: &Device, count: u32) -> Result<HandOffs> {
    let folder = tempfile::tempdir()?;
    let producer = Producer::new(device, folder.path())?;
    let mut consumer = Role::Consumer.start(args, folder.path())?;
    let mut hand_off = |indices: Range<u32>| -> Result<(Held, i64)> {
        for index in indices {
            consumer.stdin.as_mut().context("no pipe")?.write_all(&producer.ticket(index)?)?;
        }
        let theirs = roles::report_of(&mut consumer)?;
        let held = Held {
            device_bytes: -(device.memory_info()?.free as i64),
            descriptors: theirs.descriptors + roles::descriptors()?,
            mappings_made: theirs.mappings_made + producer.pool.stats().segments_created as i64,
        };
        Ok((held, theirs.wrong_words))
    };
    let ((before, _), start) = (hand_off(0..WARM_UP)?, Instant::now());
    let (after, wrong_words) = hand_off(WARM_UP..WARM_UP + count)?;
    let per_second = f64::from(count) / start.elapsed().as_secs_f64();
    ensure!(hand_off(0..1)?.1 == wrong_words + WORDS as i64, "a wrong buffer went unnoticed");
    ensure!(consumer.wait()?.success(), "the consumer failed");
    let growth = Held {
        device_bytes: after.device_bytes - before.device_bytes,
        descriptors: after.descriptors - before.descriptors,
        mappings_made: after.mappings_made - before.mappings_made,
    };
    Ok(HandOffs { per_second, wrong_words, growth })
}
