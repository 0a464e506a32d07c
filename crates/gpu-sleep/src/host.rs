//! A backup in host memory on the GPU's NUMA node.
//!
//! It is pinned in chunks, so that the copy into one runs while the next is being pinned. Unpinning takes
//! as long as the copy, and stalls all other launches. So a backup that is not to be kept is unpinned as
//! soon as the region sleeps, and waking reads it through a few pinned buffers.

use std::ops::Range;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::thread;

use gpu_sys::{Device, Stream};
use numa_host::{NumaMemory, PinnedBuffer, PinnedCache, Placement, Strictness};

use crate::error::{Error, Result};
use crate::packing::{Packing, steps};

const CHUNK: u64 = 256 << 20;
/// The driver registers one chunk at a time. Meanwhile the other threads have the kernel clear theirs.
const PINNING_THREADS: usize = 3;
/// What a backup leaves of the host's memory, for the process to go on with.
const SPARE: u64 = 256 << 20;

/// Chunk `n` holds the bytes from `n * CHUNK` on.
#[derive(Default)]
pub(crate) struct HostBackup(Vec<Chunk>);

enum Chunk {
    Pinned(PinnedBuffer<u8>),
    Pageable(NumaMemory),
}

impl HostBackup {
    /// Queues the copies on `stream`, into the chunks that it has and into new ones.
    ///
    /// # Safety
    /// The bytes of `packing` must stay mapped and unchanged until the stream has finished.
    pub unsafe fn save(
        &mut self,
        cache: &PinnedCache,
        stream: &Stream,
        packing: &Packing,
    ) -> Result<()> {
        let parts = Vec::from_iter(steps(0..packing.len, CHUNK));
        let is_usable = |(chunk, part): &(&Chunk, &Range<u64>)| matches!(chunk, Chunk::Pinned(it) if it.len() as u64 >= part.end - part.start);
        let kept = self.0.iter().zip(&parts).take_while(is_usable).count();
        self.release_from(kept)?;
        let fill = |chunk: &mut PinnedBuffer<u8>, part: &Range<u64>| -> Result<()> {
            // SAFETY: passed on to the caller.
            Ok(unsafe { packing.download(part, chunk, stream) }?)
        };
        for (chunk, part) in self.0.iter_mut().zip(&parts) {
            if let Chunk::Pinned(chunk) = chunk {
                fill(chunk, part)?;
            }
        }

        let next = AtomicU64::new(kept as u64);
        let work = || {
            let mut done = Vec::new();
            while let Some(part) = parts.get(next.fetch_add(1, Relaxed) as usize) {
                // Asked anew for each chunk, since the other ranks of a job fill the same host.
                let outcome = check_room(cache, packing.len - part.start).and_then(|()| {
                    let mut chunk = pin(cache, (part.end - part.start) as usize)?;
                    let filled = fill(&mut chunk, part);
                    done.push((part.start, Chunk::Pinned(chunk)));
                    filled
                });
                if outcome.is_err() {
                    next.store(parts.len() as u64, Relaxed);
                    return (done, outcome);
                }
            }
            (done, Ok(()))
        };
        let (new, outcomes): (Vec<_>, Vec<_>) = thread::scope(|scope| {
            let start = |_| thread::Builder::new().spawn_scoped(scope, work).ok();
            let others =
                Vec::from_iter((1..PINNING_THREADS.min(parts.len() - kept)).map_while(start));
            let joined = others.into_iter().map(|it| it.join().expect("pinning does not panic"));
            [work()].into_iter().chain(joined).unzip()
        });
        let mut new = Vec::from_iter(new.into_iter().flatten());
        new.sort_by_key(|&(offset, _)| offset);
        self.0.extend(new.into_iter().map(|(_, chunk)| chunk));
        outcomes.into_iter().collect()
    }

    /// Queues copying the bytes at each of `offsets` back.
    ///
    /// # Safety
    /// Their addresses must stay mapped, and be left alone, until the stream has finished.
    pub unsafe fn restore(
        &self,
        cache: &PinnedCache,
        stream: &Stream,
        (packing, offsets): (&Packing, &[Range<u64>]),
    ) -> Result<()> {
        let mut staged = Vec::new();
        for part in offsets.iter().flat_map(|it| steps(it.clone(), CHUNK)) {
            let index = part.start / CHUNK;
            for (ptr, within) in packing.copies(part, index * CHUNK) {
                match &self.0[index as usize] {
                    Chunk::Pinned(chunk) => {
                        // SAFETY: passed on to the caller.
                        unsafe { chunk.slice(within)?.upload(stream, ptr) }?;
                    }
                    Chunk::Pageable(chunk) => staged.push((&chunk[within], ptr)),
                }
            }
        }
        // SAFETY: as above.
        unsafe { cache.upload_each(stream, &staged) }?;
        Ok(())
    }

