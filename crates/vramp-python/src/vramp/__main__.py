"""Runs an unchanged script with vramp as the allocator of PyTorch and CuPy."""

import builtins
import os
import runpy
import sys
from importlib.machinery import SourceFileLoader
from types import ModuleType
from typing import NoReturn

from vramp import _children, _library

_USAGE = """usage: python -m vramp [--report PAGE] script.py [arguments]
       python -m vramp [--report PAGE] -m module [arguments]
       torchrun [options] -m vramp [--report PAGE] script.py [arguments]

--report PAGE  when PyTorch or CuPy runs out of memory, write an HTML page that says why;
               {pid} and {device} in its name are filled in"""
_LAUNCHERS = ("torch.distributed.run", "torch.distributed.launch", "torchrun")


def main(arguments: list[str]) -> None:
    """Returns when the script does."""
    # torch.distributed.launch puts the script's first argument ahead of all others.
    rank = arguments[:1] if arguments and arguments[0].startswith("--local-rank=") else []
    page, arguments = _take_page(arguments[len(rank) :])
    match arguments:
        case ["-h" | "--help", *_]:
            print(f"{__doc__}\n\n{_USAGE}")
        case ["-m", module, *rest]:
            _prepare(module, rank + rest, page)
            runpy.run_module(module, run_name="__main__", alter_sys=True)
        case [script, *rest] if not script.startswith("-"):
            if not os.path.exists(script):
                _refuse(f"there is no file {script}")
            _prepare(script, rank + rest, page)
            _run_script(script)
        case _:
            _refuse(f"expected a script or a module\n{_USAGE}")


def _take_page(arguments: list[str]) -> tuple[str | None, list[str]]:
    """The value of a leading `--report`, and the arguments after it."""
    match arguments:
        case ["--report", page, *rest] if not page.startswith("-"):
            return page, rest
        case [flag, *rest] if flag.startswith("--report="):
            return flag.removeprefix("--report="), rest
    return None, arguments


def _refuse(message: str) -> NoReturn:
    print(f"vramp: {message}", file=sys.stderr)
    sys.exit(2)


def _prepare(program: str, arguments: list[str], page: str | None) -> None:
    if os.path.basename(program) in _LAUNCHERS:
        _refuse("the ranks would run without vramp: use torchrun [options] -m vramp script.py")
    try:
        _library.check_settings()
        if page is not None:
            from vramp import _report

            _report.ask_for(page)
    except _library.InstallError as error:
        _refuse(str(error))
    sys.argv = [program, *arguments]
    _children.follow_all()


def _run_script(script: str) -> None:
    if not os.path.isfile(script) or script.endswith((".pyc", ".pyz", ".zip")):
        runpy.run_path(script, run_name="__main__")
        return
    # Not through runpy, which takes the script out of `sys.modules` before its threads have ended.
    path = os.path.abspath(script)
    loader, module = SourceFileLoader("__main__", path), ModuleType("__main__")
    vars(module).update(__file__=path, __loader__=loader, __builtins__=builtins)
    if not getattr(sys.flags, "safe_path", False):
        sys.path[0] = os.path.dirname(os.path.realpath(script))
    sys.modules["__main__"] = module
    exec(loader.source_to_code(loader.get_data(path), path), vars(module))  # noqa: S102


if __name__ == "__main__":
    main(sys.argv[1:])
