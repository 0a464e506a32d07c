"""What serving engines and NCCL ask of the allocator."""

from importlib.util import find_spec

import pytest
from rig import SCRIPTS, finish, start

pytestmark = pytest.mark.usefixtures("cuda")


@pytest.mark.parametrize("arguments", [["vllm"], ["vllm", "sleep"], ["sglang"]], ids="-".join)
def test_an_engine_starts_captures_serves_and_takes_weights(arguments):
    output, _ = finish(start("-m", "vramp", SCRIPTS / "engine.py", *arguments))
    assert output == "served under vramp\n"


@pytest.mark.gpu
@pytest.mark.parametrize("registers_all", ["0", "1"])
def test_nccl_registers_segments_and_symmetric_memory_is_allocated(registers_all):
    variables = {"TORCH_NCCL_USE_TENSOR_REGISTER_ALLOCATOR_HOOK": registers_all}
    assert "registered" in finish(start("-m", "vramp", SCRIPTS / "registration.py", **variables))[0]


def needs(package):
    return pytest.mark.skipif(not find_spec(package), reason=f"needs {package}")


@pytest.mark.parametrize(
    "backend", [[], *(pytest.param([it], marks=needs("vllm")) for it in ("cumem", "vramp"))]
)
def test_vllm_sleeps_at_both_levels(cuda, backend):
    output, _ = finish(start("-m", "vramp", SCRIPTS / "vllm_sleep.py", *backend))
    assert output.endswith("woke\n")


@pytest.mark.parametrize(
    "user",
    [{}, {"TMS_INIT_ENABLE": "1", "TMS_INIT_ENABLE_CPU_BACKUP": "1"}],
    ids=["sglang", "slime"],
)
@pytest.mark.parametrize(
    "package",
    ["vramp.memory_saver", pytest.param("torch_memory_saver", marks=needs("torch_memory_saver"))],
)
def test_the_memory_saver_frees_what_it_pauses(cuda, package, user):
    output, _ = finish(start("-m", "vramp", SCRIPTS / "memory_saver.py", package, **user))
    assert output == "resumed\n"
