//! How much more host memory the process can take before the kernel kills it.
//!
//! Containers and job schedulers set their limits through control groups.

use std::fs::read_to_string;
use std::path::Path;

/// Where one version of the interface keeps its figures.
struct Version {
    /// The controller, as `/proc/self/cgroup` names it. It is also the folder of its hierarchy.
    controller: &'static str,
    limit: &'static str,
    usage: &'static str,
    /// The lines of `memory.stat` for cached files, which the kernel drops before it kills anything.
    caches: [&'static str; 2],
    /// Those for the processes' own memory.
    own: [&'static str; 2],
}

const VERSIONS: [Version; 2] = [
    Version {
        controller: "",
        limit: "memory.max",
        usage: "memory.current",
        caches: ["active_file", "inactive_file"],
        own: ["anon", "shmem"],
    },
    Version {
        controller: "memory",
        limit: "memory.limit_in_bytes",
        usage: "memory.usage_in_bytes",
        caches: ["total_active_file", "total_inactive_file"],
        own: ["total_rss", "total_shmem"],
    },
];

/// How much more memory the process's control groups allow, or `None` if they set no limit.
///
/// The process has `host_pages` bytes from `cuMemCreate`. They count once, whether or not the driver has
/// charged them to the group.
pub fn room_in_cgroups(host_pages: u64) -> Option<u64> {
    room("/sys/fs/cgroup".as_ref(), &read_to_string("/proc/self/cgroup").ok()?, host_pages)
}

/// That, or what the whole host has available if it is less.
#[cfg(feature = "cuda")]
pub(crate) fn available(host_pages: u64) -> Option<u64> {
    let on_host = || {
        let text = read_to_string("/proc/meminfo").ok()?;
        let value = text.lines().find_map(|line| line.strip_prefix("MemAvailable:"))?;
        Some(value.trim_end_matches("kB").trim().parse::<u64>().ok()? << 10)
    };
    [on_host(), room_in_cgroups(host_pages)].into_iter().flatten().min()
}

/// The least that is left in the groups of `memberships`, or in any group above them.
fn room(root: &Path, memberships: &str, host_pages: u64) -> Option<u64> {
    let room_by = |line: &str| {
        let (controller, group) = line.split_once(':')?.1.split_once(":/")?;
        let version = VERSIONS.iter().find(|it| it.controller == controller)?;
        let folders = Path::new(group).ancestors().map(|it| root.join(controller).join(it));
        folders.filter_map(|folder| version.room_in(&folder, host_pages)).min()
    };
    memberships.lines().filter_map(room_by).min()
}

impl Version {
    fn room_in(&self, folder: &Path, host_pages: u64) -> Option<u64> {
        let number = |name| read_to_string(folder.join(name)).ok()?.trim().parse::<u64>().ok();
        let (limit, usage) = (number(self.limit)?, number(self.usage)?);
        let stat = read_to_string(folder.join("memory.stat")).unwrap_or_default();
        let sum = |names: [&str; 2]| -> u64 {
            let fields = stat.lines().filter_map(|line| line.split_once(' '));
            let chosen = fields.filter(|(name, _)| names.contains(name));
            chosen.filter_map(|(_, bytes)| bytes.parse::<u64>().ok()).sum()
        };
        let used = usage.saturating_sub(sum(self.caches)).max(sum(self.own) + host_pages);
        Some(limit.saturating_sub(used))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_tightest_group_of_either_version_counts_and_cached_files_do_not() {
        let root = tempfile::tempdir().unwrap();
        let files = [
            ("job/memory.max", "1000\n"),
            ("job/memory.current", "900\n"),
            ("job/memory.stat", "anon 600\nactive_file 50\ninactive_file 150\n"),
            ("job/step/memory.max", "max\n"),
            ("job/step/memory.current", "800\n"),
            ("memory/memory.limit_in_bytes", "500\n"),
            ("memory/memory.usage_in_bytes", "480\n"),
        ];
        for (name, text) in files {
            std::fs::create_dir_all(root.path().join(name).parent().unwrap()).unwrap();
            std::fs::write(root.path().join(name), text).unwrap();
        }
        assert_eq!(room(root.path(), "0::/job/step\n", 0), Some(300));
        let with_host_pages = |bytes| room(root.path(), "0::/job\n", bytes);
        assert_eq!([100, 250].map(with_host_pages), [Some(300), Some(150)]);
        assert_eq!(room(root.path(), "5:cpu:/job\n4:memory:/docker/1\n", 0), Some(20));
        assert_eq!(room(root.path(), "0::/other\n", 0), None);
    }
}
