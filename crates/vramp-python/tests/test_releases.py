"""Installing on a PyTorch that is too new, and what installing sets in the environment."""

import os

import pytest
from rig import finish, start

# It changes the version as PyTorch's import ends, which is before vramp looks at it.
AS_A_LATER_RELEASE = """
import sys
from importlib.machinery import SourceFileLoader

def exec_module(self, module, original=SourceFileLoader.exec_module):
    original(self, module)
    if module.__name__ == "torch":
        module.__version__ = "2.17.0"

SourceFileLoader.exec_module = exec_module
import torch, vramp
print(torch.ones(8).cuda().cpu().sum().item(), torch.cuda.get_allocator_backend())
"""


@pytest.mark.usefixtures("cuda")
def test_a_script_goes_on_under_pytorchs_allocator_if_pytorch_is_too_new(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(AS_A_LATER_RELEASE)
    output, errors = finish(start("-m", "vramp", script))
    assert output == "8.0 native\n"
    assert errors.count("vramp supports PyTorch 2.10 to 2.16, and this is 2.17.0") == 1, errors


@pytest.mark.parametrize(("chosen", "expected"), [(None, "0"), ("1", "1")])
def test_nccl_registers_no_captured_buffers_unless_the_user_asks(monkeypatch, chosen, expected):
    monkeypatch.delitem(os.environ, "NCCL_GRAPH_REGISTER")
    variables = {"NCCL_GRAPH_REGISTER": chosen} if chosen else {}
    # NCCL reads C's environment, not Python's copy of it.
    script = (
        "import ctypes, vramp\n"
        "vramp.torch.install()\n"
        "getenv = ctypes.CDLL(None).getenv\n"
        "getenv.restype = ctypes.c_char_p\n"
        "print(getenv(b'NCCL_GRAPH_REGISTER').decode())"
    )
    assert finish(start("-c", script, **variables))[0] == f"{expected}\n"
