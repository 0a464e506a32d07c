//! The bytes of memory that other processes can see: a sparse file that has no name.
//!
//! Each descriptor that leaves a machine holds a lock on the file. The kernel drops that with the
//! descriptor's last copy, in whichever process, and so tells when nobody holds the memory.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::{AsRawFd, FromRawFd};
use std::os::unix::fs::{FileExt, MetadataExt};

const SEALS: libc::c_int = libc::F_SEAL_SHRINK | libc::F_SEAL_GROW;

#[derive(Debug)]
pub(super) struct SharedFile {
    file: File,
    /// The same in every process.
    pub inode: u64,
    pub len: u64,
}

fn checked(status: libc::c_int) -> io::Result<libc::c_int> {
    if status < 0 { Err(io::Error::last_os_error()) } else { Ok(status) }
}

impl SharedFile {
    pub fn create(len: u64) -> io::Result<Self> {
        let flags = libc::MFD_CLOEXEC | libc::MFD_ALLOW_SEALING;
        // SAFETY: the name ends with a zero byte, and the new descriptor is ours.
        let file =
            unsafe { File::from_raw_fd(checked(libc::memfd_create(c"gpu-sim".as_ptr(), flags))?) };
        file.set_len(len)?;
        // SAFETY: the call takes no pointer.
        checked(unsafe { libc::fcntl(file.as_raw_fd(), libc::F_ADD_SEALS, SEALS) })?;
        Self::from_file(file)
    }

    /// Refuses a file that `create` did not make.
    pub fn from_file(file: File) -> io::Result<Self> {
        // SAFETY: the call takes no pointer.
        if checked(unsafe { libc::fcntl(file.as_raw_fd(), libc::F_GET_SEALS) })? != SEALS {
            return Err(io::ErrorKind::InvalidInput.into());
        }
        let metadata = file.metadata()?;
        Ok(Self { file, inode: metadata.ino(), len: metadata.len() })
    }

    /// Opens a process's descriptor anew, and holds the memory by it.
    pub fn hold(process: &str, descriptor: i32) -> io::Result<File> {
        let path = format!("/proc/{process}/fd/{descriptor}");
        if !std::fs::read_link(&path)?.to_string_lossy().starts_with("/memfd:gpu-sim") {
            return Err(io::ErrorKind::InvalidInput.into());
        }
        let file = File::options().read(true).write(true).open(path)?;
        lock(&file, libc::F_OFD_SETLK, libc::F_RDLCK).map(|_| file)
    }

    pub fn descriptor(&self) -> i32 {
        self.file.as_raw_fd()
    }

    pub fn is_held_elsewhere(&self) -> bool {
        lock(&self.file, libc::F_OFD_GETLK, libc::F_WRLCK).is_ok_and(|kind| kind != libc::F_UNLCK)
    }

    pub fn read(&self, range: Range<u64>) -> Vec<u8> {
        let mut bytes = vec![0; (range.end - range.start) as usize];
        self.file.read_exact_at(&mut bytes, range.start).expect("the range lies in the file");
        bytes
    }

    pub fn write(&self, start: u64, bytes: &[u8]) {
        self.file.write_all_at(bytes, start).expect("the host has memory for what is shared");
    }

    /// Sets a range to zero without storing it, and says whether the system could.
    pub fn clear(&self, range: Range<u64>) -> bool {
        let mode = libc::FALLOC_FL_PUNCH_HOLE | libc::FALLOC_FL_KEEP_SIZE;
        let (start, len) = (range.start as libc::off_t, (range.end - range.start) as libc::off_t);
        // SAFETY: the call takes no pointer.
        unsafe { libc::fallocate(self.file.as_raw_fd(), mode, start, len) == 0 }
    }
}

/// Sets or tests a lock on the whole file, and returns the kind that the kernel leaves in it.
fn lock(file: &File, command: libc::c_int, kind: libc::c_int) -> io::Result<libc::c_int> {
    // SAFETY: zero is valid for every field, and the pointer outlives the call.
    unsafe {
        let mut lock = libc::flock { l_type: kind as _, ..std::mem::zeroed() };
        checked(libc::fcntl(file.as_raw_fd(), command, &mut lock)).map(|_| lock.l_type.into())
    }
}
