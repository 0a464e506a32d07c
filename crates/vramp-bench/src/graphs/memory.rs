//! The memory that seven graphs in one pool hold.

use std::cell::Cell;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use device_cache::{Config, DeviceCache};
use gpu_sys::{CaptureMode, Device, Stream};
use graph_pool::GraphPool;
use serde::{Deserialize, Serialize};

use super::steps::{BATCHES, HIDDEN, Step};
use crate::subjects::Subject;
use crate::subjects::shim::Shim;

const SHUFFLES: u64 = 20;

#[derive(Serialize, Deserialize)]
pub struct Held {
    pub case: String,
    /// By the driver's count of free memory. With several orders, the worst.
    pub reserved: usize,
    /// The most bytes that the largest graph has live at once.
    pub largest: usize,
}

/// Each capture's batch size, and the index of its stream.
type Captures = Vec<(usize, usize)>;

/// Measures the peer behind `shim`, or else vramp.
pub fn measure(device: &Device, shim: Option<&Path>) -> Result<Vec<Held>> {
    let streams = BATCHES.iter().map(|_| device.new_stream()).collect::<Result<Vec<_>, _>>()?;
    let mut peer = shim.map(|path| Shim::load(path, streams.clone())).transpose()?;
    let mut held_by = |step, captures: &Captures| match &mut peer {
        Some(peer) => held_by_peer(peer, &streams, step, captures),
        None => held_by_vramp(&streams, step, captures),
    };
    // The driver takes some memory for its first graphs.
    held_by(Step::Decode, &BATCHES.into_iter().zip(0..).collect())?;

    let shuffled = |seed| {
        let mut batches = BATCHES;
        fastrand::Rng::with_seed(seed).shuffle(&mut batches);
        batches
    };
    let falling = std::array::from_fn(|index| BATCHES[BATCHES.len() - 1 - index]);
    let orders = [
        ("rising", vec![BATCHES]),
        ("falling", vec![falling]),
        ("shuffled", (0..SHUFFLES).map(shuffled).collect()),
    ];
    let mut all = Vec::new();
    for step in [Step::Scratch, Step::Decode] {
        for (stream_count, on) in [(1, "one stream"), (BATCHES.len(), "a stream each")] {
            for (name, orders) in &orders {
                let mut reserved = 0;
                for order in orders {
                    let captures = order.iter().copied().zip((0..stream_count).cycle()).collect();
                    reserved = reserved.max(held_by(step, &captures)?);
                }
                all.push(Held {
                    case: format!("{step:?}, {name}, {on}"),
                    reserved,
                    largest: peak(step)?,
                });
            }
        }
    }
    Ok(all)
}

fn held_by_vramp(streams: &[Stream], step: Step, captures: &Captures) -> Result<usize> {
    let device = streams[0].device();
    let cache = DeviceCache::with_config(device, Config::new())?;
    let (pool, input) = (GraphPool::new(&cache)?, cache.instance(&streams[0])?.alloc(HIDDEN)?);
    device.synchronize()?;
    let (free, mut kept) = (device.memory_info()?.free, Vec::new());
    for &(batch, stream) in captures {
        let instance = cache.instance(&streams[stream])?;
        let capture = pool.capture(&instance)?;
        let output = step.run(batch, &input, &|bytes, _| {
            let mut tensor = instance.alloc(bytes)?;
            tensor.fill(0)?;
            Ok(tensor)
        })?;
        kept.push((capture.finish()?, output));
    }
    Ok(free.saturating_sub(device.memory_info()?.free))
}

/// Calls its function when dropped.
struct Tensor<'a>(Option<Box<dyn FnOnce() + 'a>>);

impl Drop for Tensor<'_> {
    fn drop(&mut self) {
        if let Some(free) = self.0.take() {
            free();
        }
    }
}

fn held_by_peer(
    peer: &mut Shim,
    streams: &[Stream],
    step: Step,
    captures: &Captures,
) -> Result<usize> {
    peer.reset(0)?;
    let (peer, device) = (&*peer, streams[0].device());
    device.synchronize()?;
    let (free, mut kept) = (device.memory_info()?.free, Vec::new());
    for &(batch, index) in captures {
        let stream = &streams[index];
        peer.call(c"peer_enter_graph_pool")?;
        let capture = stream.begin_capture(CaptureMode::Relaxed)?;
        let output = step.run(batch, &Tensor(None), &|bytes, _| {
            let block = peer.alloc(bytes, index).context("out of memory")?;
            // SAFETY: the graph is never launched.
            unsafe { stream.fill(block.get(), bytes, 0) }?;
            Ok(Tensor(Some(Box::new(move || peer.free(block, bytes, index)))))
        })?;
        kept.push((capture.end()?.instantiate()?, output));
        peer.call(c"peer_leave_graph_pool")?;
    }
    let held = free.saturating_sub(device.memory_info()?.free);
    ensure!(held >= peak(step)?, "the peer kept memory from the case before");
    drop(kept);
    captures.iter().try_for_each(|_| peer.call(c"peer_release_graph_pool"))?;
    Ok(held)
}

fn peak(step: Step) -> Result<usize> {
    let (live, peak) = (&Cell::new(0), Cell::new(0));
    step.run(BATCHES[BATCHES.len() - 1], &Tensor(None), &|bytes, _| {
        live.set(live.get() + bytes);
        peak.set(peak.get().max(live.get()));
        Ok(Tensor(Some(Box::new(move || live.set(live.get() - bytes)))))
    })?;
    Ok(peak.get())
}
