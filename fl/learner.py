"""Local SGD and evaluation, on one working model that every client borrows in turn."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from fl.data.samples import Samples
from fl.errors import TaskError
from fl.payload import Payload
from fl.seeding import seeded
from fl.settings import Training

EVALUATION_BATCH = 100
"""Small enough for a CNN's activations to stay in the CPU's cache."""


@dataclass(frozen=True)
class Trained:
    update: Tensor
    """[d]: the trained model less the model that the client started from."""
    loss: float
    counters: dict[str, Tensor]


def loss_of(outputs: Tensor, targets: Tensor) -> Tensor:
    """Cross-entropy for integer targets, mean squared error for real ones."""
    if targets.is_floating_point():
        return functional.mse_loss(outputs.float().reshape(targets.shape), targets)
    return functional.cross_entropy(outputs.float(), targets)


class Learner:
    """Takes `model` over: it is moved to `device`, and its weights change with every call."""

    def __init__(self, model: nn.Module, example: Samples, device: torch.device) -> None:
        self.model, self.device = model.to(device), device
        self.payload = Payload(model, self.check(example))

    @torch.no_grad()
    def check(self, samples: Samples) -> Tensor:
        """Try the model on a few samples, the highest class among them, and return their inputs."""
        indices = torch.linspace(0, len(samples) - 1, 4, dtype=torch.float64).long()
        indices[0] = samples.targets.reshape(len(samples), -1).amax(1).argmax()
        inputs = samples.inputs(indices).to(self.device)
        try:
            loss_of(self.model.eval()(inputs).cpu(), samples.targets[indices])
        except (RuntimeError, ValueError, TypeError, IndexError, AttributeError) as error:
            raise TaskError(
                f"model: it does not fit the data, whose inputs are {inputs.dtype} {list(inputs.shape[1:])} "
                f"and whose targets reach {samples.targets.max().item():g}: {error}"
            ) from error
        return inputs

    def train(
        self,
        start: Tensor,
        counters: dict[str, Tensor],
        samples: Samples,
        share: np.ndarray,
        settings: Training,
        rng: np.random.Generator,
    ) -> Trained:
        """All of a client's work in a round. start: [d]; share: the client's indices into `samples`."""
        self.payload.write(start)
        self.payload.set_counters(counters)
        self.model.train()
        parameters, total = self.payload.parameters, start.new_zeros(())
        bfloat16 = settings.precision == "bfloat16"
        with seeded(rng, self.device), torch.enable_grad():
            for _ in range(settings.local_steps):
                batch = torch.from_numpy(rng.choice(share, min(settings.batch_size, len(share)), False))
                with torch.autocast(self.device.type, torch.bfloat16, enabled=bfloat16):
                    outputs = self.model(samples.inputs(batch).to(self.device))
                loss = loss_of(outputs, samples.targets[batch].to(self.device))
                gradients = torch.autograd.grad(loss, parameters, allow_unused=True)
                with torch.no_grad():
                    total += loss
                    for parameter, gradient in zip(parameters, gradients, strict=True):
                        if gradient is not None:
                            parameter.sub_(gradient, alpha=settings.learning_rate)
        update = self.payload.read().sub_(start)
        return Trained(update, total.item() / settings.local_steps, self.payload.counters())

    @torch.no_grad()
    def evaluate(self, samples: Samples, rng: np.random.Generator) -> tuple[float, float | None]:
        """The working model's mean loss, and its accuracy if it classifies."""
        self.model.eval()
        loss, correct = 0.0, 0
        with seeded(rng, self.device):
            for batch in torch.arange(len(samples)).split(EVALUATION_BATCH):
                outputs = self.model(samples.inputs(batch).to(self.device))
                targets = samples.targets[batch].to(self.device)
                loss += loss_of(outputs, targets).item() * len(batch)
                if samples.classifies:
                    correct += int((outputs.argmax(1) == targets).sum())
        return loss / len(samples), correct / samples.targets.numel() if samples.classifies else None
