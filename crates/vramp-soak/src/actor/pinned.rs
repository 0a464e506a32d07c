//! Copies between pinned memory and the cache's buffers.

use numa_host::PinnedBuffer;

use super::{Actor, take};
use crate::refusal::Result;
use crate::site::Item;

const MAX_WORDS: usize = 1024;

/// A copy that may still be under way, with the word that it brings.
pub struct Download(PinnedBuffer<u32>, u32);

impl Actor<'_> {
    /// The source is dropped at once, so that a block that is reused too soon would show.
    pub fn upload(&mut self) -> Result {
        let (checked, value, pinned) = (self.any_stream(), self.value(), &self.site.pinned);
        let bytes = vec![value; 4 * self.random.usize(1..=MAX_WORDS)];
        let buffer = checked.instance.alloc(bytes.len())?;
        let (stream, dst) = (checked.stream(), buffer.ptr());
        // SAFETY: the buffer has that length, and this is its stream.
        unsafe {
            match self.random.u8(..50) {
                0 => drop(pinned.upload(stream, &bytes, dst)?),
                1 => drop(
                    pinned.register(bytes).map_err(numa_host::Error::from)?.upload(stream, dst)?,
                ),
                _ => drop(pinned.alloc_copy(&bytes)?.upload(stream, dst)?),
            }
        }
        self.items.push(Item { buffer, checked, value });
        Ok(())
    }

    pub fn download(&mut self) -> Result {
        if let Some(Download(words, word)) = take(&mut self.random, &mut self.downloads, 4)
            && self.random.bool()
        {
            assert!(words.read()?.iter().all(|it| it == word), "a download has a wrong word");
            self.tally.checks += 1;
        }
        let Some(item) = take(&mut self.random, &mut self.items, 0) else { return Ok(()) };
        let mut words = self.site.pinned.alloc(MAX_WORDS.min(item.buffer.len() / 4))?;
        // SAFETY: the buffer is at least as long, and this is its stream.
        unsafe { words.download(item.checked.stream(), item.buffer.ptr()) }?;
        self.downloads.push(Download(words, u32::from_ne_bytes([item.value; 4])));
        Ok(())
    }
}
