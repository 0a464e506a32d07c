"""What serving engines need from vramp and cannot ask for.

The custom all-reduce of vLLM, and SGLang's older one, take a classic IPC handle of each buffer that
a graph reduces. The driver refuses that for mapped pages. Both capture their graphs within a method
`capture`, so allocations are made plain for as long as that lasts.
"""

import functools
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from types import ModuleType
from typing import Any

from vramp import _memory_kind, memory_saver
from vramp._imports import after_import

_ALL_REDUCE_MODULES = [
    "vllm.distributed.device_communicators.custom_all_reduce",
    "sglang.srt.distributed.device_communicators.custom_all_reduce",
]


def adapt() -> None:
    """Adapts each engine now if it has been imported, and otherwise once it is."""
    for name in _ALL_REDUCE_MODULES:
        after_import(name, _capture_in_plain_memory)
    memory_saver.adapt_on_import()
    memory_saver.follow_environment()


def _capture_in_plain_memory(module: ModuleType) -> None:
    # Another release of the engine must still import.
    all_reduce: Any = getattr(module, "CustomAllreduce", None)
    original: Any = getattr(all_reduce, "capture", None)
    if original is None:
        return

    @contextmanager
    @functools.wraps(original)
    def capture(self: Any, *arguments: Any, **named: Any) -> Iterator[Any]:
        memory = nullcontext() if getattr(self, "disabled", False) else _memory_kind.plain()
        with memory, original(self, *arguments, **named) as value:
            yield value

    all_reduce.capture = capture
