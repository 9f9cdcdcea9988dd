"""Local training of many clients as one batch, under `torch.func.vmap`.

A small dense model spends its time in Python, not in arithmetic. So the clients' models are stacked, and each step is
taken for all of them at once. The result is that of training them in turn, up to rounding.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.func import functional_call, vmap
from torch.overrides import TorchFunctionMode

from fl.data.samples import Batch, Samples, mapped
from fl.errors import TaskError
from fl.learner import Learner
from fl.seeding import generator_states
from fl.vectors import Rows

STACKED_VALUES = 1 << 21
"""The most parameters in one stack of models. More would not stay in the processor's cache."""
STACKED_CLIENTS = 100
"""The most clients in one stack, so that their batches stay in the cache too."""
_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")


def can_be_stacked(learner: Learner) -> bool:
    """Whether the model is small, dense and without state or hooks, and has the default loss."""
    payload = learner.payload
    layers = [each for _, each in learner.model.named_modules(remove_duplicate=False)]
    weighted = [layer for layer in layers if list(layer.parameters(recurse=False))]
    return (
        4 * payload.trainable <= STACKED_VALUES
        and all(type(layer) is nn.Linear for layer in weighted)
        and len(set(weighted)) == len(weighted)
        and not any(getattr(layer, hooks) for layer in layers for hooks in _HOOKS)
        and not any(each._backward_hooks or each.is_complex() for each in payload.parameters)
        and not list(learner.model.buffers())
        and learner.objective.is_default(True)
        and not learner.objective.autocast
    )


def train_stacked(
    learner: Learner,
    samples: Samples,
    draws: Mapping[int, list[np.ndarray]],
    starts: Rows,
    learning_rate: float,
    updates: Rows,
) -> dict[int, float]:
    """Train clients by plain SGD, from `starts` [d] into `updates` [d]. draws: the samples in each one's batches.

    Returns the mean loss of each client that was trained. A model or a data set that draws random numbers, or that
    `vmap` cannot run, leaves the clients to train in turn, each under its own seed.
    """
    alike = defaultdict(list)
    for client, batches in draws.items():
        alike[tuple(map(len, batches))].append(client)
    most = min(STACKED_CLIENTS, STACKED_VALUES // learner.payload.trainable)
    stacks = [each[first : first + most] for each in alike.values() for first in range(0, len(each), most)]
    losses, before = dict[int, float](), generator_states()
    for clients in stacks:
        models = torch.stack([starts[client] for client in clients])
        stack, steps = _Stack(learner, models), zip(*(draws[client] for client in clients), strict=True)
        joined = (samples.batch(torch.from_numpy(np.concatenate(each))) for each in steps)
        try:
            with learner.payload.lent():
                loss = [stack.step(batch, learning_rate) for batch in joined]
        except Exception:  # a user's code may raise anything, which training in turn explains
            break
        if generator_states() != before:
            break
        for client, trained in zip(clients, models, strict=True):
            torch.sub(trained, starts[client], out=updates[client])
        losses |= dict(zip(clients, torch.stack(loss).mean(0).tolist(), strict=True))
    return losses


class _Stack:
    """Several clients' copies of a model's parameters, each with a first axis of clients."""

    def __init__(self, learner: Learner, values: Tensor) -> None:
        """values: the models as flat vectors, [clients, d]. Each step changes them in place."""
        self._learner, self._count = learner, len(values)
        named = {name: each for name, each in learner.model.named_parameters() if each.requires_grad}
        parts = values.split([each.numel() for each in named.values()], dim=1)
        self._parameters = {
            name: part.view(-1, *each.shape).detach().requires_grad_()
            for (name, each), part in zip(named.items(), parts, strict=True)
        }

    def step(self, batch: Batch, learning_rate: float) -> Tensor:
        """One step of each model, on its part of the batch. Returns their losses, [clients]."""
        batch, parameters = batch.to(self._learner.device), list(self._parameters.values())
        parts = mapped(lambda each: each.unflatten(0, (self._count, -1)), (batch.inputs, batch.targets))
        losses = vmap(partial(self._loss, batch.key))(self._parameters, *parts)
        own = self._learner.payload.parameters
        gradients = torch.autograd.grad(losses.sum(), parameters + own, allow_unused=True)
        if any(each is not None for each in gradients[len(parameters) :]):
            raise TaskError("the model reaches a parameter in another way than through its layer")
        with torch.no_grad():
            for parameter, gradient in zip(parameters, gradients, strict=False):
                if gradient is not None:
                    parameter.sub_(gradient, alpha=learning_rate)
        return losses.detach()

    def _loss(self, key: str, parameters: dict[str, Tensor], inputs: Any, targets: Any) -> Tensor:
        def model(*arguments: Any, **keywords: Any) -> Any:
            with _WeightFirst():
                return functional_call(self._learner.model, parameters, arguments, keywords)

        objective = self._learner.objective
        return objective.loss(objective.outputs(model, Batch(inputs, targets, key)), targets, True)


class _WeightFirst(TorchFunctionMode):
    """Computes each linear layer as (W x^T)^T + b, where torch takes x W^T + b.

    A stack's gradient then has the weights' own layout in memory, and a narrow layer's is about three times as fast.
    """

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is not nn.functional.linear or len(args) != 3 or args[1].ndim != 2:
            return func(*args, **kwargs or {})
        inputs, weight, bias = args
        rows = (weight @ inputs.reshape(-1, inputs.shape[-1]).T).T.contiguous()
        outputs = rows.view(*inputs.shape[:-1], len(weight))
        return outputs if bias is None else outputs + bias
