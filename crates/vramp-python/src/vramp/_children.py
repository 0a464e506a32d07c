"""Passing vramp on to child processes.

Those that `multiprocessing` starts afresh need it to open this process's tensors. They first unpickle
their preparation data, and only then import the script, so the calls travel in that data. Any other
Python reads `vramp.pth` as it starts, which looks at the environment.
"""

import os
from collections.abc import Callable
from multiprocessing import spawn
from typing import Any

from vramp import memory_saver
from vramp._imports import install_on_import

_frameworks: set[str] = set()


def pass_on(framework: str) -> None:
    """Makes child processes install vramp when they import `framework`."""
    if not _frameworks:
        _wrap_preparation()
    _frameworks.add(framework)


def follow(frameworks: list[str]) -> None:
    """Installs vramp on the import of each, here and in child processes."""
    for framework in frameworks:
        pass_on(framework)
        install_on_import(framework)
    # That package may be the first to import PyTorch, and is then only half there as vramp is installed.
    memory_saver.adapt_on_import()


def follow_all() -> None:
    """As `follow` for both frameworks, and also in ranks that a launcher starts as new programs."""
    os.environ["VRAMP_INSTALL"] = "1"
    follow(["cupy", "torch"])


class _Call:
    """Unpickling it makes the call."""

    def __init__(self, function: Callable[[Any], None], argument: object) -> None:
        self.call = (function, (argument,))

    def __reduce__(self) -> tuple[Callable[[Any], None], tuple[object]]:
        return self.call


def _wrap_preparation() -> None:
    original = spawn.get_preparation_data

    def get_preparation_data(name: str) -> dict[str, Any]:
        data = original(name)
        # The child may find this package only on the parent's path.
        set_path = _Call(spawn.prepare, {"sys_path": data["sys_path"]})
        return {**data, "vramp": (set_path, _Call(follow, sorted(_frameworks)))}

    spawn.get_preparation_data = get_preparation_data
