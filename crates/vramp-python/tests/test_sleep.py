"""Regions under PyTorch: sleeping, waking, and what must not be lost."""

import itertools
import json
import pickle
import resource
import signal
import threading
from pathlib import Path

import pytest
import torch
import vramp
from rig import (
    MIB,
    SCRIPTS,
    PlugIn,
    empty,
    filled,
    finish,
    has_classic_handle,
    limit_to,
    scribble,
    segment_of,
    start,
    values,
)
from vramp import _command

pytestmark = pytest.mark.usefixtures("cuda")
SIZE = 20 * MIB
NUMBERS = itertools.count()


@pytest.fixture
def tags():
    """Two new tags, whose regions are woken at the end."""
    yield [f"region {next(NUMBERS)}" for _ in range(2)]
    torch.cuda.set_per_process_memory_fraction(1.0)
    vramp.wake()


def filled_in(tag, size, value, **options):
    with vramp.region(tag, **options):
        return filled(size, value)


def free_memory():
    return torch.cuda.mem_get_info()[0]


@pytest.mark.parametrize("backup", ["host", "pinned", "file", "none"])
def test_the_driver_gets_all_back_and_tensors_return_where_they_were(tags, backup, tmp_path):
    where = {"file": tmp_path, "none": False}.get(backup, True)
    outside = filled(SIZE, 3)
    tensors = [filled_in(tags[0], 700, 1, backup=where), filled_in(tags[0], 3 * SIZE, 2)]
    filled_in(tags[0], SIZE, 0)
    vramp.sleep(tags[0])
    vramp.wake(tags[0])
    awake, free, reserved = vramp.regions()[tags[0]], free_memory(), torch.cuda.memory_reserved()
    for _ in range(2):
        vramp.sleep(tags[0], keep_pinned=backup == "pinned")
    saved = 0 if backup == "none" else 1024 + 3 * SIZE
    assert vramp.regions()[tags[0]] == vramp.RegionStats(
        True, 1024 + 3 * SIZE, 0, awake.reserved_bytes, saved
    )
    assert free_memory() - free >= reserved - torch.cuda.memory_reserved() == awake.reserved_bytes
    assert (segment_of(tensors[1])["region"], segment_of(tensors[1])["is_asleep"]) == (
        tags[0],
        True,
    )
    assert values(outside.clone()) == {3} and not segment_of(outside)["is_asleep"]
    for _ in range(2):
        vramp.wake(tags[0])
    assert [values(it) for it in tensors] == ([{0}, {0}] if backup == "none" else [{1}, {2}])
    assert vramp.regions()[tags[0]].backup_bytes == (saved if backup == "pinned" else 0)
    vramp.release_backups()
    assert vramp.regions()[tags[0]] == awake


def test_regions_nest_belong_to_a_thread_and_wake_one_by_one(tags):
    found = []
    with vramp.region(tags[0]):
        with vramp.torch.plain_memory():
            found.append(empty(SIZE))
        first, second = filled(SIZE, 1), filled_in(tags[1], SIZE, 2)
        found.append(filled_in(None, SIZE, 3))
        other = threading.Thread(target=lambda: found.append(empty(SIZE)))
        other.start()
        other.join()
    assert [segment_of(it)["region"] for it in [first, second, *found]] == [*tags, None, None, None]
    assert has_classic_handle(found[0])
    vramp.sleep()
    vramp.wake(tags[1])
    assert values(second) == {2} and vramp.regions()[tags[0]].is_asleep
    with pytest.raises(RuntimeError, match=f"{tags[0]}.* is asleep: wake it first"):
        filled_in(tags[0], 8, 1)
    del first
    torch.cuda.empty_cache()
    assert vramp.regions()[tags[0]].sleeping_bytes == 0


def test_a_backward_pass_allocates_in_the_region_of_its_caller(tags):
    class Copy(torch.autograd.Function):
        forward = staticmethod(lambda _, tensor: tensor.clone())
        backward = staticmethod(lambda _, gradient: gradient.clone())

    leaf, gradient = torch.ones(1024).cuda().requires_grad_(), torch.ones(1024).cuda()
    with vramp.region(tags[0]):
        Copy.apply(leaf).backward(gradient)
    assert segment_of(leaf.grad)["region"] == tags[0] and torch.autograd.is_multithreading_enabled()


