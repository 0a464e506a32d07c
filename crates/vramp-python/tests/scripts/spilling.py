"""Runs the case that the argument names, under `python -m vramp` with a `spill` setting."""

import gc
import pickle
import sys

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
import vramp
from rig import MIB, SIMULATOR, empty, filled, limit_to, segment_of, values
from torch.multiprocessing.reductions import reduce_tensor
from vramp import _adam


def spilled():
    return vramp.spill_stats().spilled_bytes


def on_host(tensors):
    """The host bytes of the segments that they lie in, which is zero only if they have none."""
    segments = {it["address"]: it["spilled_size"] for it in map(segment_of, tensors)}
    return sum(segments.values())


def tensors():
    limit_to(100 * MIB)
    ballast = filled(60 * MIB, 1)
    with vramp.no_spill(), pytest.raises(torch.OutOfMemoryError, match="scope without spill"):
        empty(60 * MIB)
    mixed = torch.empty(60 * MIB, dtype=torch.uint8, device="cuda")  # The line of the warning.
    mixed.copy_(torch.full((60 * MIB,), 2, dtype=torch.uint8))
    assert 20 * MIB <= spilled() == on_host([mixed]) <= 22 * MIB
    assert torch.cuda.max_memory_reserved() <= 100 * MIB < torch.cuda.memory_allocated()
    with pytest.raises(torch.OutOfMemoryError, match="exceed `spill`"):
        empty(2000 * MIB)
    with pytest.raises(RuntimeError, match="spilled to the host"):
        reduce_tensor(mixed)
    with open(sys.argv[2], "wb") as file:
        pickle.dump(torch.cuda.memory._snapshot(), file)

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = mixed.clone()
    del ballast
    limit_to(200 * MIB)
    # A host page that is idle by now would be released, and not moved.
    torch.cuda.empty_cache()
    before = spilled()
    assert vramp.unspill() == before > 60 * MIB
    graph.replay()
    assert (values(mixed), values(output), spilled()) == ({2}, {2}, 0)
    torch.cuda.reset_peak_memory_stats()
    assert vramp.spill_stats() == vramp.SpillStats(0, 0, 1024 * MIB)


class Custom(torch.optim.Optimizer):
    """Keeps one tensor for each parameter, and has none of the methods of PyTorch's own."""

    def __init__(self, parameters):
        super().__init__(parameters, {})

    def step(self, closure=None):
        closure()
        for parameter in self.param_groups[0]["params"]:
            for key in ("mean", "square") if parameter not in self.state else ():
                self.state[parameter][key] = torch.empty_like(parameter)


def train(make_optimizer, limit, loaded=None):
    """A job with 80 MiB each of weights and gradients, 160 of state and 200 of activations."""
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    limit_to(limit * MIB)
    weights = [torch.empty(2 * MIB, device="cuda", requires_grad=True) for _ in range(10)]
    optimizer, activations_on_host = make_optimizer(weights), []
    if loaded:
        optimizer.load_state_dict(loaded)

    def closure():
        optimizer.zero_grad()
        activations = [empty(20 * MIB) for _ in range(10)]
        for weight in weights:
            weight.grad = torch.empty_like(weight)
        activations_on_host.append(on_host(activations + [it.grad for it in weights]))

    for _ in range(3):
        optimizer.step(closure)
    torch.cuda.empty_cache()
    return optimizer, activations_on_host


def optimizers():
    for make in (torch.optim.AdamW, Custom):
        optimizer, hot = train(make, limit=560)
        assert (hot, vramp.spill_stats().peak_spilled_bytes) == ([0, 0, 0], 0), make
        del optimizer
        optimizer, hot = train(make, limit=440)
        assert (optimizer in _adam._staged) == (make is torch.optim.AdamW)
        assert hot == [0, 0, 0] and 80 * MIB <= spilled() <= 100 * MIB, (make, hot, spilled())
        del optimizer

    optimizer, _ = train(torch.optim.AdamW, limit=560)
    saved = optimizer.state_dict()
    saved["state"] = {
        index: {key: it.cpu() for key, it in state.items()}
        for index, state in saved["state"].items()
    }
    del optimizer
    _, hot = train(torch.optim.AdamW, limit=440, loaded=saved)
    assert hot[0] > 0 and hot[1:] == [0, 0] and spilled() <= 100 * MIB, (hot, spilled())


