"""Whole processes: installing, running scripts, sharing tensors and exiting."""

import json
import subprocess

import pytest
from rig import SCRIPTS, finish, start
from vramp import _command


def test_importing_loads_nothing_and_a_script_gets_its_arguments(tmp_path):
    script = tmp_path / "plain.py"
    script.write_text(
        "import sys, vramp.torch, vramp.cupy\n"
        "print(__name__, sys.argv[1:], sys.path[0], 'torch' in sys.modules)\n"
        "print('libcuda.so' in open('/proc/self/maps').read())\n"
        "sys.exit(7)"
    )
    output, _ = finish(start("-m", "vramp", "--local-rank=1", script, "-x"), status=7)
    assert output == f"__main__ ['--local-rank=1', '-x'] {tmp_path} False\nFalse\n"
    assert finish(start("-m", "vramp", "-m", "base64", script))[0].startswith("aW1wb3J0")


@pytest.mark.parametrize(
    ("arguments", "settings", "cause"),
    [
        ([], "", "expected a script"),
        (["absent.py"], "", "there is no file absent.py"),
        (["-m", "torch.distributed.run"], "", "the ranks would run without vramp"),
        (["-m", "base64"], "limt:1GiB", "VRAMP_CONF: unknown key `limt`"),
    ],
)
def test_the_runner_refuses_with_the_cause(arguments, settings, cause):
    assert cause in finish(start("-m", "vramp", *arguments, VRAMP_CONF=settings), status=2)[1]


@pytest.mark.usefixtures("cuda")
def test_each_refusal_to_install_leaves_pytorchs_allocator_working(tmp_path):
    output, _ = finish(start(SCRIPTS / "refusals.py", VRAMP_CACHE_DIR=str(tmp_path)))
    causes = ["this is 2.9.1: upgrade PyTorch", "this is 2.17.0.dev1: upgrade vramp"]
    causes += ["not built for CUDA", "not on the PATH", "did not compile"]
    causes += ["unknown key", "CUDA has started already", "native"]
    lines = output.splitlines()
    assert len(lines) == len(causes) and all(map(str.__contains__, lines, causes)), output


@pytest.mark.usefixtures("cuda")
def test_the_drivers_own_pool_is_refused(tmp_path):
    script = tmp_path / "script.py"
    script.write_text("import torch\ntorch.ones(8).cuda()")
    _, errors = finish(start("-m", "vramp", script, VRAMP_CONF="strategy:driver-pool"), status=1)
    assert "does not offer the strategy" in errors[errors.rindex("Error: ") :], errors


def test_ranks_that_start_together_compile_once(tmp_path):
    from vramp._shim import build

    compiler = tmp_path / "compiler"
    steps = [f"echo >> {tmp_path}/runs", "sleep 1", f'cp {build()} "${{@: -1}}"']
    compiler.write_text("\n".join(["#!/usr/bin/env bash", *steps]))
    compiler.chmod(0o755)
    script = tmp_path / "installs_first.py"
    script.write_text(
        "import vramp\nvramp.torch.install()\nimport torch\nprint(torch.cuda.is_initialized())"
    )
    variables = {"CXX": str(compiler), "VRAMP_CACHE_DIR": str(tmp_path / "cache")}
    ranks = [start(*runner, script, **variables) for runner in ([], ["-m", "vramp"])]
    assert [finish(rank)[0] for rank in ranks] == ["False\n"] * 2
    assert (tmp_path / "runs").read_text() == "\n"


@pytest.mark.usefixtures("cuda")
def test_tensors_pass_to_a_spawned_process_and_back():
    assert finish(start("-m", "vramp", SCRIPTS / "sharing.py"))[0] == "shared\n"


@pytest.mark.usefixtures("cuda")
def test_an_unchanged_script_keeps_its_settings_is_recorded_and_exits_cleanly(tmp_path):
    trace = tmp_path / "trace.csv"
    variables = {"PYTORCH_ALLOC_CONF": "backend:native", "VRAMP_CONF": f"record:{trace}"}
    variables["PYTORCH_ALLOC_CONF"] += ",per_process_memory_fraction:0.01,expandable_segments:True"
    variables["PYTORCH_ALLOC_CONF"] += ",pinned_reserve_segment_size_mb:64"
    output, errors = finish(start("-m", "vramp", SCRIPTS / "untidy.py", **variables))
    assert errors.count("Warning") == 1 and "no effect under vramp: backend" in errors, errors

    command = _command.find()
    replay = subprocess.check_output([command, "replay", "--backend", "sim", "--json", trace])
    assert json.loads(replay)["peak_requested_bytes"] == int(output)
    assert {"share", "begin", "finish"} <= {row.split(",")[0] for row in trace.read_text().split()}
