"""Switching PyTorch between mapped pages and plain memory, by its own setting."""

import re
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def plain() -> Iterator[None]:
    """Makes the allocations of every thread plain memory from `cuMemAlloc`, in pools too.

    Any process can open such a tensor, and `cudaIpcGetMemHandle` takes it. It is
    `expandable_segments:False` for the length of the block, with the other settings kept.
    """
    import torch

    torch.cuda.init()  # type: ignore[no-untyped-call]
    # Only a snapshot has the settings in every release. No pool has this id, so it has no segments.
    before = torch._C._cuda_memorySnapshot((0, 2**62))["allocator_settings"]
    _set(before["PYTORCH_CUDA_ALLOC_CONF"], is_expandable=False)
    try:
        yield
    finally:
        _set(before["PYTORCH_CUDA_ALLOC_CONF"], is_expandable=before["expandable_segments"])


def _set(settings: str, is_expandable: bool) -> None:
    import torch

    # PyTorch resets the settings that the text leaves out.
    others = re.sub(r"expandable_segments\s*:\s*\w+\s*,?", "", settings).strip(", ")
    text = ",".join(filter(None, [others, f"expandable_segments:{is_expandable}"]))
    torch._C._accelerator_setAllocatorSettings(text)