def test_graphs_and_pools_made_in_a_region_sleep_with_it_and_aliases_return(tags):
    graph, pool, plug_in = torch.cuda.CUDAGraph(), torch.cuda.MemPool(), PlugIn()
    own = torch.cuda.MemPool(plug_in.allocator)
    with vramp.region(tags[0]):
        kept = [filled(SIZE, 1) for _ in range(6)][::2]
        limit_to(torch.cuda.memory_reserved())
        joined = filled(3 * SIZE, 4)
        limit_to(torch.cuda.mem_get_info()[1])
        with torch.cuda.graph(graph):
            output = joined.clone().clone()
        with torch.cuda.use_mem_pool(pool):
            pooled = filled(SIZE, 5)
        with torch.cuda.use_mem_pool(own):
            foreign = filled(SIZE, 6)
    vramp.sleep(tags[0])
    assert torch.cuda.memory_reserved() <= SIZE + 2 * MIB and values(foreign) == {6}
    with (
        vramp.region(tags[0]),
        torch.cuda.use_mem_pool(pool),
        pytest.raises(RuntimeError, match="asleep"),
    ):
        empty(8)
    copy = torch.empty(2 * SIZE, dtype=torch.uint8)
    assert vramp._regions.read_backup(joined.data_ptr() + 5, copy.nbytes, copy.data_ptr())
    vramp.wake()
    graph.replay()
    assert [values(it) for it in [copy, output, pooled, *kept]] == [{4}, {4}, {5}, {1}, {1}, {1}]
    del pooled, foreign, pool, own


def test_listed_tensors_are_not_backed_up(tags):
    kept, dropped = filled_in(tags[0], SIZE, 1), filled_in(tags[0], SIZE, 2)
    vramp.sleep(tags[0], discard=[dropped[5:]])
    assert vramp.regions()[tags[0]].backup_bytes == SIZE
    vramp.wake()
    assert (values(kept), values(dropped)) == ({1}, {0})
    for discard in (True, [tags[0]]):
        scribble(kept)
        vramp.sleep(tags[0], discard=discard)
        vramp.wake()
        assert values(kept) == {0}


def test_tensors_as_long_as_a_workspace_stay_in_their_region(tags):
    with vramp.region(tags[0]):
        for size in (MIB, 8 * MIB + 128 * 1024, 32 * MIB):
            tensors = [empty(size), empty(0).resize_(size), empty(8)]
            tensors[2].untyped_storage().resize_(size)
            assert {segment_of(it)["region"] for it in tensors} == {tags[0]}


def test_everything_sleeps_in_a_program_that_names_no_region():
    script = """if True:
        import pytest, torch, vramp
        from rig import MIB, empty, filled, values
        pytest.raises(vramp.SleepError, vramp.sleep, everything=True).match("not installed")
        vramp.torch.install()
        source, graph = filled(30 * MIB, 1), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            output = source.clone()
        pytest.raises(vramp.SleepError, vramp.sleep).match("no region .* everything")
        vramp.sleep(everything=True)
        pytest.raises(RuntimeError, empty, 8).match("asleep")
        print(torch.cuda.memory_reserved(), vramp.regions()[None].is_asleep)
        vramp.wake()
        graph.replay()
        print(values(output))
        with vramp.torch.plain_memory():
            kept, _ = empty(30 * MIB), empty(40 * MIB).shape
        with pytest.warns(match=f"{30 * MIB} bytes stay awake"):
            vramp.sleep(everything=True)"""
    assert finish(start("-c", script))[0] == "0 True\n{1}\n"


