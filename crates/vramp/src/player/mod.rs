//! Making a file's calls on a cache.

mod pools;
mod sleep;
mod streams;
mod work;

use std::collections::BTreeMap;
use std::fmt::Display;
use std::sync::Arc;

use device_cache::{Buffer, Config, DeviceCache, ErrorKind, NoSpillWarning, Strategy};
use gpu_sleep::Region;
use vramp_trace::{Op, Reader, Still};

use crate::failure::Failure;
use crate::gpu::Gpu;
use crate::input::Pass;
use pools::{Pools, Totals};
use streams::Streams;
pub use work::Checks;
use work::{Marked, Work};

pub struct Player {
    /// Before the pools, so that open captures end first.
    streams: Streams,
    /// By slot. A refused block leaves its slot empty.
    blocks: Vec<Option<Block>>,
    /// The pools that have slept.
    regions: BTreeMap<usize, Region<()>>,
    pools: Pools,
    work: Work,
    requested: u64,
    outcome: Outcome,
}

struct Block {
    marked: Marked,
    stream: usize,
    pool: usize,
}

/// What a replay showed.
#[derive(Default)]
pub struct Outcome {
    pub strategy: Strategy,
    pub rows: u64,
    pub peak_requested: u64,
    pub totals: Totals,
    pub refusals: u64,
    pub first_refusal: Option<String>,
    pub hazards: u64,
    pub first_hazard: Option<String>,
    pub leaked_resources: usize,
}

/// Why a call was not made.
enum Fault {
    /// No program could have made it at this point.
    Impossible(&'static str),
    Cache(device_cache::Error),
    Sleep(gpu_sleep::Error),
}

impl<E: Into<device_cache::Error>> From<E> for Fault {
    fn from(error: E) -> Self {
        Self::Cache(error.into())
    }
}

/// Replays the rest of `pass`, and shows `watch` the player after each call.
pub fn replay(
    pass: &mut Pass,
    gpu: &Gpu,
    config: Config,
    checks: Checks,
    mut watch: impl FnMut(&Player) -> Result<(), Failure>,
) -> Result<Outcome, Failure> {
    // The line in that warning would be the player's own.
    let config = config.watcher(Arc::new(NoSpillWarning));
    let cache = DeviceCache::with_config(&gpu.device, config.clone())?;
    let mut player = Player {
        streams: Streams::new(cache.clone()),
        blocks: Vec::new(),
        outcome: Outcome { strategy: cache.strategy(), ..Outcome::default() },
        regions: BTreeMap::new(),
        pools: Pools::new(cache, config),
        work: Work::new(&gpu.device, checks)?,
        requested: 0,
    };
    while let Some(op) = pass.next()? {
        player.play(op, &pass.reader).map_err(|fault| match fault {
            Fault::Impossible(cause) => pass.impossible(cause.into()),
            Fault::Cache(error) if matches!(error.kind(), ErrorKind::Capture(_)) => {
                pass.impossible(error.to_string())
            }
            Fault::Cache(error) => error.into(),
            Fault::Sleep(error) => error.into(),
        })?;
        gpu.simulator.iter().for_each(|simulator| simulator.tick());
        watch(&player)?;
    }
    player.finish(gpu)
}

impl Outcome {
    fn note_refusal(&mut self, reader: &Reader<'_>, error: &dyn Display) {
        self.refusals += 1;
        self.first_refusal.get_or_insert_with(|| format!("{}: {error}", reader.place()));
    }
}

impl Player {
    fn play(&mut self, op: Op, reader: &Reader<'_>) -> Result<(), Fault> {
        self.outcome.rows += 1;
        self.streams.grow_to(reader.stream_ids().len())?;
        match op {
            Op::Alloc { slot, bytes, stream, pool, .. } => {
                self.blocks.resize_with(self.blocks.len().max(slot + 1), || None);
                let len = bytes.try_into().unwrap_or(usize::MAX);
                match self.pools.alloc(pool, &mut self.streams, stream, len) {
                    Err(Fault::Cache(error)) if is_refusal(&error) => {
                        self.outcome.note_refusal(reader, &error);
                    }
                    buffer => self.blocks[slot] = Some(self.admit(buffer?, stream, pool)?),
                }
            }
            Op::Free { slot, on, .. } => self.free(slot, on)?,
            Op::Use { slot, stream, is_last, .. } => self.use_on(slot, stream, is_last)?,
            Op::Sync { stream, .. } => self.streams.synchronize(stream)?,
            Op::Wait { stream, on, .. } => self.streams.wait(stream, on)?,
            Op::Refused { .. } => {}
            Op::Trim { pool, .. } => self.pools.trim(pool)?,
            Op::Sleep { pool, .. } => self.sleep(pool, reader)?,
            Op::Wake { pool, .. } => self.wake(pool, reader)?,
            Op::OpenPool { pool, is_region, .. } => {
                self.pools.open_named(pool, reader.pool_name(pool), is_region)?
            }
            Op::OpenGraphPool { pool, parent, .. } => self.pools.open_for_graphs(pool, parent)?,
            Op::BeginCapture { pool, stream, .. } => {
                self.pools.begin_capture(pool, &mut self.streams, stream)?;
            }
            Op::EndCapture { pool, .. } => self.pools.end_capture(pool, &mut self.streams)?,
            Op::ClosePool { pool, .. } => {
                self.regions.remove(&pool);
                self.pools.close(pool);
            }
            _ => return Err(Fault::Impossible("this release cannot replay such a call")),
        }
        let awake = self.requested.saturating_sub(reader.sleeping_bytes());
        self.outcome.peak_requested = self.outcome.peak_requested.max(awake);
        Ok(())
    }

