"""What vramp knows of PyTorch's Adam and AdamW, whose default implementation is not fused.

That implementation passes over each state tensor two or three times, and each pass over spilled memory
crosses the bus. By the time of the step the activations have gone, so the GPU has room to *stage* the
spilled state: it is copied in, updated there and copied back, and crosses the bus once each way.
"""

import inspect
import weakref
from collections import Counter
from types import FrameType
from typing import Any

from vramp import _library, _spill

# By optimizer, each state tensor that is staged in the present step, with its copy.
_staged: "weakref.WeakKeyDictionary[Any, list[tuple[Any, Any]]]" = weakref.WeakKeyDictionary()
_refused: "weakref.WeakSet[Any]" = weakref.WeakSet()


def bytes_of_temporaries(optimizer: Any) -> int:
    """It takes the square root of a whole group's state at once. For other optimizers this is zero."""
    import torch

    sizes: Counter[tuple[int, Any]] = Counter()
    groups = optimizer.param_groups if isinstance(optimizer, torch.optim.Adam) else []
    for index, group in enumerate(groups):
        if not group["fused"] and group["foreach"] is not False:
            for parameter in (it for it in group["params"] if it.requires_grad):
                # Of a sharded parameter, this process has only a part.
                local = getattr(parameter, "_local_tensor", parameter)
                sizes[index, local.device] += local.nbytes
    return max(sizes.values(), default=0)


def stage(optimizer: Any, caller: FrameType, arguments: tuple[Any, ...], scratch: int) -> None:
    """Follows `_init_group`, and puts copies of spilled state in the lists that it has filled.

    The optimizer's own tensors keep their addresses, and have their new values when the step returns.
    """
    import torch

    if optimizer in _refused or not _is_plain_step(optimizer, caller):
        return
    # The group before this one has been updated.
    _copy_back(optimizer)
    group, _parameters, _gradients, means, squares, maxima, *_ = arguments
    if group["fused"] or group["differentiable"] or not (means and means[0].is_cuda):
        return
    device = means[0].device
    stats = _library.stats(device.index)
    if not stats.spilled_bytes or torch.cuda.is_current_stream_capturing():
        return
    # The squares come first, since they are passed over most often.
    places = [(found, at) for found in (squares, maxima, means) for at in range(len(found))]
    sizes = [_spilled_size(found[at], device) for found, at in places]
    allocated, reserved = _library.usage(device.index)
    # Only idle memory is used, with a margin, so that staging causes no shortage.
    room = reserved * 15 // 16 - (allocated - min(sum(sizes), stats.spilled_bytes)) - scratch
    for (found, at), size in zip(places, sizes, strict=True):
        if size * 2 > found[at].nbytes and found[at].nbytes <= room:
            try:
                with _spill.no_spill():
                    copy = found[at].clone()
            except torch.OutOfMemoryError:
                # The idle memory is out of reach, and each try would count as a refusal.
                _refused.add(optimizer)
                return
            _pairs_of(optimizer).append((found[at], copy))
            found[at], room = copy, room - copy.nbytes


def discard_staged(optimizer: Any) -> None:
    """Forgets the copies of a step that has raised. Its last group keeps the state from before it."""
    _staged.get(optimizer, []).clear()


def _is_plain_step(optimizer: Any, caller: FrameType) -> bool:
    """A subclass may read the state in mid-step, and a compiled step would keep the copies for good."""
    import torch

    is_known = type(optimizer) in (torch.optim.Adam, torch.optim.AdamW)
    return is_known and caller.f_code is inspect.unwrap(torch.optim.Adam.step).__code__


def _spilled_size(tensor: Any, device: Any) -> int:
    import torch

    is_plain = type(tensor) is torch.Tensor and tensor.device == device
    block = _library.find(tensor.data_ptr()) if is_plain else None
    return min(block.spilled_size, tensor.nbytes) if block else 0


def _pairs_of(optimizer: Any) -> list[tuple[Any, Any]]:
    import torch

    if optimizer not in _staged:
        _staged[optimizer] = []
        hook = optimizer.register_step_post_hook(torch._disable_dynamo(_copy_back))
        # The script's own hooks must see the new state.
        optimizer._optimizer_step_post_hooks.move_to_end(hook.id, last=False)
    return _staged[optimizer]


def _copy_back(optimizer: Any, *_: Any) -> None:
    pairs = _staged.get(optimizer, [])
    while pairs:
        state, copy = pairs.pop()
        state.copy_(copy)
