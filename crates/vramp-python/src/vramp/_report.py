"""`python -m vramp --report PAGE`: a page that explains the latest refused request.

The page is written before the script gets its error, and not at exit. A rank that has run out of
memory often never exits by itself: it hangs in a collective, or its launcher kills it.
"""

import contextlib
import functools
import os
import pickle
import re
import tempfile
from pathlib import Path

from vramp import _command, _refusals
from vramp._cupy_refusals import Watcher
from vramp._library import InstallError

# It names the page for this process and for its children.
_VARIABLE = "VRAMP_REPORT"


def ask_for(page: str) -> None:
    """Makes this process and its children write `page` when PyTorch or CuPy is refused memory.

    Raises:
        InstallError: the page could not be written. The user learns that now, not hours later.
    """
    if unknown := re.search(r"\{\w+\}", _filled_in(page, device=0)):
        raise InstallError(f"--report fills in {{pid}} and {{device}}, but not {unknown[0]}")
    page = os.path.abspath(page)
    if failure := _command.run("check-page", _filled_in(page, device=0)):
        raise InstallError(failure)
    os.environ[_VARIABLE] = page


def watch(framework: str) -> None:
    """Starts to watch a framework that has just got vramp, if a page was asked for."""
    page = os.environ.get(_VARIABLE)
    if page and framework == "torch":
        _refusals.watch_torch(functools.partial(_explain, page))
    elif page:
        import cupy

        cupy.get_default_memory_pool().watch(Watcher(functools.partial(_explain, page)))


def _explain(page: str, refusal: _refusals.Refusal) -> None:
    page = _filled_in(page, refusal.device)
    try:
        failure = _write(page, refusal)
    except TimeoutError:
        # An `OSError` too, but one that the script's own signal handler raises.
        raise
    except (OSError, RuntimeError) as error:
        # Raising it would hide the `OutOfMemoryError`, which the script may want to handle.
        failure = str(error)
    _say_once(f"no report: {failure}" if failure else f"out of memory; {page} says why")


def _write(page: str, refusal: _refusals.Refusal) -> str | None:
    """Returns why the command failed, if it did."""
    with tempfile.TemporaryDirectory(prefix="vramp-") as folder:
        # The page takes its title from this name.
        snapshot = Path(folder, f"process {os.getpid()}, GPU {refusal.device}")
        snapshot.write_bytes(pickle.dumps(refusal.take_snapshot()))
        return _command.run("report", str(snapshot), "-o", page)


def _filled_in(page: str, device: int) -> str:
    return page.replace("{pid}", str(os.getpid())).replace("{device}", str(device))


@functools.cache
def _say_once(message: str) -> None:
    # Straight to the descriptor, since the script may have closed or replaced `sys.stderr`.
    with contextlib.suppress(OSError):
        os.write(2, os.fsencode(f"vramp: {message}\n"))
