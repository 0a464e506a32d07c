//! The side that has the pages.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use gpu_sys::lock::{Mutex, rank};
use gpu_sys::sync::Deadline;
use gpu_sys::{Device, DevicePtr, PageId, PageLender};

use super::handle::{Handle, socket_of};
use crate::error::{check_not_forked, require};
use crate::pacing::poll_until;
use crate::server::{NextWait, PeerId, Peers, Server, Service, Signals, random_id};
use crate::wire::{Channel, Message, Refusal, Role};
use crate::{Config, ErrorKind, Result};

/// How long a recall waits for its answers. A peer that is stopped gives none.
const RECALL_TIMEOUT: Duration = Duration::from_secs(1);

/// Lets other processes of this user map memory that lies in
/// [exportable](device_cache::Config::exportable) pages.
///
/// Unlike a [`SharedPool`](crate::SharedPool), it orders nothing and keeps nothing alive. Whole
/// pages are shared, so a peer can also read and write whatever else they hold, now or later.
pub struct PageServer {
    _server: Server,
    id: u64,
    shared: Arc<Shared>,
}

/// What the server's thread sees too.
struct Shared {
    device: Device,
    signals: Arc<Signals>,
    offered: Mutex<rank::OfferedPages, BTreeMap<u64, Offered>>,
    has_served: AtomicBool,
    /// Whether a peer that keeps pages may have got one since the last recall.
    may_be_kept: AtomicBool,
    /// The numbers of the latest recall, and of the latest that every such peer has answered.
    recalled: AtomicU64,
    answered: AtomicU64,
    /// The pages that such peers had open at their latest answers.
    still_open: Mutex<rank::Leaf, BTreeSet<u64>>,
}

struct Offered {
    id: PageId,
    /// Whether a peer has fetched it that will never say when it is done.
    is_open_for_good: bool,
}

struct Exporter {
    shared: Arc<Shared>,
    keepers: BTreeMap<PeerId, Keeper>,
    sent: u64,
}

/// A peer that keeps pages.
#[derive(Default)]
struct Keeper {
    /// The number of the last recall that it has answered, and the pages that it had open then.
    answered: u64,
    open: BTreeSet<u64>,
    /// Those that it has named since.
    named: BTreeSet<u64>,
}

impl PageServer {
    /// Serves on a socket with a random name and no file.
    pub fn start(device: &Device, config: Config) -> Result<Self> {
        check_not_forked(device)?;
        let (id, signals) = (random_id()?, Signals::new()?);
        let (offered, has_served, may_be_kept, recalled, answered, still_open) = Default::default();
        let shared = Arc::new(Shared {
            device: device.clone(),
            signals: signals.clone(),
            offered,
            has_served,
            may_be_kept,
            recalled,
            answered,
            still_open,
        });
        let exporter = Exporter { shared: shared.clone(), keepers: BTreeMap::new(), sent: 0 };
        let role = (Role::Pages, id);
        let _server = Server::start(&socket_of(id), (device, config), role, signals, exporter)?;
        device.add_page_lender(Arc::<Shared>::downgrade(&shared));
        Ok(Self { _server, id, shared })
    }

    /// A handle for [`MappedPages::open`](crate::MappedPages::open) to the pages behind `len` bytes at
    /// `ptr`, and the offset of those bytes in them. The same pages give the same handle, which lasts
    /// until one is released.
    pub fn share(&self, ptr: DevicePtr, len: usize) -> Result<(Vec<u8>, usize)> {
        let device = &self.shared.device;
        check_not_forked(device)?;
        require(len > 0, ErrorKind::InvalidArgument("there are no bytes to share"))?;
        let pages = device.pages_under(ptr, len)?;
        let mut offered = self.shared.offered.lock();
        if pages.iter().any(|page| !offered.contains_key(&page.id.into())) {
            offered.retain(|_, page| device.has_page(page.id));
            for id in pages.iter().map(|page| page.id) {
                offered.entry(id.into()).or_insert(Offered { id, is_open_for_good: false });
            }
        }
        let entries = pages.iter().map(|page| (page.id.into(), page.size)).collect();
        Ok((Handle { server: self.id, pages: entries }.encode(), (ptr - pages[0].ptr) as usize))
    }

    /// Whether any process has opened one of its handles.
    pub fn has_served(&self) -> bool {
        self.shared.has_served.load(SeqCst)
    }