    /// Fills `dst` with its bytes from `offset` on.
    pub fn read(&self, offset: u64, dst: &mut [u8]) -> Result<()> {
        for part in steps(offset..offset + dst.len() as u64, CHUNK) {
            let dst = &mut dst[(part.start - offset) as usize..(part.end - offset) as usize];
            let within = (part.start % CHUNK) as usize..(part.start % CHUNK) as usize + dst.len();
            match &self.0[(part.start / CHUNK) as usize] {
                Chunk::Pinned(chunk) => chunk.slice(within)?.read()?.copy_to_slice(dst)?,
                Chunk::Pageable(chunk) => dst.copy_from_slice(&chunk[within]),
            }
        }
        Ok(())
    }

    /// Unpins it, which waits for all work on the device. What the driver refuses stays pinned.
    pub fn unpin(&mut self) -> Result<()> {
        let mut outcome = Ok(());
        let unpin = |chunk| match chunk {
            Chunk::Pinned(buffer) => {
                buffer.unregister().map(Chunk::Pageable).unwrap_or_else(|refused| {
                    outcome = Err(refused.error().clone().into());
                    Chunk::Pinned(refused.into_inner())
                })
            }
            pageable => pageable,
        };
        self.0 = std::mem::take(&mut self.0).into_iter().map(unpin).collect();
        outcome
    }

    /// Gives the host its memory back. What cannot be unpinned now goes when the cache is trimmed or dropped.
    pub fn release(&mut self) -> Result<()> {
        self.release_from(0)
    }

    /// The same on another thread, for a backup that is not pinned. Unmapping takes a fifth as long as a wake.
    pub fn release_soon(self) {
        // If no thread can be started, it is dropped here.
        let _ = thread::Builder::new().name("vramp-unmap".into()).spawn(move || drop(self));
    }

    pub fn is_pinned(&self) -> bool {
        self.0.iter().any(|chunk| matches!(chunk, Chunk::Pinned(_)))
    }

    /// Whether any of it is not pinned.
    pub fn is_pageable(&self) -> bool {
        self.0.iter().any(|chunk| matches!(chunk, Chunk::Pageable(_)))
    }

    pub fn bytes(&self) -> u64 {
        let len = |chunk: &Chunk| match chunk {
            Chunk::Pinned(buffer) => buffer.len() as u64,
            Chunk::Pageable(memory) => memory.len() as u64,
        };
        self.0.iter().map(len).sum()
    }

    fn release_from(&mut self, index: usize) -> Result<()> {
        Self(self.0.split_off(index)).unpin()
    }
}

/// The pinned memory that the sleepers of one device can share.
pub fn pinned_cache_for(device: &Device) -> Result<PinnedCache> {
    // With 2 MiB the bus waits between copies, and chunks of 8 MiB fall out of the CPU's cache.
    let config = numa_host::Config::new().staging_threads(14).staging_chunk(4 << 20);
    Ok(PinnedCache::with_config(device, config)?)
}

/// Touching more than there is would not fail, but call the kernel's out-of-memory killer.
pub(crate) fn check_room(cache: &PinnedCache, needed: u64) -> Result<()> {
    match cache.host().available_memory().map(|it| it.saturating_sub(SPARE)) {
        Some(available) if available < needed => Err(Error::HostFull { needed, available }),
        _ => Ok(()),
    }
}

fn pin(cache: &PinnedCache, len: usize) -> Result<PinnedBuffer<u8>> {
    let node = cache.host().topology().node_of_gpu(cache.device());
    let placement = node.map_or(Placement::NearDevice, Placement::Node);
    let mut memory = cache.host().alloc(len, placement, Strictness::Preferred)?;
    // SAFETY: the mapping does not move with its owner, which nothing else can reach.
    let pinned = unsafe { cache.register_raw(NonNull::from(&mut *memory), memory) };
    Ok(pinned.map_err(numa_host::Error::from)?)
}
