"""A drop-in CUDA memory allocator for PyTorch and CuPy.

Call `vramp.torch.install()` or `vramp.cupy.install()` before the first use of the GPU, or run an
unchanged script with `python -m vramp script.py`. Importing any of this starts no CUDA context.
"""

from vramp import cupy, torch
from vramp._library import InstallError, include_dir, library_path
from vramp._regions import RegionStats, SleepError, region, regions, release_backups, sleep, wake
from vramp._spill import SpillStats, cold, no_spill, spill_stats, unspill

__all__ = [
    "InstallError",
    "RegionStats",
    "SleepError",
    "SpillStats",
    "cold",
    "cupy",
    "include_dir",
    "library_path",
    "no_spill",
    "region",
    "regions",
    "release_backups",
    "sleep",
    "spill_stats",
    "torch",
    "unspill",
    "wake",
]
