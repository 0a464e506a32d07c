//! A device's memory as a framework would draw it.
//!
//! A stitched block is a segment of its own, at the address that the program has, and its pieces are
//! left out where they lie. So every block is at its pointer, and no byte is counted twice.

use std::collections::{HashMap, HashSet};
use std::ffi::{c_char, c_int, c_void};

use device_cache::snapshot::{self, BackingKind, PoolKind, Snapshot, State};
use gpu_sys::{DevicePtr, RawStream};
use graph_pool::framework::PoolName;

use crate::blocks::{DeviceRecord, LiveBlock, PendingBlock};
use crate::device::DeviceState;
use crate::handles::{CUstream, PoolId};
use crate::internals::INTERNALS;
use crate::regions;
use crate::status::Result;

/// What a part of a segment is doing. Later versions may add states.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
#[non_exhaustive]
pub enum BlockState {
    /// It is cached.
    Idle = 0,
    /// It is a live block.
    Live = 1,
    /// It is freed, and another stream may still use it.
    Pending = 2,
}

/// A part of a segment. It will never gain a field, since it comes in arrays.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct SegmentBlock {
    /// Its first address.
    pub ptr: *mut c_void,
    /// Its bytes.
    pub size: usize,
    /// The bytes that were asked for, or zero if it is idle.
    pub requested_size: usize,
    /// What it is doing.
    pub state: BlockState,
}

/// Contiguous reserved memory of one stream and pool. Later versions may add fields at the end.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
#[non_exhaustive]
pub struct Segment {
    /// The device's ordinal.
    pub device: c_int,
    /// Its first address.
    pub ptr: *mut c_void,
    /// Its bytes.
    pub size: usize,
    /// The stream that has it, or null. It may have been destroyed.
    pub stream: CUstream,
    /// The pool, or zeros for the cache.
    pub pool: PoolId,
    /// Whether it was got for blocks of up to 1 MiB.
    pub is_small: bool,
    /// Whether it is made of mapped pages.
    pub is_mapped: bool,
    /// They cover it, in order.
    pub blocks: *const SegmentBlock,
    /// How many they are.
    pub block_count: usize,
    /// Unless it is mapped: how many such segments the device had got by then. Otherwise zero.
    pub serial: u64,
    /// If it is mapped: the first of the reserved addresses that it lies in. Otherwise null.
    pub reservation: *mut c_void,
    /// How many those are.
    pub reservation_size: usize,
    /// Whether it is asleep, and so has only its addresses.
    pub is_asleep: bool,
    /// The tag of its region, or null.
    pub region: *const c_char,
    /// How many of its bytes are in host memory.
    pub spilled_size: usize,
}

struct Drawing<'a> {
    snapshot: &'a Snapshot,
    home: &'a DeviceRecord,
    /// The request and the stream of each block that is live or pending here.
    known: HashMap<DevicePtr, (usize, RawStream)>,
    pending: HashSet<DevicePtr>,
    segments: Vec<(Segment, Vec<SegmentBlock>)>,
}

impl DeviceState {
    pub fn visit_segments(&self, mut visit: impl FnMut(&Segment)) -> Result<()> {
        self.framework.poll_deferred_frees();
        let snapshot = &self.cache().snapshot()?;
        let entry = |it: &LiveBlock| (it.buffer.ptr(), (it.len, it.stream));
        let mut known: HashMap<_, _> =
            INTERNALS.pool(self.cache()).group.deferred_frees.inspect(|list| {
                list.iter().filter_map(|it| PendingBlock::of(&*it.value)).map(entry).collect()
            });
        let pending = known.keys().copied().collect();
        self.for_each_block(|block| known.extend([entry(block)]));
        let mut drawing =
            Drawing { snapshot, home: self.home, known, pending, segments: Vec::new() };
        for pool in &snapshot.pools {
            drawing.add_pool(pool);
        }
        drawing.segments.sort_by_key(|(segment, _)| segment.ptr);
        for (segment, blocks) in &drawing.segments {
            let reserved =
                segment.is_mapped.then(|| self.device().reservation_around(segment.ptr as _));
            let reserved = reserved.flatten().unwrap_or(0..0);
            visit(&Segment {
                blocks: blocks.as_ptr(),
                block_count: blocks.len(),
                reservation: reserved.start as _,
                reservation_size: (reserved.end - reserved.start) as usize,
                ..*segment
            });
        }
        Ok(())
    }
}

