"""Marking the state of PyTorch's optimizers as cold, in a script that knows nothing of vramp.

A step reads that state once or twice, whereas weights and activations are read many times. Most
optimizers make it in their first step, when the first backward pass has shown the job's peak.
"""

import ctypes
import functools
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import FunctionType, MethodType
from typing import Any

from vramp import _adam, _library, _spill

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


@dataclass
class _Progress:
    """What is known of one optimizer."""

    # How many parameters it had at the last step that finished.
    parameters: int = 0
    # Whether its state has been loaded since then.
    is_resuming: bool = False


class _ColdStep(tuple[Any, ...]):
    """The arguments of a step that is cold as a whole.

    PyTorch calls no hook after a step that raises. But it drops the arguments, which ends the scope.
    """

    is_open = False

    def open(self) -> None:
        """Begins the scope, on the calling thread."""
        _library.check(_library.load().vramp_cold_enter(ctypes.c_size_t(0)))
        self.is_open, self.thread = True, threading.get_ident()

    def close(self) -> None:
        """Ends it, unless this is another thread."""
        if self.is_open and self.thread == threading.get_ident():
            self.is_open = False
            _library.load().vramp_cold_leave()

    __del__ = close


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
        optimizer.register_load_state_dict_post_hook(_after_loading)
    _adam.discard_staged(optimizer)
    if _count_parameters(optimizer) == progress.parameters:
        return positional, named
    # SGD has that method too, but makes its momentum elsewhere.
    if hasattr(type(optimizer), "_init_group") and not isinstance(optimizer, torch.optim.SGD):
        _make_init_group_cold(optimizer)
        return positional, named
    if _is_closure(named.get("closure")):
        named = {**named, "closure": _outside_cold(named["closure"])}
    step = _ColdStep(_outside_cold(it) if _is_closure(it) else it for it in positional)
    step.open()
    return step, named


def _after_step(optimizer: Any, positional: tuple[Any, ...], _named: dict[str, Any]) -> None:
    if isinstance(positional, _ColdStep):
        positional.close()
    progress = _optimizers.get(optimizer, _Progress())
    progress.parameters = _count_parameters(optimizer)
    if progress.is_resuming:
        progress.is_resuming = False
        _renew_loaded_state(optimizer)


def _after_loading(optimizer: Any) -> None:
    _optimizers.get(optimizer, _Progress()).is_resuming = True


def _count_parameters(optimizer: Any) -> int:
    return sum(len(group["params"]) for group in optimizer.param_groups)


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


def _is_closure(argument: Any) -> bool:
    """Another callable, such as a model, may be needed for its attributes. Lightning passes a partial."""
    return isinstance(argument, FunctionType | MethodType | functools.partial)


def _outside_cold(closure: Callable[..., Any]) -> Callable[..., Any]:
    """A step's closure runs the model, whose activations are not cold."""

    @functools.wraps(closure)
    def run(*positional: Any, **named: Any) -> Any:
        was_cold = _library.load().vramp_cold_leave() == 0
        try:
            return closure(*positional, **named)
        finally:
            if was_cold:
                _library.load().vramp_cold_enter(ctypes.c_size_t(0))

    return run


def _renew_loaded_state(optimizer: Any) -> None:
    """Replaces state that was loaded onto the GPU by cold copies, if the job has had to spill.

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
