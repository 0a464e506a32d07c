"""Marking the state of PyTorch's optimizers as cold, in a script that knows nothing of vramp.

A step reads that state once or twice, whereas weights and activations are read many times. Most
optimizers make it in their first step, when the first backward pass has shown the job's peak.
"""

import functools
import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

from vramp import _adam, _spill

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


@dataclass
class _Progress:
    """What is known of one optimizer."""

    # How many parameters it had at its last step.
    parameters: int = 0
    # Whether it had state before its first step, as after `load_state_dict`.
    is_resuming: bool = False
    # Holds the cold scope during a step that is cold as a whole.
    scope: ExitStack = field(default_factory=ExitStack)


_optimizers: "weakref.WeakKeyDictionary[Any, _Progress]" = weakref.WeakKeyDictionary()
_hooks: list[Any] = []


def set_state_cold(is_cold: bool) -> None:
    """Sets whether the state of optimizers that have not stepped yet is cold.

    With the setting `spill` it is by default, and without that this changes nothing.
    """
    import torch
    from torch.optim.optimizer import (
        register_optimizer_step_post_hook,
        register_optimizer_step_pre_hook,
    )

    while _hooks:
        _hooks.pop().remove()
    if is_cold and _spill.limit():
        _hooks.append(register_optimizer_step_pre_hook(torch._disable_dynamo(_before_step)))
        _hooks.append(register_optimizer_step_post_hook(torch._disable_dynamo(_after_step)))


def _before_step(optimizer: Any, positional: tuple[Any, ...], named: dict[str, Any]) -> Arguments:
    import torch

    if (progress := _optimizers.get(optimizer)) is None:
        progress = _optimizers[optimizer] = _Progress(is_resuming=bool(optimizer.state))
    # A step that has raised never reached the other hook.
    progress.scope.close()
    _adam.discard_staged(optimizer)
    parameters = sum(len(group["params"]) for group in optimizer.param_groups)
    if parameters == progress.parameters:
        return positional, named
    progress.parameters = parameters
    # SGD has that method too, but makes its momentum elsewhere.
    if hasattr(type(optimizer), "_init_group") and not isinstance(optimizer, torch.optim.SGD):
        _make_init_group_cold(optimizer)
        return positional, named
    progress.scope.enter_context(_spill.cold())
    hot = functools.partial(_outside, progress.scope)
    positional = positional[:1] + tuple(hot(it) if callable(it) else it for it in positional[1:])
    return positional, {key: hot(it) if callable(it) else it for key, it in named.items()}


def _after_step(optimizer: Any, _positional: tuple[Any, ...], _named: dict[str, Any]) -> None:
    progress = _optimizers.get(optimizer, _Progress())
    progress.scope.close()
    if progress.is_resuming:
        progress.is_resuming = False
        _renew_loaded_state(optimizer)


def _make_init_group_cold(optimizer: Any) -> None:
    """That method makes the state and nothing else, so the step's temporaries stay on the GPU."""
    # A strong reference would form a cycle, and keep the state alive until the next collection.
    original, reference = type(optimizer)._init_group, weakref.ref(optimizer)
    scratch = _adam.bytes_of_temporaries(optimizer)

    def init_group(*positional: Any, **named: Any) -> Any:
        with _spill.cold(scratch):
            result = original(reference(), *positional, **named)
        if _hooks:
            _adam.stage(reference(), sys._getframe(1), positional, scratch)
        return result

    optimizer._init_group = init_group


def _outside(scope: ExitStack, closure: Callable[..., Any]) -> Callable[..., Any]:
    """A step's closure runs the model, whose activations are not cold."""

    @functools.wraps(closure)
    def run(*positional: Any, **named: Any) -> Any:
        scope.close()
        result = closure(*positional, **named)
        scope.enter_context(_spill.cold())
        return result

    return run


def _renew_loaded_state(optimizer: Any) -> None:
    """Replaces state that was loaded onto the GPU by cold copies, if the first step has had to spill.

    Only PyTorch's own optimizers are known to keep no other reference to it.
    """
    import torch

    is_own = type(optimizer).__module__.startswith("torch.optim.")
    if not (is_own and torch.cuda.is_initialized()) or torch.cuda.is_current_stream_capturing():
        return
    missing: dict[int, int] = {}
    for state, key in _state_on_gpus(optimizer):
        device = state[key].device.index
        if device not in missing:
            # With a margin, or the job would stay on the brink of a shortage.
            missing[device] = _spill.spill_stats(device).peak_spilled_bytes * 9 // 8
        if missing[device] > 0:
            missing[device] -= state[key].nbytes
            try:
                with _spill.cold():
                    state[key] = state[key].clone()
            except torch.OutOfMemoryError:
                return


def _state_on_gpus(optimizer: Any) -> Iterator[tuple[dict[str, Any], str]]:
    """Each tensor's dict and key, in the order of the keys. Adam reads `exp_avg` least often."""
    import torch

    for key in sorted({key for state in optimizer.state.values() for key in state}):
        for state in optimizer.state.values():
            if type(state.get(key)) is torch.Tensor and state[key].is_cuda:
                yield state, key
