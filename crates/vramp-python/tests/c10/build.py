"""Usage: build.py FOLDER LIBRARY

Builds the program `c10-checks` in FOLDER, against this Python's PyTorch and vramp's C LIBRARY.
It finds its libraries beside itself, where this puts a link to each.
"""

import subprocess
import sys
from pathlib import Path

import torch
from vramp import _shim


def build(folder: Path, library: Path) -> Path:
    """Returns the program. Any warning is an error, in the shim's headers too."""
    libraries = [
        *(Path(torch.__file__).parent / "lib" / name for name in ("libc10.so", "libc10_cuda.so")),
        _cuda_runtime(),
        library,
    ]
    for path in libraries:
        (folder / path.name).symlink_to(path.absolute())
    program = folder / "c10-checks"
    command = _shim.compiler_for(Path(__file__).with_name("checks.cpp"))
    command += ["-O1", "-s", "-Wextra", "-Werror", f"-I{_shim._SOURCES}", f"-L{folder}"]
    command += [*(f"-l:{path.name}" for path in libraries), "-ldl", "-pthread"]
    subprocess.run([*command, "-Wl,-rpath,$ORIGIN", "-o", program], check=True)
    return program


def _cuda_runtime() -> Path:
    """The one that importing PyTorch has loaded."""
    lines = Path("/proc/self/maps").read_text().splitlines()
    mapped = (Path(line.split(maxsplit=5)[-1]) for line in lines)
    path = next(it for it in mapped if it.name.startswith("libcudart.so"))
    # The program asks for it by its soname, which has only the major version.
    return path.with_name(".".join(path.name.split(".")[:3]))


if __name__ == "__main__":
    build(*map(Path, sys.argv[1:]))
