//! `vramp doctor`.

use crate::{Ran, command};

/// Each finding as "topic status".
fn findings(ran: &Ran) -> Vec<String> {
    let json = ran.json();
    let sections = json["sections"].as_array().unwrap().iter();
    let findings = sections.flat_map(|section| section["findings"].as_array().unwrap());
    let line = |it: &serde_json::Value| {
        assert!(it["status"] != "problem" || it["advice"].is_string(), "{it}");
        format!("{} {}", it["topic"].as_str().unwrap(), it["status"].as_str().unwrap())
    };
    findings.map(line).collect()
}

#[test]
fn with_no_gpu_it_says_so_and_still_tries_the_host() {
    let output = command().args(["doctor", "--json"]).env("VRAMP_CONF", "limt:1GiB").output();
    let ran = Ran::from(output.unwrap());
    let found = findings(&ran);
    let untried = ["mapped memory untried", "IPC, pages untried", "IPC, legacy untried"];
    assert_eq!((ran.code, &found[..2].join(", ")[..]), (0, "CUDA problem, VRAMP_CONF problem"));
    assert_eq!(found[2..5], untried);
    let topics = found[5..].iter().map(|line| line.rsplit_once(' ').unwrap().0);
    assert!(topics.eq(["NUMA binding", "huge pages", "locked memory"]), "{found:?}");
}

#[test]
fn a_simulated_gpu_maps_memory_and_shares_it_with_a_second_process() {
    let ran = Ran::from(command().args(["doctor", "--backend", "sim", "--json"]).output().unwrap());
    let works = ["GPU ok", "mapped memory ok", "IPC, pages ok", "IPC, legacy ok"];
    assert_eq!(findings(&ran)[2..6], works, "{}", ran.stdout);
}

#[test]
fn sharing_that_cannot_work_is_a_problem() {
    let mut doctor = command();
    doctor.args(["doctor", "--backend", "sim", "--json"]).env("TMPDIR", "/no/such/folder");
    assert_eq!(findings(&doctor.output().unwrap().into())[4], "IPC, pages problem");
}