def failed_step():
    """A search whose first step raises leaves no scope open, and a step's arguments stay as they are."""

    class Failing(torch.optim.Optimizer):
        def step(self, model):
            assert isinstance(model, torch.nn.Module)
            empty(200 * MIB)

    limit_to(100 * MIB)
    model = torch.nn.Linear(1, 1)
    optimizer = Failing(model.parameters(), {})
    try:
        with vramp.no_spill():
            optimizer.step(model)
    except torch.OutOfMemoryError:
        pass
    assert on_host([empty(200 * MIB)]) == 100 * MIB
    torch.cuda.empty_cache()
    assert on_host([empty(50 * MIB)]) == 0


def losses():
    """Adam's state is staged on the GPU in each step, but for a compiled step."""

    def run(limit, is_compiled, **options):
        gc.collect()
        torch.cuda.empty_cache()
        limit_to(limit * MIB)
        torch.manual_seed(0)
        weights = [torch.randn(2 * MIB, device="cuda", requires_grad=True) for _ in range(10)]
        optimizer, seen = (
            torch.optim.AdamW([{"params": weights[:3]}, {"params": weights[3:]}], **options),
            [],
        )
        last = optimizer.state[weights[-1]]
        optimizer.register_step_post_hook(lambda *_: seen.append(last["exp_avg_sq"].sum().item()))
        step = torch.compile(optimizer.step, backend="aot_eager") if is_compiled else optimizer.step
        for _ in range(3):
            activations = empty(400 * MIB)
            sum(it.pow(4).sum() for it in weights).backward()
            del activations
            step()
            optimizer.zero_grad()
        assert (spilled() > 0) == (limit < 1000)
        assert (optimizer in _adam._staged) == (limit < 1000 and not is_compiled)
        return seen, [it.sum().item() for it in weights]

    for is_compiled, options in [
        (False, {}),
        (False, {"amsgrad": True, "foreach": False}),
        (True, {}),
    ]:
        assert run(1000, is_compiled, **options) == run(660, is_compiled, **options)


def libraries():
    """Code that may ask the driver what kind of memory a pointer is."""
    import cupy

    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    expected = torch.arange(4 * MIB, dtype=torch.float32)
    kernel = torch.ones(1, 4, 3, 3, device="cuda")
    convolved = F.conv2d(expected.cuda().view(1, 4, 1024, 1024), kernel).cpu()
    for room in (0, 8 * MIB):
        torch.cuda.empty_cache()
        limit_to(torch.cuda.memory_reserved() + room)
        tensor = expected.cuda()
        assert on_host([tensor]) > 0
        dist.all_reduce(tensor)
        dist.all_gather_into_tensor(gathered := torch.empty_like(tensor), tensor)
        for found in (
            gathered,
            torch.from_dlpack(cupy.from_dlpack(tensor)),
            torch.as_tensor(cupy.asarray(tensor), device="cuda"),
            torch.as_tensor(cupy.asarray(tensor)[-4 * MIB :] + 0, device="cuda"),
            torch.compile(lambda it: it * 2 / 2)(tensor),
            tensor.flip(0).sort()[0],
        ):
            assert found.is_cuda and torch.equal(found.cpu(), expected)
        assert torch.equal(F.conv2d(tensor.view(1, 4, 1024, 1024), kernel).cpu(), convolved)
        del tensor, gathered, found
    dist.destroy_process_group()


def cudnn_search():
    """The search for a convolution's algorithm asks for all the room that there is."""
    torch.backends.cudnn.benchmark = True
    limit_to(600 * MIB)
    model = torch.nn.Sequential(*(torch.nn.Conv2d(64, 64, 5) for _ in range(4))).cuda()
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(2):
        model(torch.ones(32, 64, 64, 64, device="cuda")).sum().backward()
        optimizer.step()
    assert vramp.spill_stats().peak_spilled_bytes == 0


def full_device():
    """No limit is set, and kernels are first loaded after the device has been filled."""
    ballast = [empty(256 * MIB)]
    while spilled() == 0:
        ballast.append(empty(256 * MIB))
    matrix = torch.ones(1024, 1024, device="cuda")
    assert values((matrix @ matrix).softmax(0).cumsum(0)[-1]) == {1}


def cupy_arrays():
    import cupy

    cupy.get_default_memory_pool().set_limit(size=100 * MIB)
    array = cupy.ones(150 * MIB, dtype=cupy.uint8)  # CuPy's line.
    assert int(array.sum()) == 150 * MIB and 50 * MIB <= spilled() <= 56 * MIB


globals()[sys.argv[1]]()
assert not (SIMULATOR and SIMULATOR.simulated_hazards())
