//! The last writer of some memory, and its readers since.

/// What work does with memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Access {
    /// It only reads.
    Read,
    /// It may write one of several parts, while accesses to the others are still being queued.
    WritePart,
    /// It may write.
    Write,
}

impl Access {
    /// Whether the two race unless one is ordered after the other.
    pub fn conflicts_with(self, other: Self) -> bool {
        self.max(other) != Self::Read
    }
}

/// Which streams a new access must wait for. `S` stands for a stream, and equal ones are one stream.
#[derive(Debug)]
pub struct Accesses<S> {
    writer: Option<S>,
    /// Other streams that have waited for the writer, and read since.
    readers: Vec<S>,
    /// Those that have waited for it, and written a part since. None of them follows all the others.
    part_writers: Vec<S>,
}

impl<S> Default for Accesses<S> {
    fn default() -> Self {
        Self { writer: None, readers: Vec::new(), part_writers: Vec::new() }
    }
}

impl<S: PartialEq> Accesses<S> {
    /// Memory that `writer` has just written.
    pub fn written_by(writer: S) -> Self {
        Self { writer: Some(writer), readers: Vec::new(), part_writers: Vec::new() }
    }

    /// The readers and the writers.
    pub fn streams(&self) -> impl Iterator<Item = &S> {
        self.readers.iter().chain(&self.writer).chain(&self.part_writers)
    }

    /// The streams whose present end must come before an access `by` this one, or by an unknown one.
    ///
    /// A reader that goes on to write waits for the writer again, which may have read meanwhile.
    pub fn conflicts(&self, by: Option<&S>, access: Access) -> impl Iterator<Item = &S> {
        let follows_writer = self.streams().any(|it| Some(it) == by);
        let readers = self.readers.iter().filter(move |_| access != Access::Read);
        let writer = self.writer.iter().filter(move |_| access != Access::Read || !follows_writer);
        readers.chain(writer).chain(&self.part_writers).filter(move |&it| Some(it) != by)
    }

    /// Notes an access that has waited for its [conflicts](Self::conflicts). After a write it returns
    /// the earlier accesses, which all precede that one.
    pub fn note(&mut self, by: S, access: Access) -> Self {
        if access == Access::Write {
            return std::mem::replace(self, Self::written_by(by));
        }
        if access == Access::WritePart && !self.part_writers.contains(&by) {
            self.part_writers.push(by);
        } else if self.streams().all(|it| *it != by) {
            self.readers.push(by);
        }
        Self::default()
    }
}

#[cfg(test)]
mod tests {
    use super::Access::{Read, Write};
    use super::*;

    #[test]
    fn a_read_waits_for_the_writer_once_and_a_write_for_everyone() {
        let mut accesses = Accesses::written_by('w');
        let awaited = |it: &Accesses<char>, by, access| -> String {
            it.conflicts(Some(&by), access).collect()
        };
        assert_eq!(awaited(&accesses, 'a', Read), "w");
        accesses.note('a', Read);
        accesses.note('b', Read);
        assert_eq!(awaited(&accesses, 'a', Read), "");
        assert_eq!(awaited(&accesses, 'a', Write), "bw");
        assert_eq!(awaited(&accesses, 'w', Write), "ab");
        assert_eq!(accesses.note('a', Write).streams().collect::<String>(), "abw");
        assert_eq!(awaited(&accesses, 'b', Read), "a");
    }
}
