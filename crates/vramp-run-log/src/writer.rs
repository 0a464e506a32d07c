//! Keeping the log, inside the process.

use std::fs::File;
use std::io::{Result, Write};
use std::path::{Path, PathBuf};

use memmap2::MmapMut;
use rustc_hash::FxHashMap;
use serde::Serialize;

use crate::layout::*;

/// The log of this process.
#[derive(Debug)]
pub struct Writer {
    folder: PathBuf,
    counts: MmapMut,
    sites: FxHashMap<(Kind, Vec<usize>), SiteId>,
    /// A handle can be held twice: an IPC mapping that was opened twice, or one that a reset left behind.
    live: FxHashMap<(Kind, u64), Vec<Held>>,
    steps: u64,
    steps_per_sample: u64,
    has_just_released: bool,
    has_released_since_wait: bool,
}

/// A resource that the program has.
#[derive(Clone, Copy, Debug)]
pub struct Held {
    /// Where it got that.
    pub site: SiteId,
    /// Its size, or zero if it has none.
    pub bytes: u64,
}

impl Writer {
    /// Makes a new folder in `parent`, for a process called `name`.
    pub fn create(parent: &Path, name: String) -> Result<Self> {
        let folder = tempfile::tempdir_in(parent)?.keep();
        let file = File::create_new(folder.join(COUNTS_FILE))?;
        file.set_len((size_of::<Header>() + MAX_SITES * size_of::<SiteCounts>()) as u64)?;
        // SAFETY: the file is new, and nobody else writes it.
        let counts = unsafe { MmapMut::map_mut(&file) }?;
        append(&folder, &Process { pid: std::process::id(), name })?;
        let (sites, live, steps, has_just_released, has_released_since_wait) = Default::default();
        Ok(Self {
            folder,
            counts,
            sites,
            live,
            steps,
            steps_per_sample: 1,
            has_just_released,
            has_released_since_wait,
        })
    }

    /// That folder.
    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// Counts a request for memory.
    pub fn count_call(&mut self, call: Call, is_served: bool) {
        let (header, _) = self.parts();
        (if is_served { &mut header.served } else { &mut header.passed })[call as usize] += 1;
    }

    /// The site with these return addresses, if it has been added.
    pub fn find_site(&self, kind: Kind, addresses: &[usize]) -> Option<SiteId> {
        self.sites.get(&(kind, addresses.into())).copied()
    }

    /// The same, but a new site is added. `frames` say where the addresses are.
    pub fn add_site(
        &mut self,
        kind: Kind,
        addresses: &[usize],
        frames: Vec<Frame>,
    ) -> Result<SiteId> {
        let has_room = self.sites.len() < MAX_STACKS;
        let (addresses, frames) = if has_room { (addresses, frames) } else { Default::default() };
        if let Some(site) = self.find_site(kind, addresses) {
            return Ok(site);
        }
        append(&self.folder, &Stack { kind, frames })?;
        self.sites.insert((kind, addresses.into()), self.sites.len());
        Ok(self.sites.len() - 1)
    }

    /// Notes that the program has got the resource `handle`.
    pub fn acquire(&mut self, kind: Kind, handle: u64, held: Held) {
        if std::mem::take(&mut self.has_just_released) {
            self.step();
        }
        self.live.entry((kind, handle)).or_default().push(held);
        let site = &mut self.parts().1[held.site];
        (site.live, site.live_bytes) = (site.live + 1, site.live_bytes + held.bytes);
    }

    /// Notes that it gives that back. A handle that was never noted is ignored.
    pub fn release(&mut self, kind: Kind, handle: u64) -> Option<Held> {
        let mut all = self.live.remove(&(kind, handle))?;
        let held = all.pop()?;
        self.live.extend((!all.is_empty()).then_some(((kind, handle), all)));
        let site = &mut self.parts().1[held.site];
        (site.live, site.live_bytes) = (site.live - 1, site.live_bytes - held.bytes);
        (self.has_just_released, self.has_released_since_wait) = (true, true);
        Some(held)
    }

    /// Notes that the process has used the GPU, and that none of its calls came through the stand-in.
    pub fn note_bypass(&mut self) {
        self.parts().0.is_bypassed = 1;
    }

    /// Notes that the program has waited for the GPU. A wait that follows a release is no progress: either
    /// the next acquisition counts instead, or the program is tidying up at its end.
    pub fn note_wait(&mut self) {
        if !std::mem::take(&mut self.has_released_since_wait) {
            self.step();
        }
    }

    /// Notes a step of progress: the program has waited, or turns from releasing to acquiring.
    fn step(&mut self) {
        self.steps += 1;
        if !self.steps.is_multiple_of(self.steps_per_sample) {
            return;
        }
        let (header, sites) = self.parts();
        let index = header.samples as usize;
        sites.iter_mut().for_each(|it| it.history[index] = it.live.try_into().unwrap_or(u32::MAX));
        header.samples += 1;
        if header.samples as usize == MAX_SAMPLES {
            for site in sites {
                let old = std::mem::replace(&mut site.history, [0; MAX_SAMPLES]);
                site.history.iter_mut().zip(old.chunks(2)).for_each(|(new, pair)| *new = pair[1]);
            }
            header.samples /= 2;
            self.steps_per_sample *= 2;
        }
    }

    fn parts(&mut self) -> (&mut Header, &mut [SiteCounts]) {
        let (header, sites) = self.counts.split_at_mut(size_of::<Header>());
        (bytemuck::from_bytes_mut(header), &mut bytemuck::cast_slice_mut(sites)[..self.sites.len()])
    }
}

/// The file is opened each time, since a program may close descriptors that it does not know.
fn append(folder: &Path, line: &impl Serialize) -> Result<()> {
    let text = serde_json::to_string(line)? + "\n";
    let mut file = File::options().create(true).append(true).open(folder.join(SITES_FILE))?;
    file.write_all(text.as_bytes())
}
