//! Memory that passes between machines, and so between processes.
//!
//! It counts against the machine that made it for as long as any descriptor or importer holds it.
//! Races are found only within one machine.

use std::collections::{BTreeMap, BTreeSet};
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::Arc;

use super::machine::Machine;
use super::memory::Outcome;
use super::shared_file::SharedFile;
use crate::backend::RawPage;
use crate::{DevicePtr, ErrorKind, LegacyHandle};

#[derive(Default)]
pub(super) struct Sharing {
    /// Pages that were made to be exported.
    pub exportable: BTreeSet<RawPage>,
    /// By physical address. Each counts as one holder of its memory.
    files: BTreeMap<u64, Shared>,
    /// Legacy handles, each with how often it is open.
    pub opened: BTreeMap<DevicePtr, (LegacyHandle, usize)>,
}

struct Shared {
    file: Arc<SharedFile>,
    is_imported: bool,
}

fn refused(error: std::io::Error) -> ErrorKind {
    match error.raw_os_error() {
        Some(libc::EMFILE | libc::ENFILE | libc::ENOMEM) => ErrorKind::Other,
        _ => ErrorKind::InvalidArgument,
    }
}

impl Machine {
    pub fn export_page(&mut self, page: RawPage) -> Outcome<OwnedFd> {
        let found = self.memory.physical_of_page(page);
        let physical = self.alive(found)?;
        if !self.sharing.exportable.contains(&page) {
            return Err(ErrorKind::InvalidArgument);
        }
        SharedFile::hold("self", self.share(physical)?.descriptor())
            .map(Into::into)
            .map_err(refused)
    }

    pub fn import_page(&mut self, descriptor: BorrowedFd<'_>) -> Outcome<RawPage> {
        let file = descriptor.try_clone_to_owned().and_then(|it| SharedFile::from_file(it.into()));
        let physical = self.adopt(file.map_err(refused)?);
        Ok(self.memory.add_page_handle(physical))
    }

    pub fn legacy_handle(&mut self, ptr: DevicePtr) -> Outcome<LegacyHandle> {
        let file =
            self.share(self.memory.physical_of_plain(ptr).ok_or(ErrorKind::InvalidArgument)?)?;
        let words =
            [std::process::id().into(), file.descriptor() as u64, file.inode, 0, 0, 0, 0, 0];
        let bytes = words.map(u64::to_le_bytes);
        Ok(LegacyHandle::from_bytes(std::array::from_fn(|index| bytes[index / 8][index % 8])))
    }

    pub fn open_legacy(&mut self, device: usize, handle: LegacyHandle) -> Outcome<DevicePtr> {
        if let Some((&ptr, (_, count))) =
            self.sharing.opened.iter_mut().find(|(_, it)| it.0 == handle)
        {
            *count += 1;
            return Ok(ptr);
        }
        let bytes = handle.to_bytes();
        let [process, descriptor, inode] =
            std::array::from_fn(|index| u64::from_le_bytes(bytes.as_chunks().0[index]));
        if process == u64::from(std::process::id()) {
            return Err(ErrorKind::Other);
        }
        let file = SharedFile::hold(&process.to_string(), descriptor as i32)
            .and_then(SharedFile::from_file);
        let file = Some(file.map_err(refused)?).filter(|file| file.inode == inode);
        let physical = self.adopt(file.ok_or(ErrorKind::InvalidArgument)?);
        let ptr = self.memory.add_plain_window(device, physical)?;
        self.sharing.opened.insert(ptr, (handle, 1));
        Ok(ptr)
    }

    pub fn close_legacy(&mut self, ptr: DevicePtr) -> Option<()> {
        let (_, count) = self.sharing.opened.get_mut(&ptr)?;
        *count -= 1;
        if *count == 0 {
            self.sharing.opened.remove(&ptr);
            self.memory.free(ptr).ok()?;
        }
        Some(())
    }

    /// Lets go of the shared memory that nothing holds any more.
    pub fn sweep_shared(&mut self) {
        let is_unheld = |&physical: &u64, shared: &mut Shared| {
            self.memory.holders(physical) == 1
                && (shared.is_imported || !shared.file.is_held_elsewhere())
        };
        let unheld: Vec<_> = self.sharing.files.extract_if(.., is_unheld).collect();
        for (physical, _) in unheld {
            self.memory.let_go(physical);
        }
        self.forget_returned();
    }

    /// Moves the bytes into a file, unless they are in one.
    fn share(&mut self, physical: u64) -> Outcome<Arc<SharedFile>> {
        if let Some(shared) = self.sharing.files.get(&physical) {
            return Ok(shared.file.clone());
        }
        let file = Arc::new(SharedFile::create(self.memory.len_of(physical)).map_err(refused)?);
        self.memory.hold(physical);
        self.queues.contents.back_with(physical, file.clone());
        self.sharing.files.insert(physical, Shared { file: file.clone(), is_imported: false });
        Ok(file)
    }

    /// The physical address of a file's memory, which is new if another machine made it.
    fn adopt(&mut self, file: SharedFile) -> u64 {
        let known = self.sharing.files.iter().find(|(_, shared)| shared.file.inode == file.inode);
        known.map(|(&physical, _)| physical).unwrap_or_else(|| {
            let (physical, file) = (self.memory.add_imported(file.len), Arc::new(file));
            self.queues.contents.back_with(physical, file.clone());
            self.sharing.files.insert(physical, Shared { file, is_imported: true });
            physical
        })
    }
}
