"""`python -m vramp --report`: the page that a refused request leaves."""

import json
import signal
from textwrap import dedent

import pytest
from rig import MIB, finish, start

pytestmark = pytest.mark.usefixtures("cuda")

PRELUDE = """\
import gc, os, sys, threading, torch, weakref
def mib(count): return dict(size=[count << 20], dtype=torch.uint8, device="cuda")
"""


def run(folder, script, status, page="oom.html"):
    """Runs `script`, whose first line is line 3, under a limit of 400 MiB. Returns its errors."""
    path = folder / "train.py"
    path.write_text(PRELUDE + dedent(script).lstrip("\n"))
    process = start("-m", "vramp", "--report", folder / page, path, VRAMP_CONF="limit:400MiB")
    return finish(process, status)[1]


def read(page):
    """The only view and the only moment of a page."""
    data = json.loads(page.read_text().partition('type="application/json">')[2].partition("<")[0])
    [view], [moment] = data["views"], data["moments"]
    return view, moment


def line_of(labelled):
    return int(labelled["label"]["own"].rpartition("train.py:")[2].split()[0])


def test_the_page_names_the_request_and_the_holders_also_when_a_block_is_stitched(tmp_path):
    script = """
        kept = [torch.empty(**mib(60)) for _ in range(6)]
        del kept[::2]
        stitched = torch.empty(**mib(150))
        torch.empty(**mib(100))
    """
    errors = run(tmp_path, script, status=1)
    assert "torch.OutOfMemoryError" in errors and f"{tmp_path}/oom.html says why" in errors

    view, moment = read(tmp_path / "oom.html")
    refusal = moment["refusal"]
    assert (refusal["bytes"], line_of(refusal["stack"])) == (100 * MIB, 6)
    assert refusal["verdict"]["cause"] == "limit" and "the limit is 400" in refusal["message"]
    assert [(line_of(it), it["bytes"] // MIB) for it in moment["groups"]] == [(3, 180), (5, 150)]
    assert view["name"] == "vramp" and 330 * MIB <= view["maps"][0]["reserved"] <= 400 * MIB


def test_the_last_of_several_refusals_is_shown_and_one_in_the_backward_pass_has_its_line(tmp_path):
    script = """
        for count in range(500, 503):
            try:
                torch.empty(**mib(count))
            except torch.OutOfMemoryError:
                pass
        weight = torch.empty(300 << 18, device="cuda", requires_grad=True)
        part = weight[:1]
        part.backward(torch.empty_like(part))
    """
    assert run(tmp_path, script, status=1).count("says why") == 1
    refusal = read(tmp_path / "oom.html")[1]["refusal"]
    assert (refusal["bytes"], line_of(refusal["stack"])) == (300 * MIB, 10)


def test_a_child_that_is_killed_at_once_has_left_its_page(tmp_path):
    script = f"""
        def work():
            try:
                torch.empty(**mib(1 << 20))
            finally:
                os.kill(os.getpid(), {signal.SIGKILL:d})

        if __name__ == "__main__":
            child = torch.multiprocessing.get_context("spawn").Process(target=work)
            child.start()
            child.join()
            assert child.exitcode == {-signal.SIGKILL:d} and not torch.cuda.is_initialized()
    """
    run(tmp_path, script, status=0, page="oom-{pid}-{device}.html")
    [page] = tmp_path.glob("oom-[0-9]*-0.html")
    assert read(page)[1]["refusal"]["verdict"]["title"] == "too large a request"


def test_a_script_keeps_its_own_history_and_a_handled_refusal_keeps_no_tensor(tmp_path):
    script = """
        def step():
            global weak
            tensor = torch.empty(**mib(10))
            weak = weakref.ref(tensor)
            torch.empty(**mib(500))

        torch.cuda.memory._record_memory_history(stacks="python")
        gc.disable()
        try:
            step()
        except torch.OutOfMemoryError:
            pass
        actions = {it["action"] for it in torch.cuda.memory._snapshot()["device_traces"][0]}
        assert weak() is None and {"alloc", "oom", "free_completed"} <= actions, actions
    """
    run(tmp_path, script, status=0)
    assert [line_of(it) for it in read(tmp_path / "oom.html")[1]["groups"]] == [5]


def test_a_thread_that_outlives_the_main_one_gets_its_error_and_its_page(tmp_path):
    script = """
        def work():
            threading.main_thread().join()
            sys.stderr = None
            try:
                torch.empty(**mib(500))
            except torch.OutOfMemoryError:
                os._exit(7)

        torch.empty(**mib(1))
        threading.Thread(target=work).start()
    """
    assert "says why" in run(tmp_path, script, status=7)
    assert line_of(read(tmp_path / "oom.html")[1]["refusal"]["stack"]) == 7


def test_a_job_that_fits_leaves_no_page_and_a_page_that_fails_leaves_the_error(tmp_path):
    script = f"""
        torch.empty(**mib(10))
        assert os.listdir({str(tmp_path)!r}) == ["train.py"]
        open({str(tmp_path / "oom.html")!r}, "w").write("mine")
        torch.empty(**mib(500))
    """
    errors = run(tmp_path, script, status=1)
    assert "torch.OutOfMemoryError" in errors and "vramp: no report" in errors
    assert (tmp_path / "oom.html").read_text() == "mine"


@pytest.mark.parametrize(
    ("page", "cause"),
    [
        ("train.py", "no page that vramp wrote"),
        ("absent/a.html", "No such file"),
        ("{rank}.html", "but not {rank}"),
    ],
)
def test_a_page_that_cannot_be_written_is_refused_before_the_job_starts(tmp_path, page, cause):
    assert cause in run(tmp_path, "raise SystemExit(7)", status=2, page=page)


def test_without_the_flag_the_error_gives_the_cause_and_the_flag():
    script = PRELUDE + "torch.empty(**mib(500))"
    process = start(
        "-c", "import vramp; vramp.torch.install()\n" + script, VRAMP_CONF="limit:400MiB"
    )
    errors = finish(process, 1)[1]
    assert "The cause is a limit. Raise it to about 500" in errors and "--report oom.html" in errors


def test_cupys_snapshot_gives_the_same_page_without_pytorchs_help(tmp_path):
    script = """
        import functools; from vramp import _cupy_refusals, _library, _report; torch.cuda.synchronize()
        watcher = _cupy_refusals.Watcher(functools.partial(_report._explain, os.environ["VRAMP_REPORT"]))
        # The pool's frame is not the user's, wherever the package is installed.
        in_pool = eval(compile("lambda call, *args: call(*args)", "/any/pool.py", "eval"), {"__name__": "vramp._cupy_pool"})
        in_pool(watcher.note_allocation, _library.load().vramp_malloc(330 << 20, 0, None))
        _library.load().vramp_malloc(100 << 20, 0, None) or in_pool(watcher.note_refusal, 0, 100 << 20, 0, 1 << 30)
    """
    run(tmp_path, script, status=0)
    moment = read(tmp_path / "oom.html")[1]
    assert (line_of(moment["refusal"]["stack"]), moment["refusal"]["verdict"]["cause"]) == (
        8,
        "limit",
    )
    assert [(line_of(it), it["bytes"] // MIB) for it in moment["groups"]] == [(7, 330)]


@pytest.mark.gpu
def test_a_cupy_script_gets_its_page(tmp_path):
    pytest.importorskip("cupy")
    script = """
        import cupy
        kept = cupy.empty(330 << 20, "u1")
        cupy.empty(100 << 20, "u1")
    """
    assert "says why" in run(tmp_path, script, status=1)
    moment = read(tmp_path / "oom.html")[1]
    assert line_of(moment["refusal"]["stack"]) == 5
    assert [(line_of(it), it["bytes"] // MIB) for it in moment["groups"]] == [(4, 330)]


@pytest.mark.gpu
def test_a_compiled_training_job_is_told_its_own_line_and_not_generated_code(tmp_path):
    script = """
        model = torch.nn.Sequential(torch.nn.Linear(1024, 4096), torch.nn.GELU()).cuda()
        loss_of = torch.compile(lambda batch: model(batch).square().mean(), dynamic=True)
        for rows in (64, 32768):
            loss_of(torch.randn(rows, 1024, device="cuda")).backward()
    """
    assert "out of memory" in run(tmp_path, script, status=1)
    refusal = read(tmp_path / "oom.html")[1]["refusal"]
    assert refusal["bytes"] == 512 * MIB and line_of(refusal["stack"]) in (4, 6)
