"""Switching PyTorch between mapped pages and plain memory, by its own setting."""

import functools
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from vramp import _library


@contextmanager
def plain() -> Iterator[None]:
    """Makes the allocations of every thread plain memory from `cuMemAlloc`, in pools too.

    Any process can open such a tensor, and `cudaIpcGetMemHandle` takes it. It is
    `expandable_segments:False` for the length of the block, with the other settings kept. Plain memory
    cannot sleep, so this thread leaves its region meanwhile.
    """
    import torch

    torch.cuda.init()
    before = _settings()
    _set(before["PYTORCH_CUDA_ALLOC_CONF"], is_expandable=False)
    try:
        with _library.outside_regions():
            yield
    finally:
        _set(before["PYTORCH_CUDA_ALLOC_CONF"], is_expandable=before["expandable_segments"])


def keep_announced() -> None:
    """Keeps `expandable_segments:True` in the settings' text when a script sets other keys.

    Libraries switch it off around memory that must be plain, but only if they find it there.
    """
    import torch

    original = torch._C._accelerator_setAllocatorSettings

    @functools.wraps(original)
    def set_settings(text: str) -> None:
        is_silent = torch.cuda.is_initialized() and "expandable_segments:" not in "".join(
            text.split()
        )
        original(
            _with_kind(text, True) if is_silent and _settings()["expandable_segments"] else text
        )

    torch._C._accelerator_setAllocatorSettings = set_settings


def _settings() -> Any:
    import torch

    # Only a snapshot has the settings in every release.
    return torch.cuda.memory._snapshot()["allocator_settings"]


def _set(settings: str, is_expandable: bool) -> None:
    import torch

    # PyTorch resets the settings that the text leaves out.
    torch._C._accelerator_setAllocatorSettings(_with_kind(settings, is_expandable))


def _with_kind(settings: str, is_expandable: bool) -> str:
    others = re.sub(r"expandable_segments\s*:\s*\w+\s*,?", "", settings).strip(", ")
    return ",".join(filter(None, [others, f"expandable_segments:{is_expandable}"]))
