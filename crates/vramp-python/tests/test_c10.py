"""The program in c10/, which drives the shim with only two small libraries of PyTorch."""

import subprocess

import pytest
from c10.build import build
from vramp import library_path


@pytest.mark.usefixtures("cuda")
def test_the_shim_works_on_c10_alone(tmp_path):
    program = build(tmp_path, library_path())
    run = subprocess.run([program], capture_output=True, text=True, timeout=240, check=False)
    assert run.returncode == 0 and "passed" in run.stdout, run.stdout + run.stderr
