//! The GPU work that stands in for a job's kernels, and finds bytes that changed under it.

use device_cache::Buffer;
use gpu_sys::{Device, PlainMemory, Result, Stream};
use vramp_trace::MAX_STREAMS;

use crate::gpu::Gpu;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Checks {
    /// No work is queued.
    None,
    /// Blocks are written when allocated, and read where the trace says so, for the simulator to
    /// find races. They get zeros, which it does not have to store.
    Ordering,
    /// Each gets a word that its neighbours in time do not have, and is also read before its free.
    Contents,
}

impl Checks {
    /// Only the simulator can find races.
    pub fn usual(gpu: &Gpu) -> Self {
        if gpu.simulator.is_some() { Self::Ordering } else { Self::None }
    }
}

/// A buffer that is written once, with one word throughout.
pub struct Marked {
    pub buffer: Buffer,
    /// A block is not written during a capture, since no graph is launched.
    word: Option<u32>,
}

impl Marked {
    pub fn unwritten(buffer: Buffer) -> Self {
        Self { buffer, word: None }
    }

    /// Nothing reads it from now on.
    pub fn forget_word(&mut self) {
        self.word = None;
    }
}

pub struct Work {
    checks: Checks,
    /// A count of wrong words for each stream. It is not the cache's, whose figures it would skew.
    counters: PlainMemory,
    own_stream: Stream,
    blocks_marked: u32,
}

const COUNTER: usize = size_of::<u64>();

impl Work {
    pub fn new(device: &Device, checks: Checks) -> Result<Self> {
        let (counters, own_stream) = (device.alloc(MAX_STREAMS * COUNTER)?, device.new_stream()?);
        // SAFETY: the memory is new, and the upload has finished when it returns.
        unsafe { own_stream.upload(counters.ptr(), &vec![0; counters.size()]) }?;
        Ok(Self { checks, counters, own_stream, blocks_marked: 0 })
    }

    pub fn write(&mut self, buffer: Buffer) -> Result<Marked> {
        self.blocks_marked = self.blocks_marked.wrapping_add(1);
        let word = match self.checks {
            Checks::Contents => self.blocks_marked.wrapping_mul(0x9e37_79b9),
            Checks::None | Checks::Ordering => 0,
        };
        if self.checks != Checks::None {
            // SAFETY: the buffer owns its capacity, in the order of its own stream.
            unsafe { buffer.stream().fill_words(buffer.ptr(), buffer.capacity() / 4, word) }?;
        }
        Ok(Marked { buffer, word: Some(word) })
    }

    /// # Safety
    /// `stream` is the block's own, or has waited for that and is recorded as a user of the block.
    /// `index` is the trace's index of `stream`.
    pub unsafe fn read(&self, block: &Marked, stream: &Stream, index: usize) -> Result<()> {
        assert!(index < MAX_STREAMS);
        let Some(word) = block.word else { return Ok(()) };
        let (buffer, counter) = (&block.buffer, self.counters.ptr() + (index * COUNTER) as u64);
        let words = if self.checks == Checks::None { 0 } else { buffer.capacity() / 4 };
        // SAFETY: the caller orders the read after the one write, and the counter is this stream's.
        unsafe { stream.count_unequal_words(buffer.ptr(), words, word, counter) }
    }

    /// The last look at a block whose own stream has `index`.
    pub fn check(&self, block: &Marked, index: usize) -> Result<()> {
        if self.checks == Checks::Contents {
            // SAFETY: this is the block's own stream.
            unsafe { self.read(block, block.buffer.stream(), index) }?;
        }
        Ok(())
    }

    /// Waits for all work, and returns how many words it found changed.
    pub fn wrong_words(self) -> Result<u64> {
        self.own_stream.device().synchronize()?;
        let mut bytes = vec![0; self.counters.size()];
        // SAFETY: all work on the counters has finished.
        unsafe { self.own_stream.download(self.counters.ptr(), &mut bytes) }?;
        Ok(bytes.as_chunks::<COUNTER>().0.iter().map(|&count| u64::from_le_bytes(count)).sum())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn overwritten_words_are_found(device: &Device) {
        let instance = device_cache::DeviceCache::with_config(device, Default::default())
            .unwrap()
            .new_instance()
            .unwrap();
        let mut work = Work::new(device, Checks::Contents).unwrap();
        let intact = work.write(instance.alloc(1000).unwrap()).unwrap();
        let mut damaged = work.write(instance.alloc(1000).unwrap()).unwrap();
        damaged.buffer.upload(992, &[0; 8]).unwrap();
        work.check(&intact, 0).unwrap();
        work.check(&damaged, 0).unwrap();
        assert_eq!(work.wrong_words().unwrap(), 2);
    }

    #[test]
    fn overwritten_words_are_found_on_the_simulator() {
        overwritten_words_are_found(&gpu_sys::sim::Simulator::new().driver().device(0).unwrap());
    }

    #[test]
    #[ignore = "needs a GPU"]
    fn overwritten_words_are_found_on_a_gpu() {
        overwritten_words_are_found(&gpu_sys::Driver::cuda().unwrap().device(0).unwrap());
    }
}
