//! Copying pageable memory through pinned chunks.
//!
//! One core copies far slower than the bus. So several threads each fill one chunk while the GPU
//! drains their other.

use std::collections::VecDeque;

use bytemuck::Pod;
use gpu_sys::lock::{Mutex, rank};
use gpu_sys::{DevicePtr, RawStream, Stream};

use crate::error::check_not_forked;
use crate::pool::MayBlock;
use crate::{Completion, ErrorKind, PinnedBuffer, PinnedCache, Result, workers};

const MIN_CHUNK: usize = 4096;
const CHUNKS_PER_THREAD: usize = 2;

type Chunk = PinnedBuffer<u8>;

/// The parts that no thread has taken yet, each with its device address.
struct Parts<I>(Mutex<rank::Leaf, Option<I>>);

impl<I: Iterator> Parts<I> {
    fn next(&self) -> Option<I::Item> {
        self.0.lock().as_mut()?.next()
    }
}

impl PinnedCache {
    /// Copies ordinary memory to `dst`, several times faster than the driver does if it is long.
    ///
    /// It returns once `src` has been read, which for all but the last chunks means waiting for
    /// the stream. It is refused during a capture. After an error `dst` may be partly written.
    ///
    /// # Safety
    /// The device's side must meet the conditions on [`Stream`].
    #[track_caller]
    pub unsafe fn upload<T: Pod>(
        &self,
        stream: &Stream,
        src: &[T],
        dst: DevicePtr,
    ) -> Result<Completion> {
        // SAFETY: passed on to the caller.
        unsafe { self.upload_each(stream, &[(bytemuck::cast_slice(src), dst)]) }
    }

    /// As [`upload`](Self::upload) for each source and its address, with no pause between them.
    ///
    /// # Safety
    /// As for `upload`.
    #[track_caller]
    pub unsafe fn upload_each(
        &self,
        stream: &Stream,
        copies: &[(&[u8], DevicePtr)],
    ) -> Result<Completion> {
        let len = copies.iter().map(|(src, _)| src.len()).sum();
        let highest = copies.iter().map(|&(_, dst)| dst).max().unwrap_or(0);
        let (by_thread, step) = self.alloc_chunks(stream, highest, len)?;
        let parts =
            copies.iter().flat_map(|&(src, dst)| src.chunks(step).zip((dst..).step_by(step)));
        self.run(by_thread, parts, |mut chunks, parts| {
            for (count, (part, dst)) in std::iter::from_fn(|| parts.next()).enumerate() {
                let index = count % chunks.len();
                let mut chunk = chunks[index].slice_mut(..part.len())?;
                chunk.write()?.copy_from_slice(part)?;
                // SAFETY: passed on to the caller.
                unsafe { chunk.as_view().upload(stream, dst) }?;
            }
            Ok(())
        })?;
        let end = (len > 0).then(|| self.pool().timelines.end_of(stream)).flatten();
        Ok(Completion::new(end.into_iter().map(Into::into).collect(), self.pool().origin))
    }

    /// Copies from `src` to ordinary memory in the same way, and waits for that.
    ///
    /// # Safety
    /// As for [`upload`](Self::upload).
    #[track_caller]
    pub unsafe fn download<T: Pod>(
        &self,
        stream: &Stream,
        src: DevicePtr,
        dst: &mut [T],
    ) -> Result<()> {
        let dst: &mut [u8] = bytemuck::cast_slice_mut(dst);
        let (by_thread, step) = self.alloc_chunks(stream, src, dst.len())?;
        self.run(by_thread, dst.chunks_mut(step).zip((src..).step_by(step)), |mut idle, parts| {
            let mut under_way = VecDeque::new();
            loop {
                while let Some((mut chunk, (part, src))) =
                    idle.pop().and_then(|it| Some((it, parts.next()?)))
                {
                    // SAFETY: passed on to the caller.
                    unsafe { chunk.slice_mut(..part.len())?.download(stream, src) }?;
                    under_way.push_back((chunk, part));
                }
                let Some((chunk, part)) = under_way.pop_front() else { return Ok(()) };
                chunk.slice(..part.len())?.read()?.copy_to_slice(part)?;
                idle.push(chunk);
            }
        })
    }

    /// The chunks of each thread, and their length. It makes do with one if memory is short.
    #[track_caller]
    fn alloc_chunks(
        &self,
        stream: &Stream,
        ptr: DevicePtr,
        len: usize,
    ) -> Result<(Vec<Vec<Chunk>>, usize)> {
        let pool = self.pool();
        check_not_forked(pool.origin)?;
        if ptr.checked_add(len.saturating_add(4 * pool.config.staging_chunk) as u64).is_none() {
            return Err(ErrorKind::SizeOverflow.into());
        }
        stream.refuse_capture()?;
        // Powers of two, so that copies of all lengths share a few sizes.
        let room = 1 << (pool.config.limit - self.stats().live_bytes).max(1).ilog2();
        let longest = pool.config.staging_chunk;
        let step = len.min(longest).next_power_of_two().min(room).max(MIN_CHUNK);
        let threads = match pool.config.staging_threads.min(len / (CHUNKS_PER_THREAD * longest)) {
            // On another thread that handle means another stream.
            _ if stream.as_raw() == RawStream::PER_THREAD_DEFAULT => 1,
            0 | 1 => 1,
            threads => threads.min(workers::capacity(pool.source.cpus())),
        };
        let mut by_thread: Vec<Vec<Chunk>> = Vec::new();
        for index in 0..len.div_ceil(step).min(threads * CHUNKS_PER_THREAD) {
            match (
                self.alloc_with(step, if index == 0 { MayBlock::Yes } else { MayBlock::No }),
                index,
            ) {
                (Err(error), 0) => return Err(error),
                (Err(_), _) => break,
                (Ok(chunk), _) if index < threads => by_thread.push(vec![chunk]),
                (Ok(chunk), _) => by_thread[index % threads].push(chunk),
            }
        }
        Ok((by_thread, step))
    }

    fn run<I: Iterator + Send>(
        &self,
        by_thread: Vec<Vec<Chunk>>,
        parts: I,
        work: impl Fn(Vec<Chunk>, &Parts<I>) -> Result<()> + Sync,
    ) -> Result<()> {
        let threads = if by_thread.len() > 1 { by_thread.len() } else { 0 };
        let (by_thread, parts) =
            (Mutex::<rank::Leaf, _>::new(by_thread), Parts(Mutex::new(Some(parts))));
        let outcomes = workers::run(threads, self.pool().source.cpus(), || {
            let chunks = by_thread.lock().pop();
            chunks
                .map_or(Ok(()), |chunks| work(chunks, &parts))
                .inspect_err(|_| *parts.0.lock() = None)
        });
        outcomes.into_iter().collect()
    }
}
