//! A pool's segments and blocks, and who holds each.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use device_cache::Fence;
use gpu_sys::DevicePtr;
use gpu_sys::sync::PendingList;
use vramp_placement::{BlockId, Extent, Heap, Search};

use super::PoolStats;
use super::tickets::Tickets;
use crate::internals::INTERNALS;
use crate::segment::Segment;
use crate::server::PeerId;

#[derive(Default)]
pub(super) struct BlockTable {
    segments: BTreeMap<u64, Entry>,
    blocks: HashMap<DevicePtr, Block>,
    /// Blocks with no buffer and no ticket, which wait only for queued work.
    finishing: PendingList<DevicePtr>,
    pub retired: Vec<Retired>,
    pub tickets: Tickets,
    /// Bytes that some thread is getting from the driver or giving back, without the lock.
    pub in_transit: usize,
    pub was_last_peer_lost: bool,
    /// Threads that wait for a release.
    pub waiters: usize,
    pub counts: PoolStats,
}

struct Entry {
    segment: Arc<Segment>,
    heap: Heap,
    seen_by: BTreeSet<PeerId>,
    /// A peer that could see it has left without a `Goodbye`, and its kernels may still be running.
    is_tainted: bool,
}

struct Block {
    id: BlockId,
    segment: u64,
    /// Its tickets, opened or not.
    tickets: usize,
    /// The work on its buffer, once that is dropped.
    dropped: Option<Fence>,
    /// Whether a peer has left without releasing it.
    is_abandoned: bool,
}

/// A segment that the pool has given up, and that peers may still have mapped.
pub(super) struct Retired {
    pub number: u64,
    pub mapped_by: BTreeSet<PeerId>,
    pub are_told: bool,
    /// Legacy memory must outlast their mappings. A page need not.
    pub kept: Option<Arc<Segment>>,
}

impl BlockTable {
    pub fn reserved(&self) -> usize {
        let kept = self.retired.iter().flat_map(|retired| &retired.kept);
        self.segments.values().map(|it| &it.segment).chain(kept).map(|it| it.len).sum::<usize>()
            + self.in_transit
    }

    pub fn stats(&self) -> PoolStats {
        let (held_blocks, unopened_tickets) = (self.blocks.len(), self.tickets.unopened());
        PoolStats { reserved_bytes: self.reserved(), held_blocks, unopened_tickets, ..self.counts }
    }

    pub fn is_empty(&self) -> bool {
        self.segments.is_empty() && self.retired.is_empty()
    }

    /// Whether waiting could bring room, with nothing more done by the program.
    pub fn expects_memory(&self) -> bool {
        self.in_transit > 0
            || !self.finishing.is_empty()
            || !self.retired.is_empty()
            || self.blocks.values().any(|block| block.dropped.is_some())
    }

    /// Whether only tickets hold memory, and their likely consumer has died before opening them.
    pub fn has_only_orphaned_tickets(&self) -> bool {
        self.was_last_peer_lost
            && self.counts.peers == 0
            && self.tickets.unopened() > 0
            && self.in_transit + self.retired.len() == 0
            && self.finishing.is_empty()
    }

    /// Counts a segment that is about to be made, and gives its number.
    pub fn begin_growth(&mut self, len: usize) -> u64 {
        self.in_transit += len;
        self.tickets.next_number()
    }

    pub fn end_growth(&mut self, len: usize, made: Option<(u64, &Arc<Segment>)>) {
        self.in_transit -= len;
        if let Some((number, segment)) = made {
            let mut heap = Heap::new();
            heap.attach(Extent { start: segment.ptr, len: len as u64, stamp: 0, region: 0 });
            self.segments.insert(
                number,
                Entry {
                    segment: segment.clone(),
                    heap,
                    seen_by: BTreeSet::new(),
                    is_tainted: false,
                },
            );
            self.counts.segments_created += 1;
        }
    }

