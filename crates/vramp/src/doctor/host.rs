//! What works for pinned memory on this host.

use std::error::Error;

use gpu_sys::Device;
use numa_host::{Host, Kernel, Linux, PinnedCache, Placement, Strictness};

use super::finding::Finding;
use crate::output::size;

const NUMA: &str = "NUMA binding";
const HUGE_PAGES: &str = "huge pages";
const LOCKED: &str = "locked memory";
const HUGE_PAGE_MODE: &str = "/sys/kernel/mm/transparent_hugepage/enabled";
/// Enough for several huge pages.
const TRIAL_BYTES: usize = 8 << 20;
/// More than the usual limits of 64 KiB, 8 MiB and 64 MiB.
const PIN_BYTES: usize = 96 << 20;

pub fn examine(device: Option<&Device>) -> Vec<Finding> {
    let locked = locked_memory(Linux.locked_memory_limit(), device);
    match Host::new() {
        Ok(host) => vec![binding(&host), huge_pages(&host), locked],
        Err(error) => vec![Finding::problem(NUMA, error, "Mount /sys and /proc."), locked],
    }
}

/// Binds memory to each allowed node, and asks the kernel where it went.
fn binding(host: &Host) -> Finding {
    let nodes = host.allowed_nodes();
    let bind = |node| -> Result<(), Box<dyn Error>> {
        let location =
            host.alloc(TRIAL_BYTES, Placement::Node(node), Strictness::Strict)?.location();
        match location.nodes().iter().find(|&found| found != node) {
            Some(found) => Err(format!("memory for node {node} went to node {found}").into()),
            None => Ok(()),
        }
    };
    let has_choice = host.topology().nodes().len() > 1;
    match nodes.iter().try_for_each(bind) {
        _ if !host.topology().is_numa() => Finding::ok(NUMA, "not needed: the kernel has no nodes"),
        Ok(()) => Finding::ok(NUMA, format!("bound memory to node {nodes}")),
        Err(_) if !has_choice => Finding::ok(NUMA, "refused, but not needed with one node"),
        Err(error) => Finding::problem(
            NUMA,
            error,
            "Pinned memory is then placed by touching it from the node's CPUs, which usually works.\n\
             To be sure of it, allow `mbind` (Docker: --cap-add SYS_NICE).",
        ),
    }
}

fn huge_pages(host: &Host) -> Finding {
    let before = huge_bytes();
    let memory = host.alloc(TRIAL_BYTES, Placement::None, Strictness::Preferred);
    let gained = huge_bytes().zip(before).map(|(after, before)| after.saturating_sub(before));
    match (memory, gained) {
        (Err(error), _) => Finding::untried(HUGE_PAGES, error),
        (_, None) => Finding::untried(HUGE_PAGES, "the kernel does not count them"),
        (_, Some(gained)) => judge_huge_pages(gained, std::fs::read_to_string(HUGE_PAGE_MODE).ok()),
    }
}

fn judge_huge_pages(gained: u64, mode: Option<String>) -> Finding {
    let detail = format!("got {} of {}", size(gained), size(TRIAL_BYTES as u64));
    let remedy = match mode {
        _ if gained > 0 => return Finding::ok(HUGE_PAGES, detail),
        Some(mode) if mode.contains("[never]") => {
            format!("As root: echo madvise > {HUGE_PAGE_MODE}")
        }
        Some(_) => "Memory may be fragmented. As root: echo 1 > /proc/sys/vm/compact_memory".into(),
        None => "This kernel or sandbox has no transparent huge pages.".into(),
    };
    Finding::problem(
        HUGE_PAGES,
        detail,
        format!("Pinning works without them, but slower.\n{remedy}"),
    )
}

fn huge_bytes() -> Option<u64> {
    let maps = std::fs::read_to_string("/proc/self/smaps").ok()?;
    let fields = maps.lines().filter_map(|line| line.strip_prefix("AnonHugePages:"));
    let kib = fields.filter_map(|field| field.trim_end_matches("kB").trim().parse::<u64>().ok());
    kib.reduce(|sum, kib| sum + kib).map(|kib| kib << 10)
}

/// Not every driver counts pinned memory against the limit, so only a trial tells.
fn locked_memory(limit: Option<u64>, device: Option<&Device>) -> Finding {
    let advice = "raise the limit with `ulimit -l unlimited` (Docker: --ulimit memlock=-1).";
    let stated = limit.map_or("no limit".into(), |limit| format!("the limit is {}", size(limit)));
    let pin = |device| PinnedCache::new(device)?.alloc::<u8>(PIN_BYTES).map(drop);
    match device.map(pin) {
        Some(Ok(())) => Finding::ok(LOCKED, format!("{stated}; pinned {}", size(PIN_BYTES as u64))),
        Some(Err(error)) if limit.is_some() => Finding::problem(
            LOCKED,
            format!("{stated}; {error}"),
            format!("Free memory, or {advice}"),
        ),
        Some(Err(error)) => Finding::problem(LOCKED, error, "Free some host memory."),
        None if limit.is_none() => Finding::ok(LOCKED, stated),
        None => Finding::untried(LOCKED, format!("{stated}, and pinning needs a GPU"))
            .advise(format!("If pinning fails, {advice}")),
    }
}

#[cfg(test)]
mod tests {
    use gpu_sys::sim::{Config, Simulator};

    use super::*;

    #[test]
    fn each_lack_has_its_advice() {
        let device = |pinnable| {
            Simulator::with_config(Config::new().pinnable(pinnable)).driver().device(0).unwrap()
        };
        let findings = [
            judge_huge_pages(4 << 20, None),
            judge_huge_pages(0, Some("always madvise [never]".into())),
            judge_huge_pages(0, Some("always [madvise] never".into())),
            judge_huge_pages(0, None),
            locked_memory(None, None),
            locked_memory(Some(64 << 10), None),
            locked_memory(Some(64 << 10), Some(&device(usize::MAX))),
        ];
        insta::assert_snapshot!(findings.map(|finding| finding.to_string()).concat());
        let refused = locked_memory(Some(64 << 10), Some(&device(64 << 10))).to_string();
        assert!(
            refused.contains("PROBLEM") && refused.contains("ulimit -l unlimited"),
            "{refused}"
        );
    }
}
