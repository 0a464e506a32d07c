//! What a generator writes its allocations to.

use crate::cache::replay::{Action, Row, Trace};

pub const KIB: usize = 1 << 10;
pub const MIB: usize = 1 << 20;
pub const GIB: usize = 1 << 30;

/// A live block of a [`Program`].
#[must_use = "pass it to `free`, or say that it stays with `keep`"]
pub struct Block(Row);

impl Block {
    pub fn bytes(&self) -> usize {
        self.0.bytes
    }
}

/// A trace in the making, with its source of random numbers.
pub struct Program {
    pub random: fastrand::Rng,
    /// The stream of the next allocations.
    pub stream: u16,
    scale: f64,
    rows: Vec<Row>,
    spare_slots: Vec<u32>,
    slots: u32,
}

impl Program {
    pub fn new(seed: u64, scale: f64) -> Self {
        let random = fastrand::Rng::with_seed(seed);
        Self { random, stream: 0, scale, rows: Vec::new(), spare_slots: Vec::new(), slots: 0 }
    }

    /// What an allocation of `bytes` really asks for.
    pub fn scaled(&self, bytes: usize) -> usize {
        ((bytes as f64 * self.scale) as usize).max(1)
    }

    pub fn alloc(&mut self, bytes: usize) -> Block {
        let slot = self.spare_slots.pop().unwrap_or(self.slots);
        self.slots = self.slots.max(slot + 1);
        let row =
            Row { action: Action::Alloc, bytes: self.scaled(bytes), slot, stream: self.stream };
        self.rows.push(row);
        Block(row)
    }

    pub fn alloc_each(&mut self, sizes: impl IntoIterator<Item = usize>) -> Vec<Block> {
        sizes.into_iter().map(|bytes| self.alloc(bytes)).collect()
    }

    /// Allocates blocks that stay to the end.
    pub fn keep(&mut self, sizes: impl IntoIterator<Item = usize>) {
        drop(self.alloc_each(sizes));
    }

    /// Allocates blocks, and then frees them all.
    pub fn scratch(&mut self, sizes: impl IntoIterator<Item = usize>) {
        let blocks = self.alloc_each(sizes);
        self.free(blocks);
    }

    pub fn free(&mut self, blocks: impl IntoIterator<Item = Block>) {
        for Block(row) in blocks {
            self.rows.push(Row { action: Action::Free, ..row });
            self.spare_slots.push(row.slot);
        }
    }

    /// As `torch.cuda.empty_cache()`.
    pub fn trim(&mut self) {
        self.rows.push(Row { action: Action::Trim, bytes: 0, slot: 0, stream: 0 });
    }

    /// A size whose logarithm is uniform.
    pub fn size_between(&mut self, low: usize, high: usize) -> usize {
        (low as f64 * (high as f64 / low as f64).powf(self.random.f64())) as usize
    }

    pub fn take_any<T>(&mut self, from: &mut Vec<T>) -> T {
        from.swap_remove(self.random.usize(..from.len()))
    }

    pub fn finish(self, name: &str) -> anyhow::Result<Trace> {
        Trace::new(name.into(), self.rows)
    }
}