    pub fn place(&mut self, size: usize) -> Option<DevicePtr> {
        let mut usable = self.segments.iter_mut().filter(|(_, entry)| !entry.is_tainted);
        let size = size as u64;
        let (segment, block) = usable.find_map(|(&number, it)| {
            Some((number, it.heap.alloc_aligned(size, 1, size, Search::Full)?))
        })?;
        self.blocks.insert(
            block.start,
            Block { id: block.id, segment, tickets: 0, dropped: None, is_abandoned: false },
        );
        Some(block.start)
    }

    pub fn has_block(&self, ptr: DevicePtr) -> bool {
        self.blocks.contains_key(&ptr)
    }

    /// The number and the segment of a block that is held.
    pub fn segment_of(&self, ptr: DevicePtr) -> (u64, &Arc<Segment>) {
        let number = self.blocks[&ptr].segment;
        (number, &self.segments[&number].segment)
    }

    /// How many tickets a held block has, unless a peer has abandoned it.
    pub fn tickets_of(&self, ptr: DevicePtr) -> Option<usize> {
        Some(&self.blocks[&ptr]).filter(|block| !block.is_abandoned).map(|block| block.tickets)
    }

    pub fn add_ticket(&mut self, ptr: DevicePtr) {
        self.blocks.entry(ptr).and_modify(|block| block.tickets += 1);
    }

    pub fn remove_ticket(&mut self, ptr: DevicePtr, is_abandoned: bool) {
        self.blocks.entry(ptr).and_modify(|block| {
            block.tickets -= 1;
            block.is_abandoned |= is_abandoned;
        });
        self.finish_if_unheld(ptr);
    }

    pub fn note_drop(&mut self, ptr: DevicePtr, work: Fence) {
        self.blocks.entry(ptr).and_modify(|block| block.dropped = Some(work));
        self.finish_if_unheld(ptr);
    }

    fn finish_if_unheld(&mut self, ptr: DevicePtr) {
        let unheld = self.blocks.get_mut(&ptr).filter(|block| block.tickets == 0);
        if let Some(work) = unheld.and_then(|block| block.dropped.take()) {
            self.finishing.push(ptr, 0, INTERNALS.points(work));
        }
    }

    /// Frees the blocks whose work has ended, and says whether others still wait for theirs.
    pub fn free_finished(&mut self) -> bool {
        self.finishing.take_over().into_iter().for_each(|ended| self.release(ended.value));
        !self.finishing.is_empty()
    }

    /// Frees a block that nothing holds.
    pub fn release(&mut self, ptr: DevicePtr) {
        if let Some(block) = self.blocks.remove(&ptr) {
            self.segments.entry(block.segment).and_modify(|entry| entry.heap.free(block.id, 0));
            self.retire_where(|entry| entry.is_tainted);
        }
    }

    pub fn note_seen(&mut self, segment: u64, peer: PeerId) {
        self.segments.entry(segment).and_modify(|entry| _ = entry.seen_by.insert(peer));
    }

    pub fn forget_peer(&mut self, peer: PeerId, said_goodbye: bool) {
        for entry in self.segments.values_mut() {
            entry.is_tainted |= entry.seen_by.remove(&peer) && !said_goodbye;
        }
        self.retired.iter_mut().for_each(|retired| _ = retired.mapped_by.remove(&peer));
        self.retire_where(|entry| entry.is_tainted);
    }

    /// Returns the bytes of those segments.
    pub fn retire_idle(&mut self) -> usize {
        self.retire_where(|_| true)
    }

    fn retire_where(&mut self, is_chosen: impl Fn(&Entry) -> bool) -> usize {
        let is_due =
            |_: &u64, it: &mut Entry| is_chosen(it) && it.heap.free_len() == it.segment.len as u64;
        let retire = |(number, Entry { segment, seen_by, .. })| {
            let (len, kept) = (segment.len, segment.legacy_handle().map(|_| segment));
            self.retired.push(Retired { number, mapped_by: seen_by, are_told: false, kept });
            len
        };
        self.segments.extract_if(.., is_due).map(retire).sum()
    }
}
