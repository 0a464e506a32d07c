//! Virtual environments, each with one version of PyTorch.

use std::path::{Path, PathBuf};

use xshell::{Cmd, Shell, cmd};

use crate::needs::Need;

pub struct Environment<'a> {
    shell: &'a Shell,
    /// A release such as `2.12`, which stands for its latest patch, or a whole version.
    pub version: &'a str,
    pub folder: PathBuf,
    /// uv links the files of packages from its cache, so environments share CUDA's libraries.
    has_uv: bool,
}

impl<'a> Environment<'a> {
    pub fn new(shell: &'a Shell, version: &'a str) -> Self {
        let folder = shell.current_dir().join("target/torch").join(version);
        Self { shell, version, folder, has_uv: Need::Programs(&["uv"]).check(shell).is_ok() }
    }

    pub fn python(&self) -> PathBuf {
        self.folder.join("bin/python")
    }

    /// Makes the environment, or completes the one that is there.
    pub fn prepare(&self) -> Vec<Cmd<'a>> {
        let (Self { shell, version, folder, .. }, python) = (self, self.python());
        let mut commands = Vec::new();
        if !python.exists() {
            commands.push(match self.has_uv {
                true => cmd!(shell, "uv venv -q --clear --python python3 {folder}"),
                false => cmd!(shell, "python3 -m venv --clear {folder}"),
            });
        }
        if !self.has_uv {
            // uv may have made the environment, and leaves pip out.
            commands.push(cmd!(shell, "{python} -m ensurepip"));
        }
        let torch = format!("torch=={version}.*");
        commands.push(self.install().args([
            &torch,
            "pytest",
            "numpy",
            "hatchling",
            "torch_memory_saver",
        ]));
        commands
    }

    /// Installs the wheel that is in the folder `wheels`, in place of any earlier one.
    pub fn install_vramp(&self, wheels: &Path) -> Cmd<'a> {
        let reinstall = if self.has_uv { "--reinstall" } else { "--force-reinstall" };
        self.install().args([reinstall, "--no-index", "vramp", "--find-links"]).arg(wheels)
    }

    fn install(&self) -> Cmd<'a> {
        let python = self.python();
        match self.has_uv {
            true => cmd!(self.shell, "uv pip install -q --python {python}"),
            false => cmd!(self.shell, "{python} -m pip install -q --no-compile"),
        }
    }
}
