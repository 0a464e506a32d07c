//! Sharing memory where it is, for a framework that keeps its own count of the users.
//!
//! A handle is a message that names the server, followed by the id and size of each page.

use std::collections::BTreeMap;
use std::fmt;
use std::mem::ManuallyDrop;
use std::os::fd::AsFd;
use std::path::PathBuf;
use std::sync::Arc;

use gpu_sys::lock::{Mutex, rank};
use gpu_sys::sync::{Deadline, SyncPoint};
use gpu_sys::{Deferred, Device, DevicePtr, PageId};

use crate::client::greet;
use crate::error::{check_not_forked, require};
use crate::pacing::drop_when;
use crate::segment::{MAX_LEN, Unmapping};
use crate::server::{NextWait, PeerId, Peers, Server, Service, Signals, random_id};
use crate::wire::{Channel, Message, Refusal, Role};
use crate::{Config, ErrorKind, Result};

const ENTRY_LEN: usize = 16;

type Offered = Arc<Mutex<rank::OfferedPages, BTreeMap<u64, PageId>>>;

/// Lets other processes of this user map memory that lies in
/// [exportable](device_cache::Config::exportable) pages.
///
/// Unlike a [`SharedPool`](crate::SharedPool), it orders nothing and keeps nothing alive. Whole
/// pages are shared, so a peer can also read and write whatever else they hold, now or later.
pub struct PageServer {
    _server: Server,
    device: Device,
    id: u64,
    offered: Offered,
}

/// Another process's pages, side by side. They stay valid even if that process ends.
///
/// A drop unmaps them once the work that the device has been given by then has finished. Before
/// CUDA 12.5 that takes a [`Device::synchronize`].
pub struct MappedPages {
    device: Device,
    ptr: DevicePtr,
    size: usize,
    mappings: ManuallyDrop<Vec<Unmapping>>,
}

