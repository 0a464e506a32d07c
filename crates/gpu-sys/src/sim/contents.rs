//! The bytes of physical memory, stored sparsely. What was never written reads as zero.

use std::ops::Range;
use std::sync::Arc;

use rangemap::RangeMap;

/// The physical pieces of a virtual range, in order.
pub(super) type Pieces = Vec<Range<u64>>;

/// Gives the byte at each address.
#[derive(Clone, Debug)]
enum Source {
    /// A little-endian word, repeated at every multiple of four.
    Word(u32),
    /// Bytes whose first is at `origin`, which may have wrapped below zero.
    Bytes { bytes: Arc<[u8]>, origin: u64 },
}

impl PartialEq for Source {
    fn eq(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Word(left), Self::Word(right)) => left == right,
            (Self::Bytes { bytes, origin }, Self::Bytes { bytes: others, origin: other }) => {
                Arc::ptr_eq(bytes, others) && origin == other
            }
            _ => false,
        }
    }
}

impl Eq for Source {}

impl Source {
    fn byte(&self, address: u64) -> u8 {
        match self {
            Self::Word(word) => word.to_le_bytes()[address as usize % 4],
            Self::Bytes { bytes, origin } => bytes[address.wrapping_sub(*origin) as usize],
        }
    }

    /// The same bytes, with what was at `from` now at `to`.
    fn moved(&self, from: u64, to: u64) -> Self {
        let shift = to.wrapping_sub(from);
        match self {
            Self::Word(word) => Self::Word(word.rotate_left(shift as u32 % 4 * 8)),
            Self::Bytes { bytes, origin } => {
                Self::Bytes { bytes: bytes.clone(), origin: origin.wrapping_add(shift) }
            }
        }
    }
}

/// Bytes taken out of memory, addressed from zero.
type Runs = Vec<(Range<u64>, Source)>;

#[derive(Default)]
pub(super) struct Contents(RangeMap<u64, Source>);

impl Contents {
    pub fn fill(&mut self, dst: &Pieces, word: u32) {
        dst.iter().for_each(|piece| self.0.insert(piece.clone(), Source::Word(word)));
    }

    pub fn copy(&mut self, dst: &Pieces, src: &Pieces) {
        self.scatter(dst, &self.gather(src));
    }

    pub fn write(&mut self, dst: &Pieces, bytes: Arc<[u8]>) {
        self.scatter(dst, &vec![(0..bytes.len() as u64, Source::Bytes { bytes, origin: 0 })]);
    }

    pub fn read(&self, src: &Pieces) -> Vec<u8> {
        let mut bytes = Vec::new();
        for (run, source) in self.gather(src) {
            bytes.extend(run.map(|offset| source.byte(offset)));
        }
        bytes
    }

    pub fn count_unequal(&self, src: &Pieces, word: u32) -> u64 {
        let expected = Source::Word(word);
        // Runs may meet inside a word, which must count once.
        let (mut count, mut first_uncounted) = (0, 0);
        let mut count_words_of = |bytes: Range<u64>| {
            let end = bytes.end.div_ceil(4);
            count += end - (bytes.start / 4).max(first_uncounted);
            first_uncounted = end;
        };
        for (run, source) in self.gather(src) {
            let whole_words = run.start.next_multiple_of(4)..run.end / 4 * 4;
            let differs = |&offset: &u64| source.byte(offset) != expected.byte(offset);
            let parts = match source {
                Source::Word(_) if source == expected => continue,
                Source::Word(_) if !whole_words.is_empty() => {
                    [run.start..whole_words.start, whole_words.clone(), whole_words.end..run.end]
                }
                _ => [run, 0..0, 0..0],
            };
            let [head, body, tail] = parts;
            let single = |offset| offset..offset + 1;
            (head.filter(differs).map(single))
                .chain((!body.is_empty()).then_some(body))
                .chain(tail.filter(differs).map(single))
                .for_each(&mut count_words_of);
        }
        count
    }

    pub fn forget(&mut self, range: Range<u64>) {
        self.0.remove(range);
    }

    fn gather(&self, src: &Pieces) -> Runs {
        let (mut runs, mut offset) = (Runs::new(), 0);
        for piece in src {
            let unwritten = self.0.gaps(piece).map(|gap| (gap, &Source::Word(0)));
            let written = self.0.overlapping(piece).map(|(part, source)| (part.clone(), source));
            runs.extend(unwritten.chain(written).map(|(part, source)| {
                let at =
                    |address: u64| address.clamp(piece.start, piece.end) - piece.start + offset;
                (at(part.start)..at(part.end), source.moved(piece.start, offset))
            }));
            offset += piece.end - piece.start;
        }
        runs.sort_by_key(|(run, _)| run.start);
        runs
    }

    fn scatter(&mut self, dst: &Pieces, runs: &Runs) {
        let mut offset = 0;
        for piece in dst {
            let end = offset + (piece.end - piece.start);
            for (run, source) in runs.iter().filter(|(run, _)| run.start < end && offset < run.end)
            {
                let at = |position: u64| position.clamp(offset, end) - offset + piece.start;
                self.0.insert(at(run.start)..at(run.end), source.moved(offset, piece.start));
            }
            offset = end;
        }
    }
}
