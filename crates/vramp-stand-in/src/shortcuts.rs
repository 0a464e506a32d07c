//! The hits of stream-ordered allocation, with no lock but the thread's own.
//!
//! A thread remembers what has served its last calls, for as long as nothing in the process changes. A hit
//! makes no driver call, so it cannot disturb a capture that another thread begins meanwhile.

use std::cell::Cell;
use std::mem::ManuallyDrop;
use std::ptr::NonNull;

use gpu_sys::StreamId;
use gpu_sys::lock::CurrentThread;

use crate::blocks::{BLOCKS, Block, Memory};
use crate::device::aligned;
use crate::driver::Handle;
use crate::pools::Pool;
use crate::process::{self, ServedStream, StreamKey};
use crate::threads;

/// Each stream has one of so many places, by its handle.
const PLACES: usize = 8;

#[derive(Clone, Copy)]
struct Shortcut {
    version: u64,
    key: StreamKey,
    stream: NonNull<ServedStream>,
    id: StreamId,
    /// The pool that the call has named, if any, and the one that has served it.
    named: Option<Handle>,
    pool: &'static Pool,
}

thread_local! {
    static SHORTCUTS: [Cell<Option<Shortcut>>; PLACES] = const { [const { Cell::new(None) }; PLACES] };
}

/// The caller holds the process's lock, and no capture is open.
pub fn remember(handle: Handle, stream: &ServedStream, named: Option<Handle>, pool: &'static Pool) {
    let (version, id, stream) = (process::version(), stream.instance.stream().id(), stream.into());
    let shortcut =
        threads::key_of(handle).map(|key| Shortcut { version, key, stream, id, named, pool });
    SHORTCUTS.with(|all| all[place_of(handle)].set(shortcut));
}

/// # Safety
/// No other thread may destroy the stream or its context meanwhile, which CUDA forbids too.
#[inline(always)]
pub unsafe fn alloc(len: usize, named: Option<Handle>, handle: Handle) -> Option<u64> {
    let Shortcut { stream, id, pool, .. } = find(handle).filter(|it| it.named == named)?;
    // SAFETY: only such a destruction drops it, and any earlier one has changed the version.
    let ServedStream { instance, ordinal, .. } = unsafe { stream.as_ref() };
    CurrentThread::with_index(
        #[inline(always)]
        |thread| {
            // A drop during a panic would need its address, and so keep it out of the registers.
            let buffer = ManuallyDrop::new(instance.alloc_if_hit(thread, aligned(len))?);
            let (ptr, ordinal) = (buffer.ptr(), *ordinal);
            BLOCKS.insert_with(
                thread,
                ptr,
                #[inline(always)]
                move || {
                    let buffer = Some(ManuallyDrop::into_inner(buffer));
                    Block {
                        ptr,
                        len,
                        ordinal,
                        id: None,
                        memory: Memory::Ordered { buffer, pool, hit_on: Some(id) },
                    }
                },
            );
            pool.used.add(len as u64);
            Some(ptr)
        },
    )
}

/// Frees a block that this thread has got by a hit on the same stream.
///
/// # Safety
/// As for `alloc`. The stream is then still served, so this is not the last of its buffers to keep it.
#[inline(always)]
pub unsafe fn free(ptr: u64, handle: Handle) -> Option<()> {
    let own = Some(find(handle)?.id);
    CurrentThread::with_index(
        #[inline(always)]
        |thread| {
            let (buffer, pool, len) = BLOCKS.with_own(
                thread,
                ptr,
                #[inline(always)]
                |slot| {
                    let Block { len, memory: Memory::Ordered { buffer, pool, hit_on }, .. } =
                        slot.as_mut()?
                    else {
                        return None;
                    };
                    let taken = (buffer.take_if(|_| *hit_on == own)?, *pool, *len);
                    // Nothing is left in it that needs a drop.
                    std::mem::forget(slot.take());
                    Some(taken)
                },
            )??;
            pool.used.sub(len as u64);
            buffer.drop_as(thread);
            Some(())
        },
    )
}

#[inline(always)]
fn find(handle: Handle) -> Option<Shortcut> {
    let known = SHORTCUTS.with(|all| all[place_of(handle)].get())?;
    (known.version == process::version() && known.key == threads::key_of(handle)?).then_some(known)
}

#[inline(always)]
fn place_of(handle: Handle) -> usize {
    (handle ^ handle >> 4 ^ handle >> 9) % PLACES
}
