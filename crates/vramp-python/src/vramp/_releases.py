"""The releases of PyTorch that the shim is written for. shim/versions.h has the same range."""

import re

from vramp._library import InstallError

OLDEST = (2, 10)
NEWEST = (2, 16)


class TooNewError(InstallError):
    """The framework is of a later release than any that this vramp knows."""


def release_of(version: str) -> tuple[int, ...]:
    """The major and minor number of a version such as `2.16.0+cu132`."""
    return tuple(int(number) for number in re.findall(r"\d+", version)[:2])


def check(version: str) -> None:
    """Raises unless vramp supports this version of PyTorch."""
    oldest, newest = (".".join(map(str, release)) for release in (OLDEST, NEWEST))
    refusal = f"vramp supports PyTorch {oldest} to {newest}, and this is {version}"
    if release_of(version) > NEWEST:
        raise TooNewError(f"{refusal}: upgrade vramp, or install torch=={newest}.*")
    if release_of(version) < OLDEST:
        raise InstallError(f"{refusal}: upgrade PyTorch")
