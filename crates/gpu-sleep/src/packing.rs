//! Where each saved byte of the device lies in a backup, which has them end to end in address order.

use std::ops::Range;

use gpu_sys::{DevicePtr, Stream};
use numa_host::PinnedBuffer;
use rangemap::RangeSet;

pub(crate) struct Packing {
    /// Each range of addresses, with the offset of its first byte.
    runs: Vec<(Range<DevicePtr>, u64)>,
    pub len: u64,
}

impl Packing {
    pub fn of(saved: RangeSet<DevicePtr>) -> Self {
        let mut len = 0;
        let place = |run: Range<DevicePtr>| {
            len += run.end - run.start;
            (run.clone(), len - (run.end - run.start))
        };
        Self { runs: saved.into_iter().map(place).collect(), len }
    }

    /// The offsets of the saved bytes among `addresses`.
    pub fn offsets_of(&self, addresses: &Range<DevicePtr>) -> Range<u64> {
        let saved_before = |ptr| match self.runs.partition_point(|(run, _)| run.start < ptr) {
            0 => 0,
            count => {
                let (run, offset) = &self.runs[count - 1];
                offset + (run.end.min(ptr) - run.start)
            }
        };
        saved_before(addresses.start)..saved_before(addresses.end)
    }

    /// The copies for the bytes at `offsets`: each address, and where its bytes are in a buffer that
    /// holds the backup from the offset `base` on.
    pub fn copies(
        &self,
        offsets: Range<u64>,
        base: u64,
    ) -> impl Iterator<Item = (DevicePtr, Range<usize>)> {
        let first = self.runs.partition_point(|&(_, at)| at <= offsets.start).saturating_sub(1);
        self.runs[first..].iter().map_while(move |(run, at)| {
            let (start, end) =
                (offsets.start.max(*at), offsets.end.min(at + (run.end - run.start)));
            let within = (start - base) as usize..end.saturating_sub(base) as usize;
            (start < end).then_some((run.start + (start - at), within))
        })
    }

    /// Queues copying the bytes at `offsets` from the device to the start of `buffer`.
    ///
    /// # Safety
    /// They must stay mapped and unchanged until the stream has finished.
    pub unsafe fn download(
        &self,
        offsets: &Range<u64>,
        buffer: &mut PinnedBuffer<u8>,
        stream: &Stream,
    ) -> numa_host::Result<()> {
        for (ptr, within) in self.copies(offsets.clone(), offsets.start) {
            // SAFETY: passed on to the caller.
            unsafe { buffer.slice_mut(within)?.download(stream, ptr) }?;
        }
        Ok(())
    }
}

/// Cuts `offsets` at each multiple of `step`.
pub(crate) fn steps(offsets: Range<u64>, step: u64) -> impl Iterator<Item = Range<u64>> {
    let all = (offsets.start / step..offsets.end.div_ceil(step)).map(move |index| index * step);
    all.map(move |at| at.max(offsets.start)..offsets.end.min(at + step)).filter(|it| !it.is_empty())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn addresses_and_offsets_correspond_across_gaps() {
        let packing = Packing::of([100..110, 200..230, 110..120].into_iter().collect());
        assert_eq!(packing.len, 50);
        assert_eq!(packing.offsets_of(&(0..100)), 0..0);
        assert_eq!(packing.offsets_of(&(115..205)), 15..25);
        assert_eq!(packing.offsets_of(&(150..900)), 20..50);
        assert_eq!(Vec::from_iter(packing.copies(15..25, 10)), [(115, 5..10), (200, 10..15)]);
        assert_eq!(Vec::from_iter(packing.copies(20..20, 0)), []);
        assert_eq!(Vec::from_iter(steps(15..41, 20)), [15..20, 20..40, 40..41]);
    }
}