    /// Makes each [`PageImporter`](crate::PageImporter) unmap the pages that it keeps, and unmap those in
    /// use at their close. Call it before releasing a page, which would otherwise stay on the device.
    ///
    /// It waits for their answers, for at most a second, and at once returns if none keeps any.
    pub fn recall(&self) {
        if self.shared.device.origin().is_usable()
            && self.shared.may_be_kept.swap(false, SeqCst)
            && self.shared.recall_and_wait().is_err()
        {
            tracing::warn!("another process has not yet given back the pages that it keeps");
        }
    }
}

impl Shared {
    fn recall_and_wait(&self) -> Result<()> {
        let number = self.recalled.fetch_add(1, SeqCst) + 1;
        self.signals.waker.wake();
        poll_until(Deadline::after(RECALL_TIMEOUT), || Ok(self.answered.load(SeqCst) >= number))
    }
}

impl PageLender for Shared {
    /// It recalls first. A peer that does not answer may have any page that was offered.
    fn may_have_open(&self, pages: &[PageId]) -> bool {
        let is_unknown = self.recall_and_wait().is_err();
        let open = self.still_open.lock().clone();
        let offered = self.offered.lock();
        let mut known = pages.iter().filter_map(|&id| offered.get(&id.into()));
        known.any(|page| is_unknown || page.is_open_for_good || open.contains(&page.id.into()))
    }
}

impl Exporter {
    fn answer_fetch(&self, channel: &Channel, request: u64, page: u64, tells: bool) {
        let Shared { device, offered, has_served, may_be_kept, .. } = &*self.shared;
        has_served.store(true, SeqCst);
        may_be_kept.fetch_or(!self.keepers.is_empty(), SeqCst);
        let id = offered.lock().get_mut(&page).map(|page| {
            page.is_open_for_good |= !tells;
            page.id
        });
        let (answer, descriptor) = match id.map_or(Ok(None), |id| device.export_page(id)) {
            Ok(None) => (Message::Refused { request, reason: Refusal::StaleTicket }, None),
            Ok(found) => (Message::Granted { request, segment_len: 0, legacy: None }, found),
            Err(error) => {
                (Message::Refused { request, reason: crate::Error::from(error).into() }, None)
            }
        };
        channel.send(answer, descriptor);
    }
}

impl Service for Exporter {
    fn handle(&mut self, peer: PeerId, channel: &Channel, message: Message) -> Result<(), Refusal> {
        match message {
            // A descriptor on its way keeps its page from the driver, so a peer gets one at a time.
            Message::Fetch { request, page, tells } if channel.is_drained() => {
                self.answer_fetch(channel, request, page, tells)
            }
            Message::Keep if !self.keepers.contains_key(&peer) => {
                self.keepers.insert(peer, Keeper { answered: self.sent, ..Keeper::default() });
                channel.send(Message::Keep, None);
            }
            Message::Recall { number } if number <= self.sent => {
                let keeper = self.keepers.get_mut(&peer).ok_or(Refusal::Malformed)?;
                (keeper.answered, keeper.open) = (number, std::mem::take(&mut keeper.named));
            }
            Message::StillOpen { page } => {
                let keeper = self.keepers.get_mut(&peer).ok_or(Refusal::Malformed)?;
                // A page that has been released is of no interest, and a peer cannot fill our memory.
                keeper.named.extend(self.shared.offered.lock().contains_key(&page).then_some(page));
            }
            _ => return Err(Refusal::Malformed),
        }
        Ok(())
    }

    fn peer_left(&mut self, peer: PeerId, _: bool) {
        self.keepers.remove(&peer);
    }

    fn tick(&mut self, peers: &Peers, is_stopping: bool) -> NextWait {
        let number = self.shared.recalled.load(SeqCst);
        if std::mem::replace(&mut self.sent, number) < number {
            for keeper in self.keepers.keys().filter_map(|id| peers.get(id)) {
                keeper.channel.send(Message::Recall { number }, None);
            }
        }
        let answered = self.keepers.values().map(|it| it.answered).min().unwrap_or(number);
        if answered != self.shared.answered.load(SeqCst) {
            let open = self.keepers.values().flat_map(|it| it.open.iter().copied()).collect();
            *self.shared.still_open.lock() = open;
            self.shared.answered.store(answered, SeqCst);
        }
        NextWait { drops_peers: is_stopping, is_over: is_stopping, ..NextWait::default() }
    }
}

impl fmt::Debug for PageServer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "PageServer({:?})", self.shared.device)
    }
}
