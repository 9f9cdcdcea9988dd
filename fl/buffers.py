"""What a model holds beside its trainable parameters, and how training changes it.

A frozen parameter that a forward pass changes counts as a buffer here. The others are the base.
"""

import copy
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fl.data.samples import Batch
from fl.errors import TaskError, cause
from fl.seeding import seeded

_BASE = "otafl_base"


class _Detaching(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().clone()
        return func(*args, **kwargs or {})


def copy_of(
    model: nn.Module, training: bool | None = None, shared: Iterable[Tensor] | None = None
) -> nn.Module:
    """A deep copy, even of a model that holds results of its last pass, as `weight_norm` does.

    shared: the frozen parameters whose values are not copied; by default the base.
    """
    memo: dict[int, Any] = {}
    for each in base_of(model).values() if shared is None else shared:
        memo[id(each)] = nn.Parameter(each.detach(), requires_grad=False)
        setattr(memo[id(each)], _BASE, True)
    with _Detaching(), torch.enable_grad():  # or a TorchScript copy's parameters come out frozen
        try:
            copied = copy.deepcopy(model, memo)
        except Exception as error:  # an attribute may refuse in any way that it likes
            raise TaskError(
                f"model: each client trains a copy of it, and {_uncopied(model)} cannot be copied "
                f"({cause(error)}). Keep such an object outside the module"
            ) from error
    for each in copied.parameters():
        if not each.is_leaf:  # TorchScript's copies hang on their originals
            each.detach_().requires_grad_()
    if training is not None:
        copied.train(training)
    return copied


def _uncopied(model: nn.Module) -> str:
    for path, layer in model.named_modules():
        for name in sorted(vars(layer).keys() - vars(nn.Module()).keys()):
            try:
                copy.deepcopy(vars(layer)[name], {id(each): each for each in model.modules()})
            except Exception:
                return f"its `{path}{'.' * bool(path)}{name}`"
    return "it"


def frozen_of(model: nn.Module) -> list[Tensor]:
    return [each for each in model.parameters() if not each.requires_grad and type(each) is nn.Parameter]


def base_of(model: nn.Module) -> dict[str, Tensor]:
    """The frozen parameters that nothing changes. All copies of the model hold the same values in memory."""
    return {name: each for name, each in model.named_parameters() if getattr(each, _BASE, False)}


def find_base(model: nn.Module, use: Callable[[nn.Module], None]) -> None:
    """Make the base of those frozen parameters that `use` leaves alone on a whole copy."""
    if not (frozen := {id(each) for each in frozen_of(model)}):
        return
    probe = copy_of(model, shared=())
    versions = {name: each._version for name, each in probe.named_parameters() if not each.requires_grad}
    use(probe)
    used = dict(probe.named_parameters())
    for name, each in model.named_parameters():
        if id(each) in frozen:
            setattr(each, _BASE, same(used.get(name), each) and used[name]._version == versions[name])
            if not getattr(each, _BASE):
                each.data = each.data.clone()


def buffers_of(model: nn.Module) -> dict[str, Tensor]:
    frozen = {
        name: each
        for name, each in model.named_parameters()
        if not (each.requires_grad or getattr(each, _BASE, False))
    }
    return dict(model.named_buffers()) | frozen


def alike(first: Tensor | None, second: Tensor) -> bool:
    return first is not None and (first.shape, first.dtype) == (second.shape, second.dtype)


def same(first: Tensor | None, second: Tensor) -> bool:
    if first is None or not alike(first, second):
        return False
    first, second = first.to_dense(), second.to_dense()
    return torch.equal(first, second) or torch.allclose(first, second, 0, 0, equal_nan=True)


@dataclass(frozen=True)
class Trials:
    """Forward passes that draw the same random numbers every time."""

    forward: Callable[[nn.Module, Batch], Tensor]
    device: torch.device
    usual: Batch
    uniform: Batch
    """Its first sample, repeated."""
    reversed: Batch

    def __call__(self, model: nn.Module, batch: Batch | None = None) -> Tensor:
        with torch.no_grad(), seeded(np.random.default_rng(0), self.device):
            return self.forward(model, batch or self.usual)


@torch.no_grad()
def settle(model: nn.Module, trial: Trials) -> tuple[list[str], list[str]]:
    """Find the buffers that training changes, and give each the shape and type that it will keep.

    Returns their names, and those of the caches: buffers that a pass builds whatever the data and weights.
    """
    first, second = copy_of(model, True), copy_of(model, True)
    for parameter in second.parameters():
        if parameter.requires_grad:
            parameter.mul_(0.9)
    trial(first)
    for batch in (trial.uniform, trial.usual):
        trial(second, batch)
    before, after, other = buffers_of(model), buffers_of(first), buffers_of(second)
    varying = {name for name in after if not same(other.get(name), after[name])}
    built = [name for name in after if not alike(before.get(name), after[name])]
    caches = [name for name in built if _layer(name) not in map(_layer, varying)]
    changed = varying | {name for name in after if not same(before.get(name), after[name])}
    # A layer that counted this batch keeps statistics, even if the batch left one of them as it was.
    layers = {name.removesuffix("num_batches_tracked") for name in changed}
    changed |= {layer + statistic for layer in layers for statistic in ("running_mean", "running_var")}
    changing = [name for name in after if name in changed and name not in caches]
    for name in changing:
        start = _start(name, before.get(name), after[name])
        if name in before:
            before[name].data = start
        else:
            owner, leaf = model.get_submodule(_layer(name)), name.rpartition(".")[2]
            vars(owner).pop(leaf, None)
            owner.register_buffer(leaf, start, persistent=name in first.state_dict())
    return changing, caches


def _layer(name: str) -> str:
    return name.rpartition(".")[0]


def _start(name: str, before: Tensor | None, after: Tensor) -> Tensor:
    """The buffer's own first value. Where that is missing or infinite, as an observer's, the trial's."""
    start = after.clone()
    if before is not None and (before.shape == after.shape or before.numel() == 1):
        own = before if before.shape == after.shape else before.reshape(())
        start = torch.where(own.isfinite(), own.to(after.dtype), after)
    if not start.isfinite().all():
        raise TaskError(
            f"model: training changes its buffer `{name}`, so the clients' values are averaged. "
            "They must be finite"
        )
    return start


@torch.no_grad()
def refuse_hidden_memory(model: nn.Module, trial: Trials, changing: list[str]) -> None:
    """With its parameters and buffers put back, a model must answer as it did before a training pass."""
    used = copy_of(model, True)
    trial(used)
    numbers = [(vars(each), dict(vars(each))) for each in used.modules()]
    trial(used, trial.reversed)
    for now, earlier in numbers:  # a count of steps may matter only much later, as at the end of a warm-up
        now |= {key: 10**9 for key, value in earlier.items() if type(value) is int and now.get(key) != value}
    wanted, got = (dict(each.named_parameters()) | buffers_of(each) for each in (model, used))
    for name in (*changing, *dict(model.named_parameters())):
        got[name].data = wanted[name].data
    for training in (True, False):
        fresh, later = trial(copy_of(model, training)), None
        with suppress(LookupError):  # the count was an index
            later = trial(copy_of(used, training))
        if later is None or not torch.allclose(fresh, later, rtol=1e-4, atol=1e-6, equal_nan=True):
            raise TaskError(
                "model: it remembers earlier batches outside its parameters and buffers, where nothing can "
                "be averaged or checkpointed. Keep such state with register_buffer, and draw random numbers "
                "from torch's global generator"
            )


class Attributes:
    """Which object each attribute and buffer of a model's layers is now. `restore` goes back to that."""

    def __init__(self, model: nn.Module) -> None:
        self._layers = [(each, dict(vars(each)), dict(each._buffers.items())) for each in model.modules()]

    def restore(self) -> None:
        for layer, attributes, buffers in self._layers:
            vars(layer).clear()
            vars(layer).update(attributes)
            for name, _ in list(layer._buffers.items()):
                if name in buffers:
                    layer._buffers[name] = buffers[name]
                else:
                    del layer._buffers[name]
