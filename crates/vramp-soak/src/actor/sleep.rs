//! A region that is filled, put to sleep and woken, beside all the other work.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use device_cache::{Buffer, Strategy};
use gpu_sleep::{Backup, Region};

use super::Actor;
use crate::refusal::Result;
use crate::site::{CheckedStream, MIB, pick};

pub struct Napper {
    region: Region<Vec<Buffer>>,
    /// For each buffer, its stream and what it holds.
    values: Vec<(CheckedStream, u8)>,
    has_backup: bool,
}

impl Actor<'_> {
    pub fn use_region(&mut self, checked: &CheckedStream) -> Result {
        static MADE: AtomicU64 = AtomicU64::new(0);
        let (cache, value) = (&self.site.caches[0], self.value());
        // A longer backup would be copied by several threads, whose calls come in no fixed order.
        let len = self.len().min(MIB / 4);
        let Some(Napper { region, values, has_backup }) = &mut self.napper else {
            if cache.strategy() == Strategy::Paged {
                let region =
                    Region::new(cache, &MADE.fetch_add(1, Relaxed).to_string(), Vec::new())?;
                self.napper = Some(Napper { region, values: Vec::new(), has_backup: true });
            }
            return Ok(());
        };
        match (region.is_asleep(), self.random.u8(..12)) {
            (_, 0) => self.napper = None,
            (true, 1) => {
                region.set_contents(Vec::new());
                values.clear();
                region.cache().trim()?;
            }
            (true, _) => {
                region.wake()?;
                self.tally.wakes += 1;
                values.iter_mut().filter(|_| !*has_backup).for_each(|(_, value)| *value = 0);
                for (buffer, (checked, value)) in region.contents()?.iter().zip(values) {
                    // SAFETY: it is the buffer's own stream.
                    unsafe { checked.check(buffer, *value) }?;
                }
            }
            (false, 1..5) => {
                let backup =
                    pick(&mut self.random, &[Backup::Host, Backup::KeptPinned, Backup::None]);
                *has_backup = backup != Backup::None;
                region.set_backup(backup);
                region.sleep()?;
            }
            (false, _) => {
                let mut buffer = region.cache().instance(checked.stream())?.alloc(len)?;
                buffer.fill(value)?;
                region.contents_mut()?.push(buffer);
                values.push((checked.clone(), value));
            }
        }
        Ok(())
    }
}
