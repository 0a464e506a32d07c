//! One device's memory: allocating, freeing and trimming.

use std::cell::Cell;
use std::ffi::c_int;
use std::sync::{Arc, Mutex, OnceLock};

use device_cache::{BiasedLock, Buffer, Config, DeviceCache, Instance, Reservation, Strategy};
use gpu_sys::{Device, DevicePtr, Origin, RawStream};
use ipc_memory::PageServer;

use crate::announcements::Announcements;
use crate::books::{Block, Books};
use crate::long_wait::warn_if_long;
use crate::pending::PendingFrees;
use crate::pinned::Pinned;
use crate::pools::Pools;
use crate::routes::Routes;
use crate::sharing::Imports;
use crate::status::{Failure, Result};
use crate::streams::{Lane, Registration};
use crate::unregistered::UnregisteredStreams;
use crate::users::User;
use crate::{Action, Event, PoolId, Stats, Status, events, process};

/// What PyTorch and CuPy align to. With every length a multiple of it, so is every address.
const ALIGNMENT: usize = 512;
/// How often a request waits for pending blocks. Other threads may take them, and free more for ever.
const MAX_RETRIES: u32 = 3;

thread_local!(static RETRIES: Cell<u32> = const { Cell::new(0) });

pub(crate) struct Memory {
    pub ordinal: c_int,
    origin: Origin,
    pub is_recorded: bool,
    pub cache: DeviceCache,
    pub default_instance: Instance,
    pub books: BiasedLock<Books>,
    pub unregistered: UnregisteredStreams,
    pub announcements: Announcements,
    pub pending: PendingFrees<Block>,
    pub pools: Mutex<Pools>,
    pub routes: Routes,
    pub pinned: OnceLock<Pinned>,
    pub page_server: OnceLock<PageServer>,
    pub imports: Imports,
}

/// Where a capture that nobody announced allocates, if its stream is not registered.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Unannounced {
    InOwnPool,
    InCache,
}

/// Hears the cache of the device with this ordinal.
struct Listener(c_int);

impl Memory {
    pub fn new(device: &Device, config: Config) -> Result<Self> {
        let ordinal = device.ordinal() as c_int;
        let relieve = move |_: &_| process::if_opened(ordinal).is_some_and(Self::relieve);
        let config = config.watcher(Arc::new(Listener(ordinal))).on_pressure(relieve);
        let cache = DeviceCache::with_config(device, config)?;
        if cache.strategy() == Strategy::DriverPool {
            let message = "the C library does not offer the strategy `driver-pool`";
            return Err(Status::Unsupported.because(message));
        }
        let (unregistered, announcements, pending, pools, routes, pinned, page_server, imports) =
            Default::default();
        let default_instance = cache.default_instance()?;
        // A second borrow of the stream would count as another one, if a capture blocked it just now.
        let mut books = Books::default();
        books.registered.insert(RawStream::DEFAULT, Registration::for_good(&default_instance));
        Ok(Self {
            ordinal,
            origin: device.origin(),
            is_recorded: cache.recording_path().is_some(),
            cache,
            default_instance,
            books: BiasedLock::new(books),
            unregistered,
            announcements,
            pending,
            pools,
            routes,
            pinned,
            page_server,
            imports,
        })
    }

    pub fn device(&self) -> &Device {
        self.cache.device()
    }

    #[inline(always)]
    pub fn is_forked(&self) -> bool {
        self.origin.is_forked()
    }

    /// A lock that another thread held at the fork stays locked in the child.
    #[inline(always)]
    pub fn check_not_forked(&self) -> Result<()> {
        let message = "this process is a forked child, which cannot use its parent's GPU memory";
        if self.is_forked() { Err(Status::Forked.because(message)) } else { Ok(()) }
    }

    /// # Safety
    /// `stream` must be live during the call, and not be unregistered.
    #[inline(always)]
    pub unsafe fn alloc(
        &self,
        asked: usize,
        stream: RawStream,
        unannounced: Unannounced,
    ) -> Result<DevicePtr> {
        let len = asked.checked_next_multiple_of(ALIGNMENT).unwrap_or(asked);
        // SAFETY: passed on to the caller.
        let failure = match unsafe { self.peek_registered(stream) } {
            Some(instance)
                if self.routes.are_closed()
                    && !self.is_recorded
                    && !self.is_foreign_default(stream) =>
            {
                match instance.alloc(len) {
                    Ok(buffer) => {
                        return Ok(self.add(Block::new(buffer, asked, stream)));
                    }
                    Err(error) => Some(error.into()),
                }
            }
            _ => None,
        };
        // SAFETY: as above.
        unsafe { self.alloc_slowly((asked, len), (stream, unannounced), failure) }
    }

    /// `failure` is that of the fast path, if that was tried.
    #[cold]
    unsafe fn alloc_slowly(
        &self,
        (asked, len): (usize, usize),
        (stream, unannounced): (RawStream, Unannounced),
        failure: Option<Failure>,
    ) -> Result<DevicePtr> {
        // SAFETY: as for `alloc`.
        let lane = &unsafe { self.lane(stream) }?;
        RETRIES.set(0);
        let placed = device_cache::with_padding(len - asked, || match failure {
            Some(failure) => self.fall_back(failure, len, lane),
            None => self.alloc_routed(len, lane, unannounced),
        });
        let (buffer, pool) = placed.inspect_err(|failure| {
            let is_refusal = failure.status() == Status::OutOfMemory;
            self.books.with(|books| books.stats.refusals += u64::from(is_refusal));
        })?;
        Ok(self.add(Block::new(buffer, asked, stream).in_pool(pool, lane.id())))
    }

