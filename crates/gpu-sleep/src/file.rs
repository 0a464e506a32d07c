//! A backup in a file with no name, which the system removes however the process ends.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use gpu_sys::Stream;
use numa_host::{PinnedBuffer, PinnedCache};
use rustix::fs::{Advice, FallocateFlags, fadvise, fallocate, fstatfs};
use rustix::io::Errno;

use crate::error::{Error, Result};
use crate::host::check_room;
use crate::packing::{Packing, steps};

/// The disk works on one buffer of this length while the GPU copies another.
const STEP: u64 = 16 << 20;

pub(crate) struct FileBackup {
    file: File,
    folder: PathBuf,
    len: u64,
}

impl FileBackup {
    /// Makes it, and has the disk set the room aside. On a `tmpfs` that room is host memory.
    pub fn create(cache: &PinnedCache, folder: &Path, len: u64) -> Result<Self> {
        let failed = |source| Error::File { folder: folder.into(), bytes: len, source };
        let file = tempfile::tempfile_in(folder).map_err(failed)?;
        if fstatfs(&file).is_ok_and(|it| it.f_type == libc::TMPFS_MAGIC) {
            check_room(cache, len)?;
        }
        match fallocate(&file, FallocateFlags::empty(), 0, len.max(1)) {
            // On such a file system a full disk shows when the bytes are written.
            Ok(()) | Err(Errno::OPNOTSUPP) => Ok(Self { file, folder: folder.into(), len }),
            Err(error) => Err(failed(error.into())),
        }
    }

    /// Copies the bytes, and returns once the disk has them.
    ///
    /// # Safety
    /// They must stay mapped and unchanged until the stream has finished.
    pub unsafe fn save(
        &self,
        cache: &PinnedCache,
        stream: &Stream,
        packing: &Packing,
    ) -> Result<()> {
        let write = |(buffer, offset): (PinnedBuffer<u8>, u64)| {
            buffer.read()?.write_to_file(&self.file, offset).map_err(|error| self.failed(error))
        };
        let mut under_way = None;
        for part in steps(0..packing.len, STEP) {
            let mut buffer = cache.alloc((part.end - part.start) as usize)?;
            // SAFETY: passed on to the caller.
            unsafe { packing.download(&part, &mut buffer, stream) }?;
            under_way.replace((buffer, part.start)).map_or(Ok(()), write)?;
        }
        under_way.map_or(Ok(()), write)?;
        self.file.sync_data().map_err(|error| self.failed(error))?;
        // Otherwise the page cache would hold as much host memory as a backup there.
        let _ = fadvise(&self.file, 0, None, Advice::DontNeed);
        Ok(())
    }

    /// Queues copying the bytes at each of `offsets` back.
    ///
    /// # Safety
    /// Their addresses must stay mapped, and be left alone, until the stream has finished.
    pub unsafe fn restore(
        &self,
        cache: &PinnedCache,
        stream: &Stream,
        (packing, offsets): (&Packing, &[Range<u64>]),
    ) -> Result<()> {
        let mut buffers = [cache.alloc::<u8>(STEP as usize)?, cache.alloc(STEP as usize)?];
        for (count, part) in offsets.iter().flat_map(|it| steps(it.clone(), STEP)).enumerate() {
            let mut buffer = buffers[count % 2].slice_mut(..(part.end - part.start) as usize)?;
            let read = buffer.write()?.read_from_file(&self.file, part.start);
            read.map_err(|error| self.failed(error))?;
            for (ptr, within) in packing.copies(part.clone(), part.start) {
                // SAFETY: passed on to the caller.
                unsafe { buffer.as_view().slice(within)?.upload(stream, ptr) }?;
            }
        }
        Ok(())
    }

    /// Fills `dst` with its bytes from `offset` on.
    pub fn read(&self, offset: u64, dst: &mut [u8]) -> Result<()> {
        self.file.read_exact_at(dst, offset).map_err(|error| self.failed(error))
    }

    fn failed(&self, source: io::Error) -> Error {
        Error::File { folder: self.folder.clone(), bytes: self.len, source }
    }
}
