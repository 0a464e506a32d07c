//! Checking real page placement, in emulated machines with several NUMA nodes.

mod machine;

use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use xshell::{Shell, cmd};

use crate::needs::Need;
use crate::qemu::Tools;
use crate::{UNOPTIMISED, programs};
use machine::Machine;

const FOLDER: &str = "target/numa-guest";
const PASSED: &str = "the guest's tests ended with 0";
const SECONDS_PER_MACHINE: &str = "180";

pub fn run(shell: &Shell) -> Result<()> {
    let tools = Tools::find(shell)?;
    let root = shell.current_dir().join(FOLDER).join("root");
    shell.remove_path(&root)?;
    install(shell, &tools.busybox, &root, "busybox")?;
    install(shell, &build_tests(shell)?, &root, "tests")?;
    for machine in [Machine::TWO_NODES, Machine::EIGHT_NODES] {
        println!("Booting {} nodes", machine.nodes);
        let (initrd, qemu) = (pack(shell, &tools, &machine, &root)?, &tools.qemu);
        let console = cmd!(shell, "timeout --foreground {SECONDS_PER_MACHINE} {qemu}")
            .args(tools.qemu_arguments())
            .args(machine.qemu_arguments())
            .args(["-nodefaults", "-display", "none", "-serial", "stdio", "-no-reboot"])
            .args(["-append", "console=ttyS0 quiet panic=-1 transparent_hugepage=madvise"])
            .arg("-initrd")
            .arg(initrd)
            .env("LD_LIBRARY_PATH", &tools.libraries)
            .ignore_status()
            .read()?;
        println!("{console}");
        ensure!(console.contains(PASSED), "the machine with {} nodes failed", machine.nodes);
    }
    Ok(())
}

fn build_tests(shell: &Shell) -> Result<PathBuf> {
    let hwloc = Need::Hwloc.check(shell).inspect_err(|why| println!("skipped  hwloc ({why})"));
    let features = if hwloc.is_ok() { "sim,hwloc" } else { "sim" };
    let guest = ["--locked", "-p", "numa-host", "--features", features, "--test", "guest"];
    let build = cmd!(shell, "cargo build {UNOPTIMISED...} {guest...}");
    Ok(programs::built_by(build)?.pop().context("no test program was built")?.path)
}

/// Copies a program and the libraries that it loads.
fn install(shell: &Shell, program: &Path, root: &Path, name: &str) -> Result<()> {
    shell.copy_file(program, shell.create_dir(root)?.join(name))?;
    let listing = cmd!(shell, "ldd {program}").ignore_status().ignore_stderr().read()?;
    for library in listing.split_whitespace().filter(|word| word.starts_with('/')) {
        shell.write_file(root.join(&library[1..]), shell.read_binary_file(library)?)?;
        make_executable(&root.join(&library[1..]))?;
    }
    Ok(())
}

fn make_executable(path: &Path) -> Result<()> {
    Ok(std::fs::set_permissions(path, PermissionsExt::from_mode(0o755))?)
}

/// Makes the file system that the machine starts with.
fn pack(shell: &Shell, tools: &Tools, machine: &Machine, root: &Path) -> Result<PathBuf> {
    let description = machine.description();
    let init = format!(
        "#!/busybox sh
/busybox mkdir -p /proc /sys /cpusets
/busybox mount -t proc proc /proc
/busybox mount -t sysfs sysfs /sys
/busybox mount -t cgroup -o cpuset cpusets /cpusets
{description} /tests --test-threads=1 --color=never
echo \"the guest's tests ended with $?\"
/busybox poweroff -f
"
    );
    shell.write_file(root.join("init"), init)?;
    make_executable(&root.join("init"))?;
    let (_inside, busybox) = (shell.push_dir(root), &tools.busybox);
    let files = cmd!(shell, "{busybox} find .").read()?;
    let archive = cmd!(shell, "{busybox} cpio -o -H newc").stdin(files).output()?.stdout;
    let initrd = root.with_file_name("initrd");
    shell.write_file(&initrd, archive)?;
    Ok(initrd)
}
