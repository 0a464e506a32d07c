"""Finding the Python code behind an allocation, from a callback of the library."""

import contextlib
import sys
import traceback
from pathlib import Path
from types import FrameType

_FRAMEWORKS = {"torch", "cupy", "cupyx", "vramp", contextlib.__name__}


def allocating_frame(callback: FrameType) -> FrameType | None:
    """The frame that led to `callback`.

    The thread that runs a backward pass has no Python stack, so the frame that waits for it stands in.
    """
    if callback.f_back:
        return callback.f_back
    frames = sys._current_frames().values()
    waiting = [frame for frame in frames if frame.f_code.co_name == "_engine_run_backward"]
    return waiting[0] if len(waiting) == 1 else None


def outside_vramp(frame: FrameType | None) -> FrameType | None:
    """The innermost frame, from this one outwards, that is not of this package."""
    while frame and _package_of(frame) == "vramp":
        frame = frame.f_back
    return frame


def users_line(innermost: FrameType | None) -> str:
    """The innermost line outside installed packages, or else outside the frameworks. It may be empty."""
    stack = traceback.walk_stack(innermost) if innermost else []
    lines = [
        f"{frame.f_code.co_filename}:{line}"
        for frame, line in stack
        if _package_of(frame) not in _FRAMEWORKS
    ]
    own = (it for it in lines if not {"site-packages", "dist-packages"} & set(Path(it).parts))
    return next(own, next(iter(lines), ""))


def _package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]
