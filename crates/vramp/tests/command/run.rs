//! `vramp run`, with C programs on a driver that is the simulator.

use std::ffi::OsStr;
use std::io::{BufRead, BufReader, Write};
use std::os::unix::fs::symlink;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use crate::{Folder, Ran, repository};

const VRAMP: &str = env!("CARGO_BIN_EXE_vramp");
const PROGRAMS: &str = "crates/vramp-stand-in/tests/programs";
/// With no option the program replaces `vramp`, and with one it is a child.
const BOTH_WAYS: [&str; 2] = ["", "--summary"];

/// A folder with a driver in it, unless the machine's own is to be used.
struct Host(Folder);

impl Host {
    fn simulated() -> Self {
        let (folder, driver) = (Folder::new(), "deps/libsimulated_driver.so");
        for name in ["libcuda.so", "libcuda.so.1"] {
            symlink(Path::new(VRAMP).with_file_name(driver), folder.path(name)).unwrap();
        }
        Self(folder)
    }

    fn build(&self, name: &str, flags: &[&str]) -> PathBuf {
        let (source, program) = (repository(&format!("{PROGRAMS}/{name}.c")), self.0.path(name));
        let mut cc = self.command("cc");
        cc.args(["-g", "-pthread", "-Wall", "-Werror", "-Wno-unused-function"]).arg(source);
        assert!(cc.args(flags).arg("-o").arg(&program).status().unwrap().success());
        program
    }

    fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let (mut command, own) = (Command::new(program), self.0.0.path());
        let inherited = std::env::var_os("LD_LIBRARY_PATH").unwrap_or_default();
        let path = [own.into()].into_iter().chain(std::env::split_paths(&inherited));
        command.env("LD_LIBRARY_PATH", std::env::join_paths(path).unwrap()).current_dir(own);
        command.env("VRAMP_CACHE_DIR", self.0.path("cache")).env_remove("VRAMP_CONF");
        command
    }

    fn under_vramp(&self, options: &str, program: impl AsRef<OsStr>) -> Command {
        let mut command = self.command(VRAMP);
        command.arg("run").args(options.split_whitespace()).arg("--").arg(program);
        command
    }
}

fn finish(command: &mut Command) -> Ran {
    command.output().unwrap().into()
}

/// How many calls of this sort a summary gives as served, in all processes.
fn served(summary: &str, call: &str) -> u64 {
    let rows = summary.lines().filter_map(|line| line.trim().strip_prefix(call));
    rows.map(|row| row.split_whitespace().next().unwrap().parse::<u64>().unwrap()).sum()
}

fn check_contract(host: &Host, program: &Path, routes: &[&str]) {
    for route in routes {
        let alone = finish(host.command(program).env("ROUTE", route));
        let under = finish(host.under_vramp("--summary", program).env("ROUTE", route));
        assert_eq!((alone.code, under.code), (0, 0), "{route}: {}{}", alone.stderr, under.stderr);
        assert_eq!(alone.stdout, under.stdout, "{route}");
        for call in ["plain", "pitched", "stream-ordered", "pinned"] {
            assert!(served(&under.stderr, call) >= 6, "{route}: {}", under.stderr);
        }
    }
}

#[test]
fn a_program_sees_the_same_by_every_route() {
    let host = Host::simulated();
    let program = host.build("contract", &[]);
    check_contract(&host, &program, &["libcuda.so.1", "libcuda.so", "lookup", "per-thread"]);
    // A search path of this sort comes before that of the environment.
    let linked = "-Wl,--no-as-needed,--disable-new-dtags,-rpath,$ORIGIN";
    check_contract(&host, &host.build("contract", &[linked, "libcuda.so.1"]), &["linked"]);
}

#[test]
#[ignore = "needs a GPU"]
fn a_program_sees_the_same_on_a_gpu() {
    let host = Host(Folder::new());
    check_contract(&host, &host.build("contract", &[]), &["libcuda.so.1", "per-thread"]);
}

#[test]
fn each_planted_leak_is_named_with_its_line_and_a_clean_program_has_none() {
    let host = Host::simulated();
    let program = host.build("leaks", &["-O1"]);
    let check = |mode| finish(host.under_vramp("--leak-check", &program).arg(mode));
    let (clean, planted, growing) = (check("clean"), check("planted"), check("growing"));
    assert_eq!((clean.code, &*clean.stderr), (0, "vramp: no leaks\n"));
    assert_eq!((planted.code, planted.stderr.lines().count()), (23, 10), "{}", planted.stderr);
    assert_eq!((growing.code, growing.stderr.lines().count()), (23, 2), "{}", growing.stderr);

    let source = std::fs::read_to_string(repository(&format!("{PROGRAMS}/leaks.c"))).unwrap();
    let lines = (1..).zip(source.lines()).filter(|(_, line)| line.contains("MUST("));
    let notes = lines.filter_map(|(number, line)| Some((number, line.split_once("// ")?.1)));
    let (notes, found) = (Vec::from_iter(notes), planted.stderr + &growing.stderr);
    assert_eq!(notes.len(), 10);
    for (number, note) in notes {
        let place = format!("leaks.c:{number} ");
        assert!(
            found.lines().any(|it| it.contains(note) && it.contains(&place)),
            "{note}: {found}"
        );
    }
}

