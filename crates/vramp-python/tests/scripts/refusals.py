"""Prints the first line of each refusal to install, then uses PyTorch's own allocator."""

import os
from unittest.mock import patch

import torch
import vramp


def attempt():
    try:
        vramp.torch.install()
    except vramp.InstallError as error:
        print(str(error).splitlines()[0])


os.environ.pop("NCCL_GRAPH_REGISTER", None)
for obstacle in [
    patch.object(torch, "__version__", "2.9.1"),
    patch.object(torch, "__version__", "2.17.0.dev1"),
    patch.object(torch.version, "cuda", None),
    patch.dict(os.environ, CXX="no-such-compiler"),
    patch.dict(os.environ, CXX="false"),
    patch.dict(os.environ, VRAMP_CONF="limt:1GiB"),
]:
    with obstacle:
        attempt()
early = torch.ones(8).cuda()
attempt()
assert early.clone().cpu().sum() == 8 and not vramp.torch.is_installed()
assert "NCCL_GRAPH_REGISTER" not in os.environ
print(torch.cuda.get_allocator_backend())
