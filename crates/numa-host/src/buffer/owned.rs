//! The one owner of a buffer's memory.

use std::any::Any;
use std::mem::ManuallyDrop;
use std::panic::Location;
use std::ptr::{NonNull, with_exposed_provenance_mut};
use std::sync::{Arc, OnceLock};

use gpu_sys::{PinnedMemory, Stream};
use vramp_placement::BlockId;

use crate::error::check_not_forked;
use crate::order::Usage;
use crate::pool::{Block, Class, MayBlock, Piece, Pool};
use crate::tracking::FreeReport;
use crate::{ALIGNMENT, Allocation, ErrorKind, Result};

pub(crate) type Owner = Arc<dyn Any + Send + Sync>;

const MAX_LEN: usize = isize::MAX as usize;

/// The cold paths get its fields as separate arguments, so that a hit can stay in registers.
pub(crate) struct OwnedBlock {
    address: usize,
    /// In bytes, as asked for.
    len: usize,
    /// `None` if it is empty. A pool lives while any of its memory is lent.
    pool: Option<NonNull<Pool>>,
    kind: BlockKind,
    extras: ManuallyDrop<OnceLock<Box<Extras>>>,
}

/// Where its memory goes back to.
#[derive(Clone, Copy)]
enum BlockKind {
    Slot(u32),
    Heap(BlockId, Class),
    /// It is empty or registered.
    Elsewhere,
}

#[derive(Default)]
struct Extras {
    registration: Option<Box<PinnedMemory>>,
    owner: Option<Owner>,
    free_report: Option<FreeReport>,
    usage: OnceLock<Arc<Usage>>,
}

// SAFETY: the pointer stands for a `&Pool`, and that is `Sync`.
unsafe impl Send for OwnedBlock where Pool: Sync {}
// SAFETY: as above.
unsafe impl Sync for OwnedBlock where Pool: Sync {}

impl OwnedBlock {
    #[inline(always)]
    #[track_caller]
    pub fn alloc(pool: &Pool, len: usize, may_block: MayBlock) -> Result<Self> {
        let may_hit = (1..=MAX_LEN).contains(&len) && !pool.origin.is_forked();
        let (address, kind) = match may_hit.then(|| pool.hit(len)).flatten() {
            Some((slot, address)) => (address, BlockKind::Slot(slot as u32)),
            None => miss(pool, len, may_block)?,
        };
        let extras = match pool.config.observer {
            None => None,
            Some(_) => report((pool, address, len, kind), None, Location::caller()),
        };
        Ok(Self::new((pool, address, len, kind), extras))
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
        let loan = (pool, address, memory.len(), BlockKind::Elsewhere);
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
    fn new((pool, address, len, kind): Loan<'_>, extras: Option<Box<Extras>>) -> Self {
        let extras = ManuallyDrop::new(extras.map_or_else(OnceLock::new, OnceLock::from));
        Self { address, len, pool: (len > 0).then(|| pool.into()), kind, extras }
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
        // SAFETY: its memory is lent, which keeps the pool in its device's queue.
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
        Ok(Some(self.usage_in(pool)))
    }

    /// Makes it on first use. `pool` is its own.
    pub fn usage_in(&self, pool: &Pool) -> &Arc<Usage> {
        let extras = self.extras.get_or_init(Box::default);
        extras.usage.get_or_init(|| Arc::new(Usage::new(&pool.timelines)))
    }
}

/// The pool, the address, the length and the kind.
type Loan<'a> = (&'a Pool, usize, usize, BlockKind);

#[cold]
fn miss(pool: &Pool, len: usize, may_block: MayBlock) -> Result<(usize, BlockKind)> {
    check_not_forked(pool.origin)?;
    match len {
        0 => Ok((ALIGNMENT, BlockKind::Elsewhere)),
        1..=MAX_LEN => {
            pool.lend(len, may_block).map(|it| (it.address, BlockKind::Heap(it.id, it.class)))
        }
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
    extras.free_report = Some(FreeReport::new(observer, allocation));
    let mut owned = OwnedBlock::new(loan, Some(extras));
    observer.allocated(&allocation);
    owned.pool = None;
    owned.extras.take()
}

/// It takes an `Arc`, since the pool may otherwise be freed as soon as it has the memory back.
#[cold]
fn free_slowly(
    pool: Arc<Pool>,
    address: usize,
    len: usize,
    kind: BlockKind,
    extras: Option<Box<Extras>>,
) {
    if pool.origin.is_forked() {
        return std::mem::forget(extras);
    }
    // The other extras are dropped here, so that the observer is told before the memory can be reused.
    let (registration, usage) =
        extras.map_or((None, None), |it| (it.registration, it.usage.into_inner()));
    let piece = match (kind, registration) {
        (BlockKind::Slot(slot), _) => Piece::Block(pool.unshelve(slot as usize)),
        (BlockKind::Heap(id, class), _) => {
            Piece::Block(Block { id, class, address, size: class.round(len) })
        }
        (BlockKind::Elsewhere, Some(memory)) => Piece::Registered(memory),
        (BlockKind::Elsewhere, None) => return,
    };
    pool.take_back(piece, usage.as_ref());
}

impl Drop for OwnedBlock {
    #[inline(always)]
    fn drop(&mut self) {
        match (self.extras.take(), self.pool(), self.kind) {
            // In a forked child this only writes the child's copy of the shelf.
            (None, Some(pool), BlockKind::Slot(slot)) => {
                pool.slot(slot as usize).put_back(Class::of(self.len).round(self.len));
            }
            (extras, Some(pool), kind) => {
                free_slowly(pool.keep(), self.address, self.len, kind, extras)
            }
            (extras, None, _) => drop(extras),
        }
    }
}