    fn admit(&mut self, buffer: Buffer, stream: usize, pool: usize) -> Result<Block, Fault> {
        self.requested += buffer.len() as u64;
        let marked = match self.streams.capture_of(stream) {
            None if !self.pools.is_for_graphs(pool) => self.work.write(buffer)?,
            _ => Marked::unwritten(buffer),
        };
        Ok(Block { marked, stream, pool })
    }

    fn free(&mut self, slot: usize, on: usize) -> Result<(), Fault> {
        let Some(Block { marked, stream, .. }) = self.blocks[slot].take() else { return Ok(()) };
        self.requested -= marked.buffer.len() as u64;
        self.pools.count_free(&marked.buffer);
        if self.streams.capture_of(stream).is_none() {
            self.work.check(&marked, stream)?;
        }
        if on != stream {
            marked.buffer.free_on(self.streams.instance(on))?;
        }
        Ok(())
    }

    fn use_on(&mut self, slot: usize, stream: usize, is_last: bool) -> Result<(), Fault> {
        let Some(Block { marked, stream: own, pool, .. }) = &mut self.blocks[slot] else {
            return Ok(());
        };
        let captures = [stream, *own].map(|stream| self.streams.capture_of(stream));
        match captures {
            [None, None] => self.streams.wait(stream, *own)?,
            _ if captures == [Some(*pool); 2] => self.streams.wait(stream, *own)?,
            [None, Some(_)] => {}
            // The graph would keep the block, but the file's free says how long it really lived.
            [Some(_), _] => return Ok(()),
        }
        let reader = self.streams.instance(stream);
        marked.buffer.record_use(reader)?;
        if captures == [None; 2] {
            // SAFETY: the wait and the record above are what `read` asks for.
            unsafe { self.work.read(marked, reader.stream(), stream) }?;
        }
        if is_last {
            marked.buffer.record_last_use(reader)?;
        }
        Ok(())
    }

    /// What all its pools hold now.
    pub fn reserved(&self) -> u64 {
        self.pools.reserved()
    }

    /// Tries a request that the file does not make.
    pub fn could_alloc(&self, stream: usize, bytes: u64) -> bool {
        self.streams.instance(stream).alloc(bytes.try_into().unwrap_or(usize::MAX)).is_ok()
    }

    pub fn calls_done(&self) -> u64 {
        self.outcome.rows
    }

    /// Where its memory is now.
    pub fn still(&self) -> Result<Still, Failure> {
        Ok(Still::from(&self.pools.snapshot()?))
    }

    /// By index, what a `Still` calls each stream.
    pub fn stream_handles(&self) -> impl Iterator<Item = u64> {
        self.streams.handles()
    }

    /// The slot and the address of each live block.
    pub fn addresses(&self) -> impl Iterator<Item = (usize, u64)> {
        let blocks = self.blocks.iter().enumerate();
        blocks.filter_map(|(slot, block)| Some((slot, block.as_ref()?.marked.buffer.ptr())))
    }

    /// Frees the blocks that are still live, drops everything, and looks for damage and leaks.
    fn finish(self, gpu: &Gpu) -> Result<Outcome, Failure> {
        let Self { mut streams, blocks, regions, pools, work, outcome, .. } = self;
        let totals = pools.totals();
        streams.discard_captures();
        for Block { marked, stream, .. } in blocks.into_iter().flatten() {
            work.check(&marked, stream)?;
        }
        // Dropped with work still queued, so that a teardown that comes too early would show.
        drop((streams, regions, pools));
        let (wrong_words, simulator) = (work.wrong_words()?, gpu.simulator.as_ref());
        let leaked_resources = gpu.leaked_resources()?;
        let first_hazard = simulator
            .and_then(|simulator| simulator.hazards().first().map(ToString::to_string))
            .or_else(|| (wrong_words > 0).then(|| format!("{wrong_words} words were overwritten")));
        let hazards = wrong_words + simulator.map_or(0, |simulator| simulator.hazard_count());
        Ok(Outcome { totals, hazards, first_hazard, leaked_resources, ..outcome })
    }
}

fn is_refusal(error: &device_cache::Error) -> bool {
    matches!(
        error.kind(),
        ErrorKind::OutOfMemory(_) | ErrorKind::SizeOverflow(_) | ErrorKind::Asleep(_)
    )
}
