//! The one owner of a buffer's memory.

use std::any::Any;
use std::mem::ManuallyDrop;
use std::panic::Location;
use std::ptr::{NonNull, with_exposed_provenance_mut};
use std::sync::{Arc, OnceLock};

use gpu_sys::{PinnedMemory, Stream};
use vramp_placement::BlockId;

use crate::error::check_not_forked;
use crate::order::{Access, Holder, Usage};
use crate::pool::{Block, Class, Patience, Piece, Pool};
use crate::tracking::Ticket;
use crate::{ALIGNMENT, Allocation, ErrorKind, Result};

pub(crate) type Owner = Arc<dyn Any + Send + Sync>;

const MAX_LEN: usize = isize::MAX as usize;

/// The cold paths take and give its fields one by one, so that a hit can stay in registers.
pub(crate) struct Lease {
    address: usize,
    /// In bytes, as asked for.
    len: usize,
    /// `None` if it is empty. A pool lives while any of its memory is lent.
    pool: Option<NonNull<Pool>>,
    home: Home,
    extras: ManuallyDrop<OnceLock<Box<Extras>>>,
}

#[derive(Clone, Copy)]
enum Home {
    Slot(u32),
    Heap(BlockId, Class),
    /// It is empty or registered.
    Elsewhere,
}

#[derive(Default)]
struct Extras {
    registration: Option<Box<PinnedMemory>>,
    owner: Option<Owner>,
    ticket: Option<Ticket>,
    usage: OnceLock<Arc<Usage>>,
}

// SAFETY: the pointer stands for a `&Pool`, and that is `Sync`.
unsafe impl Send for Lease where Pool: Sync {}
// SAFETY: as above.
unsafe impl Sync for Lease where Pool: Sync {}

impl Lease {
    #[inline(always)]
    #[track_caller]
    pub fn alloc(pool: &Pool, len: usize, patience: Patience) -> Result<Self> {
        let may_hit = (1..=MAX_LEN).contains(&len) && !pool.origin.is_forked();
        let (address, home) = match may_hit.then(|| pool.hit(len)).flatten() {
            Some((slot, address)) => (address, Home::Slot(slot as u32)),
            None => miss(pool, len, patience)?,
        };
        let extras = match pool.config.observer {
            None => None,
            Some(_) => report((pool, address, len, home), None, Location::caller()),
        };
        Ok(Self::new((pool, address, len, home), extras))
    }

    /// # Safety
    /// As for [`gpu_sys::Device::register_host`]. The bytes are initialised, and nothing else may
    /// use them until `owner` is dropped or given back.
    #[track_caller]
    pub unsafe fn register(pool: &Pool, memory: NonNull<[u8]>, owner: &Owner) -> Result<Self> {
        check_not_forked(pool.origin)?;
        // SAFETY: passed on to the caller.
        let register = || unsafe { pool.source.register(memory, owner.clone()) };
        let pinned =
            (!memory.is_empty()).then(|| pool.admit(memory.len(), register)).transpose()?;
        // Even if it is empty, only its own address is sure to suit the elements.
        let address = memory.cast::<u8>().expose_provenance().get();
        let extras = Extras {
            registration: pinned.map(Box::new),
            owner: Some(owner.clone()),
            ..Extras::default()
        };
        let loan = (pool, address, memory.len(), Home::Elsewhere);
        Ok(Self::new(loan, report(loan, Some(Box::new(extras)), Location::caller())))
    }

    /// Waits for its copies and the GPU, and becomes empty if it can give back an owner of type `O`.
    pub fn unregister<O: Any + Send + Sync>(&mut self) -> Result<Arc<O>> {
        let owner = self.extras.get().and_then(|extras| extras.owner.clone()?.downcast().ok());
        let owner = owner.ok_or(ErrorKind::NotRegistered)?;
        if let Some(pool) = self.usable_pool()?.map(Pool::keep) {
            self.usage().map_or(Ok(()), |usage| usage.wait_until_over())?;
            if let Some(memory) = self.extras.get_mut().and_then(|it| it.registration.as_mut()) {
                pool.unpin(memory, true)?;
            }
        }
        (self.pool, self.len) = (None, 0);
        self.extras.take();
        Ok(owner)
    }

    #[inline(always)]
    fn new((pool, address, len, home): Loan<'_>, extras: Option<Box<Extras>>) -> Self {
        let extras = ManuallyDrop::new(extras.map_or_else(OnceLock::new, OnceLock::from));
        Self { address, len, pool: (len > 0).then(|| pool.into()), home, extras }
    }

