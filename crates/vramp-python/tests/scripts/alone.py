"""Checks the package in an environment that has nothing else."""

import ctypes
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import vramp

assert "vramp_malloc" in (vramp.include_dir() / "vramp.h").read_text()
assert ctypes.CDLL(vramp.library_path()).vramp_delete(None) == 0
for framework, name in [(vramp.torch, "PyTorch"), (vramp.cupy, "CuPy")]:
    try:
        framework.install()
    except vramp.InstallError as error:
        assert f"{name} cannot be imported" in str(error)
    else:
        raise AssertionError(f"{name} is installed here")

# A rank that a script starts as a new program tries to install vramp too.
with tempfile.TemporaryDirectory() as folder:
    Path(folder, "torch.py").write_text("__version__ = '1.0'")
    Path(folder, "parent.py").write_text(
        "import subprocess, sys\nsubprocess.run([sys.executable, '-c', 'import torch'])"
    )
    for runner, is_tried in [([], False), (["-m", "vramp"], True)]:
        command = [sys.executable, *runner, "parent.py"]
        errors = subprocess.run(
            command, cwd=folder, capture_output=True, text=True, check=True
        ).stderr
        assert ("vramp supports PyTorch" in errors) == is_tried, errors

    # Under VRAMP_INSTALL=1 a script goes on if PyTorch is too new, and ends if it is too old.
    for version, output in [("2.17.0", "went on\n"), ("2.9.0", "")]:
        Path(folder, "torch.py").write_text(f"__version__ = '{version}'")
        run = subprocess.run(
            [sys.executable, "-c", "import torch; print('went on')"],
            cwd=folder,
            env={**os.environ, "VRAMP_INSTALL": "1"},
            capture_output=True,
            text=True,
            check=False,
        )
        assert run.stdout == output and f"this is {version}" in run.stderr, run
