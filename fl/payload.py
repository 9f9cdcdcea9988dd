"""Which of a model's numbers go on the air, as one vector."""

import torch
from torch import Tensor, nn

from fl.errors import TaskError


class Payload:
    """A model's trainable parameters, each once, then the real buffers that training changes.

    Frozen parameters and constant buffers stay at home. So do the `counters`: integer buffers that
    training changes. Buffers are held by name, since a module may replace them.
    """

    def __init__(self, model: nn.Module, inputs: Tensor) -> None:
        """inputs: a batch, to see which buffers change. Lazy layers must have been run."""
        self._model = model
        self.parameters: list[Tensor] = [each for each in model.parameters() if each.requires_grad]
        if not self.parameters:
            raise TaskError("model: it has no trainable parameter")
        if any(each.dtype != torch.float32 for each in self.parameters):
            raise TaskError("model: its trainable parameters must be float32; call model.float()")
        changing = _changing_buffers(model, inputs)
        self._statistics = [name for name in changing if model.get_buffer(name).is_floating_point()]
        self._counters = [name for name in changing if name not in self._statistics]
        self._sizes = [each.numel() for each in self._tensors()]
        self.trainable = sum(self._sizes[: len(self.parameters)])
        """How many of the values are parameters. They come first."""
        self.statistics = self._sizes[len(self.parameters) :]
        """The size of each buffer that follows them."""
        self.size = sum(self._sizes)
        variances = [False] * len(self.parameters) + [n.endswith("running_var") for n in self._statistics]
        is_variance = torch.tensor(variances).repeat_interleave(torch.tensor(self._sizes))
        self._variances = is_variance.nonzero()[:, 0].to(inputs.device)

    def _tensors(self) -> list[Tensor]:
        return self.parameters + [self._model.get_buffer(name) for name in self._statistics]

    @torch.no_grad()
    def read(self) -> Tensor:
        vector = self.parameters[0].new_empty(self.size)
        for part, tensor in zip(vector.split(self._sizes), self._tensors(), strict=True):
            part.view(tensor.shape).copy_(tensor)
        return vector

    @torch.no_grad()
    def write(self, vector: Tensor) -> None:
        for part, tensor in zip(vector.split(self._sizes), self._tensors(), strict=True):
            tensor.copy_(part.reshape(tensor.shape))

    def counters(self) -> dict[str, Tensor]:
        return {name: self._model.get_buffer(name).clone() for name in self._counters}

    def set_counters(self, counters: dict[str, Tensor]) -> None:
        for name, value in counters.items():
            self._model.get_buffer(name).copy_(value)

    def repaired(self, received: Tensor, previous: Tensor) -> Tensor:
        """`received`, with the previous value wherever noise has made a variance negative."""
        negative = self._variances[received[self._variances] < 0]
        return received.index_put((negative,), previous[negative]) if len(negative) else received


@torch.no_grad()
def _changing_buffers(model: nn.Module, inputs: Tensor) -> list[str]:
    before = {name: buffer.clone() for name, buffer in model.named_buffers()}
    model.train()
    model(inputs)
    changed = {name for name, value in before.items() if not torch.equal(model.get_buffer(name), value)}
    # A layer that counted this batch keeps statistics, even if the batch left one of them as it was.
    layers = {name.removesuffix("num_batches_tracked") for name in changed}
    changed |= {layer + statistic for layer in layers for statistic in ("running_mean", "running_var")}
    for name, value in before.items():
        model.get_buffer(name).copy_(value)
    return [name for name in before if name in changed]
