//! Loading the weights into memory that another process can open.

use std::fs::File;

use anyhow::Result;
use device_cache::{Instance, ViewMut};
use half::bf16;
use ipc_memory::{Shared, SharedPool};
use numa_host::PinnedCache;

use crate::model::{HEADER_BYTES, Shape};

/// One thread reads a file far slower than the bus carries it.
const THREADS: usize = 8;
const CHUNK: usize = 1 << 20;

pub async fn load(
    pool: &SharedPool,
    instance: &Instance,
    shape: Shape,
    file: &File,
) -> Result<Shared> {
    let mut weights =
        pool.alloc_async(instance, 2 * shape.weights()).await?.into_typed::<bf16>()?;
    let pinned = &PinnedCache::new(instance.stream().device())?;
    let (mut rest, share) = (weights.as_view_mut(), shape.weights().div_ceil(THREADS));
    tokio::task::block_in_place(|| {
        std::thread::scope(|scope| {
            let mut threads = Vec::new();
            for start in (0..shape.weights()).step_by(share) {
                let (part, len) = (rest, share.min(shape.weights() - start));
                let own;
                (own, rest) = part.split_at_mut(len)?;
                threads.push(scope.spawn(move || read((file, start), own, pinned, instance)));
            }
            threads.into_iter().try_for_each(|it| it.join().expect("reading does not panic"))
        })
    })?;
    Ok(pool.share(weights.into_bytes()?)?)
}

/// Fills `part` with the weights from `start` on. One pinned chunk is read while the other is copied.
fn read(
    (file, start): (&File, usize),
    mut part: ViewMut<'_, bf16>,
    pinned: &PinnedCache,
    instance: &Instance,
) -> Result<()> {
    let mut chunks = [pinned.alloc::<bf16>(CHUNK)?, pinned.alloc(CHUNK)?];
    for (count, at) in (0..part.len()).step_by(CHUNK).enumerate() {
        let len = CHUNK.min(part.len() - at);
        let mut chunk = chunks[count % 2].slice_mut(..len)?;
        chunk.write()?.read_from_file(file, HEADER_BYTES + 2 * (start + at) as u64)?;
        chunk.as_view().upload_to(instance, &mut part.slice_mut(at..at + len)?)?;
    }
    Ok(())
}