    #[inline(always)]
    pub fn add(&self, block: Block) -> DevicePtr {
        let ptr = block.buffer.ptr();
        events::tell(|| block.event(Action::Allocated, self.ordinal));
        self.books.with(
            #[inline(always)]
            |books| books.add(block),
        );
        ptr
    }

    /// Says whether `ptr` was a live block of this device. In a forked child it always does.
    #[inline(always)]
    pub fn free(&self, ptr: DevicePtr) -> bool {
        if self.is_forked() {
            return true;
        }
        let removed = self.books.with(
            #[inline(always)]
            |books| books.remove(ptr),
        );
        let Some(block) = removed else { return false };
        events::tell(|| block.event(Action::Freed, self.ordinal));
        if block.has_users() {
            self.defer_free(block);
        } else {
            events::tell(|| block.event(Action::Recycled, self.ordinal));
        }
        true
    }

    /// Records the stream of `lane`, which `user` stands for. Says whether `ptr` is a live block of this device.
    pub fn record_use(&self, ptr: DevicePtr, lane: &Lane, user: &User) -> bool {
        self.books.with(|books| {
            let Some(block) = books.at(ptr) else { return false };
            let is_own = lane.stream().device() == self.device()
                && lane.id().is_some_and(|id| Some(id) == block.owner());
            if !is_own && !block.users().contains(user) {
                block.add_user(user.clone());
                if let User::Registered(instance) = user {
                    block.buffer.trace_use(instance.stream());
                }
            }
            true
        })
    }

    pub fn stats(&self) -> Stats {
        self.recycle_finished();
        self.books.with(|books| books.stats)
    }

    fn alloc_routed(
        &self,
        len: usize,
        lane: &Lane,
        unannounced: Unannounced,
    ) -> Result<(Buffer, PoolId)> {
        let instance = match (self.routes.pool_for(lane), lane) {
            (Some(pool), _) => return Ok((self.alloc_in(pool, len, lane)?, pool)),
            (None, Lane::Registered(instance)) => instance,
            (None, Lane::Unregistered(known, _)) => &known.instance,
            // With device events, a miss in the cache would break the capture.
            (None, Lane::Captured(Some(known), _))
                if unannounced == Unannounced::InCache
                    && self.device().expects_hidden_captures() =>
            {
                &known.instance
            }
            (None, Lane::Captured(_, stream)) => return self.alloc_unannounced(len, lane, stream),
        };
        let buffer = instance.alloc(len).map(|buffer| (buffer, PoolId::CACHE));
        buffer.or_else(|error| self.fall_back(error.into(), len, lane))
    }

    /// Tries the pools that lend their idle memory to a cache that has run out.
    fn fall_back(&self, failure: Failure, len: usize, lane: &Lane) -> Result<(Buffer, PoolId)> {
        let lenders = if failure.status() == Status::OutOfMemory { self.lenders() } else { vec![] };
        let lent = |pool| Some((self.alloc_in(pool, len, lane).ok()?, pool));
        lenders.into_iter().find_map(lent).ok_or(failure)
    }

    /// Says whether trying again may help. It may even if nothing is pending now, since another
    /// thread's poll can have recycled a block after the last attempt.
    fn relieve(&self) -> bool {
        let retries = RETRIES.replace(RETRIES.get() + 1);
        self.books.with(|books| books.stats.shortages += u64::from(retries == 0));
        retries < MAX_RETRIES && self.outlast_pending(|_| true).is_ok()
    }
}

impl Listener {
    fn note(&self, page: &Reservation, action: Action) {
        let Some(memory) = process::if_opened(self.0) else { return };
        let owner = memory.books.with(|books| {
            books.stats.change(page.is_for_small_blocks, |usage| {
                let change = match action {
                    Action::Reserved => crate::Counter::add,
                    _ => crate::Counter::remove,
                };
                change(&mut usage.pages, 1);
                change(&mut usage.reserved_bytes, page.len as u64);
            });
            page.private_pool.and_then(|id| books.parts.get(&id).copied())
        });
        let (pool, stream) = owner.unwrap_or((PoolId::CACHE, RawStream::DEFAULT));
        let (ptr, stream) = (page.ptr as _, stream.as_ptr().cast());
        events::tell(|| Event { action, device: self.0, ptr, size: page.len, stream, pool });
    }
}

impl device_cache::Watcher for Listener {
    fn reserved(&self, page: &Reservation) {
        self.note(page, Action::Reserved);
    }

    fn released(&self, page: &Reservation) {
        self.note(page, Action::Released);
    }

    fn missed(&self) {
        RETRIES.set(0);
        events::reclaim(self.0);
        if let Some(memory) = process::if_opened(self.0) {
            memory.recycle_finished();
        }
    }

    fn around_wait(&self, wait: &mut dyn FnMut()) {
        warn_if_long(self.0 as usize, wait);
    }

    fn held_for_work(&self, private_pool: Option<device_cache::graphs::PoolId>) -> usize {
        let Some(memory) = process::if_opened(self.0) else { return 0 };
        match private_pool.and_then(|id| memory.books.with(|books| books.parts.get(&id).copied())) {
            Some(owner) => memory.pending_bytes(|pool, stream| (pool, stream) == owner),
            None => memory.pending_bytes(|pool, _| pool == PoolId::CACHE),
        }
    }
}
