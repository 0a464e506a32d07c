//! Traces and snapshots of a program whose regions take turns on the GPU.

use std::path::PathBuf;

use device_cache::{Config, DeviceCache};
use gpu_sleep::{Backup, Region};
use gpu_sys::sim::Simulator;

use crate::{Folder, vramp};

const MIB: usize = 1 << 20;

/// Its trace, and a snapshot from while the engine's 60 MiB sleep beside the trainer's 100.
pub fn taking_turns(folder: &Folder) -> [PathBuf; 2] {
    let [trace, snapshot] = ["turns.csv", "turns.json"].map(|name| folder.path(name));
    let device = Simulator::new().driver().device(0).unwrap();
    let cache = DeviceCache::with_config(&device, Config::new().record(&trace)).unwrap();
    let asleep = |name, len| {
        let mut region = Region::new(&cache, name, None).unwrap();
        region.set_contents(Some(region.cache().new_instance().unwrap().alloc(len).unwrap()));
        region.set_backup(Backup::None);
        region.sleep().map(|()| region).unwrap()
    };
    let (mut engine, mut trainer) = (asleep("engine", 60 * MIB), asleep("trainer", 100 * MIB));
    engine.wake().and_then(|()| engine.sleep()).and_then(|()| trainer.wake()).unwrap();
    cache.snapshot().unwrap().save(&snapshot).unwrap();
    [trace, snapshot]
}

#[test]
fn a_replay_sleeps_too_and_counts_only_what_is_awake() {
    let folder = Folder::new();
    let [trace, _] = taking_turns(&folder);
    let replay = |args| vramp("replay", &trace, &format!("--backend sim --json {args}")).json();
    let figures = |args| {
        ["peak_requested_bytes", "peak_reserved_bytes", "hazards"]
            .map(|it| replay(args)[it].clone())
    };
    assert_eq!(figures("--verify"), [100 * MIB, 100 * MIB, 0]);
    assert_eq!(figures("--strategy segments"), [100 * MIB, 160 * MIB, 0]);
    assert_eq!(replay("--limit 100MiB")["out_of_memory"], 0);
    assert_eq!(vramp("compare", &trace, "--backend sim").code, 0);
}

#[test]
fn a_wake_with_no_room_is_a_refusal_and_rows_out_of_order_are_bad_input() {
    let folder = Folder::new();
    let replay = |rows| {
        let trace = folder.trace(&format!("version,2,,, pool,1,,, alloc,0,20971520,0,1 {rows}"));
        vramp("replay", &trace, "--backend sim --limit 30MiB --json")
    };
    assert_eq!(
        replay("sleep,,,,1 alloc,1,20971520,0, wake,,,,1 alloc,2,8,0,1").json()["out_of_memory"],
        2
    );
    for (rows, cause) in [
        ("wake,,,,1", "the pool is awake"),
        ("sleep,,,,1 Sleep,,,,1", "sleeps already"),
        ("private,2,,,1 sleep,,,,2", "only with its parent"),
    ] {
        let ran = replay(rows);
        assert!(ran.code == 2 && ran.stderr.contains(cause), "{}", ran.stderr);
    }
}

#[test]
fn a_sleep_covers_the_blocks_that_its_pool_and_its_private_pools_have_by_then() {
    let rows = "version,2,,, pool,1,,, private,2,,,1 alloc,0,100,0,1 sleep,,,,1 alloc,1,20,0,1 \
                wake,,,,1 free,0,100,0, alloc,0,7,0, alloc,2,300,0,2 sleep,,,,1 wake,,,,1";
    let timeline = &crate::report::data(&Folder::new().trace(rows), "")["timeline"];
    assert_eq!(
        timeline["by_lane"][0],
        serde_json::json!([0, 0, 100, 0, 20, 120, 20, 27, 327, 7, 327])
    );
    assert_eq!(timeline["asleep"], serde_json::json!([0, 0, 0, 100, 100, 0, 0, 0, 0, 320, 0]));
}

#[test]
fn the_report_tells_the_free_of_a_sleeping_block_from_that_of_one_awake() {
    let rows = "version,2,,, pool,1,,, alloc,0,100,0,1 alloc,1,20,0,1 alloc,2,3,0, sleep,,,,1 \
                free,0,100,0, free,2,3,0, wake,,,,1";
    let timeline = &crate::report::data(&Folder::new().trace(rows), "")["timeline"];
    assert_eq!(timeline["by_lane"][0], serde_json::json!([0, 100, 120, 123, 3, 3, 0, 20]));
    assert_eq!(timeline["asleep"], serde_json::json!([0, 0, 0, 0, 120, 20, 20, 0]));
}
