"""Trial passes, which show what training changes in a model beside its trainable parameters."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from fl.buffers import alike, buffers_of, copy_of, same
from fl.data.samples import Batch
from fl.errors import TaskError
from fl.seeding import seeded


@dataclass(frozen=True)
class Trials:
    """Runs trial forward passes on three fixed batches, with the same random numbers every time."""

    forward: Callable[[nn.Module, Batch], Tensor]
    device: torch.device
    usual: Batch
    uniform: Batch
    """A batch that repeats the first sample of `usual`."""
    reversed: Batch

    def __call__(self, model: nn.Module, batch: Batch | None = None) -> Tensor:
        with torch.no_grad(), seeded(np.random.default_rng(0), self.device):
            return self.forward(model, batch or self.usual)


@torch.no_grad()
def find_changing_buffers(
    model: nn.Module, trial: Trials, keeps_settings: bool
) -> tuple[list[str], list[str]]:
    """Find the buffers that training changes, and give each the shape and type that it will keep.

    Returns their names, and those of the caches: buffers that a pass builds whatever the data and weights.
    keeps_settings: as for `Learner`.
    """
    first, second = copy_of(model), copy_of(model)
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
    if keeps_settings:  # but a momentum of 0 fixes them
        fixed = (name for name, layer in model.named_modules() if _has_no_momentum(layer))
        layers -= {f"{name}." for name in fixed}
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


def _has_no_momentum(layer: nn.Module) -> bool:
    return isinstance(momentum := getattr(layer, "momentum", None), int | float) and momentum == 0


def _layer(name: str) -> str:
    return name.rpartition(".")[0]


def _start(name: str, before: Tensor | None, after: Tensor) -> Tensor:
    """A buffer's starting value: its own, or the trial's where its own is missing or infinite, as an observer's is."""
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
    """Refuse a model that keeps state outside its parameters and buffers.

    With those put back after a training pass, the model must give the same outputs as before it.
    """
    used = copy_of(model)
    trial(used)
    numbers = [(vars(each), dict(vars(each))) for each in used.modules()]
    trial(used, trial.reversed)
    for now, earlier in numbers:  # a count of steps may matter only much later, as at the end of a warm-up
        now |= {key: 10**9 for key, value in earlier.items() if type(value) is int and now.get(key) != value}
    wanted, got = (dict(each.named_parameters()) | buffers_of(each) for each in (model, used))
    for name in (*changing, *dict(model.named_parameters())):
        got[name].data = wanted[name].data
    for evaluating in (False, True):
        fresh, later = trial(copy_of(model, evaluating)), None
        with suppress(LookupError):  # the count was an index
            later = trial(copy_of(used, evaluating))
        if later is None or not torch.allclose(fresh, later, rtol=1e-4, atol=1e-6, equal_nan=True):
            raise TaskError(
                "model: it remembers earlier batches outside its parameters and buffers, where nothing can "
                "be averaged or checkpointed. Keep such state with register_buffer, and draw random numbers "
                "from torch's global generator"
            )
