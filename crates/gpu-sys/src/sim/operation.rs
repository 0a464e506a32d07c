//! Work as a stream is given it: by virtual address, so that a graph can record it.

use std::ops::Range;
use std::sync::Arc;

use super::machine::Machine;
use super::memory::Outcome;
use super::order::Access::{Read, Write};
use super::queues::Work;
use crate::backend::Latch;
use crate::{DevicePtr, Operands, StandInKernel};

#[derive(Clone)]
pub(super) enum Operation {
    Hold(Arc<Latch>),
    /// Simulated time does not pass by itself, so this only takes a place in the queue.
    Delay,
    Fill {
        dst: DevicePtr,
        len: usize,
        word: u32,
    },
    Copy {
        dst: DevicePtr,
        src: DevicePtr,
        len: usize,
    },
    /// From pinned host memory.
    Upload {
        dst: DevicePtr,
        src: Range<usize>,
    },
    Download {
        dst: Range<usize>,
        src: DevicePtr,
    },
    CountUnequal {
        src: DevicePtr,
        len: usize,
        word: u32,
        counter: DevicePtr,
    },
    StandIn(StandInKernel),
}

impl Machine {
    /// Checks the operation's accesses against the memory that is there now, and queues it.
    pub fn perform(&mut self, by: (usize, u64), operation: &Operation) -> Outcome<()> {
        let work = match *operation {
            Operation::Hold(ref latch) => Work::Hold(latch.clone()),
            Operation::Delay => Work::Fill { dst: Vec::new(), word: 0 },
            Operation::Fill { dst, len, word } => {
                Work::Fill { dst: self.access(by, dst, len, Write)?, word }
            }
            Operation::Copy { dst, src, len } => {
                let src = self.access(by, src, len, Read)?;
                Work::Copy { dst: self.access(by, dst, len, Write)?, src }
            }
            Operation::Upload { dst, ref src } => {
                let dst = self.access(by, dst, src.len(), Write)?;
                Work::Upload { dst, src: self.access_host(by.1, src.clone(), Read)? }
            }
            Operation::Download { ref dst, src } => {
                let src = self.access(by, src, dst.len(), Read)?;
                Work::Download { dst: self.access_host(by.1, dst.clone(), Write)?, src }
            }
            Operation::CountUnequal { src, len, word, counter } => {
                let src = self.access(by, src, len, Read)?;
                Work::CountUnequal { src, word, counter: self.access(by, counter, 8, Write)? }
            }
            Operation::StandIn(ref kernel) => {
                let Operands { reads, writes } = (kernel.operands)();
                let mut resolve = |ranges: Vec<Range<u64>>, access| {
                    let resolve = |it: Range<u64>| self.access(by, it.start, it.count(), access);
                    ranges.into_iter().map(resolve).collect::<Outcome<_>>()
                };
                let (reads, writes) = (resolve(reads, Read)?, resolve(writes, Write)?);
                Work::StandIn { kernel: kernel.clone(), reads, writes }
            }
        };
        self.queues.push(by.1, work);
        Ok(())
    }
}
