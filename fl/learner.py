"""Local SGD and evaluation, on one working model that every client borrows in turn."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from fl.buffers import buffers_of, copy_of
from fl.data.samples import Samples
from fl.errors import TaskError
from fl.losses import check_class_axis, loss_of
from fl.payload import Payload
from fl.seeding import seeded
from fl.settings import Training

EVALUATION_BATCH = 100
"""Small enough for a CNN's activations to stay in the CPU's cache."""
UNSAVED = "unsaved:"
"""In a learner's state, marks a buffer that the module's own `state_dict` leaves out."""


@dataclass(frozen=True)
class Trained:
    update: Tensor
    """[d]: the trained model less the model that the client started from."""
    loss: float
    counters: dict[str, Tensor]


def module_state(state: dict[str, Tensor]) -> dict[str, Tensor]:
    """The part of a learner's state that `module.load_state_dict` takes."""
    return {name: value for name, value in state.items() if not name.startswith(UNSAVED)}


class Learner:
    """Takes `model` over: it is moved to `device`, and its weights change with every call.

    Checks and evaluation run on a copy, so that nothing they see stays in the model.
    """

    def __init__(self, model: nn.Module, example: Samples, device: torch.device) -> None:
        """example: training samples."""
        if dtypes := {each.dtype for each in model.parameters() if each.requires_grad} - {torch.float32}:
            raise TaskError(
                f"model: its trainable parameters must be float32, not {dtypes.pop()}. Call model.float(), "
                "and keep a complex weight as two real ones. training.precision sets the arithmetic"
            )
        self.model, self.device, self._classifies = model.to(device), device, example.classifies
        tried = copy_of(model).eval()
        inputs = self._try(tried, example)
        built = [name for name, each in model.named_parameters() if not nn.parameter.is_lazy(each)]
        if built != [name for name, _ in tried.named_parameters()]:  # its first pass makes some layers
            self.model = tried
        self._try(copy_of(self.model).train(), example)
        if others := {name for name, each in self.model.state_dict().items() if not isinstance(each, Tensor)}:
            raise TaskError(
                f"model: a checkpoint holds only tensors, and `{min(others)}` is none. Use register_buffer"
            )
        self.payload = Payload(self.model, inputs)

    def check(self, samples: Samples) -> None:
        """Refuse samples on which the model cannot be evaluated."""
        if samples.classifies != self._classifies:
            raise TaskError("data: one set's targets are integer classes, and the other's are real values")
        self._try(copy_of(self.model).eval(), samples)

    @torch.no_grad()
    def _try(self, model: nn.Module, samples: Samples) -> Tensor:
        """Run `model` on a few samples, the highest class among them, and return their inputs."""
        indices = torch.linspace(0, len(samples) - 1, 4, dtype=torch.float64).long()
        indices[0] = samples.targets.reshape(len(samples), -1).amax(1).argmax()
        inputs = samples.inputs(indices).to(self.device)
        try:
            for count in (4, 3):  # two sizes, so that no other axis passes for the batch's
                outputs = model(inputs[:count].clone())
                loss_of(
                    outputs.cpu() if isinstance(outputs, Tensor) else outputs,
                    samples.targets[indices[:count]],
                )
        except TaskError:
            raise
        except (RuntimeError, ValueError, TypeError, IndexError, AttributeError) as error:
            raise TaskError(
                f"model: it does not fit the data, whose inputs are {inputs.dtype} {list(inputs.shape[1:])} "
                f"and whose targets reach {samples.targets.max().item():g}: {error}"
            ) from error
        if samples.classifies:
            check_class_axis(lambda batch: copy_of(model)(batch), inputs[:count], outputs)
        return inputs

    def state_dict(self) -> dict[str, Tensor]:
        """All that a resume needs: the module's state, and its changing buffers with `persistent=False`."""
        state, buffers = self.model.state_dict(), buffers_of(self.model)
        return state | {UNSAVED + name: buffers[name] for name in self.payload.carried if name not in state}

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        """A module's own state will do: the buffers that it leaves out stay as they are."""
        buffers = buffers_of(self.model)
        for key, value in state.items():
            if (name := key.removeprefix(UNSAVED)) in self.payload.carried:
                buffers[name].data = value.to(self.device, copy=True)  # a counter may have grown
        self.model.load_state_dict(module_state(state))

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
        with self.payload.lent(), seeded(rng, self.device), torch.enable_grad():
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
        model, loss, correct = copy_of(self.model).eval(), 0.0, 0
        with seeded(rng, self.device):
            for batch in torch.arange(len(samples)).split(EVALUATION_BATCH):
                outputs = model(samples.inputs(batch).to(self.device))
                targets = samples.targets[batch].to(self.device)
                loss += loss_of(outputs, targets).item() * len(batch)
                if samples.classifies:
                    correct += int((outputs.argmax(1) == targets).sum())
        return loss / len(samples), correct / samples.targets.numel() if samples.classifies else None
