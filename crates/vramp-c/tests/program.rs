//! Compiles and runs `program.c`.

use std::path::{Path, PathBuf};
use std::process::Command;

/// Where cargo has put this test, and the library beside it.
fn deps() -> PathBuf {
    std::env::current_exe().unwrap().parent().unwrap().into()
}

fn run_linked_with(library: &Path, arguments: &[&str], variables: &[(&str, &str)]) {
    assert!(library.exists(), "{} is missing: run all of the crate's tests", library.display());
    let folder = tempfile::tempdir().unwrap();
    let (program, source) = (folder.path().join("program"), env!("CARGO_MANIFEST_DIR"));
    let mut compile = Command::new("cc");
    compile.args(["-std=c11", "-D_DEFAULT_SOURCE", "-Wall", "-Wextra", "-Werror", "-pedantic"]);
    compile.args([format!("-I{source}/include"), format!("{source}/tests/program.c")]);
    assert!(
        compile.arg(library).args(arguments).arg("-o").arg(&program).status().unwrap().success()
    );
    let status = Command::new(program).envs(variables.iter().copied()).status().unwrap();
    assert!(status.success(), "{status}");
}

#[test]
fn a_c_program_gets_errors_where_there_is_no_gpu() {
    run_linked_with(&deps().join("libvramp.so"), &["-DNO_GPU"], &[("CUDA_VISIBLE_DEVICES", "")]);
}

#[test]
fn a_c_program_uses_all_of_it_on_the_simulator() {
    run_linked_with(&deps().join("../examples/libsimulated_runtime.so"), &[], &[]);
}
