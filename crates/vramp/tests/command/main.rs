//! The `vramp` command, as a user runs it.

mod browser;
mod compare;
mod doctor;
mod doctor_gpus;
mod job;
mod leak_check;
mod recorded;
mod refusals;
mod replay;
mod report;
mod run;
mod sites;
mod sleep;
mod target;
mod terminal;

use std::path::{Path, PathBuf};
use std::process::{Command, Output};

use serde_json::Value;

struct Ran {
    code: i32,
    stdout: String,
    stderr: String,
}

impl Ran {
    fn json(&self) -> Value {
        serde_json::from_str(&self.stdout).expect(&self.stderr)
    }
}

impl From<Output> for Ran {
    fn from(Output { status, stdout, stderr }: Output) -> Self {
        let text = |bytes| String::from_utf8(bytes).unwrap();
        Self { code: status.code().unwrap(), stdout: text(stdout), stderr: text(stderr) }
    }
}

/// With no device visible, these tests give the same on a machine with a GPU.
fn command() -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_vramp"));
    command.env("CUDA_VISIBLE_DEVICES", "").env_remove("VRAMP_CONF");
    command
}

/// Runs in the file's folder. `args` may begin with `VRAMP_CONF=...`, as in a shell.
fn vramp(subcommand: &str, file: &Path, args: &str) -> Ran {
    let (conf, args) =
        args.strip_prefix("VRAMP_CONF=").and_then(|it| it.split_once(' ')).unwrap_or(("", args));
    let mut command = command();
    command.env("VRAMP_CONF", conf).current_dir(file.parent().unwrap());
    command.arg(subcommand).arg(file.file_name().unwrap()).args(args.split_whitespace());
    command.output().unwrap().into()
}

fn repository(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../..").join(path)
}

struct Folder(tempfile::TempDir);

impl Folder {
    fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn file(&self, name: &str, text: &str) -> PathBuf {
        std::fs::write(self.path(name), text).unwrap();
        self.path(name)
    }

    /// Spaces part the rows.
    fn trace(&self, rows: &str) -> PathBuf {
        self.file("job.csv", &format!("op,id,bytes,stream,pool\n{}\n", rows.replace(' ', "\n")))
    }

    /// Writes the report on `file` into this folder.
    fn report(&self, file: &Path, args: &str) -> PathBuf {
        let page = self.path("page.html");
        let mut command = command();
        command.arg("report").arg(file).arg("-o").arg(&page).args(args.split_whitespace());
        let ran = Ran::from(command.output().unwrap());
        assert_eq!((ran.code, &*ran.stderr), (0, ""));
        page
    }
}
