//! As much of the soak as a test has time for.

fn soak(arguments: &str) -> String {
    let mut command = std::process::Command::new(env!("CARGO_BIN_EXE_vramp-soak"));
    let output = command.args(arguments.split(' ')).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

fn figure(output: &str, name: &str) -> u64 {
    output.lines().find_map(|line| line.strip_prefix(name)).unwrap().trim().parse().unwrap()
}

#[test]
fn random_worlds_never_race_hang_or_leak() {
    let output = soak("--seed 0 --operations 380000");
    for (name, least) in [
        ("checked reads", 100_000),
        ("graph launches", 3000),
        ("hand-offs", 200),
        ("wakes", 100),
        ("bytes unspilled", 1 << 26),
        ("failed calls", 1000),
    ] {
        assert!(figure(&output, name) > least, "{output}");
    }
}

#[test]
fn an_even_seed_repeats_call_for_call() {
    for seed in [100, 102, 104] {
        let [first, second] = [(); 2].map(|()| soak(&format!("--seed {seed} --operations 1")));
        assert_eq!(first, second);
    }
}

#[test]
fn a_reader_that_has_gone_is_no_failure_and_a_full_disk_is_one() {
    let (_, closed) = std::io::pipe().unwrap();
    let full = std::fs::File::options().write(true).open("/dev/full").unwrap();
    for (stdout, status) in [(std::process::Stdio::from(closed), 0), (full.into(), 2)] {
        let mut command = std::process::Command::new(env!("CARGO_BIN_EXE_vramp-soak"));
        let output = command.args(["--seed=0", "--operations=1"]).stdout(stdout).output().unwrap();
        let text = String::from_utf8(output.stderr).unwrap();
        assert_eq!(output.status.code(), Some(status), "{text}");
        assert_eq!(text.contains("cannot print"), status == 2, "{text}");
    }
}
