//! Where a sleeping region's bytes are kept.

use std::ops::Range;
use std::path::PathBuf;

use gpu_sys::{DevicePtr, Stream};
use numa_host::PinnedCache;
use rangemap::RangeSet;

use crate::error::Result;
use crate::file::FileBackup;
use crate::host::HostBackup;
use crate::packing::Packing;
use crate::tables::{Aliases, Tables};

/// Where the bytes of a region's live buffers go while it sleeps.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Backup {
    /// Host memory on the GPU's NUMA node, which the host gets back on waking.
    #[default]
    Host,
    /// The same, but it stays pinned for the next sleep, which is then as fast as one copy.
    KeptPinned,
    /// A file with no name in this folder.
    File(PathBuf),
    /// Nowhere. The buffers hold zeros afterwards.
    None,
}

/// The bytes of one sleep.
pub(crate) struct Saved {
    packing: Packing,
    /// Empty if there is a file.
    pub host: HostBackup,
    file: Option<FileBackup>,
    aliases: Aliases,
}

impl Saved {
    /// For the live blocks that are not `discarded`. It makes their room in a file, or takes over the
    /// `kept` host memory.
    pub fn new(
        backup: &Backup,
        (tables, discarded): (&Tables, impl Fn(DevicePtr) -> bool),
        (cache, kept): (&PinnedCache, &mut HostBackup),
    ) -> Result<Self> {
        let packing = Packing::of(if *backup == Backup::None {
            RangeSet::new()
        } else {
            tables.live(discarded)
        });
        let (host, file) = match backup {
            Backup::Host | Backup::KeptPinned => (std::mem::take(kept), None),
            Backup::File(folder) => {
                (HostBackup::default(), Some(FileBackup::create(cache, folder, packing.len)?))
            }
            Backup::None => (HostBackup::default(), None),
        };
        Ok(Self { packing, host, file, aliases: tables.aliases() })
    }

    /// Queues copying the bytes from the device.
    ///
    /// # Safety
    /// They must stay mapped and unchanged until the stream has finished.
    pub unsafe fn save(&mut self, cache: &PinnedCache, stream: &Stream) -> Result<()> {
        // SAFETY: passed on to the caller.
        unsafe {
            match &self.file {
                Some(file) => file.save(cache, stream, &self.packing),
                None => self.host.save(cache, stream, &self.packing),
            }
        }
    }

    /// Queues filling each of `runs` with the bytes that were saved of it, and with zeros between them.
    ///
    /// # Safety
    /// The runs must stay mapped, and be left alone, until the stream has finished.
    pub unsafe fn restore(
        &self,
        cache: &PinnedCache,
        stream: &Stream,
        runs: &[Range<DevicePtr>],
    ) -> Result<()> {
        // These copies go through pinned buffers. If the copies of earlier runs still used theirs, the
        // cache would pin more and keep them, and so grow from wake to wake.
        if self.file.is_some() || self.host.is_pageable() {
            stream.synchronize()?;
        }
        let offsets = Vec::from_iter(runs.iter().map(|run| self.packing.offsets_of(run)));
        for (run, saved) in runs.iter().zip(&offsets) {
            // One fill of all is about 70 times as fast as the copy, and spares one for each gap.
            if saved.end - saved.start < run.end - run.start {
                // SAFETY: passed on to the caller.
                unsafe { stream.fill(run.start, (run.end - run.start) as usize, 0) }?;
            }
        }
        // SAFETY: as above.
        unsafe {
            match &self.file {
                Some(file) => file.restore(cache, stream, (&self.packing, &offsets)),
                None => self.host.restore(cache, stream, (&self.packing, &offsets)),
            }
        }
    }

    /// Fills `dst` with the bytes from `ptr` on, which may lie in an alias. Says whether all were saved.
    pub fn read(&self, mut ptr: DevicePtr, mut dst: &mut [u8]) -> Result<bool> {
        let first = self.aliases.partition_point(|&(at, _)| at <= ptr).saturating_sub(1);
        for (at, page) in &self.aliases[first..] {
            let Some(offset) = ptr.checked_sub(*at).filter(|&it| it < page.end - page.start) else {
                break;
            };
            let in_page = dst.len().min((page.end - page.start - offset) as usize);
            let (part, rest) = dst.split_at_mut(in_page);
            if !self.read_primary(page.start + offset, part)? {
                return Ok(false);
            }
            (ptr, dst) = (ptr + in_page as u64, rest);
        }
        self.read_primary(ptr, dst)
    }

    fn read_primary(&self, ptr: DevicePtr, dst: &mut [u8]) -> Result<bool> {
        let offsets = self.packing.offsets_of(&(ptr..ptr.saturating_add(dst.len() as u64)));
        match &self.file {
            _ if offsets.end - offsets.start < dst.len() as u64 => Ok(false),
            Some(file) => file.read(offsets.start, dst).map(|()| true),
            None => self.host.read(offsets.start, dst).map(|()| true),
        }
    }

    pub fn bytes(&self) -> u64 {
        self.packing.len
    }
}

#[cfg(test)]
mod tests {
    use device_cache::DeviceCache;
    use gpu_sys::sim::Simulator;

    use super::*;
    use crate::host::pinned_cache_for;

    #[test]
    fn later_runs_go_through_the_buffers_of_the_first() {
        const RUN: u64 = 8 << 20;
        let device = Simulator::new().driver().device(0).unwrap();
        let (cache, stream) = (DeviceCache::new(&device).unwrap(), device.new_stream().unwrap());
        let buffer = cache.new_instance().unwrap().alloc(6 * RUN as usize).unwrap();
        let folder = tempfile::tempdir().unwrap();
        for backup in [Backup::Host, Backup::File(folder.path().into())] {
            let (tables, pinned) = (Tables::of(&cache), pinned_cache_for(&device).unwrap());
            let mut kept = HostBackup::default();
            let mut saved =
                Saved::new(&backup, (&tables, |_| false), (&pinned, &mut kept)).unwrap();
            device.synchronize().unwrap();
            // SAFETY: the buffer lives to the end of the test, and nothing else uses it.
            unsafe { saved.save(&pinned, &stream) }.unwrap();
            saved.host.unpin().unwrap();
            let pinned_after = |start: u64| {
                let run = start..start + RUN;
                // SAFETY: as above.
                unsafe { saved.restore(&pinned, &stream, &[run]) }.unwrap();
                pinned.stats().pinned_bytes
            };
            let sizes =
                Vec::from_iter((buffer.ptr()..).step_by(RUN as usize).take(6).map(pinned_after));
            assert_eq!(sizes, [sizes[0]; 6], "{backup:?}");
            device.synchronize().unwrap();
        }
    }
}
