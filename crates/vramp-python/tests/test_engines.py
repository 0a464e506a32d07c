"""What serving engines and NCCL ask of the allocator."""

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
