"""A drop-in CUDA memory allocator for PyTorch and CuPy.

Call `vramp.torch.install()` or `vramp.cupy.install()` before the first use of the GPU, or run an
unchanged script with `python -m vramp script.py`. Importing any of this starts no CUDA context.
"""

from vramp import cupy, torch
from vramp._library import InstallError, include_dir, library_path
from vramp._regions import RegionStats, SleepError, region, regions, release_backups, sleep, wake

__all__ = [
    "InstallError",
    "RegionStats",
    "SleepError",
    "cupy",
    "include_dir",
    "library_path",
    "region",
    "regions",
    "release_backups",
    "sleep",
    "torch",
    "wake",
]
