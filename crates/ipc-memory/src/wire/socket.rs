//! Listening and connecting. No descriptor made here blocks, or passes to another program.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use gpu_sys::sync::Deadline;
use rustix::fs::Mode;
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};

use super::Channel;
use crate::error::{failed_to, require};
use crate::pacing::time_left;
use crate::{Config, ErrorKind, Result};

const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);
const BACKLOG: i32 = 128;

/// A listening socket.
pub(crate) struct Bound {
    socket: OwnedFd,
    process: u32,
}

/// Removes a socket's file when dropped, in the process that made it.
#[derive(Debug)]
pub(crate) struct SocketFile {
    path: PathBuf,
    /// Its device and inode, since another service may have taken over the path.
    identity: Option<(u64, u64)>,
    process: u32,
}

fn open(path: &Path) -> Result<(OwnedFd, SocketAddrUnix)> {
    let bad_path =
        ErrorKind::InvalidArgument("a socket's path must have 1 to 107 bytes, no later one zero");
    require((1..108).contains(&path.as_os_str().len()), bad_path.clone())?;
    let socket = net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, FLAGS, None);
    let address = match abstract_name(path) {
        Some(name) => SocketAddrUnix::new_abstract_name(name),
        None => SocketAddrUnix::new(path),
    };
    Ok((socket.map_err(failed_to("open a socket"))?, address.or(Err(bad_path))?))
}

/// A leading zero byte names a socket that has no file, and so leaves none behind.
fn abstract_name(path: &Path) -> Option<&[u8]> {
    path.as_os_str().as_encoded_bytes().strip_prefix(&[0])
}

fn identity_of_socket(path: &Path) -> Option<(u64, u64)> {
    let metadata = path.symlink_metadata().ok().filter(|it| it.file_type().is_socket())?;
    Some((metadata.dev(), metadata.ino()))
}

impl Bound {
    /// Listens at `path`, in place of any socket that a dead process has left there.
    pub fn new(path: &Path, config: &Config) -> Result<(Self, SocketFile)> {
        let (socket, address) = open(path)?;
        // Set first, so that the file is never open to others.
        rustix::fs::fchmod(&socket, Mode::from(0o600))
            .map_err(failed_to("make a socket private"))?;
        // A child that the dead process forked may still have the socket.
        let is_dead = || {
            open(path).is_ok_and(|(probe, _)| match net::connect(&probe, &address) {
                Ok(()) => Channel::new(probe).is_ok_and(|probe| probe.is_peer_dead()),
                Err(error) => error == Errno::CONNREFUSED,
            })
        };
        if identity_of_socket(path).is_some() && is_dead() {
            std::fs::remove_file(path).map_err(failed_to("remove a dead socket"))?;
        }
        match net::bind(&socket, &address) {
            Err(Errno::ADDRINUSE) => return Err(ErrorKind::PathInUse(path.into()).into()),
            outcome => outcome.map_err(failed_to("create the socket's file"))?,
        }
        let has_file = abstract_name(path).is_none();
        let path = std::path::absolute(path).unwrap_or_else(|_| path.into());
        let file =
            SocketFile { identity: identity_of_socket(&path), path, process: std::process::id() };
        net::listen(&socket, BACKLOG).map_err(failed_to("listen"))?;
        // A file's mode cannot name users, so their credentials decide.
        let mode = if config.other_users.is_empty() { 0o600 } else { 0o666 };
        if has_file {
            rustix::fs::chmod(&file.path, Mode::from(mode))
                .map_err(failed_to("set the socket's mode"))?;
        }
        Ok((Self { socket, process: file.process }, file))
    }

    /// The next peer that is waiting, of whichever user.
    pub fn accept(&self) -> Result<Option<Channel>> {
        match net::accept_with(&self.socket, FLAGS) {
            Err(Errno::AGAIN | Errno::INTR | Errno::CONNABORTED) => Ok(None),
            outcome => Channel::new(outcome.map_err(failed_to("accept a peer"))?).map(Some),
        }
    }
}

impl AsFd for Bound {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

impl Drop for Bound {
    /// A forked child's copy would otherwise keep peers waiting for an answer.
    fn drop(&mut self) {
        if self.process == std::process::id() {
            let _ = net::shutdown(&self.socket, net::Shutdown::Both);
        }
    }
}

impl Drop for SocketFile {
    fn drop(&mut self) {
        if self.process == std::process::id() && identity_of_socket(&self.path) == self.identity {
            let _ = std::fs::remove_file(&self.path);
        }
    }
}

/// Connects to a process of a user that `config` allows.
pub(crate) fn connect(path: &Path, config: &Config) -> Result<Channel> {
    let ((socket, address), deadline) = (open(path)?, Deadline::after(config.timeout));
    loop {
        match net::connect(&socket, &address) {
            Ok(()) => break,
            Err(Errno::NOENT | Errno::CONNREFUSED) => {
                return Err(ErrorKind::NoService(path.into()).into());
            }
            Err(Errno::ACCESS) => return Err(ErrorKind::AccessDenied.into()),
            Err(Errno::PROTOTYPE) => return Err(ErrorKind::WrongService.into()),
            // The listener's queue is full.
            Err(Errno::AGAIN | Errno::INTR) => {
                std::thread::sleep(time_left(deadline)?.min(Duration::from_millis(1)))
            }
            Err(error) => return Err(failed_to("connect")(error)),
        }
    }
    let channel = Channel::new(socket)?;
    require(!channel.is_peer_dead(), ErrorKind::NoService(path.into()))?;
    require(config.allows(channel.uid), ErrorKind::AccessDenied).map(|()| channel)
}
