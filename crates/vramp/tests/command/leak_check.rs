//! `vramp leak-check`, as a user runs it.

use std::process::Output;

use serde_json::Value;

fn leak_check(args: &[&str]) -> Output {
    crate::command().arg("leak-check").args(args).output().unwrap()
}

#[test]
fn every_subject_is_clean_on_the_simulator() {
    let output = leak_check(&["--backend", "sim", "--cycles", "200", "--json"]);
    let result: Value = serde_json::from_slice(&output.stdout).expect("a report");
    let verdict =
        |subject: &Value| format!("{} {}", subject["name"].as_str().unwrap(), subject["leaked"]);
    let verdicts: Vec<_> = result["subjects"].as_array().unwrap().iter().map(verdict).collect();
    let names = ["cache", "instance", "pinned", "graph", "ipc", "ipc-abort"];
    assert_eq!(verdicts, names.map(|name| format!("{name} false")), "{result}");
    assert_eq!((output.status.code(), &result["backend"]), (Some(0), &"sim".into()));
    assert_eq!(result["subjects"][0]["growth"]["device_bytes"]["per_cycle"], 0.0);
}

#[test]
fn chosen_subjects_are_listed_for_people() {
    let output = leak_check(&["graph", "--backend", "sim", "--cycles", "4"]);
    let text = String::from_utf8(output.stdout).unwrap();
    assert!(text.starts_with("4 cycles on Simulated GPU\ngraph      clean\n"), "{text}");
}

#[test]
fn bad_input_exits_with_2_and_names_the_cause() {
    for (args, cause) in
        [(&["--cycles", "3"][..], "3 is not in 4.."), (&["everything"], "ipc-abort")]
    {
        let output = leak_check(args);
        assert_eq!(output.status.code(), Some(2));
        assert!(String::from_utf8(output.stderr).unwrap().contains(cause));
    }
}

#[test]
fn a_recording_that_the_environment_asks_for_is_not_made() {
    let folder = crate::Folder::new();
    let conf = format!("record:{}", folder.path("trace.csv").display());
    let args = ["leak-check", "cache", "--backend", "sim", "--cycles", "4"];
    assert!(crate::command().env("VRAMP_CONF", conf).args(args).output().unwrap().status.success());
    assert!(!folder.path("trace.csv").exists());
}
