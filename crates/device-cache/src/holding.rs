//! What a buffer holds, and giving that back after all work on it.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use gpu_sys::{DevicePtr, Stream};
use vramp_placement::{Block, BlockId};

use crate::Instance;
use crate::backing::ViewUses;
use crate::external::{Fence, GiveBack};
use crate::graphs::{PrivateBlock, Tie};
use crate::instance::Lease;
use crate::once_box::OnceBox;
use crate::request::{Class, size_for};
use crate::shard::Lingering;
use crate::strategy::DriverBlock;
use crate::timeline::{Moment, Timeline};
use crate::tracking::Ticket;

/// The byte that [poisoning](crate::Config::poison) writes. As `f16`, `bf16`, `f32` or `f64` it is a NaN.
pub const POISON: u8 = 0xff;

/// Tells live buffers apart. It is the buffer's address, unless that may be handed out again before
/// the free is counted, as a view's or the driver's may. Then it is an odd number.
pub(crate) type Key = u64;

/// It is flat, so that a hit keeps it in registers.
pub(crate) struct Holding {
    pub ptr: DevicePtr,
    /// The one block of a plain buffer. Unused if there is `general`.
    pub block: BlockId,
    pub general: OnceBox<General>,
}

/// Any buffer but a single block that only its own stream uses.
pub(crate) struct General {
    ptr: DevicePtr,
    pub key: Key,
    /// The bytes that it takes from the pool, and how many of them lie from `ptr` on.
    pub size: u64,
    pub capacity: u64,
    pub class: Class,
    pub blocks: Vec<BlockId>,
    /// The view that joins the blocks, if the buffer is stitched.
    view: Option<Arc<ViewUses>>,
    of_driver: Option<DriverBlock>,
    /// Other streams that may use it until the drop.
    pub users: Vec<Instance>,
    /// Other streams' last work on it.
    pub past_uses: Vec<Moment>,
    pub ticket: Option<Ticket>,
    /// Set if a graph or another device may use it after the drop.
    pub tie: OnceLock<Arc<Tie>>,
    pub private: Option<Box<PrivateBlock>>,
    /// Set if other code owns the memory.
    external: Option<GiveBack>,
}

impl Holding {
    #[inline(always)]
    pub fn block(block: Block) -> Self {
        Self { ptr: block.start, block: block.id, general: OnceBox::empty() }
    }

    pub fn empty() -> Self {
        General::new(0, 0, Class::Small, Vec::new()).into()
    }

    /// Several blocks, which a view shows side by side from `ptr` on.
    pub fn stitched(ptr: DevicePtr, size: u64, blocks: Vec<BlockId>, view: Arc<ViewUses>) -> Self {
        General {
            key: odd_key(),
            view: Some(view),
            ..General::new(ptr, size, Class::Large, blocks)
        }
        .into()
    }

    /// A whole segment of `size` bytes.
    pub fn whole(block: Block, size: u64, align: u64) -> Self {
        let ptr = block.start.next_multiple_of(align);
        let capacity = size - (ptr - block.start);
        General { capacity, ..General::new(ptr, size, Class::Whole, vec![block.id]) }.into()
    }

    pub fn of_driver(ptr: DevicePtr, size: u64, block: DriverBlock) -> Self {
        let (key, of_driver) = (odd_key(), Some(block));
        General { key, of_driver, ..General::new(ptr, size, Class::Whole, Vec::new()) }.into()
    }

    /// A block of a private pool. Its bytes count there, so it has no size here.
    pub fn private(ptr: DevicePtr, capacity: u64, block: PrivateBlock, tie: Arc<Tie>) -> Self {
        let (private, tie) = (Some(Box::new(block)), tie.into());
        General { capacity, private, tie, ..General::new(ptr, 0, Class::Whole, Vec::new()) }.into()
    }

    pub fn external(ptr: DevicePtr, capacity: u64, give_back: GiveBack) -> Self {
        let external = Some(give_back);
        General { capacity, external, ..General::new(ptr, 0, Class::Whole, Vec::new()) }.into()
    }

    pub fn size(&self, len: usize) -> u64 {
        self.general.get().map_or(size_for(len), |general| general.size)
    }

    pub fn key(&self) -> Key {
        self.general.get().map_or(self.ptr, |general| general.key)
    }

    pub fn as_general(&self, len: usize) -> &General {
        let size = size_for(len);
        self.general.get_or_init(|| General::new(self.ptr, size, Class::of(size), vec![self.block]))
    }

