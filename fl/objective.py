"""How a batch goes into a model, and what is minimised."""

import inspect
from collections.abc import Callable, Mapping
from contextlib import nullcontext, suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from fl.buffers import copy_of
from fl.data.samples import PADDING, Batch, are_classes, mapped, tensors_in
from fl.errors import TaskError
from fl.losses import OWN_LOSS, CrossEntropies, OutputFormat, ends_in_sigmoid, find_output_format, parts_of

Loss = Callable[[Any, Any], Tensor]
"""A user's loss, from the model's outputs and the targets to one number."""


class LossError(Exception):
    """Marks a failure in a user's loss, as opposed to the model. Its argument is the loss's own exception."""


class Objective:
    """Passes batches to a model in the form that its `forward` takes, and computes the loss from its outputs."""

    def __init__(self, model: nn.Module, loss: Loss | None, device: torch.device) -> None:
        self.users_loss, self.device = loss, device
        self.autocast: torch.dtype | None = None
        """The type to autocast to, for frozen half-precision layers that do not convert their own inputs."""
        self.output_formats: dict[bool, OutputFormat] = {}
        """How the model's outputs are read: under True in training, and under False in evaluation."""
        self.ignored = PADDING
        """The `ignore_index` of the user's loss, or of the model's own."""
        found: list[inspect.Parameter] = []
        with suppress(ValueError, TypeError):  # TorchScript has no signature
            found = list(inspect.signature(model.forward).parameters.values())
        self._named = {
            p.name: p.default is p.empty for p in found if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
        }
        """The arguments of `forward`, and whether each is required."""
        self._takes_any = len(self._named) < len(found)

    def outputs(self, model: Callable[..., Any], batch: Batch, autocast: torch.dtype | None = None) -> Any:
        """Run the model on a batch. It is given the targets too if its `forward` takes them."""
        arguments, keywords = self._arguments(batch.inputs)
        if name := self._targets_name(batch):
            keywords[name] = batch.targets
        if not (dtype := self.autocast or autocast):
            return model(*arguments, **keywords)
        with torch.autocast(self.device.type, dtype):
            return model(*arguments, **keywords)

    def loss(self, outputs: Any, targets: Any, training: bool) -> Tensor:
        """The loss of a batch: the user's, or else the model's own, or else the default for these targets."""
        if self.users_loss:
            try:
                loss = self.users_loss(outputs, targets)
            except Exception as error:  # a user's code may raise anything
                raise LossError(error) from error
            if not isinstance(loss, Tensor) or loss.numel() != 1 or not loss.is_floating_point():
                got = (
                    f"{loss.dtype} {list(loss.shape)}"
                    if isinstance(loss, Tensor)
                    else f"a {type(loss).__name__}"
                )
                raise LossError(TaskError(f"it must return a tensor of one real number, not {got}"))
            return loss.float().reshape(())
        output_format, parts = self.output_formats[training], parts_of(outputs)
        if output_format.loss is not None:
            return parts[output_format.loss].float().mean()
        assert output_format.layout
        return output_format.layout.loss(parts[output_format.scores], targets)

    def learn(self, model: nn.Module, batch: Batch, training: bool) -> None:
        """Find how the model's outputs are to be read, or check them against the format that was found before."""
        given_targets, needs_default_loss = bool(self._targets_name(batch)), not self.users_loss
        calls = CrossEntropies()
        with calls if given_targets and needs_default_loss else nullcontext():
            outputs = self.outputs(model, batch.to(self.device, copy=True))
        with calls:
            loss = self.loss(outputs, batch.targets, training) if self.users_loss else None
        self.ignored = calls.ignored
        targets = self.padded(batch.targets)
        if training not in self.output_formats:
            found = find_output_format(
                outputs, targets, given_targets, needs_default_loss, lambda: self._cropped(model, batch)
            )
            if (
                found.layout
                and found.layout.kind == "one logit"
                and self._is_probability(model, batch, found)
            ):
                if needs_default_loss and found.loss is None:
                    raise TaskError(
                        f"it ends in a sigmoid, and the default loss takes a logit. Remove it, {OWN_LOSS}"
                    )
                found = replace(found, layout=replace(found.layout, threshold=0.5))
            self.output_formats[training] = found
        output_format = self.output_formats[training]
        try:
            if output_format.layout:
                output_format.layout.check_classes(parts_of(outputs)[output_format.scores], targets)
        except TaskError as problem:
            if self.is_default(training):
                raise
            self.output_formats[training] = replace(output_format, layout=None, problem=str(problem))
        if (self.loss(outputs, batch.targets, training) if loss is None else loss).isnan():
            finite = all(each.to_dense().isfinite().all() for each in tensors_in(batch.inputs))
            raise TaskError(
                "its loss is NaN" if finite else "an input is NaN or infinite, and so is the loss"
            )

    def is_default(self, training: bool) -> bool:
        """Whether the loss is neither the user's nor the model's own."""
        return not self.users_loss and self.output_formats[training].loss is None

    def padded(self, targets: Any) -> Any:
        """The targets, with PADDING for those that the loss ignores."""
        if self.ignored == PADDING or not are_classes(targets):
            return targets
        return targets.masked_fill(targets == self.ignored, PADDING)

    def unused_inputs(self, inputs: Any) -> list[str]:
        """The names of the columns that `forward` is not given."""
        if not isinstance(inputs, Mapping) or any(each is inputs for each in self._arguments(inputs)[0]):
            return []
        return [name for name, each in inputs.items() if name not in self._named and _is_text(each)]

    def _is_probability(self, model: nn.Module, batch: Batch, output_format: OutputFormat) -> bool:
        """Whether the scores come straight out of a sigmoid."""
        with suppress(Exception), torch.enable_grad():  # in evaluation, a model need not be differentiable
            outputs = self.outputs(copy_of(model), batch.to(self.device, copy=True))
            return ends_in_sigmoid(parts_of(outputs)[output_format.scores])
        return False

    def _cropped(self, model: nn.Module, batch: Batch) -> list[Any]:
        """The model's outputs for inputs that are halved along each axis in turn."""
        found = []
        for axis in range(1, max((each.ndim for each in tensors_in(batch.inputs)), default=0)):

            def halved(leaf: Any, axis: int = axis) -> Any:
                fits = isinstance(leaf, Tensor) and leaf.ndim > axis
                return leaf.narrow(axis, 0, (leaf.shape[axis] + 1) // 2).clone() if fits else leaf

            smaller = replace(
                batch, inputs=mapped(halved, batch.inputs), targets=mapped(halved, batch.targets)
            )
            with suppress(Exception):  # a model may insist on its input's size, in any way that it likes
                found.append(self.outputs(copy_of(model), smaller))
        return found

    def _targets_name(self, batch: Batch) -> str:
        """The argument of `forward` that takes the targets, if it has one."""
        if batch.targets is None:
            return ""
        if not isinstance(batch.inputs, Mapping):
            return "labels" if self._named.get("labels") and not isinstance(batch.inputs, tuple) else ""
        if batch.key in self._named:
            return batch.key
        return "labels" if "labels" in self._named or (self._takes_any and batch.key == "labels") else ""

    def _arguments(self, inputs: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The positional and the keyword arguments with which `forward` takes a batch's inputs."""
        takes_one = len(self._named.keys() - {"labels"}) == 1 and not self._takes_any
        if not isinstance(inputs, Mapping):
            several = type(inputs) in (tuple, list) and not takes_one and not _is_text(inputs)
            return tuple(inputs) if several else (inputs,), {}
        wanted = {name: each for name, each in inputs.items() if name in self._named or not _is_text(each)}
        if wanted.keys() & self._named.keys():
            return (), wanted
        if takes_one and next(iter(self._named)) == "batch":
            return (inputs,), {}
        if len(wanted) == 1 and not (self._takes_any and not self._named):
            return tuple(wanted.values()), {}
        return ((inputs,), {}) if takes_one else ((), wanted)


def _is_text(column: Any) -> bool:
    return isinstance(column, list | tuple) and bool(column) and isinstance(column[0], str)
