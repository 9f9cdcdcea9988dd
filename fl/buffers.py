"""A model's buffers and frozen parameters, and copies of a model that share the frozen ones.

The base is the frozen parameters that nothing changes. One that a forward pass changes counts as a buffer here.
"""

import copy
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fl.errors import TaskError, cause

_BASE = "otafl_base"


class _Detaching(TorchFunctionMode):
    """Lets `deepcopy` copy a tensor that is no leaf of autograd's graph, by detaching it."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().clone()
        return func(*args, **kwargs or {})


def copy_of(model: nn.Module, evaluating: bool = False, shared: Iterable[Tensor] | None = None) -> nn.Module:
    """A deep copy of a model, even of one that holds results of its last pass, as `weight_norm` does.

    evaluating: put it in evaluation mode; otherwise each layer keeps its own.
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
    for original, each in zip(model.parameters(), copied.parameters(), strict=False):
        if not each.is_leaf:  # TorchScript's copies hang on their originals
            each.detach_().requires_grad_()
        if original._backward_hooks and each.requires_grad and not each._backward_hooks:
            for hook in original._backward_hooks.values():  # deepcopy drops them
                each.register_hook(hook)
    if evaluating:
        copied.train(False)
    return copied


def _uncopied(model: nn.Module) -> str:
    """Name the model's attribute that `deepcopy` fails on, for a message."""
    for path, layer in model.named_modules():
        for name in sorted(vars(layer).keys() - vars(nn.Module()).keys()):
            try:
                copy.deepcopy(vars(layer)[name], {id(each): each for each in model.modules()})
            except Exception:
                return f"its `{path}{'.' * bool(path)}{name}`"
    return "it"


def frozen_of(model: nn.Module) -> list[Tensor]:
    """The model's parameters that do not train."""
    return [each for each in model.parameters() if not each.requires_grad and type(each) is nn.Parameter]


def base_of(model: nn.Module) -> dict[str, Tensor]:
    """The frozen parameters that nothing changes. All copies of the model hold the same values in memory."""
    return {name: each for name, each in model.named_parameters() if getattr(each, _BASE, False)}


def find_base(model: nn.Module, use: Callable[[nn.Module], None]) -> None:
    """Mark the model's base: the frozen parameters that stay unchanged when `use` runs on a full copy."""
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
    """The model's buffers by name, with any frozen parameters that a forward pass changes."""
    frozen = {
        name: each
        for name, each in model.named_parameters()
        if not (each.requires_grad or getattr(each, _BASE, False))
    }
    return dict(model.named_buffers()) | frozen


def alike(first: Tensor | None, second: Tensor) -> bool:
    """Whether two tensors have the same shape and type."""
    return first is not None and (first.shape, first.dtype) == (second.shape, second.dtype)


def same(first: Tensor | None, second: Tensor) -> bool:
    """Whether two tensors have the same shape, type and values. NaN equals NaN here."""
    if first is None or not alike(first, second):
        return False
    first, second = first.to_dense(), second.to_dense()
    return torch.equal(first, second) or torch.allclose(first, second, 0, 0, equal_nan=True)


class Attributes:
    """A snapshot of which object each attribute and buffer of a model's layers refers to. `restore` returns to it."""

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
