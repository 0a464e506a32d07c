//! Free ranges listed by size: a row for each power of two, cut into 32 bins.

use super::nodes::{BlockId, NIL, Nodes};

const COLUMN_BITS: u32 = 5;
const COLUMNS: usize = 1 << COLUMN_BITS;
const ROWS: usize = u64::BITS as usize;

/// The bin of a range. Longer ranges never get a lower bin.
#[inline(always)]
pub(super) fn bin_of(len: u64) -> usize {
    let zeros = (len | 1).leading_zeros();
    let column = (len << zeros) >> (63 - COLUMN_BITS);
    (63 - zeros as usize) * COLUMNS + column as usize % COLUMNS
}

#[derive(Debug)]
pub(super) struct Bins {
    /// The range inserted last, which is in no list yet. The next call often splits it or merges
    /// with it, and then no list changes.
    latest: BlockId,
    filled_rows: u64,
    filled_columns: [u32; ROWS],
    /// The first range of each bin. Most heaps of most streams never list one, so the table's 8 KiB are
    /// allocated when the first is listed.
    heads: Box<[BlockId]>,
}

impl Bins {
    pub fn new() -> Self {
        Self { latest: NIL, filled_rows: 0, filled_columns: [0; ROWS], heads: Box::default() }
    }

    #[inline(always)]
    pub fn head(&self, bin: usize) -> BlockId {
        self.heads.get(bin).copied().unwrap_or(NIL)
    }

    #[inline(always)]
    pub fn latest(&self) -> BlockId {
        self.latest
    }

    /// Puts `id` in the place of the latest range, which is no longer free.
    #[inline(always)]
    pub fn replace_latest(&mut self, id: BlockId) {
        self.latest = id;
    }

    /// Whether the rows of these two lengths, and all between, list nothing. Neither is zero.
    #[inline(always)]
    pub fn rows_are_empty(&self, shortest: u64, longest: u64) -> bool {
        self.filled_rows & (!0 << shortest.ilog2()) & !(!1 << longest.ilog2()) == 0
    }

    #[inline(always)]
    pub fn insert(&mut self, nodes: &mut Nodes, id: BlockId) {
        let id = std::mem::replace(&mut self.latest, id);
        if id == NIL {
            return;
        }
        let node = &mut nodes[id];
        let bin = bin_of(node.len);
        let head = match self.heads.get_mut(bin) {
            Some(head) => head,
            None => &mut self.allocate_heads()[bin],
        };
        let next = std::mem::replace(head, id);
        node.prev_in_bin = NIL;
        node.next_in_bin = next;
        nodes[next].prev_in_bin = id;
        self.filled_columns[bin / COLUMNS] |= 1 << (bin % COLUMNS);
        self.filled_rows |= 1 << (bin / COLUMNS);
    }

    #[cold]
    fn allocate_heads(&mut self) -> &mut [BlockId] {
        self.heads = vec![NIL; ROWS * COLUMNS].into();
        &mut self.heads
    }

    #[inline(always)]
    pub fn remove(&mut self, nodes: &mut Nodes, id: BlockId) {
        if id == self.latest {
            self.latest = NIL;
            return;
        }
        let node = &nodes[id];
        let (prev, next, bin) = (node.prev_in_bin, node.next_in_bin, bin_of(node.len));
        nodes[next].prev_in_bin = prev;
        if prev != NIL {
            nodes[prev].next_in_bin = next;
            return;
        }
        self.heads[bin] = next;
        let columns = &mut self.filled_columns[bin / COLUMNS];
        *columns &= !(u32::from(next == NIL) << (bin % COLUMNS));
        self.filled_rows &= !(u64::from(*columns == 0) << (bin / COLUMNS));
    }

    /// The lowest bin above `bin` that holds a range.
    #[inline(always)]
    pub fn filled_above(&self, bin: usize) -> Option<usize> {
        let mut row = bin / COLUMNS;
        let mut columns = self.filled_columns[row] & (!1 << (bin % COLUMNS));
        if columns == 0 {
            let rows = self.filled_rows & (!1 << row);
            if rows == 0 {
                return None;
            }
            row = rows.trailing_zeros() as usize;
            columns = self.filled_columns[row];
        }
        Some(row * COLUMNS + columns.trailing_zeros() as usize)
    }

    /// Every bin that holds a range, highest first.
    pub fn filled_descending(&self) -> impl Iterator<Item = usize> {
        set_bits_descending(self.filled_rows).flat_map(|row| {
            set_bits_descending(self.filled_columns[row].into())
                .map(move |column| row * COLUMNS + column)
        })
    }
}

fn set_bits_descending(mut bits: u64) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let bit = bits.checked_ilog2()?;
        bits ^= 1 << bit;
        Some(bit as usize)
    })
}
