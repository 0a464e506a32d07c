//! The server's own check, on the simulator and on a GPU.

use std::process::Command;

fn run(arguments: &[&str]) -> (bool, String) {
    let output = Command::new(env!("CARGO_BIN_EXE_llm-server")).args(arguments).output().unwrap();
    (
        output.status.success(),
        String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into(),
    )
}

#[test]
fn its_answers_are_the_cpus_through_evictions_and_sleeps() {
    let (is_right, output) = run(&["check", "--simulated"]);
    assert!(is_right, "{output}");
}

#[test]
#[ignore = "needs a GPU and NVRTC"]
fn the_same_with_compiled_kernels() {
    let (is_right, output) = run(&["check"]);
    assert!(is_right, "{output}");
}

#[test]
fn a_file_that_is_no_model_is_named_and_never_replaced() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("notes");
    std::fs::write(&path, "These are notes, and no weights.").unwrap();
    let file = path.to_str().unwrap();
    for (task, reason) in
        [("serve", "not a file that `make-model`"), ("make-model", "cannot create")]
    {
        let (is_done, output) = run(&[task, "--simulated", file]);
        assert!(!is_done && output.contains(reason) && output.contains(file), "{output}");
    }
}
