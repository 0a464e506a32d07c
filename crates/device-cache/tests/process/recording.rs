//! What a recording process leaves behind, however it ends.

use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use device_cache::{DeviceCache, Error, ErrorKind, Instance};

use crate::simulated;
use crate::trace::Trace;

const IN_CHILD: &str = "VRAMP_TEST_RECORD";

/// In the child process of a test, a cache that records by `VRAMP_CONF`.
fn recording_child() -> Option<(DeviceCache, Instance)> {
    std::env::var_os(IN_CHILD)?;
    let cache = DeviceCache::new(&simulated()).unwrap();
    let instance = cache.new_instance().unwrap();
    Some((cache, instance))
}

/// Runs the present test again.
fn spawn(path: &Path) -> Child {
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args([std::thread::current().name().unwrap(), "--exact", "--nocapture"]);
    command.env(IN_CHILD, "").env("VRAMP_CONF", format!("record:{}", path.display()));
    command.stdout(Stdio::piped()).spawn().unwrap()
}

fn trace_of_child() -> Trace {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("trace.csv");
    assert!(spawn(&path).wait_with_output().unwrap().status.success());
    assert_eq!(folder.path().read_dir().unwrap().count(), 1);
    Trace::read(path)
}

fn pairs(instance: &Instance, count: usize) {
    (0..count).for_each(|_| drop(instance.alloc(100).unwrap()));
}

#[test]
fn ranks_that_share_a_path_and_drop_nothing_each_get_a_complete_file() {
    if let Some((cache, instance)) = recording_child() {
        pairs(&instance, 999);
        std::mem::forget((instance.alloc(std::process::id() as usize + 100), instance, cache));
        std::process::exit(0);
    }
    let folder = tempfile::tempdir().unwrap();
    let ranks = [(); 4].map(|()| spawn(&folder.path().join("trace.csv")));
    let mut expected = ranks.each_ref().map(|rank| (true, 1000, u64::from(rank.id()) + 100));
    ranks.into_iter().for_each(|rank| assert!(rank.wait_with_output().unwrap().status.success()));
    let mut found = ["trace.csv", "trace.2.csv", "trace.3.csv", "trace.4.csv"]
        .map(|name| Trace::read(folder.path().join(name)))
        .map(|trace| (trace.is_complete, trace.allocations, trace.peak));
    expected.sort_unstable();
    found.sort_unstable();
    assert_eq!(found, expected);
}

#[test]
fn a_killed_process_leaves_a_prefix_without_being_asked_to_flush() {
    if let Some((_cache, instance)) = recording_child() {
        pairs(&instance, 10);
        println!("\nrecorded");
        return std::thread::sleep(Duration::from_secs(60));
    }
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("trace.csv");
    let mut child = spawn(&path);
    let mut lines = BufReader::new(child.stdout.take().unwrap()).lines();
    assert!(lines.any(|line| line.unwrap() == "recorded"));
    let arrived = (0..3000).any(|_| {
        std::thread::sleep(Duration::from_millis(10));
        Trace::read(&path).allocations == 10
    });
    child.kill().and(child.wait()).unwrap();
    assert!(arrived && !Trace::read(&path).is_complete);
}

#[test]
fn a_file_that_cannot_grow_keeps_whole_rows_and_fails_no_allocation() {
    const ROOM: u64 = 100_001;
    if let Some((cache, instance)) = recording_child() {
        let limit = libc::rlimit { rlim_cur: ROOM, rlim_max: ROOM };
        assert_eq!(unsafe { libc::setrlimit(libc::RLIMIT_FSIZE, &limit) }, 0);
        // Several times what the queue holds.
        pairs(&instance, 300_000);
        let Err(ErrorKind::File(error)) = cache.flush_recording().map_err(Error::into_kind) else {
            panic!("the failure is not reported");
        };
        assert_eq!(error.kind(), std::io::ErrorKind::FileTooLarge);
        return assert_eq!(
            (cache.stats().allocations, cache.stats().requested_bytes),
            (300_000, 0)
        );
    }
    let Trace { text, is_complete, .. } = trace_of_child();
    assert!(!is_complete && text.ends_with('\n') && ROOM - (text.len() as u64) < 30);
}

#[test]
fn a_burst_longer_than_the_queue_loses_no_row() {
    if let Some((_cache, instance)) = recording_child() {
        return pairs(&instance, 200_000);
    }
    let trace = trace_of_child();
    assert!(trace.is_complete && trace.allocations == 200_000);
}

#[test]
fn a_forked_child_writes_nothing_into_its_parents_file() {
    if let Some((cache, instance)) = recording_child() {
        let named = cache.create_pool("kv", Default::default()).unwrap();
        let mut held = Some((instance.alloc(7).unwrap(), named, instance, cache));
        for drops in [false, true].repeat(5) {
            // These are still queued at the fork.
            pairs(&held.as_ref().unwrap().2, 100);
            let (child, mut status) = (unsafe { libc::fork() }, -1);
            if child == 0 {
                unsafe { libc::alarm(5) };
                let flushed = held.as_ref().map(|held| held.3.flush_recording());
                held.take_if(|_| drops);
                // Unlike `_exit`, this runs the exit hooks.
                unsafe { libc::exit(i32::from(flushed != Some(Err(ErrorKind::Forked.into())))) };
            }
            unsafe { libc::waitpid(child, &mut status, 0) };
            assert_eq!(status, 0);
        }
        return;
    }
    let trace = trace_of_child();
    assert!(trace.is_complete && trace.allocations == 1001 && trace.peak == 107, "{trace:?}");
}
