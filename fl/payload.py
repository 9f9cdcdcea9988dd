"""A model's payload: the parameters and buffers that go on the air, as one flat vector."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from fl.buffers import Attributes, alike, base_of, buffers_of, same
from fl.errors import TaskError
from fl.losses import real
from fl.scaling import Scaling
from fl.trials import Trials, find_changing_buffers, refuse_hidden_memory


class ModelVector:
    """A model as one flat vector: its trainable parameters, each once, then the buffers that training changes.

    Those buffers are called statistics. A complex number is two values. Constant buffers are not sent, and neither
    are the `counters`: the integer and bool buffers. Buffers are held by name, since a module may replace them.
    """

    def __init__(self, model: nn.Module, trials: Trials, keeps_settings: bool = True) -> None:
        """Find which buffers training changes, by trial passes. model: in training mode, with its lazy layers built."""
        self._model, self._base = model, base_of(model)
        self.parameters: list[Tensor] = [each for each in model.parameters() if each.requires_grad]
        if not self.parameters:
            raise TaskError("model: it has no trainable parameter")
        changing, self._caches = find_changing_buffers(model, trials, keeps_settings)
        refuse_hidden_memory(model, trials, changing)
        buffers = buffers_of(model)
        self._statistics = [name for name in changing if real(buffers[name]).is_floating_point()]
        self._counters = [
            name
            for name, each in buffers.items()
            if not (each.is_floating_point() or each.is_complex() or name in self._caches)
        ]
        self.carried = self._statistics + self._counters
        """The names of the buffers that are kept from round to round."""
        self._sizes = [each.numel() for each in self._tensors()]
        self.shapes = [tuple(real(each).shape) for each in self.parameters]
        self.trainable = sum(self._sizes[: len(self.parameters)])
        """The number of values that are trainable parameters. They come first in the vector."""
        self.statistics = self._sizes[len(self.parameters) :]
        """The size of each buffer that follows the parameters in the vector."""
        self.size = sum(self._sizes)
        variances = [False] * len(self.parameters) + [n.endswith("running_var") for n in self._statistics]
        is_variance = torch.tensor(variances).repeat_interleave(torch.tensor(self._sizes))
        self._variances = is_variance.nonzero()[:, 0].to(trials.device)

    def of(self, model: nn.Module) -> "ModelVector":
        """The same layout, bound to a copy of the model."""
        other = copy.copy(self)
        other._model, other.parameters = model, [each for each in model.parameters() if each.requires_grad]
        other._base = base_of(model)
        return other

    def _tensors(self) -> list[Tensor]:
        return [real(each) for each in self.parameters + self._buffers(self._statistics)]

    def _buffers(self, names: list[str]) -> list[Tensor]:
        buffers = buffers_of(self._model) if names else {}
        return [buffers[name] for name in names]

    @torch.no_grad()
    def read(self) -> Tensor:
        """Copy the model's values to a new float32 vector, [size]."""
        vector = self.parameters[0].new_empty(self.size, dtype=torch.float32)
        for part, tensor in zip(vector.split(self._sizes), self._tensors(), strict=True):
            part.view(tensor.shape).copy_(tensor)
        return vector

    @torch.no_grad()
    def write(self, vector: Tensor) -> None:
        """Copy a vector [size] into the model."""
        for part, tensor in zip(vector.split(self._sizes), self._tensors(), strict=True):
            tensor.copy_(part.reshape(tensor.shape))

    @staticmethod
    def flat(tensors: Sequence[Tensor]) -> Tensor:
        """Concatenate tensors as one real vector. Gradients pass through it."""
        return torch.cat([real(each).reshape(-1) for each in tensors])

    def gradient(self) -> Tensor:
        """The parameters' gradients as one vector [trainable], with zeros for a parameter that has none."""
        return self.flat(
            [torch.zeros_like(p) if p.grad is None else p.grad.to_dense() for p in self.parameters]
        )

    def set_gradient(self, vector: Tensor | None) -> None:
        """Set the parameters' gradients from a vector [trainable], or clear them with None."""
        for parameter in self.parameters:
            parameter.grad = None if vector is None else torch.empty_like(parameter)
        if vector is not None:
            for part, parameter in zip(
                vector.split(self._sizes[: len(self.shapes)]), self.parameters, strict=True
            ):
                assert parameter.grad is not None
                real(parameter.grad).copy_(part.view(real(parameter).shape))

    def scaling(self, scales: Tensor) -> Scaling:
        """The transform that gives each buffer of statistics its own scale. scales: [buffers]."""
        return Scaling.of(scales, self.statistics)

    def counters(self) -> dict[str, Tensor]:
        """Copies of the model's integer and bool buffers, by name."""
        return dict(zip(self._counters, map(torch.clone, self._buffers(self._counters)), strict=True))

    def set_counters(self, counters: dict[str, Tensor]) -> None:
        for buffer, value in zip(self._buffers(list(counters)), counters.values(), strict=True):
            buffer.data = value.to(buffer.device, copy=True)

    @contextmanager
    def lent(self) -> Iterator[None]:
        """Lend the model to one client. Any change outside the vector and the counters is then undone or refused."""
        attributes, buffers = Attributes(self._model), buffers_of(self._model)
        before = {name: each.clone() for name, each in buffers.items()}
        versions = {name: (each, each._version) for name, each in self._base.items()}
        try:
            yield
        finally:
            after = buffers_of(self._model)
            attributes.restore()
        if changed := [name for name, (each, version) in versions.items() if each._version != version]:
            raise TaskError(
                f"model: training changed its frozen `{changed[0]}`, which the trial passes had left alone"
            )
        for name, value in after.items():
            if name in self._statistics and not alike(before[name], value):
                raise TaskError(
                    f"model: its buffer `{name}` went from {before[name].dtype} {list(before[name].shape)} to "
                    f"{value.dtype} {list(value.shape)} in training. To be averaged, it must keep one form"
                )
            if name in self.carried:
                buffers[name].data = value.detach()
            elif name in self._caches:
                if name in before:
                    buffers[name].data = before[name]
            elif not same(before.get(name), value):
                raise TaskError(
                    f"model: training changed its buffer `{name}`, which the trial passes had left alone, so "
                    "it is not sent. Update it in every forward pass, or make it an integer or bool buffer"
                )

    def repaired(self, received: Tensor, previous: Tensor) -> Tensor:
        """The received vector, with the value from `previous` wherever noise has made a running variance negative."""
        negative = self._variances[received[self._variances] < 0]
        return received.index_put((negative,), previous[negative]) if len(negative) else received
