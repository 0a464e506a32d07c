//! qemu, a kernel and busybox, unpacked into the target folder.
//!
//! They are not installed: that needs root, changes how the machine boots, and can remove other
//! versions of qemu's packages.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use xshell::{Shell, cmd};

const FOLDER: &str = "target/numa-tools";
const QEMU: &str = "qemu-system-x86";
/// It only depends on the package of the present kernel.
const KERNEL: &str = "linux-image-cloud-amd64";

pub struct Tools {
    pub qemu: PathBuf,
    pub busybox: PathBuf,
    pub libraries: PathBuf,
    kernel: PathBuf,
    root: PathBuf,
}

impl Tools {
    pub fn find(shell: &Shell) -> Result<Self> {
        let root = shell.current_dir().join(FOLDER);
        let first_of = |paths: &[&str]| paths.iter().map(|it| root.join(it)).find(|it| it.exists());
        let find = || {
            let boot = shell.read_dir(root.join("boot")).ok()?;
            let is_kernel = |path: &PathBuf| path.to_string_lossy().contains("boot/vmlinuz");
            Some(Self {
                qemu: first_of(&["usr/bin/qemu-system-x86_64"])?,
                busybox: first_of(&["bin/busybox", "usr/bin/busybox"])?,
                libraries: std::env::join_paths(
                    ["usr/lib", "lib"].map(|lib| root.join(lib).join("x86_64-linux-gnu")),
                )
                .ok()?
                .into(),
                kernel: boot.into_iter().find(is_kernel)?,
                root: root.clone(),
            })
        };
        find().context("qemu is not unpacked; on Debian, run `cargo xtask numa --fetch`")
    }

    /// Downloads them from Debian's archive, with the libraries that this machine lacks.
    pub fn fetch(shell: &Shell) -> Result<()> {
        ensure!(cfg!(target_arch = "x86_64"), "the guest runs this machine's programs, on x86-64");
        let plan =
            cmd!(shell, "apt-get --simulate install --no-install-recommends {QEMU}").read()?;
        let needs = cmd!(shell, "apt-cache depends {KERNEL}").env("LC_ALL", "C").read()?;
        let named_after = |text: &str, prefix: &str| -> Vec<String> {
            let rests = text.lines().filter_map(|line| line.trim().strip_prefix(prefix));
            rests.filter_map(|rest| rest.split(' ').next()).map(String::from).collect()
        };
        let mut packages = [named_after(&plan, "Inst "), named_after(&needs, "Depends: ")].concat();
        // qemu looks for its firmware beside itself, so that is needed even if it is installed.
        packages.extend(
            [QEMU, "qemu-system-common", "qemu-system-data", "seabios", "busybox-static"]
                .map(String::from),
        );
        packages.sort();
        packages.dedup();

        // Unpacked beside its place, so that an interrupted download does not look complete.
        let (root, partial) = (shell.current_dir().join(FOLDER), format!("{FOLDER}.partial"));
        shell.remove_path(&partial)?;
        let partial = shell.create_dir(partial)?;
        let downloads = shell.create_temp_dir()?;
        {
            let _inside = shell.push_dir(downloads.path());
            cmd!(shell, "apt-get -qq download {packages...}").run()?;
        }
        for package in shell.read_dir(downloads.path())? {
            cmd!(shell, "dpkg-deb --extract {package} {partial}").quiet().run()?;
        }
        shell.remove_path(&root)?;
        Ok(std::fs::rename(partial, root)?)
    }

    pub fn qemu_arguments(&self) -> Vec<PathBuf> {
        let firmware =
            ["usr/share/qemu", "usr/share/seabios"].map(|it| ["-L".into(), self.root.join(it)]);
        [firmware.concat(), vec!["-kernel".into(), self.kernel.clone()]].concat()
    }
}
