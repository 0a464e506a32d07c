//! Calls of the C library whose cost must not grow with the number of blocks.

use std::ffi::{c_int, c_void};
use std::num::NonZeroU64;
use std::ptr::null_mut;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use gpu_sys::{RawStream, Stream};

use super::library::{CLibrary, Filter, PoolId, check};
use crate::sampling::{ROUNDS, median};
use crate::subjects::Subject;

pub const COUNTS: [usize; 2] = [1_000, 16_000];
const BYTES: usize = 1024;
const CALLS: usize = 100;

/// Each case, with its nanoseconds at each count. `busy` is the library's stream 1, if it is real.
pub fn measure(library: &CLibrary, busy: Option<&Stream>) -> Result<Vec<(String, [f64; 2])>> {
    let at_both = |case: &dyn Fn(usize) -> Result<f64>| -> Result<_> {
        Ok([case(COUNTS[0])?, case(COUNTS[1])?])
    };
    // SAFETY: that is its signature.
    let find: Find = unsafe { library.function("vramp_find") }?;
    let mut cases = vec![
        ("A pair in a pool with N holes".into(), at_both(&|it| pair_in_pool(library, it))?),
        (
            "Finding a block by a pointer into it".into(),
            at_both(&|it| find_interior(library, find, it))?,
        ),
        (
            "A pair, and looking up a foreign pointer".into(),
            at_both(&|it| find_foreign(library, find, it))?,
        ),
        (
            "The first such lookup, for each new block".into(),
            at_both(&|it| find_first(library, find, it))?,
        ),
    ];
    if let Some(busy) = busy {
        let times = at_both(&|count| pending(library, busy, count))?;
        cases.push(("A pair with a recorded stream, while N such frees are pending".into(), times));
    }
    Ok(cases)
}

fn allocate(library: &CLibrary, count: usize) -> Result<Vec<NonZeroU64>> {
    (0..count).map(|_| library.alloc(BYTES, 0).context("out of memory")).collect()
}

fn free(library: &CLibrary, blocks: impl IntoIterator<Item = NonZeroU64>) {
    blocks.into_iter().for_each(|block| library.free(block, BYTES, 0));
}

fn time(mut call: impl FnMut() -> Result<()>) -> Result<f64> {
    let round = |_| {
        let start = Instant::now();
        (0..CALLS)
            .try_for_each(|_| call())
            .map(|()| start.elapsed().as_nanos() as f64 / CALLS as f64)
    };
    Ok(median((0..ROUNDS).map(round).collect::<Result<_>>()?))
}

fn pair_in_pool(library: &CLibrary, holes: usize) -> Result<f64> {
    extern "C" fn always(_: *mut c_void, _: RawStream) -> bool {
        true
    }
    type Begin = unsafe extern "C" fn(c_int, PoolId, Filter, *mut c_void, *mut c_void) -> c_int;
    let pool = PoolId(0, holes as u64);
    let call = |name| {
        // SAFETY: the three that are named have this signature.
        check(unsafe {
            library.function::<unsafe extern "C" fn(c_int, PoolId) -> c_int>(name)?(0, pool)
        })
    };
    call("vramp_pool_retain")?;
    // SAFETY: that is its signature, and the filter needs no data.
    check(unsafe {
        library.function::<Begin>("vramp_pool_begin_filter")?(
            0,
            pool,
            always,
            null_mut(),
            null_mut(),
        )
    })?;
    let blocks = allocate(library, 2 * holes)?;
    free(library, blocks.iter().copied().step_by(2));
    let time = time(|| allocate(library, 1).map(|block| free(library, block)));
    free(library, blocks.into_iter().skip(1).step_by(2));
    call("vramp_pool_end").and_then(|()| call("vramp_pool_release")).and(time)
}

type Find = unsafe extern "C" fn(u64, *mut u64, usize) -> c_int;

/// The status of looking up `ptr`.
fn look_up(find: Find, ptr: u64) -> c_int {
    // SAFETY: it writes as much of the description as the size allows, which is the block's start.
    unsafe { find(ptr, &mut 0, size_of::<u64>()) }
}

fn find_interior(library: &CLibrary, find: Find, live: usize) -> Result<f64> {
    let blocks = allocate(library, live)?;
    let time = time(|| check(look_up(find, blocks[live / 2].get() + 1)));
    free(library, blocks);
    time
}

/// Each lookup is the first since a block was replaced, as when a job wraps other libraries' memory.
fn find_foreign(library: &CLibrary, find: Find, live: usize) -> Result<f64> {
    let mut blocks = allocate(library, live)?;
    let time = time(|| {
        free(library, blocks.pop());
        blocks.extend(allocate(library, 1)?);
        ensure!(look_up(find, 1) != 0, "a foreign pointer was found");
        Ok(())
    });
    free(library, blocks);
    time
}

/// The first lookup of a foreign pointer indexes the blocks made since the last. This is its time for each.
fn find_first(library: &CLibrary, find: Find, live: usize) -> Result<f64> {
    let blocks = allocate(library, live)?;
    let start = Instant::now();
    ensure!(look_up(find, 1) != 0, "a foreign pointer was found");
    let time = start.elapsed().as_nanos() as f64 / live as f64;
    free(library, blocks);
    Ok(time)
}

fn pending(library: &CLibrary, busy: &Stream, count: usize) -> Result<f64> {
    type Record = unsafe extern "C" fn(u64, c_int, RawStream) -> c_int;
    // SAFETY: that is its signature.
    let record = unsafe { library.function::<Record>("vramp_record_stream") }?;
    let pair = || {
        let block = allocate(library, 1)?;
        // SAFETY: the block and the stream are live.
        check(unsafe { record(block[0].get(), 0, library.streams[1]) })
            .map(|()| free(library, block))
    };
    let gate = busy.hold(Duration::from_secs(3))?;
    (0..count).try_for_each(|_| pair())?;
    let time = time(pair);
    ensure!(gate.is_holding(), "the stream has run on, so the blocks were not pending");
    gate.open();
    busy.synchronize()?;
    time
}
