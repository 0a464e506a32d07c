//! The benchmark's plumbing, on the simulator. No time is judged here.

#[test]
fn a_simulated_run_counts_memory_says_what_it_ran_on_and_judges_no_target() {
    let folder = tempfile::tempdir().unwrap();
    let trace = folder.path().join("third.csv");
    let rows = "op,id,bytes,stream\nalloc,0,3145728,0\nfree,0,3145728,0\n";
    std::fs::write(&trace, rows).unwrap();
    let mut bench = std::process::Command::new(env!("CARGO_BIN_EXE_vramp-bench"));
    let output = bench.arg("--simulated").arg(trace).output().unwrap();
    let text = String::from_utf8(output.stdout).unwrap();
    assert!(output.status.success() && text.starts_with("Device: Simulated GPU"), "{text}");
    assert!(text.contains("| third | 1.333 |"), "3 MiB take two granules: {text}");
    assert!(!text.contains("Targets"));
}

#[test]
fn a_simulated_run_of_the_graph_suite_counts_memory_and_judges_no_target() {
    let mut bench = std::process::Command::new(env!("CARGO_BIN_EXE_vramp-bench"));
    let output = bench.args(["--suite", "graphs", "--simulated"]).output().unwrap();
    let text = String::from_utf8(output.stdout).unwrap();
    assert!(output.status.success() && text.starts_with("Device: Simulated GPU"), "{text}");
    assert!(text.contains("| Scratch, rising, one stream | 512 | 1.") && !text.contains("Targets"));
}

#[test]
fn a_simulated_run_of_the_pinned_suite_counts_memory_and_judges_no_target() {
    let mut bench = std::process::Command::new(env!("CARGO_BIN_EXE_vramp-bench"));
    let text = String::from_utf8(
        bench.args(["--suite", "pinned", "--simulated"]).output().unwrap().stdout,
    );
    let text = text.unwrap();
    let ratio = text.strip_prefix("Device: Simulated GPU\nResident / requested: ").expect(&text);
    assert!((0.9..1.1).contains(&ratio.trim().parse::<f64>().unwrap()), "{text}");
}

#[test]
fn a_simulated_run_of_the_recording_suite_writes_its_trace_and_judges_no_target() {
    let mut bench = std::process::Command::new(env!("CARGO_BIN_EXE_vramp-bench"));
    let output = bench.args(["--suite", "recording", "--simulated"]).output().unwrap();
    let text = String::from_utf8(output.stdout).unwrap();
    assert!(output.status.success() && text.starts_with("Device: Simulated GPU"), "{text}");
    assert!(text.contains("| On |") && !text.contains("Targets"));
}

#[test]
fn a_flag_that_a_suite_would_ignore_is_refused() {
    for flags in [["--json", "unwritten.json"], ["--only", "vramp"], ["--", "trace.csv"]] {
        let mut bench = std::process::Command::new(env!("CARGO_BIN_EXE_vramp-bench"));
        let output = bench.args(["--suite", "graphs"]).args(flags).output().unwrap();
        let text = String::from_utf8(output.stderr).unwrap();
        assert!(!output.status.success() && text.contains("suite"), "{text}");
    }
}

#[test]
fn a_reader_that_has_gone_is_no_failure_and_a_full_disk_is_one_that_keeps_the_figures() {
    let (_, closed) = std::io::pipe().unwrap();
    let full = std::fs::File::options().write(true).open("/dev/full").unwrap();
    for (stdout, status) in [(std::process::Stdio::from(closed), 0), (full.into(), 1)] {
        let folder = tempfile::tempdir().unwrap();
        let (trace, json) = (folder.path().join("one.csv"), folder.path().join("figures.json"));
        std::fs::write(&trace, "op,id,bytes,stream\nalloc,0,512,0\nfree,0,512,0\n").unwrap();
        let mut bench = std::process::Command::new(env!("CARGO_BIN_EXE_vramp-bench"));
        bench.args(["--simulated", "--json"]).args([&json, &trace]);
        let output = bench.stdout(stdout).output().unwrap();
        let text = String::from_utf8(output.stderr).unwrap();
        assert_eq!(output.status.code(), Some(status), "{text}");
        assert_eq!(text.contains("cannot print"), status == 1, "{text}");
        assert!(std::fs::read_to_string(json).unwrap().contains("Simulated GPU"));
    }
}

#[test]
fn a_simulated_run_of_the_shapes_says_so_and_compares_with_the_model() {
    let mut bench = std::process::Command::new(env!("CARGO_BIN_EXE_vramp-bench"));
    let output =
        bench.args(["--suite", "shapes", "--simulated", "--scale", "0.5"]).output().unwrap();
    let text = String::from_utf8(output.stdout).unwrap();
    assert!(text.contains("### On the simulator: vramp / a model") && !text.contains("First pass"));
    // The peer keeps both phases' memory, and vramp passes it from one to the other.
    let row = text.lines().find(|line| line.starts_with("| alternating | 1.")).expect(&text);
    assert!(row.contains(" / 2.0"), "{row}");
}
