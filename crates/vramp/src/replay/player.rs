//! Making a trace's calls on a cache.

use device_cache::{DeviceCache, ErrorKind, Instance, Stats, Strategy};
use vramp_trace::Op;

use super::work::{Marked, Work};
use crate::failure::Failure;

pub struct Player {
    cache: DeviceCache,
    work: Work,
    instances: Vec<Instance>,
    /// By slot, each with the index of its stream. A refused block leaves its slot empty.
    blocks: Vec<Option<(Marked, usize)>>,
    rows: u64,
    refusals: u64,
    first_refusal: Option<String>,
}

/// What a replay showed before its teardown.
pub struct Outcome {
    pub stats: Stats,
    pub strategy: Strategy,
    pub rows: u64,
    pub streams: usize,
    pub refusals: u64,
    pub first_refusal: Option<String>,
    pub wrong_words: u64,
}

impl Player {
    pub fn new(cache: DeviceCache, work: Work) -> Self {
        let (instances, blocks) = Default::default();
        Self { cache, work, instances, blocks, rows: 0, refusals: 0, first_refusal: None }
    }

    pub fn play(&mut self, op: Op, line: u64) -> Result<(), Failure> {
        self.rows += 1;
        match op {
            Op::Alloc { slot, bytes, stream, .. } => {
                self.blocks.resize_with(self.blocks.len().max(slot + 1), || None);
                match self.instance(stream)?.alloc(bytes.try_into().unwrap_or(usize::MAX)) {
                    Ok(buffer) => self.blocks[slot] = Some((self.work.write(buffer)?, stream)),
                    Err(error)
                        if matches!(
                            error.kind(),
                            ErrorKind::OutOfMemory(_) | ErrorKind::SizeOverflow(_)
                        ) =>
                    {
                        self.refusals += 1;
                        self.first_refusal.get_or_insert_with(|| format!("line {line}: {error}"));
                    }
                    Err(error) => return Err(error.into()),
                }
            }
            Op::Free { slot, .. } => {
                if let Some((block, stream)) = self.blocks[slot].take() {
                    self.work.retire(block, stream)?;
                }
            }
            Op::Use { slot, stream, .. } => {
                let reader = self.instance(stream)?.clone();
                if let Some((block, own)) = &mut self.blocks[slot] {
                    reader.wait_for(&self.instances[*own])?;
                    block.buffer.record_use(&reader)?;
                    // SAFETY: the two calls above are what `read` asks for.
                    unsafe { self.work.read(block, reader.stream(), stream) }?;
                    block.buffer.record_last_use(&reader)?;
                }
            }
            Op::Sync { stream, .. } => self.instance(stream)?.stream().synchronize()?,
            _ => {
                return Err(Failure::Usage("the trace has an operation that replay does not know"));
            }
        }
        Ok(())
    }

    /// Frees the blocks that are still live, and drops everything.
    pub fn finish(self) -> Result<Outcome, Failure> {
        let Self { cache, work, instances, blocks, rows, refusals, first_refusal } = self;
        let (stats, strategy, streams) = (cache.stats(), cache.strategy(), instances.len());
        for (block, stream) in blocks.into_iter().flatten() {
            work.retire(block, stream)?;
        }
        // Dropped with work still queued, so that a teardown that comes too early would show.
        drop((instances, cache));
        let wrong_words = work.wrong_words()?;
        Ok(Outcome { stats, strategy, rows, streams, refusals, first_refusal, wrong_words })
    }

    fn instance(&mut self, stream: usize) -> Result<&Instance, Failure> {
        while self.instances.len() <= stream {
            self.instances.push(self.cache.new_instance()?);
        }
        Ok(&self.instances[stream])
    }
}
