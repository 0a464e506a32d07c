"""With the setting `spill`, what the GPU has no room for goes to the host."""

import pytest
import vramp
from rig import MIB, SCRIPTS, empty, finish, start
from vramp import _command

SCRIPT = SCRIPTS / "spilling.py"


def run(case, *arguments):
    """The case's standard error."""
    return finish(start("-m", "vramp", SCRIPT, case, *arguments, VRAMP_CONF="spill:1GiB"))[1]


def line_with(text):
    lines = SCRIPT.read_text().splitlines()
    return f"{SCRIPT}:{next(at for at, line in enumerate(lines, 1) if text in line)},"


def test_tensors_spill_with_one_warning_and_move_back(cuda, tmp_path):
    errors = run("tensors", tmp_path / "snapshot.pickle")
    assert errors.count("has spilled") == 1 and line_with("# The line of") in errors
    page = tmp_path / "page.html"
    assert _command.run("report", str(tmp_path / "snapshot.pickle"), "-o", str(page)) is None
    assert '"spilled":2' in page.read_text()


def test_an_optimizers_state_spills_in_place_of_the_activations(cuda):
    assert "cold block" in run("optimizers")


def test_a_step_that_raises_leaves_no_scope_open(cuda):
    assert "has no room for a block" in run("failed_step")


@pytest.mark.gpu
@pytest.mark.parametrize("case", ["losses", "libraries", "full_device"])
def test_kernels_work_on_spilled_memory(case):
    assert "has spilled" in run(case)


@pytest.mark.gpu
def test_cudnns_search_spills_nothing():
    assert "has spilled" not in run("cudnn_search")


@pytest.mark.gpu
def test_cupy_spills():
    pytest.importorskip("cupy")
    assert line_with("# CuPy's line") in run("cupy_arrays")


def test_without_the_setting_the_calls_change_nothing(cuda):
    with vramp.cold(), vramp.no_spill():
        tensor = empty(MIB)
    assert (vramp.unspill(), vramp.spill_stats()) == (0, vramp.SpillStats(0, 0, 0))
    with pytest.raises(ValueError, match="cannot be -1"), vramp.cold(scratch=-1):
        del tensor