#[test]
fn the_settings_give_any_program_a_limit_spill_and_a_recording() {
    let host = Host::simulated();
    let program = host.build("fill", &[]);
    let fill = |conf| finish(host.under_vramp("", &program).arg("256").env("VRAMP_CONF", conf));
    assert_eq!(fill("limit:128MiB").stdout, "128 MiB\n");
    let mut after_a_capture = host.under_vramp("", &program);
    after_a_capture.args(["256", "abandon"]).env("VRAMP_CONF", "limit:128MiB");
    assert_eq!(finish(&mut after_a_capture).stdout, "128 MiB\n");
    let spilled = fill("limit:128MiB,spill:1GiB");
    assert_eq!(spilled.stdout, "256 MiB\n");
    assert_eq!(spilled.stderr.matches("has spilled to host memory").count(), 1);
    assert_eq!(fill("record:job.csv").stdout, "256 MiB\n");
    let replayed = crate::vramp("replay", &host.0.path("job.csv"), "--json");
    assert_eq!(replayed.json()["peak_requested_bytes"], 256 << 20);

    let refused = finish(host.under_vramp("", &program).env("VRAMP_CACHE_DIR", "a b"));
    assert_eq!((refused.code, refused.stderr.contains("no space")), (125, true));
    let refused = fill("limt:1GiB");
    assert_eq!((refused.code, &*refused.stdout), (125, ""));
    assert!(refused.stderr.contains("limt"), "{}", refused.stderr);
}

#[test]
fn the_page_names_the_programs_own_line() {
    let host = Host::simulated();
    let program = host.build("fill", &[]);
    let ran = finish(host.under_vramp("--report page.html", &program).arg("64"));
    assert_eq!((ran.code, &*ran.stdout), (0, "64 MiB\n"), "{}", ran.stderr);
    assert!(std::fs::read_to_string(host.0.path("page.html")).unwrap().contains("fill.c:12"));

    // The program is not started for a page that cannot be written.
    let ran = finish(host.under_vramp("--report missing/page.html", &program).arg("64"));
    assert_eq!((ran.code, &*ran.stdout), (125, ""), "{}", ran.stderr);
}

