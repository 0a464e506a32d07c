//! Reading the logs, once the program has ended.

use std::io::Result;
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};

use crate::layout::*;

/// Growth is looked for in this many equal parts of a run, after a first one that counts as the warm-up.
const WINDOWS: usize = 4;
/// A shorter run shows no trend.
const LEAST_SAMPLES: usize = 20;
/// The last ones may have been taken after the program has freed everything.
const TIDIED_SAMPLES: usize = 2;
/// A site that has gained fewer resources than this may only be filling a small cache.
const LEAST_GROWTH: u32 = 8;

/// What one process has noted.
#[derive(Debug)]
pub struct Log {
    /// Its folder.
    pub folder: PathBuf,
    /// Its process id.
    pub pid: u32,
    /// The name of its program.
    pub name: String,
    /// Whether it has used the GPU with none of its calls being seen.
    pub is_bypassed: bool,
    /// For each of [`Call::ALL`].
    pub calls: [Calls; Call::ALL.len()],
    /// By [`SiteId`].
    pub sites: Vec<Site>,
}

/// The requests of one sort.
#[derive(Clone, Copy, Debug)]
pub struct Calls {
    /// Those that vramp has answered.
    pub served: u64,
    /// Those that went to the driver untouched.
    pub passed: u64,
}

/// The resources of one kind that one call stack has got.
#[derive(Debug)]
pub struct Site {
    /// What they are.
    pub kind: Kind,
    /// The stack, the innermost frame first.
    pub frames: Vec<Frame>,
    /// How many were never released.
    pub live: u64,
    /// Their bytes.
    pub live_bytes: u64,
    /// Set if their number rose through the whole run: from what after the warm-up, to what at the end.
    pub growth: Option<RangeInclusive<u32>>,
}

impl Log {
    /// Those of all processes that wrote to `parent`, by process id.
    pub fn read_all(parent: &Path) -> Result<Vec<Self>> {
        let mut logs = Vec::new();
        for entry in std::fs::read_dir(parent)? {
            let folder = entry?.path();
            // A process may have been killed while it made its files.
            if folder.join(SITES_FILE).exists() {
                logs.extend(Self::read(folder)?);
            }
        }
        logs.sort_by_key(|log| log.pid);
        Ok(logs)
    }

    fn read(folder: PathBuf) -> Result<Option<Self>> {
        let text = std::fs::read_to_string(folder.join(SITES_FILE))?;
        let mut lines = text.split_inclusive('\n').filter(|line| line.ends_with('\n'));
        let Some(first) = lines.next() else { return Ok(None) };
        let Process { pid, name } = serde_json::from_str(first)?;
        let bytes = std::fs::read(folder.join(COUNTS_FILE))?;
        let (header, counts) = bytes.split_at(size_of::<Header>());
        let header: Header = bytemuck::pod_read_unaligned(header);
        let site = |(line, counts)| {
            let Stack { kind, frames } = serde_json::from_str(line)?;
            let SiteCounts { live, live_bytes, history } = bytemuck::pod_read_unaligned(counts);
            let growth = growth_in(&history[..header.samples as usize]);
            Ok(Site { kind, frames, live, live_bytes, growth })
        };
        let sites =
            lines.zip(counts.chunks(size_of::<SiteCounts>())).map(site).collect::<Result<_>>()?;
        let calls = std::array::from_fn(|at| Calls {
            served: header.served[at],
            passed: header.passed[at],
        });
        Ok(Some(Self { folder, pid, name, is_bypassed: header.is_bypassed != 0, calls, sites }))
    }
}

/// The least of each window counts, so that resources which come and go hide no trend and feign none.
fn growth_in(history: &[u32]) -> Option<RangeInclusive<u32>> {
    if history.len() < LEAST_SAMPLES {
        return None;
    }
    let history = &history[..history.len() - TIDIED_SAMPLES];
    let (len, floor) = (history.len() / (WINDOWS + 1), |it: &[u32]| it.iter().min().copied());
    let floors = Vec::from_iter(history.rchunks(len).take(WINDOWS).rev().filter_map(floor));
    let (first, last) = (floors[0], floors[WINDOWS - 1]);
    // Loading a model may take most of a short run, but is over before its end.
    let at_end = floor(&history[history.len() - len / 2..]).filter(|&it| it > last)?;
    (floors.is_sorted_by(|a, b| a < b) && last - first >= LEAST_GROWTH).then_some(first..=at_end)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_floor_that_keeps_rising_is_growth() {
        let growth = |live: fn(u32) -> u32| growth_in(&Vec::from_iter((0..50).map(live)));
        assert_eq!(growth(|step| step + step % 5 * 100), Some(15..=45));
        assert_eq!(
            growth(|step| if step < 48 { step } else { 0 }),
            Some(12..=44),
            "freed at the end"
        );
        assert_eq!(growth(|step| step.min(38)), None, "a slow load");
        assert_eq!(growth(|step| step.min(25)), None, "a cache that fills");
        assert_eq!(growth(|step| step % 7 * 100), None, "temporaries");
        assert_eq!(growth(|step| step / 10), None, "too few");
        assert_eq!(growth_in(&[1, 20, 40, 60, 80]), None, "too short a run");
    }
}
