"""A learning task, from which the server's side and the clients' side of training are made."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from fl import state
from fl.clients import Method, Trainers
from fl.data.samples import Samples
from fl.learner import Learner
from fl.local import Client, Trainer, Work
from fl.logs import Log, with_added
from fl.optimizers import refused_under
from fl.seeding import Streams, seeded
from fl.server import GlobalModel, Policy, descend


@dataclass(frozen=True)
class Task:
    """A learning task: the model, the data, and the methods of clients and server."""

    learner: Learner
    train: Samples
    test: Samples
    shares: list[np.ndarray]
    """Each client's indices into `train`. Empty for edge clients, where `train` only gives examples."""
    method: Method
    policy: Policy
    notes: Sequence[str] = ()
    """Notes for the user on what was assumed about the model and the data."""

    def global_model(self, sizes: np.ndarray, streams: Streams) -> GlobalModel:
        """Make the server's side of the task. sizes: [clients], how many samples each holds."""
        return GlobalModel(self.learner, self.test, sizes, self.policy, streams)

    def trainers(self, streams: Streams) -> Trainers:
        """Make the clients' side of the task, with a working model of their own."""
        return Trainers(self.learner.twin(), self.train, dict(enumerate(self.shares)), self.method, streams)

    def rehearse(self, streams: Streams) -> None:
        """Refuse what would fail in the first round: a step of each optimiser, on a copy, and the user's metrics."""
        learner, rng, settings = self.learner.twin(), streams("rehearsal"), self.method.settings
        payload, share = learner.payload, min(self.shares or [np.arange(len(self.train))], key=len)[:4]
        work = Work(learner, self.train, share, settings, self.method.optimizer, {}, rng)
        client = Client(0, 1, len(share), len(self.shares) or 1, payload.shapes, {}, {}, Log(), streams)
        client.learning_rate = settings.learning_rate
        trainer = Trainer(client, work, payload.read())
        learner.set_training_mode()
        with refused_under("optimizer"), seeded(rng, learner.device), torch.enable_grad():
            trainer.step(next(trainer.batches()))
        with refused_under("keep_optimizer_state"):
            trainer.finish()
            state.pack({(0, "optimizer"): work.optimizer_state})
        if self.policy.optimizer:
            with refused_under("server_optimizer"):
                descend(learner, self.policy.optimizer, {}, trainer.start[: payload.trainable])
        if self.policy.metrics:
            own = dict.fromkeys(("round", "test_accuracy", "test_loss", "train_loss"))
            with_added(own, self.learner.evaluate(self.test, rng, self.policy.metrics).metrics)
