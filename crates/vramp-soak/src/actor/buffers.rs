//! Operations on the cache's buffers. After a refusal, the buffer in hand is dropped.

use device_cache::Buffer;

use super::{Actor, take};
use crate::refusal::Result;
use crate::site::{CheckedStream, Item, MIB};

impl Actor<'_> {
    pub fn len(&mut self) -> usize {
        let most = match self.random.u8(..10) {
            0..5 => 4096,
            5..8 => MIB,
            8 => 8 * MIB,
            _ => 48 * MIB,
        };
        4 * self.random.usize(1..=most / 4)
    }

    pub fn filled(&mut self, mut buffer: Buffer, checked: &CheckedStream) -> Result<Item> {
        let value = self.value();
        buffer.fill(value)?;
        Ok(Item { buffer, checked: checked.clone(), value })
    }

    pub fn check(&mut self, Item { buffer, checked, value }: &Item) -> Result {
        // SAFETY: it is the buffer's own stream.
        unsafe { checked.check(buffer, *value) }.map(|()| self.tally.checks += 1)
    }

    pub fn alloc_or_free(&mut self, checked: &CheckedStream) -> Result {
        let wanted = self.random.usize(..24);
        if let Some(item) = take(&mut self.random, &mut self.items, wanted) {
            self.check(&item)?;
            if self.random.u8(..8) == 0 {
                item.buffer.free_on(&checked.instance)?;
            }
            return Ok(());
        }
        let len = self.len();
        let buffer = match self.random.u8(..20) {
            0 => checked.instance.try_alloc(len),
            1 => checked.instance.alloc_aligned(len, 1 << self.random.u8(9..22)),
            _ => checked.instance.alloc(len),
        };
        let item = self.filled(buffer?, checked)?;
        self.items.push(item);
        Ok(())
    }

    pub fn copy(&mut self, checked: &CheckedStream) -> Result {
        let Some(source) = take(&mut self.random, &mut self.items, 0) else { return Ok(()) };
        let mut buffer = checked.instance.alloc(source.buffer.len())?;
        buffer.copy_from(&source.buffer)?;
        self.items.push(Item { buffer, checked: checked.clone(), value: source.value });
        self.items.extend(self.random.bool().then_some(source));
        Ok(())
    }

    pub fn read_elsewhere(&mut self, reader: &CheckedStream) -> Result {
        let Some(mut item) = take(&mut self.random, &mut self.items, 0) else { return Ok(()) };
        reader.instance.wait_for(&item.checked.instance)?;
        item.buffer.record_use(&reader.instance)?;
        // SAFETY: the read follows the wait and is recorded, and the buffer is not written again.
        unsafe { reader.check(&item.buffer, item.value) }?;
        self.tally.checks += 1;
        if self.random.bool() {
            item.buffer.record_last_use(&reader.instance)?;
        }
        self.items.extend(self.random.bool().then_some(item));
        Ok(())
    }

    pub fn exchange_mail(&mut self) -> Result {
        let mut mail = self.site.mail.lock().expect("no thread has failed");
        mail.extend(take(&mut self.random, &mut self.items, 0));
        self.items.extend(take(&mut self.random, &mut mail, 4));
        Ok(())
    }

    pub fn use_raw_pointer(&mut self, checked: &CheckedStream) -> Result {
        let (cache, len) = (&self.site.caches[0], self.len());
        let instance = cache.instance(checked.stream())?;
        let _current = instance.make_current();
        let ptr = cache.raw_alloc(len)?;
        // SAFETY: the block is of this stream, and is freed after the call.
        let filled = unsafe { checked.stream().fill(ptr, len, 0) };
        cache.raw_delete(ptr)?;
        Ok(filled?)
    }
}
