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
}

const VERSIONS: [Version; 2] = [
    Version {
        controller: "",
        limit: "memory.max",
        usage: "memory.current",
        caches: ["active_file", "inactive_file"],
    },
    Version {
        controller: "memory",
        limit: "memory.limit_in_bytes",
        usage: "memory.usage_in_bytes",
        caches: ["total_active_file", "total_inactive_file"],
    },
];

/// How much more memory the process's control groups allow, or `None` if they set no limit.
pub fn room_in_cgroups() -> Option<u64> {
    room("/sys/fs/cgroup".as_ref(), &read_to_string("/proc/self/cgroup").ok()?)
}

/// That, or what the whole host has available if it is less.
#[cfg(feature = "cuda")]
pub(crate) fn available() -> Option<u64> {
    let on_host = || {
        let text = read_to_string("/proc/meminfo").ok()?;
        let value = text.lines().find_map(|line| line.strip_prefix("MemAvailable:"))?;
        Some(value.trim_end_matches("kB").trim().parse::<u64>().ok()? << 10)
    };
    [on_host(), room_in_cgroups()].into_iter().flatten().min()
}

/// The least that is left in the groups of `memberships`, or in any group above them.
fn room(root: &Path, memberships: &str) -> Option<u64> {
    let room_by = |line: &str| {
        let (controller, group) = line.split_once(':')?.1.split_once(":/")?;
        let version = VERSIONS.iter().find(|it| it.controller == controller)?;
        let folders = Path::new(group).ancestors().map(|it| root.join(controller).join(it));
        folders.filter_map(|folder| version.room_in(&folder)).min()
    };
    memberships.lines().filter_map(room_by).min()
}

impl Version {
    fn room_in(&self, folder: &Path) -> Option<u64> {
        let number = |name| read_to_string(folder.join(name)).ok()?.trim().parse::<u64>().ok();
        let (limit, usage) = (number(self.limit)?, number(self.usage)?);
        let stat = read_to_string(folder.join("memory.stat")).unwrap_or_default();
        let fields = stat.lines().filter_map(|line| line.split_once(' '));
        let cached = fields.filter(|(name, _)| self.caches.contains(name));
        let cached: u64 = cached.filter_map(|(_, bytes)| bytes.parse::<u64>().ok()).sum();
        Some(limit.saturating_sub(usage.saturating_sub(cached)))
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
            ("job/memory.stat", "anon 700\nactive_file 50\ninactive_file 150\n"),
            ("job/step/memory.max", "max\n"),
            ("job/step/memory.current", "800\n"),
            ("memory/memory.limit_in_bytes", "500\n"),
            ("memory/memory.usage_in_bytes", "480\n"),
        ];
        for (name, text) in files {
            std::fs::create_dir_all(root.path().join(name).parent().unwrap()).unwrap();
            std::fs::write(root.path().join(name), text).unwrap();
        }
        assert_eq!(room(root.path(), "0::/job/step\n"), Some(300));
        assert_eq!(room(root.path(), "5:cpu:/job\n4:memory:/docker/1\n"), Some(20));
        assert_eq!(room(root.path(), "0::/other\n"), None);
    }
}