struct UntilSynchronized(#[expect(dead_code, reason = "it is only dropped")] Vec<Unmapping>);

struct Exporter {
    device: Device,
    offered: Offered,
}

fn socket_of(server: u64) -> PathBuf {
    format!("\0vramp-pages-{server:016x}").into()
}

fn header(server: u64, entries: &[u8]) -> Message {
    let (count, checksum) = ((entries.len() / ENTRY_LEN) as u64, crc32fast::hash(entries).into());
    Message::Pages { server, count, checksum }
}

impl PageServer {
    /// Serves on a socket with a random name and no file.
    pub fn start(device: &Device, config: Config) -> Result<Self> {
        check_not_forked(device)?;
        let (id, offered) = (random_id()?, Offered::default());
        let exporter = Exporter { device: device.clone(), offered: offered.clone() };
        let role = (Role::Pages, id);
        let _server =
            Server::start(&socket_of(id), (device, config), role, Signals::new()?, exporter)?;
        Ok(Self { _server, device: device.clone(), id, offered })
    }

    /// A handle for [`MappedPages::open`] to the pages behind `len` bytes at `ptr`, and the offset of
    /// those bytes in them. The same pages give the same handle, which lasts until one is released.
    pub fn share(&self, ptr: DevicePtr, len: usize) -> Result<(Vec<u8>, usize)> {
        check_not_forked(&self.device)?;
        require(len > 0, ErrorKind::InvalidArgument("there are no bytes to share"))?;
        let pages = self.device.pages_under(ptr, len)?;
        let mut offered = self.offered.lock();
        if pages.iter().any(|page| !offered.contains_key(&page.id.into())) {
            offered.retain(|_, &mut id| self.device.has_page(id));
            offered.extend(pages.iter().map(|page| (page.id.into(), page.id)));
        }
        let words = pages.iter().flat_map(|page| [page.id.into(), page.size as u64]);
        let entries: Vec<_> = words.flat_map(u64::to_le_bytes).collect();
        Ok(([header(self.id, &entries).encode(), entries].concat(), (ptr - pages[0].ptr) as usize))
    }
}

impl Service for Exporter {
    fn handle(&mut self, _: PeerId, channel: &Channel, message: Message) -> Result<(), Refusal> {
        // A descriptor on its way keeps its page from the driver, so a peer gets one at a time.
        let (Message::Fetch { request, page }, true) = (message, channel.is_drained()) else {
            return Err(Refusal::Malformed);
        };
        let id = self.offered.lock().get(&page).copied();
        let (answer, descriptor) = match id.map_or(Ok(None), |id| self.device.export_page(id)) {
            Ok(None) => (Message::Refused { request, reason: Refusal::StaleTicket }, None),
            Ok(found) => (Message::Granted { request, segment_len: 0, legacy: None }, found),
            Err(error) => {
                (Message::Refused { request, reason: crate::Error::from(error).into() }, None)
            }
        };
        channel.send(answer, descriptor);
        Ok(())
    }

    fn peer_left(&mut self, _: PeerId, _: bool) {}

    fn tick(&mut self, _: &Peers, is_stopping: bool) -> NextWait {
        NextWait { drops_peers: is_stopping, is_over: is_stopping, ..NextWait::default() }
    }
}

impl MappedPages {
    /// Maps the pages of a handle from [`PageServer::share`] for `device`.
    pub fn open(device: &Device, handle: &[u8], config: Config) -> Result<Self> {
        let (server, pages) = decode(handle)?;
        let (channel, ..) = greet(&socket_of(server), device, &config, Role::Pages)?;
        let size = pages.iter().map(|(_, size)| size).sum();
        let addresses = device.reserve_addresses(size)?;
        let (mut mappings, mut at) = (Vec::new(), addresses.start());
        for (request, (page, size)) in (1..).zip(pages) {
            channel.send(Message::Fetch { request, page }, None);
            let descriptor = match channel.receive_by(Deadline::after(config.timeout))? {
                (Message::Granted { .. }, descriptor) => {
                    descriptor.ok_or(ErrorKind::Malformed("without its descriptor"))?
                }
                (other, _) => return Err(other.out_of_place()),
            };
            let page = device.import_page(descriptor.as_fd(), size)?;
            mappings.push(Unmapping(addresses.map(at, &page)?));
            at += size as u64;
        }
        let mappings = ManuallyDrop::new(mappings);
        Ok(Self { device: device.clone(), ptr: addresses.start(), size, mappings })
    }

    /// The first address.
    pub fn ptr(&self) -> DevicePtr {
        self.ptr
    }

    /// The bytes of all its pages.
    pub fn size(&self) -> usize {
        self.size
    }
}

/// The server, and each page with its size.
fn decode(handle: &[u8]) -> Result<(u64, Vec<(u64, usize)>)> {
    let (frame, entries) = handle.split_at(header(0, &[]).encode().len().min(handle.len()));
    let found @ Message::Pages { server, count: 1.., .. } = Message::decode(frame)? else {
        return Err(ErrorKind::Malformed("no handle to pages").into());
    };
    let is_whole = found == header(server, entries) && entries.len().is_multiple_of(ENTRY_LEN);
    require(is_whole, ErrorKind::Malformed("altered or cut short"))?;
    let words: Vec<_> = entries.as_chunks().0.iter().copied().map(u64::from_le_bytes).collect();
    let total = words.chunks(2).fold(0, |total: u64, entry| total.saturating_add(entry[1]));
    require(total <= MAX_LEN, ErrorKind::Malformed("longer than any memory"))?;
    Ok((server, words.chunks(2).map(|entry| (entry[0], entry[1] as usize)).collect()))
}

impl Drop for MappedPages {
    fn drop(&mut self) {
        if !self.device.origin().is_usable() {
            return;
        }
        // SAFETY: they are not used again.
        let mappings = unsafe { ManuallyDrop::take(&mut self.mappings) };
        if !self.device.has_device_events() {
            return self.device.defer(UntilSynchronized(mappings));
        }
        let end = SyncPoint::end_of_device(&self.device);
        drop_when(mappings, vec![end]);
    }
}

impl Deferred for UntilSynchronized {
    fn try_release(&mut self, after_synchronize: bool) -> bool {
        after_synchronize
    }
}

impl fmt::Debug for PageServer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "PageServer({:?})", self.device)
    }
}

impl fmt::Debug for MappedPages {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "MappedPages({} at {:#x})", self.mappings.len(), self.ptr)
    }
}
