"""How a model's outputs are held against the targets. Shapes that fit only by chance are refused."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import accumulate
from operator import mul

from torch import Tensor
from torch.nn import functional

from fl.errors import TaskError

CLASSES_SECOND = "Classes belong on axis 1: for [batch, time, classes], return logits.movedim(-1, 1)"


def loss_of(outputs: Tensor, targets: Tensor) -> Tensor:
    """Cross-entropy over axis 1 for integer targets, mean squared error for real ones."""
    if problem := _misfit(outputs, targets):
        raise TaskError(f"model: it does not fit the data: {problem}")
    if targets.is_floating_point():
        return functional.mse_loss(outputs.float().reshape(targets.shape), targets)
    return functional.cross_entropy(outputs.float(), targets)


def _misfit(outputs: Tensor, targets: Tensor) -> str | None:
    if not isinstance(outputs, Tensor):
        return f"it must return one tensor, not a {type(outputs).__name__}"
    if not outputs.is_floating_point():
        return f"its outputs are {outputs.dtype}, not real. torch.view_as_real splits a complex number in two"
    got, wanted = list(outputs.shape), list(targets.shape)
    shapes = f"it gives {got} for {'real' if targets.is_floating_point() else 'integer'} targets {wanted}"
    if targets.is_floating_point():
        if outputs.numel() != targets.numel():
            return f"{shapes}. Real targets need one output each; classes must be integers"
        # A reshape keeps each value's meaning only if it joins neighbouring axes, or splits them.
        if not (_cuts(got) <= _cuts(wanted) or _cuts(wanted) <= _cuts(got)):
            return f"{shapes}. Put the outputs' axes in the targets' order"
    elif got == wanted or got[1:2] == [1]:
        return (
            f"{shapes}. Integer and bool targets are class numbers, and need a logit for each of two or more "
            "classes. Pass one-hot rows as targets.argmax(1), and values to regress as floats"
        )
    elif got[:1] + got[2:] != wanted:
        return f"{shapes}. {CLASSES_SECOND}"
    return None


def _cuts(shape: Sequence[int]) -> set[int]:
    return {1, *accumulate(shape, mul)}


def check_class_axis(forward: Callable[[Tensor], Tensor], inputs: Tensor, logits: Tensor) -> None:
    """Refuse logits [batch, ?, ..., ?] unless the classes are on axis 1, rather than the last.

    Shapes alone may not tell. An axis that shrinks when the input is cropped holds positions, not classes.
    """
    if logits.ndim < 3:
        return
    positions: set[int] = set()
    for axis in range(1, inputs.ndim):
        with suppress(Exception):  # a model may insist on its input's size, in any way that it likes
            cropped = forward(inputs.narrow(axis, 0, (inputs.shape[axis] + 1) // 2).clone())
            positions |= {each for each in range(logits.ndim) if cropped.shape[each] != logits.shape[each]}
    shape = list(logits.shape)
    if 1 in positions:
        raise TaskError(
            f"model: axis 1 of its logits {shape} follows the input's size, so it is no class axis. "
            + CLASSES_SECOND
        )
    if len(set(shape[1:])) == 1 and not positions:
        raise TaskError(
            f"model: the class axis of its logits {shape} is ambiguous. {CLASSES_SECOND}. "
            "Then give it one spare class, so that the axes differ in size"
        )