#[test]
fn the_page_gives_the_cause_of_a_refusal() {
    let host = Host::simulated();
    let program = host.build("fill", &[]);
    for (settings, title) in [("", "too much live memory"), ("limit:100MiB", "a limit")] {
        let mut command = host.under_vramp("--report page.html", &program);
        let ran = finish(command.arg("200000").env("VRAMP_CONF", settings));
        let page = std::fs::read_to_string(host.0.path("page.html")).unwrap();
        assert!(page.contains(&format!(r#""title":"{title}""#)), "{settings}: {}", ran.stderr);
        assert!(!page.contains("The file does not show"), "{settings}");
    }
}

#[test]
fn children_are_served_and_so_is_a_program_under_two_commands() {
    let host = Host::simulated();
    host.build("fill", &[]);
    let script = format!("./fill 32 && '{VRAMP}' run -- ./fill 64");
    let ran = finish(host.under_vramp("--summary", "sh").args(["-c", &script]));
    assert_eq!((&*ran.stdout, served(&ran.stderr, "plain")), ("32 MiB\n64 MiB\n", 3));
}

#[test]
fn a_program_that_uses_vramp_itself_does_the_same() {
    let (host, trace) = (Host::simulated(), repository("samples/rmm_log.csv"));
    let reserved = |mut command: Command| {
        let ran = finish(command.args(["replay", "--backend", "cuda", "--json"]).arg(&trace));
        ran.json()["peak_reserved_bytes"].as_u64().unwrap()
    };
    assert_eq!(reserved(host.under_vramp("", VRAMP)), reserved(host.command(VRAMP)));
}

#[test]
fn a_program_that_goes_round_vramp_gets_a_warning() {
    let host = Host::simulated();
    let mut command = host.under_vramp("", host.build("fill", &[]));
    assert_eq!(finish(&mut command).stderr, "");
    let ran = finish(command.env("ROUTE", host.0.path("libcuda.so.1")));
    assert_eq!((ran.code, &*ran.stdout), (0, "0 MiB\n"));
    assert!(ran.stderr.contains("none of its calls came through vramp"), "{}", ran.stderr);
    let mut check = host.under_vramp("--leak-check", "./fill");
    let ran = finish(check.env("ROUTE", host.0.path("libcuda.so.1")));
    assert_eq!((ran.code, ran.stderr.contains("no leaks")), (125, false));
}

#[test]
fn a_script_that_sets_its_own_search_path_is_served_by_both_names() {
    let host = Host::simulated();
    host.build("fill", &[]);
    for name in ["libcuda.so", "libcuda.so.1"] {
        let mut command = host.under_vramp("--summary", "env");
        let ran = finish(command.args(["LD_LIBRARY_PATH=.", "./fill", "32"]).env("ROUTE", name));
        assert_eq!(served(&ran.stderr, "plain"), 1, "{name}");
    }
}

#[test]
fn the_program_ignores_the_signals_that_it_would_alone() {
    let host = Host::simulated();
    for trap in ["", "trap '' PIPE;"] {
        let ignored = |before: &str| {
            let script = format!("{trap} {before} grep SigIgn /proc/self/status");
            finish(host.command("sh").args(["-c", &script])).stdout
        };
        for options in BOTH_WAYS {
            assert_eq!(ignored(&format!("'{VRAMP}' run {options} --")), ignored(""));
        }
    }
}

#[test]
fn input_output_and_the_exit_status_are_the_programs_own_with_a_driver_or_none() {
    for host in [Host::simulated(), Host(Folder::new())] {
        for options in BOTH_WAYS {
            let mut command = host.under_vramp(options, "sh");
            command.args(["-c", "cat; echo \"$1\"; exit 7", "sh", "--summary"]);
            let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
            child.stdin.take().unwrap().write_all(b"typed\n").unwrap();
            let ran = Ran::from(child.wait_with_output().unwrap());
            assert_eq!((ran.code, &*ran.stdout), (7, "typed\n--summary\n"));

            assert_eq!(finish(&mut host.under_vramp(options, "no-such-program")).code, 127);
            assert_eq!(finish(&mut host.under_vramp(options, host.0.file("text", ""))).code, 126);
        }
    }
}

#[test]
fn each_signal_arrives_once_whether_it_is_sent_to_the_process_or_its_group() {
    let host = Host::simulated();
    for options in BOTH_WAYS {
        // The command is stopped at each signal to the group, so that a second would come after the first's trap.
        let script = "trap 'echo USR1' USR1; trap 'echo end; exit' TERM; echo ready; \
                      for _ in $(seq 600); do sleep 0.05 & wait; done";
        let mut command = host.under_vramp(options, "sh");
        command.args(["-c", script]).stdout(Stdio::piped());
        let mut child =
            std::os::unix::process::CommandExt::process_group(&mut command, 0).spawn().unwrap();
        let mut lines = BufReader::new(child.stdout.take().unwrap()).lines().map(Result::unwrap);
        assert_eq!(lines.next().unwrap(), "ready");
        let (own, group) = (child.id().to_string(), format!("-{}", child.id()));
        let to_group = format!("kill -STOP {own}; kill -USR1 {group}; sleep 0.2; kill -CONT {own}");
        for kill in [&to_group, &format!("kill -USR1 {own}"), &to_group, &format!("kill {own}")] {
            finish(host.command("sh").args(["-c", &format!("sleep 0.2; {kill}")]));
        }
        assert_eq!(Vec::from_iter(lines), ["USR1", "USR1", "USR1", "end"]);
        child.wait().unwrap();
    }
}

#[test]
fn a_signal_to_the_group_reaches_a_program_that_has_made_a_group_of_its_own() {
    let host = Host::simulated();
    let mut command = host.under_vramp("--summary", "timeout");
    command.args(["20", "sh", "-c", "echo ready; exec sleep 30"]).stdout(Stdio::piped());
    let mut child =
        std::os::unix::process::CommandExt::process_group(&mut command, 0).spawn().unwrap();
    BufReader::new(child.stdout.take().unwrap()).read_line(&mut String::new()).unwrap();
    finish(host.command("sh").args(["-c", &format!("sleep 0.2; kill -TERM -{}", child.id())]));
    assert_ne!(child.wait().unwrap().code(), Some(124), "it has run until its timeout");
}

#[test]
fn a_signal_reaches_the_program_and_its_death_by_one_shows() {
    let host = Host::simulated();
    for options in BOTH_WAYS {
        let end_of = |trap: &str| {
            let script = format!("{trap} echo ready; for _ in $(seq 600); do sleep 0.05; done");
            let mut command = host.under_vramp(options, "sh");
            let mut child = command.args(["-c", &script]).stdout(Stdio::piped()).spawn().unwrap();
            BufReader::new(child.stdout.take().unwrap()).read_line(&mut String::new()).unwrap();
            finish(host.command("sh").args(["-c", &format!("kill -TERM {}", child.id())]));
            child.wait().unwrap()
        };
        assert_eq!(end_of("trap 'exit 9' TERM;").code(), Some(9));
        assert_eq!(end_of("").signal(), Some(libc::SIGTERM));
    }
}