impl Drawing<'_> {
    fn add_pool(&mut self, pool: &snapshot::Pool) {
        let number = if let PoolKind::Private { id, .. } = pool.kind { Some(id) } else { None };
        let owner = number.and_then(|number| self.home.framework.owner_of(number));
        let (id, own_stream) =
            (owner.map_or(PoolName::CACHE, |it| it.0).into(), owner.map(|it| it.1));
        let device = self.home.ordinal;
        let region = match &pool.kind {
            PoolKind::Named(name) | PoolKind::Private { parent: Some(name), .. } => {
                regions::of_pool(self.home.framework.device(), name)
            }
            _ => None,
        };
        let empty = |is_small, is_mapped| Segment {
            device,
            ptr: std::ptr::null_mut(),
            size: 0,
            stream: own_stream.unwrap_or(RawStream::DEFAULT).as_ptr().cast(),
            pool: id,
            is_small,
            is_mapped,
            blocks: std::ptr::null(),
            block_count: 0,
            serial: 0,
            reservation: std::ptr::null_mut(),
            reservation_size: 0,
            is_asleep: pool.sleeping_bytes > 0,
            region: region.map_or(std::ptr::null(), |it| it.tag.as_ptr()),
            spilled_size: 0,
        };
        let on_host = pool.host_ranges();
        for run in pool.runs() {
            let empty = empty(run.backing[0].is_small, run.backing[0].kind == BackingKind::Page);
            let serial = self.home.segments.around(number, run.range.start).map_or(0, |it| it.1);
            let (empty, mut may_join) = (Segment { serial, ..empty }, false);
            for part in &run.parts {
                let (ptr, size) = (part.range.start, part.range.end - part.range.start);
                let handle = part.stream().and_then(|index| self.snapshot.streams[index].handle);
                let stream = own_stream.or(handle.map(|it| RawStream::from_ptr(it as _)));
                let (block, stream) = match part.state {
                    State::Live(block) if block.is_stitched() => continue,
                    State::Live(_) => self.block_at(ptr, size),
                    State::Free(_) => (block(ptr, size, 0, BlockState::Idle), stream),
                    _ => (block(ptr, size, size as usize, BlockState::Pending), stream),
                };
                self.add(empty, (block, stream), std::mem::replace(&mut may_join, true));
                self.count_spilled(on_host.bytes_in(&part.range));
            }
        }
        for stitched in pool.blocks.iter().filter(|block| block.is_stitched()) {
            self.add(empty(false, true), self.block_at(stitched.ptr, stitched.size()), false);
            self.count_spilled(stitched.pieces.iter().map(|piece| on_host.bytes_in(piece)).sum());
        }
    }

    /// Follows the `add` of a part.
    fn count_spilled(&mut self, bytes: u64) {
        if let Some((segment, _)) = self.segments.last_mut() {
            segment.spilled_size += bytes as usize;
        }
    }

    /// Another thread may have allocated or freed it since the snapshot.
    fn block_at(&self, ptr: DevicePtr, size: u64) -> (SegmentBlock, Option<RawStream>) {
        let known = self.known.get(&ptr);
        let state =
            if self.pending.contains(&ptr) { BlockState::Pending } else { BlockState::Live };
        (block(ptr, size, known.map_or(size as usize, |it| it.0), state), known.map(|it| it.1))
    }

    fn add(&mut self, empty: Segment, part: (SegmentBlock, Option<RawStream>), may_join: bool) {
        let (block, stream) = (part.0, part.1.map(|stream| stream.as_ptr().cast()));
        let continues = |(last, _): &(Segment, _)| {
            last.ptr.wrapping_byte_add(last.size) == block.ptr
                && (!last.is_mapped || stream.is_none_or(|stream| stream == last.stream))
        };
        if !(may_join && self.segments.last().is_some_and(continues)) {
            let stream = stream.unwrap_or(empty.stream);
            self.segments.push((Segment { ptr: block.ptr, stream, ..empty }, Vec::new()));
        }
        if let Some((segment, blocks)) = self.segments.last_mut() {
            segment.size += block.size;
            blocks.push(block);
        }
    }
}

fn block(ptr: DevicePtr, size: u64, requested_size: usize, state: BlockState) -> SegmentBlock {
    SegmentBlock { ptr: ptr as _, size: size as usize, requested_size, state }
}
