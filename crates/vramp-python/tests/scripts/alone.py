"""Checks the package in an environment that has nothing else."""

import ctypes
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
