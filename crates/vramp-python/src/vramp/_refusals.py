"""Noting the state of a device's memory each time that PyTorch or CuPy is refused a request."""

import gc
import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from types import FrameType
from typing import Any

from vramp import _frames, _library


@dataclass(frozen=True)
class Refusal:
    """A request that has just been refused."""

    device: int
    size: int
    device_free: int
    message: str
    # The innermost Python frame of the code that asked.
    caller: FrameType | None
    stream: int
    # Gives the memory's segments in PyTorch's format.
    list_segments: Callable[[], list[dict[str, Any]]]

    def take_snapshot(self) -> dict[str, Any]:
        """The device's memory in PyTorch's format, with a history of this refusal alone."""
        entry = {
            "action": "oom",
            "size": self.size,
            "stream": self.stream,
            "device_free": self.device_free,
            "frames": frames_of(self.caller),
        }
        return {
            "segments": [it for it in self.list_segments() if it["device"] == self.device],
            # The other devices' histories are empty.
            "device_traces": [[] for _ in range(self.device)] + [[entry]],
            "vramp_message": self.message,
        }


def frames_of(innermost: FrameType | None) -> list[dict[str, Any]]:
    """A stack in PyTorch's format."""
    return [
        {"filename": frame.f_code.co_filename, "line": line, "name": frame.f_code.co_name}
        for frame, line in (traceback.walk_stack(innermost) if innermost else [])
    ]


def watch_torch(on_refusal: Callable[[Refusal], None]) -> None:
    """Calls `on_refusal` before each `OutOfMemoryError` is raised. It starts no CUDA context."""
    import torch

    def observe(device: int, size: int, _limit: int, device_free: int) -> None:
        caller = _frames.allocating_frame(sys._getframe())
        message, stream = _library.last_error(), torch.cuda.current_stream(device).cuda_stream
        on_refusal(Refusal(device, size, device_free, message, caller, stream, _segments))

    def start() -> None:
        # The script may have turned on a history of its own by now, which must stay as it is.
        if not torch._C._cuda_isHistoryEnabled():
            # This keeps a stack for each live block, and no history.
            torch.cuda.memory._record_memory_history("state", context="state", stacks="python")
        torch._C._cuda_attach_out_of_memory_observer(observe)

    # These calls would start CUDA, so they wait until the script does.
    torch.cuda._lazy_call(start)


def _segments() -> list[dict[str, Any]]:
    import torch

    modules = len(sys.modules)
    segments: list[dict[str, Any]] = torch.cuda.memory_snapshot()
    # PyTorch's first snapshot imports more of PyTorch, which may leave frames in a reference cycle.
    # They refer to the script's frames, whose tensors would then outlive a handled error.
    if len(sys.modules) != modules:
        gc.collect()
    return segments
