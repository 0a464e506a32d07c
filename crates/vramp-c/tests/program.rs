//! Compiles and runs `program.c`, `failures.c`, `spill.c` and the README's example.

use std::path::Path;
use std::process::Command;

const PROGRAM: &str = include_str!("program.c");
const SIMULATED: &str = "../examples/libsimulated_runtime.so";

/// Returns what it prints. `library` is relative to the folder in which cargo has put this test.
fn run(source: &str, library: &str, arguments: &[&str]) -> String {
    run_with_library_path(source, library, arguments, None)
}

fn run_with_library_path(
    source: &str,
    library: &str,
    arguments: &[&str],
    path: Option<&Path>,
) -> String {
    let library = std::env::current_exe().unwrap().with_file_name(library);
    assert!(library.exists(), "{} is missing: run all of the crate's tests", library.display());
    let folder = tempfile::tempdir().unwrap();
    let [file, program] = ["program.c", "program"].map(|name| folder.path().join(name));
    std::fs::write(&file, source).unwrap();
    let mut compile = Command::new("cc");
    compile.args(["-std=c11", "-D_DEFAULT_SOURCE", "-Wall", "-Wextra", "-Werror", "-pedantic"]);
    compile.arg("-pthread");
    compile.args(std::env::var("CFLAGS").unwrap_or_default().split_whitespace());
    compile.arg("-I").arg(Path::new(env!("CARGO_MANIFEST_DIR")).join("include"));
    compile.args([file, library]).args(arguments).arg("-o").arg(&program);
    assert!(compile.status().unwrap().success());
    let mut program = Command::new(program);
    program.env("CUDA_VISIBLE_DEVICES", "").envs(path.map(|path| ("LD_LIBRARY_PATH", path)));
    let output = program.output().unwrap();
    let errors = String::from_utf8_lossy(&output.stderr);
    let printed = String::from_utf8(output.stdout).unwrap();
    assert!(output.status.success(), "{}: {errors}{printed}", output.status);
    printed
}

#[test]
fn a_c_program_gets_errors_where_there_is_no_gpu() {
    run(PROGRAM, "libvramp.so", &["-DNO_GPU"]);
}

#[test]
fn a_c_program_uses_all_of_it_on_the_simulator() {
    run(PROGRAM, SIMULATED, &[]);
}

#[test]
fn each_flow_ends_well_whichever_driver_call_fails() {
    for settings in ["", "reuse:finished,max_wait_ms:5"] {
        let trials =
            run(include_str!("failures.c"), SIMULATED, &[&format!("-DSETTINGS={settings:?}")]);
        assert!(trials.parse::<u32>().unwrap() > 100, "{trials}");
    }
}

#[test]
fn a_c_program_spills_and_is_warned_once_with_its_line() {
    let source = include_str!("spill.c");
    let line = source.lines().position(|it| it.contains("char* mixed =")).unwrap() + 1;
    let warning = run(source, SIMULATED, &["-g"]);
    assert!(warning.contains(&format!("program.c:{line}, so 20.0 MiB has spilled")), "{warning}");
    assert_eq!(warning.lines().count(), 1);
    assert!(run(source, SIMULATED, &["-s"]).contains("program+0x"));
}

#[test]
fn the_example_in_the_readme_runs() {
    let mut blocks = include_str!("../README.md").split("```");
    let example = blocks.find_map(|it| it.strip_prefix("c\n")).unwrap();
    // The simulator takes the driver's place at the first call of its runtime.
    let start = "int cudaGetDeviceCount(int*);
        __attribute__((constructor)) static void start(void) { int n; cudaGetDeviceCount(&n); }";
    let output = run(&format!("{example}{start}\n"), SIMULATED, &[]);
    assert_eq!(output, "1048576 bytes at the peak\n");
}

/// Both are made up here: the driver sees no device, and the stub fails as a toolkit's does.
#[test]
fn a_stub_on_the_library_path_does_not_hide_the_driver() {
    let (folder, functions) =
        (tempfile::tempdir().unwrap(), include_str!("../../gpu-sys/src/cuda/functions.rs"));
    let names = functions.lines().filter_map(|line| line.strip_prefix("    cu")?.split_once('('));
    let names: Vec<_> = names.map(|(name, _)| name).collect();
    for (name, status) in [("libcuda.so", 34), ("libcuda.so.1", 100)] {
        let source =
            names.iter().map(|name| format!("int cu{name}(void) {{ return {status}; }}\n"));
        let file = folder.path().join("driver.c");
        std::fs::write(&file, source.collect::<String>()).unwrap();
        let mut compile = Command::new("cc");
        compile.args(["-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o"]);
        assert!(compile.arg(folder.path().join(name)).arg(file).status().unwrap().success());
    }
    let source = r#"#include <stdio.h>
        #include "vramp.h"
        int main(void) { return vramp_malloc(8, 0, NULL) || puts(vramp_last_error()) < 0; }"#;
    let output = run_with_library_path(source, "libvramp.so", &[], Some(folder.path()));
    assert_eq!(output, "the CUDA driver sees no device\n");
}
