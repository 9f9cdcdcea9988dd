"""Works out how a model's outputs match the targets, and gives the default loss and the accuracy.

Shapes that fit only by chance are refused.
"""

import inspect
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import accumulate
from operator import mul
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from fl.data.samples import PADDING, are_classes
from fl.errors import TaskError

OWN_LOSS = "or pass a `loss` of your own"
_REARRANGING = ("View", "UnsafeView", "Reshape", "Squeeze", "Unsqueeze", "Select", "Clone", "ToCopy")
"""The prefixes of autograd's names for the operations that change no value."""


@dataclass(frozen=True)
class ScoreFormat:
    """How to read a model's scores: as values to regress, as logits of classes, or as one logit for two classes."""

    kind: Literal["values", "classes", "one logit"]
    rank: int
    axis: int = 1
    """The axis of the scores that holds the classes."""
    shifted: bool = False
    """Whether each position predicts the next one's target, as in a language model that shifts its own labels."""
    threshold: float = 0.0
    """The value above which a single score means class 1."""

    def aligned(self, scores: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Reshape scores and their targets to match. The scores become real, with any classes on axis 1."""
        if len(targets) == 1 and scores.ndim == self.rank - 1:  # the model squeezed a batch of one
            scores = scores[None]
        if self.kind != "classes":
            scores, targets = real(scores).float(), real(targets)
            if not _reshapes(scores.shape, targets.shape):
                raise TaskError(f"it gives {list(scores.shape)} for targets {list(targets.shape)}")
            return scores.reshape(targets.shape), targets
        scores = scores.float() if self.axis == 1 else scores.float().movedim(-1, 1)
        return (scores[..., :-1], targets[..., 1:]) if self.shifted else (scores, targets)

    def loss(self, scores: Tensor, targets: Tensor) -> Tensor:
        """The default loss: mean squared error, or cross-entropy over the targets that are not padding."""
        scores, targets = self.aligned(scores, targets)
        if self.kind == "values":
            return functional.mse_loss(scores, targets)
        counted = targets != PADDING
        if self.kind == "classes":
            total = functional.cross_entropy(scores, targets, ignore_index=PADDING, reduction="sum")
        else:
            total = functional.binary_cross_entropy_with_logits(
                scores.where(counted, 0), targets.float(), counted.float(), reduction="sum"
            )
        return total / counted.sum().clamp(min=1)

    def hits(self, scores: Tensor, targets: Tensor) -> tuple[int, int]:
        """The number of targets that are predicted correctly, and the number that are not padding."""
        scores, targets = self.aligned(scores, targets)
        predicted = scores.argmax(1) if self.kind == "classes" else (scores > self.threshold).long()
        return int((predicted == targets).sum()), int((targets != PADDING).sum())

    def check_classes(self, scores: Tensor, targets: Tensor) -> None:
        """Refuse a target that is not among the classes which the scores tell apart."""
        if self.kind == "values":
            return
        count = scores.shape[self.axis] if self.kind == "classes" else 2
        if len(odd := targets[(targets != PADDING) & ((targets < 0) | (targets >= count))]):
            raise TaskError(
                f"it gives {list(scores.shape)}, which tells {count} classes apart, but a target is {odd[0]}. "
                f"Classes count from 0, padding is {PADDING}, and values to regress are floats"
            )


@dataclass(frozen=True)
class OutputFormat:
    """Which parts of a model's outputs are its scores and its own loss, by their keys in `parts_of`."""

    scores: Hashable | None
    layout: ScoreFormat | None
    loss: Hashable | None = None
    problem: str = ""
    """Why the scores could not be matched to the targets, if `layout` is None."""


class CrossEntropies(TorchFunctionMode):
    """Records the settings of each call of torch's `cross_entropy` and `nll_loss`, in a user's loss or model."""

    def __init__(self) -> None:
        super().__init__()
        self._calls: list[dict[str, Any]] = []

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func in (functional.cross_entropy, functional.nll_loss):
            call = inspect.signature(func).bind(*args, **kwargs or {})
            call.apply_defaults()
            if are_classes(call.arguments["target"]):
                self._calls.append(call.arguments)
        return func(*args, **kwargs or {})

    @property
    def ignored(self) -> int:
        """The `ignore_index` that all recorded calls agree on, or else PADDING."""
        found = {call["ignore_index"] for call in self._calls}
        return found.pop() if len(found) == 1 else PADDING

    @property
    def denominator(self) -> float | None:
        """The divisor of the loss's mean: the counted targets, or their weights. None unless it was one call."""
        if len(self._calls) != 1 or (call := self._calls[0])["reduction"] != "mean":
            return None
        counted = call["target"][call["target"] != call["ignore_index"]]
        return len(counted) if call["weight"] is None else call["weight"][counted].sum().item()


def ends_in_sigmoid(scores: Tensor) -> bool:
    """Whether autograd recorded a sigmoid as the last operation on these values."""
    step = scores.grad_fn
    while step and step.name().startswith(_REARRANGING):
        step = step.next_functions[0][0]
    return step is not None and step.name().startswith("Sigmoid")


def real(values: Tensor) -> Tensor:
    """A tensor as real values: a complex one gains a last axis for its real and imaginary parts."""
    return torch.view_as_real(values.resolve_conj()) if values.is_complex() else values


def parts_of(outputs: Any) -> dict[Hashable, Tensor]:
    """The tensors in a model's outputs, by key, field name or position."""
    found: Mapping[Any, Any]
    if isinstance(outputs, Tensor):
        return {0: outputs}
    if isinstance(outputs, Mapping):
        found = outputs
    elif isinstance(outputs, tuple | list):
        found = dict(zip(getattr(outputs, "_fields", range(len(outputs))), outputs, strict=True))
    else:
        found = {name: getattr(outputs, name, None) for name in ("logits", "loss")}
    return {key: value for key, value in found.items() if isinstance(value, Tensor)}


def find_output_format(
    outputs: Any,
    targets: Any,
    given_targets: bool,
    needs_default_loss: bool,
    cropped: Callable[[], list[Any]],
) -> OutputFormat:
    """Find which of a model's outputs are its scores and its own loss, and how the scores match the targets.

    given_targets: the model was given the targets. needs_default_loss: there is no user's loss. cropped: returns the
    outputs for smaller inputs, which show which axes follow the input's size.
    """
    parts = parts_of(outputs)
    scalars = [key for key, each in parts.items() if not each.ndim]
    own = "loss" if "loss" in parts else scalars[0] if len(scalars) == 1 and "logits" not in parts else None
    if isinstance(outputs, Tensor) and targets is not None and not given_targets:
        own = None
    keys = ["logits"] if "logits" in parts else [key for key in parts if key != own]
    try:
        key, layout = _scores({key: parts[key] for key in keys}, targets, type(outputs).__name__, cropped)
    except TaskError as problem:
        if needs_default_loss and own is None:
            raise
        return OutputFormat(keys[0] if keys else None, None, own, str(problem))
    if own is None or not given_targets:
        if own is not None and needs_default_loss:
            raise TaskError(
                "it returns a loss without having seen the targets, so whether that is the whole loss is "
                f"ambiguous. Let `forward` take `labels`, {OWN_LOSS}"
            )
        return OutputFormat(key, layout)
    if layout.kind != "classes" or targets.ndim == 1:
        return OutputFormat(key, layout, own)
    # Only the model's loss tells which position predicts which target.
    errors = {
        each: float((each.loss(parts[key], targets) / parts[own].float().mean() - 1).abs().nan_to_num(1))
        for each in (layout, replace(layout, shifted=True))
    }
    best = min(errors, key=errors.__getitem__)
    if errors[best] < torch.finfo(parts[key].dtype).eps ** 0.5:
        return OutputFormat(key, best, own)
    return OutputFormat(key, None, own, "its own loss does not show which position predicts which target")


def _scores(
    parts: dict[Hashable, Tensor], targets: Any, kind: str, cropped: Callable[[], list[Any]]
) -> tuple[Hashable, ScoreFormat]:
    """The key and the format of the one output that fits the targets. kind: the outputs' type, for messages."""
    if not isinstance(targets, Tensor):
        raise TaskError(f"the samples have no single target: name it `labels`, return a `loss`, {OWN_LOSS}")
    if not parts:
        raise TaskError(f"it returns a {kind} with no tensor to score: give it `logits` or a `loss`")
    fitting, problems = {}, []
    for key, scores in parts.items():
        try:
            layout = _layout(scores, targets, lambda key=key: [parts_of(each)[key] for each in cropped()])  # type: ignore[misc]
            layout.check_classes(scores, targets)
            fitting[key] = layout
        except TaskError as problem:
            problems.append(problem)
    if not fitting:
        raise problems[0]
    if len(fitting) > 1 and are_classes(targets):  # features are wider than logits, as a rule
        fitting = {
            key: layout
            for key, layout in fitting.items()
            if layout.kind != "classes" or parts[key].shape[layout.axis] == targets.max() + 1
        }
    if len(fitting) != 1:
        raise TaskError(
            f"which of its outputs to score is ambiguous. Return it as `logits` in a dict, {OWN_LOSS}"
        )
    return fitting.popitem()


def _layout(scores: Tensor, targets: Tensor, cropped: Callable[[], list[Tensor]]) -> ScoreFormat:
    """Find how scores match their targets, from the types and shapes of both."""
    got, wanted = list(scores.shape), list(targets.shape)
    shapes = f"it gives {scores.dtype} {got} for {targets.dtype} targets {wanted}"
    if are_classes(scores) or (scores.is_complex() and are_classes(targets)):
        raise TaskError(f"{shapes}, and not real scores")
    if not are_classes(targets):
        if real(scores).numel() != real(targets).numel():
            raise TaskError(
                f"{shapes}. Real targets need one output each, complex ones two; classes must be integers"
            )
        if not _reshapes(real(scores).shape, real(targets).shape):
            raise TaskError(f"{shapes}. Put the outputs' axes in the targets' order")
        return ScoreFormat("values", len(got))
    if got == wanted and got[1:2] not in ([], [1]):
        raise TaskError(
            f"{shapes}. Integer and bool targets are class numbers. Pass one-hot rows as targets.argmax(1), "
            f"values to regress as floats, {OWN_LOSS}"
        )
    if wanted in (got, got[:1] + got[2:], got[:-1]) and scores.numel() == targets.numel():
        return ScoreFormat("one logit", len(got))
    axes = [axis for axis in {1, len(got) - 1} if axis > 0 and got[:axis] + got[axis + 1 :] == wanted]
    if not axes:
        raise TaskError(
            f"{shapes}. Logits have the targets' shape, with the classes as the second axis or the last"
        )
    if len(got) > 2:  # an axis that shrinks when the input is cropped holds positions, not classes
        smaller: list[Tensor] = []
        with suppress(KeyError):
            smaller = [each for each in cropped() if each.ndim == len(got)]
        axes = [axis for axis in axes if all(each.shape[axis] == got[axis] for each in smaller)]
    if not axes:
        raise TaskError(f"{shapes}. The only axis that could hold the classes follows the input's size")
    if len(axes) > 1:
        raise TaskError(
            f"the class axis of its logits {got} is ambiguous. Give it one spare class, {OWN_LOSS}"
        )
    return ScoreFormat("classes", len(got), 1 if axes == [1] else -1)


def _reshapes(first: Sequence[int], second: Sequence[int]) -> bool:
    """Whether a reshape between two shapes keeps each value's meaning: it may only join or split neighbouring axes."""
    one, other = ({1, *accumulate(shape, mul)} for shape in (first, second))
    return max(one) == max(other) and (one <= other or other <= one)