    pub fn generalise(&mut self, len: usize) -> &mut General {
        self.as_general(len);
        self.general.get_mut().expect("it was just set")
    }
}

impl From<Box<General>> for Holding {
    fn from(general: Box<General>) -> Self {
        Self { ptr: general.ptr, block: BlockId::NONE, general: OnceBox::new(general) }
    }
}

impl From<General> for Holding {
    fn from(general: General) -> Self {
        Box::new(general).into()
    }
}

impl General {
    fn new(ptr: DevicePtr, size: u64, class: Class, blocks: Vec<BlockId>) -> Self {
        let (view, of_driver, users, past_uses, ticket, tie, private, external) =
            Default::default();
        Self {
            ptr,
            key: ptr,
            size,
            capacity: size,
            class,
            blocks,
            view,
            of_driver,
            users,
            past_uses,
            ticket,
            tie,
            private,
            external,
        }
    }

    /// Whether its bytes are the cache's own, and count in its shard.
    pub fn is_counted(&self) -> bool {
        self.private.is_none() && self.external.is_none()
    }

    /// The work of other streams that may still use the buffer.
    pub fn other_uses(&self) -> impl Iterator<Item = Moment> {
        let open = self.users.iter().map(|user| Moment::now(user.timeline()));
        open.chain(self.past_uses.iter().cloned())
    }

    /// Queues what must follow the work on the buffer, and says what its blocks must then wait for.
    pub fn wind_up(&mut self, lease: &Lease) -> Lingering {
        let shard = &*lease.shard;
        if let Some(block) = self.private.take() {
            block.free(self, lease);
        }
        if let Some(give_back) = self.external.take() {
            give_back(Fence::new(self.other_uses().chain([Moment::now(&shard.timeline)])));
        }
        let mut until: Vec<_> =
            self.other_uses().filter(|it| !shard.timeline.follows(it)).collect();
        let is_poisoned = lease.pool.config.poison && self.size > 0;
        if is_poisoned || self.of_driver.is_some() {
            self.queue_last_work(lease, is_poisoned, &mut until);
        }
        if self.blocks.is_empty() {
            until.clear();
        }
        if let Some(view) = self.view.take() {
            view.record(until.iter().cloned().chain([Moment::now(&shard.timeline)]));
        }
        Lingering {
            class: self.class,
            size: self.size,
            blocks: std::mem::take(&mut self.blocks),
            until,
        }
    }

    /// Queues the poison and the driver's free behind every use. A stream of their own keeps the
    /// users' streams from waiting for each other. Neither may become part of a captured graph.
    fn queue_last_work(&mut self, lease: &Lease, is_poisoned: bool, until: &mut Vec<Moment>) {
        let no_capture_begins = lease.stream.device().hold_off_captures();
        let own_stream_will_do = until.is_empty()
            // With hidden waits, the stream does not follow all uses yet.
            && !lease.shard.timeline.covers_device
            && no_capture_begins.is_ok()
            && lease.stream.is_in_reach()
            && lease.stream.is_capturing() == Ok(false);
        let stream = match own_stream_will_do {
            true => Some(lease.stream.clone()),
            false => stream_behind(lease, until),
        };
        if let Some(stream) = stream.as_ref().filter(|_| is_poisoned) {
            // SAFETY: the buffer still owns these bytes, and the stream follows all work on them.
            if let Err(error) = unsafe { stream.fill(self.ptr, self.capacity as usize, POISON) } {
                tracing::warn!(%error, "a freed buffer was not poisoned");
            }
            until.extend((!own_stream_will_do).then(|| Timeline::end_of(stream)));
        }
        if let Some(block) = self.of_driver.take() {
            block.release(stream.as_ref());
        }
    }
}

fn odd_key() -> Key {
    static NEXT: AtomicU64 = AtomicU64::new(1);
    NEXT.fetch_add(2, Relaxed)
}

/// A new stream that waits for the lease's stream and for `others`.
fn stream_behind(lease: &Lease, others: &[Moment]) -> Option<Stream> {
    let stream = lease.stream.device().new_stream().ok()?;
    let is_ordered = |moment: &Moment| {
        moment
            .timeline
            .order_before(&stream, moment.stamp)
            .is_ok_and(|passed| passed >= moment.stamp)
    };
    let own = Moment::now(&lease.shard.timeline);
    others.iter().chain([&own]).all(is_ordered).then(|| stream.clone())
}
