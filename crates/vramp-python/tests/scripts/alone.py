"""Checks the package in an environment that has nothing else."""

import ctypes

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
