//! The bytes of physical memory, stored sparsely. What was never written reads as zero.

use std::ops::Range;
use std::sync::Arc;

use rangemap::RangeMap;

use super::shared_file::SharedFile;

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

    fn bytes(&self, range: Range<u64>) -> Vec<u8> {
        let len = (range.end - range.start) as usize;
        match self {
            Self::Word(_) => {
                let mut bytes =
                    [0, 1, 2, 3].map(|at| self.byte(range.start + at)).repeat(len.div_ceil(4));
                bytes.truncate(len);
                bytes
            }
            Self::Bytes { bytes, origin } => {
                bytes[range.start.wrapping_sub(*origin) as usize..][..len].into()
            }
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

/// A file that holds the bytes from `start` on.
#[derive(Clone, Debug)]
struct Backed {
    start: u64,
    file: Arc<SharedFile>,
}

impl PartialEq for Backed {
    fn eq(&self, other: &Self) -> bool {
        self.start == other.start
    }
}

impl Eq for Backed {}

#[derive(Default)]
pub(super) struct Contents {
    private: RangeMap<u64, Source>,
    shared: RangeMap<u64, Backed>,
}

fn overlap(left: &Range<u64>, right: &Range<u64>) -> Range<u64> {
    left.start.max(right.start)..left.end.min(right.end)
}

impl Contents {
    /// Keeps the bytes from `start` on in `file`, to which it moves those that were written.
    pub fn back_with(&mut self, start: u64, file: Arc<SharedFile>) {
        let range = start..start + file.len;
        let written = self.private.overlapping(&range);
        let written: Vec<_> =
            written.map(|(part, it)| (overlap(part, &range), it.clone())).collect();
        self.private.remove(range.clone());
        self.shared.insert(range, Backed { start, file });
        written.into_iter().for_each(|(part, source)| self.put(part, source));
    }

    pub fn fill(&mut self, dst: &Pieces, word: u32) {
        dst.iter().for_each(|piece| self.put(piece.clone(), Source::Word(word)));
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
            bytes.extend(source.bytes(run));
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
        self.private.remove(range.clone());
        self.shared.remove(range);
    }

    fn put(&mut self, range: Range<u64>, source: Source) {
        const CHUNK: u64 = 1 << 20;
        for part in self.shared.gaps(&range) {
            match source {
                Source::Word(0) => self.private.remove(part),
                _ => self.private.insert(part, source.clone()),
            }
        }
        for (backed, Backed { start, file }) in self.shared.overlapping(&range) {
            let part = overlap(backed, &range);
            if source == Source::Word(0) && file.clear(part.start - start..part.end - start) {
                continue;
            }
            for at in part.clone().step_by(CHUNK as usize) {
                file.write(at - start, &source.bytes(at..part.end.min(at + CHUNK)));
            }
        }
    }

    /// What gives the bytes of each part of `range`, in no order.
    fn sources(&self, range: &Range<u64>) -> Vec<(Range<u64>, Source)> {
        let read = |(backed, Backed { start, file }): (&Range<u64>, &Backed)| {
            let part = overlap(backed, range);
            let bytes = file.read(part.start - start..part.end - start).into();
            (part.clone(), Source::Bytes { bytes, origin: part.start })
        };
        let mut sources: Vec<_> = self.shared.overlapping(range).map(read).collect();
        for part in self.shared.gaps(range) {
            sources.extend(self.private.gaps(&part).map(|gap| (gap, Source::Word(0))));
            sources.extend(
                self.private.overlapping(&part).map(|(run, it)| (overlap(run, &part), it.clone())),
            );
        }
        sources
    }

    fn gather(&self, src: &Pieces) -> Runs {
        let (mut runs, mut offset) = (Runs::new(), 0);
        for piece in src {
            runs.extend(self.sources(piece).into_iter().map(|(part, source)| {
                let at = |address: u64| address - piece.start + offset;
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
                self.put(at(run.start)..at(run.end), source.moved(offset, piece.start));
            }
            offset = end;
        }
    }
}
