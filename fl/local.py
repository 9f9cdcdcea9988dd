"""An algorithm's view of a client, and the steps of that client's local training."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fl import optimizers
from fl.data.samples import Batch, Samples
from fl.errors import TaskError
from fl.learner import Learner
from fl.logs import Charging, Log
from fl.optimizers import OptimizerSpec
from fl.seeding import Streams
from fl.settings import Training
from fl.state import State


@dataclass
class Client(Charging):
    """An algorithm's view of one client in one round: its size, its memory, and what it has received."""

    index: int
    round: int
    size: int
    """The client's number of samples."""
    clients: int
    """The number of clients in the experiment."""
    shapes: Sequence[tuple[int, ...]]
    """The shapes of the model's trainable tensors, in the update's order."""
    state: State
    """The client's memory from round to round. Changes are kept only if its signal was in the accepted sum."""
    persistent: State
    """A second memory, whose changes are kept whether or not the client was heard."""
    log: Log
    streams: Streams = field(repr=False)
    """The source of this round's random generators, by purpose."""
    method: str = field(default="train", repr=False)
    received: dict[str, Tensor] = field(default_factory=dict)
    """The client's copy of each vector that the algorithm broadcast."""
    learning_rate: float = 0.0
    steps: int = 0
    """The number of optimiser steps taken so far in this round."""
    senders: np.ndarray | None = None
    """In `send`: the indices of all clients that are to send."""

    @cached_property
    def rng(self) -> np.random.Generator:
        """A random generator for this client and round alone."""
        return self.streams(self.method, self.index)

    @cached_property
    def shared_rng(self) -> np.random.Generator:
        """A random generator that draws the same at all clients and the server."""
        return self.streams("shared")


@dataclass(frozen=True)
class Work:
    """The model, samples, settings and optimiser with which a client trains in one round."""

    learner: Learner
    samples: Samples
    share: np.ndarray
    """The indices of the client's samples in `samples`."""
    settings: Training
    optimizer: OptimizerSpec
    optimizer_state: State
    rng: np.random.Generator
    """The generator that draws the client's batches."""

    def draws(self) -> Iterator[np.ndarray]:
        """The indices of the samples in each of the round's batches."""
        share, rng, settings = self.share, self.rng, self.settings
        size = min(settings.batch_size, len(share))
        if settings.local_epochs is None:
            yield from (rng.choice(share, size, False) for _ in range(settings.local_steps))
        for _ in range(settings.local_epochs or 0):
            # A last sample joins the batch before it, since BatchNorm cannot train on one.
            yield from np.split(rng.permutation(share), range(size, len(share) - (size > 1), size))


class Trainer(Client):
    """A `Client` while it trains its `model`. start: [d], its copy of the global model's parameters."""

    def __init__(self, client: Client, work: Work, start: Tensor) -> None:
        vars(self).update(vars(client))
        self.start, self._work = start, work
        self.model: nn.Module = work.learner.model
        self._payload, self._total, self._losses = work.learner.payload, start.new_zeros(()), 0

    def parameters(self) -> Tensor:
        """The model's present trainable values, [d]. Gradients pass through them."""
        return self._payload.flat(self._payload.parameters)

    def batches(self) -> Iterator[Batch]:
        """The round's batches, each with `inputs` and `targets`."""
        for indices in self._work.draws():
            yield self._work.samples.batch(torch.from_numpy(indices)).to(self._work.learner.device)

    def loss(self, batch: Batch) -> Tensor:
        """The task's loss on a batch. The mean over these calls is the `train_loss` that the client reports."""
        learner, half = self._work.learner, self._work.settings.precision == "bfloat16"
        with learner.blaming(self._work.samples, batch):
            outputs = learner.objective.outputs(self.model, batch, torch.bfloat16 if half else None)
            loss = learner.objective.loss(outputs, batch.targets, True)
        self._total += loss.detach()
        self._losses += 1
        return loss

    def step(
        self,
        batch: Batch,
        loss: Callable[[Batch], Tensor] | None = None,
        adjust: Callable[[Tensor], Tensor] | None = None,
    ) -> None:
        """One step of the optimiser. loss: in place of the task's. adjust: changes the clipped gradient [d]."""
        parameters = self._payload.parameters

        def closure() -> Any:
            value = (loss or self.loss)(batch)
            self._differentiate(value, batch)
            if adjust:
                with torch.no_grad():
                    self._payload.set_gradient(adjust(self._payload.gradient()))
            return value

        if self._work.optimizer.is_plain_sgd:  # torch's SGD gives the same, and takes seconds to load
            closure()
            with torch.no_grad():
                for parameter in parameters:
                    if parameter.grad is not None:
                        parameter.sub_(parameter.grad, alpha=self.learning_rate)
        else:
            self.optimizer.step(lambda: closure().detach())
        self.steps += 1

    @cached_property
    def optimizer(self) -> torch.optim.Optimizer:
        """The configured optimiser, at this round's learning rate."""
        return self._work.optimizer.make(
            self._payload.parameters, self._work.optimizer_state, lr=self.learning_rate
        )

    def finish(self) -> float | None:
        """End the client's training: save the optimiser's state if it is kept, and return the mean loss."""
        if self._work.settings.keep_optimizer_state and "optimizer" in vars(self):
            optimizers.remember(self.optimizer, self._payload.parameters, self._work.optimizer_state)
        self._payload.set_gradient(None)
        return self._total.item() / self._losses if self._losses else None

    def _differentiate(self, loss: Tensor, batch: Batch) -> None:
        """Backpropagate the loss. The gradients are made dense where that is needed, and clipped to `clip_norm`."""
        work, parameters = self._work, self._payload.parameters
        self._payload.set_gradient(None)
        with work.learner.blaming(work.samples, batch):
            loss.backward()
            if all(each.grad is None for each in parameters):
                raise TaskError("its loss depends on none of its trainable parameters")
        if work.optimizer.kind is not torch.optim.SparseAdam and (
            work.settings.clip_norm or not work.optimizer.is_plain_sgd
        ):
            for parameter in parameters:
                if parameter.grad is not None and parameter.grad.is_sparse:
                    parameter.grad = parameter.grad.to_dense()
        if work.settings.clip_norm:
            nn.utils.clip_grad_norm_(parameters, work.settings.clip_norm)