def test_a_full_disk_leaves_every_region_awake(tags, tmp_path):
    tensors = (
        filled_in(tags[0], SIZE, 1, backup=False),
        filled_in(tags[1], SIZE, 2, backup=tmp_path),
    )
    before, handler = (
        resource.getrlimit(resource.RLIMIT_FSIZE),
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN),
    )
    resource.setrlimit(resource.RLIMIT_FSIZE, (SIZE // 2, before[1]))
    try:
        pytest.raises(vramp.SleepError, vramp.sleep, *tags).match(
            "cannot keep a backup of 20.0 MiB"
        )
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
        signal.signal(signal.SIGXFSZ, handler)
    assert [values(it) for it in [*tensors, filled_in(tags[0], 8, 3)]] == [{1}, {2}, {3}]


def test_a_wake_with_no_room_says_what_all_its_regions_lack_and_a_later_one_works(tags):
    tensors = [filled_in(tag, 2 * SIZE, 1) for tag in tags]
    vramp.sleep(*tags)
    rival = empty(3 * SIZE)
    limit_to(torch.cuda.memory_reserved() + 3 * SIZE)
    pytest.raises(torch.OutOfMemoryError, vramp.wake).match(
        "80.0 MiB, of which 20.0 MiB is missing"
    )
    assert all(vramp.regions()[tag].is_asleep for tag in tags)
    del rival
    vramp.wake()
    assert [values(it) for it in tensors] == [{1}, {1}]


def test_misuse_is_a_clear_error(tags, tmp_path):
    tensor = filled_in(tags[0], SIZE, 1)
    for call in (vramp.sleep, vramp.wake, vramp.release_backups):
        pytest.raises(vramp.SleepError, call, tags[0], "wieghts").match('no region "wieghts", only')
    pytest.raises(TypeError, vramp.sleep, tags)
    pytest.raises(ValueError, filled_in, "", 8, 1)
    pytest.raises(vramp.SleepError, filled_in, tags[0], 8, 1, backup=False).match("another backup")
    pytest.raises(vramp.SleepError, filled_in, tags[1], 8, 1, backup=tmp_path / "no").match(
        "no folder"
    )
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = tensor.clone()
        pytest.raises(vramp.SleepError, vramp.sleep).match("being captured")
    graph.replay()
    assert values(output) == {1}
    with vramp.region(tags[1]):
        vramp.sleep(tags[1])
        pytest.raises(RuntimeError, empty, 8).match("asleep")


@pytest.mark.parametrize("runner", [[], pytest.param(["plain"], marks=pytest.mark.gpu)])
def test_memory_that_another_process_has_open_does_not_sleep(runner):
    output, _ = finish(start("-m", "vramp", SCRIPTS / "sleeping_sender.py", *runner))
    assert output == "slept\n"


def test_a_handle_that_nobody_opens_is_overruled_on_request():
    script = """if True:
        import pytest, torch, vramp
        vramp.torch.install()
        with vramp.region("sent"):
            torch.multiprocessing.reductions.reduce_tensor(torch.empty(8, device="cuda"))
        pytest.raises(vramp.SleepError, vramp.sleep).match("force=True")
        vramp.sleep(force=True)"""
    finish(start("-c", script))


def test_a_snapshot_of_sleeping_memory_gives_a_report(tags, tmp_path):
    torch.cuda.memory._record_memory_history(stacks="python")
    tensors = [filled_in(tags[0], SIZE, 1) for _ in range(2)]
    vramp.sleep(tags[0])
    del tensors[0]
    torch.cuda.empty_cache()
    snapshot = torch.cuda.memory._snapshot()
    for traces, expected in [
        (snapshot["device_traces"], "was asleep at the end"),
        ([], f'"asleep":[[null,{SIZE}]]'),
    ]:
        (tmp_path / "job.pickle").write_bytes(pickle.dumps({**snapshot, "device_traces": traces}))
        assert (
            _command.run("report", f"{tmp_path}/job.pickle", "-o", f"{tmp_path}/page.html") is None
        )
        assert expected in (tmp_path / "page.html").read_text()


@pytest.mark.gpu
def test_a_sleeping_region_takes_no_workspace_or_seed_with_it(tags):
    side, graphs = torch.cuda.Stream(), [torch.cuda.CUDAGraph() for _ in range(2)]

    def work():
        matrix = torch.rand(2048, 2048, device="cuda")
        return torch.nn.functional.linear(matrix @ matrix, matrix, matrix[0]).sum()

    with torch.cuda.stream(side):
        with vramp.region(tags[0]):
            work()
            with torch.cuda.graph(graphs[0], stream=side):
                work()
        assert vramp.regions()[tags[0]].allocated_bytes == 0
        with torch.cuda.graph(graphs[1], stream=side):
            total = work()
        vramp.sleep(tags[0])
        graphs[1].replay()
        assert total.item() > 0 and work().item() > 0


@pytest.mark.gpu
def test_the_example_has_the_same_losses_with_and_without_sleep():
    example = Path(__file__).parent.parent / "examples" / "alternate.py"
    runs = [start(example, *flags) for flags in ([], ["--no-sleep"])]
    asleep, awake = (json.loads(finish(it)[0]) for it in runs)
    print(asleep, awake)
    assert asleep["losses"] == awake["losses"] and len(set(asleep["losses"])) > 1
    assert asleep["peak_reserved_gib"] <= asleep["limit_gib"] < awake["peak_requested_gib"]