    #[inline(always)]
    pub fn as_ptr(&self) -> *mut u8 {
        with_exposed_provenance_mut(self.address)
    }

    pub fn len(&self) -> usize {
        self.len
    }

    #[inline(always)]
    pub fn pool(&self) -> Option<&Pool> {
        // SAFETY: this lease's memory is lent, which keeps the pool in its device's queue.
        self.pool.map(|pool| unsafe { pool.as_ref() })
    }

    /// As `pool`, and an error in a forked child.
    pub fn usable_pool(&self) -> Result<Option<&Pool>> {
        self.pool().map(|pool| check_not_forked(pool.origin).map(|()| pool)).transpose()
    }

    /// `None` if no stream or graph has used it.
    pub fn usage(&self) -> Option<&Arc<Usage>> {
        self.extras.get()?.usage.get()
    }

    /// For a use on `stream`. `None` if it is empty, and so has nothing to protect.
    pub fn usage_on(&self, stream: &Stream) -> Result<Option<&Arc<Usage>>> {
        let Some(pool) = self.usable_pool()? else { return Ok(None) };
        if !pool.source.device.shares_driver_with(stream.device()) {
            return Err(ErrorKind::WrongDriver.into());
        }
        Ok(Some(self.extras.get_or_init(Box::default).usage.get_or_init(Arc::default)))
    }
}

/// The pool, the address, the length and the home.
type Loan<'a> = (&'a Pool, usize, usize, Home);

#[cold]
fn miss(pool: &Pool, len: usize, patience: Patience) -> Result<(usize, Home)> {
    check_not_forked(pool.origin)?;
    match len {
        0 => Ok((ALIGNMENT, Home::Elsewhere)),
        1..=MAX_LEN => pool.lend(len, patience).map(|it| (it.address, Home::Heap(it.id, it.class))),
        _ => Err(ErrorKind::SizeOverflow.into()),
    }
}

/// Tells the observer, if there is one. Should that panic, the loan ends.
#[cold]
fn report(
    loan: Loan<'_>,
    extras: Option<Box<Extras>>,
    caller: &'static Location<'static>,
) -> Option<Box<Extras>> {
    let (pool, address, len, _) = loan;
    let Some(observer) = pool.config.observer.as_ref().filter(|_| len > 0) else { return extras };
    let mut extras = extras.unwrap_or_default();
    let allocation = Allocation { address, len, is_registered: extras.owner.is_some(), caller };
    extras.ticket = Some(Ticket::new(observer, allocation));
    let mut lease = Lease::new(loan, Some(extras));
    observer.allocated(&allocation);
    lease.pool = None;
    lease.extras.take()
}

/// The pool comes by count, since it may otherwise be freed as soon as it has the memory back.
#[cold]
fn wind_up(pool: Arc<Pool>, address: usize, len: usize, home: Home, extras: Option<Box<Extras>>) {
    if pool.origin.is_forked() {
        return std::mem::forget(extras);
    }
    // The rest of them go here, so that the observer is told before the memory can be reused.
    let (registration, usage) =
        extras.map_or((None, None), |it| (it.registration, it.usage.into_inner()));
    let piece = match (home, registration) {
        (Home::Slot(slot), _) => Piece::Block(pool.unshelve(slot as usize)),
        (Home::Heap(id, class), _) => {
            Piece::Block(Block { id, class, address, size: class.round(len) })
        }
        (Home::Elsewhere, Some(memory)) => Piece::Registered(memory),
        (Home::Elsewhere, None) => return,
    };
    // Asking also ends the open uses, so that no stream is kept longer than it must be.
    let is_busy = |usage: &Arc<Usage>| {
        !usage.fences(Access::Write, Holder::Sole).is_empty() || !usage.graph_devices().is_empty()
    };
    pool.take_back(piece, usage.filter(is_busy));
}

impl Drop for Lease {
    #[inline(always)]
    fn drop(&mut self) {
        match (self.extras.take(), self.pool(), self.home) {
            // In a forked child this only writes the child's copy of the shelf.
            (None, Some(pool), Home::Slot(slot)) => {
                pool.slot(slot as usize).put_back(Class::of(self.len).round(self.len));
            }
            (extras, Some(pool), home) => {
                wind_up(pool.keep(), self.address, self.len, home, extras)
            }
            (extras, None, _) => drop(extras),
        }
    }
}
