"""Builds the learning task from a config or from given objects: model, loss, optimisers, algorithm, scheduler."""

import hashlib
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fl import models
from fl.algorithms import Algorithm
from fl.assumptions import assumptions
from fl.buffers import copy_of, frozen_of
from fl.clients import Method
from fl.data import datasets
from fl.data.formats import CLASSES
from fl.data.reading import as_samples
from fl.data.samples import Samples, are_classes, tensors_in
from fl.leaks import refuse_leaks
from fl.learner import Learner
from fl.losses import real
from fl.optimizers import OptimizerSpec, learning_rates, refused_under
from fl.schedulers import Scheduler
from fl.seeding import CPU, seeded
from fl.server import Policy
from fl.settings import COUNTING_SCHEDULERS, MODELS, SCHEDULERS
from fl.task import Task
from fl.vectors import length_of
from otafl_hw import fingerprint, plugins
from otafl_hw.build.data_digests import BATCH
from otafl_hw.build.parts import as_input_errors, function, made, make_codecs, make_part
from otafl_hw.build.task_data import deals_by_function, dealt, read_sets, tested
from otafl_hw.config.schema import Config
from phy.errors import InputError
from phy.streams import stream

MAX_CLASSES = 100_000
"""The most outputs that a built-in model may have."""
Sizes = tuple[tuple[int, ...], int]


def build_task(config: Config, data: Any = None, keeps_settings: bool = True, **parts: Any) -> Task:
    """Build the task, check the model against the data, and deal the data to the clients.

    data: (train, test), in place of the config's. keeps_settings: False overrides layers in evaluation mode and a
    BatchNorm momentum of 0, as old runs did. parts: objects, by the names of `ota.run`'s arguments.
    """
    streams, device = partial(stream, config.seed), torch.device(config.device)
    with as_input_errors():
        method, policy = _method_and_policy(config, parts)
        train, test = read_sets(config, data, parts.get("collate"))[1]
        learner = _learner(config, parts, train, test, device, keeps_settings)
        refuse_leaks(method, learner, policy.scheduler)
        with seeded(streams("check"), learner.device):
            learner.check(test)
            notes = assumptions(learner, train, test)
        if train.sample_targets is None and deals_by_function(config, parts.get("partition")):
            notes.append(
                "The partition got the samples' numbers as `targets`, since no target is held for each sample."
            )
        train, shares = (train, []) if config.at_edge else dealt(config, train, parts.get("partition"))
        task = Task(learner, train, tested(config, test), shares, method, policy, notes)
        task.rehearse(streams)
    return task


def client_learner(config: Config, train: Samples, sizes: Sizes | None) -> Learner:
    """Build the model on an edge client's host. sizes: the controller's, since this client's data may lack a class."""
    model = None if sizes is None else models.build(config.model.name, *sizes, config.model.norm)
    return _learner(config, {"model": model}, train, train, torch.device(config.device))


def method_of(config: Config, algorithm: Any = None, codecs: Any = None) -> Method:
    """Build the clients' `Method` of training: their settings, algorithm and optimiser."""
    settings = config.training
    given = settings.algorithm if algorithm is None else algorithm
    algorithm = make_part(
        Algorithm, "training.algorithm", given, settings.algorithm_options, "training.algorithm_options"
    )
    conceals = any(codec.conceals for codec in make_codecs(config, codecs))
    return Method(settings, algorithm, _optimizer_spec(config, "optimizer"), conceals)


def _method_and_policy(config: Config, parts: Mapping[str, Any]) -> tuple[Method, Policy]:
    """Build the clients' `Method` of training, and the server's `Policy` of scheduling and applying updates."""
    settings, factor = config.training, None
    method = method_of(config, parts.get("algorithm"), parts.get("codecs"))
    if "lr_schedule" in parts or ":" in (settings.lr_schedule or ""):
        given = parts.get("lr_schedule", settings.lr_schedule)
        factor = function("training.lr_schedule", given, settings.lr_schedule_options)
    with refused_under("lr_schedule"):
        rates = learning_rates(settings, factor)
    named = settings.metrics | parts.get("metrics", {})
    metrics = {name: function(f"training.metrics.{name}", each) for name, each in named.items()}
    scheduler = make_scheduler(config, parts.get("scheduler"))
    at_server = _optimizer_spec(config, "server_optimizer") if settings.server_optimizer else None
    loop = function("training.loop", parts.get("loop", settings.loop), settings.loop_options)
    return method, Policy(settings, method.algorithm, scheduler, rates, at_server, metrics, loop)


def _optimizer_spec(config: Config, key: str) -> OptimizerSpec:
    """The optimiser that `training.<key>` names, with its options."""
    name, options = getattr(config.training, key), getattr(config.training, f"{key}_options")
    if ":" in name:
        return OptimizerSpec(plugins.find(f"training.{key}", name), options)
    with refused_under(key):
        return OptimizerSpec.named(name, options)


def loaded_weights(config: Config) -> dict[str, str]:
    """The fingerprint of the weights that a `module:name` model loads, found as the tensors equal under two seeds."""
    if config.model.name in (*MODELS, plugins.OBJECT):
        return {}
    draws = []
    for seed in (0, 1):
        with seeded(stream(seed, "model")):
            state = made("model.name", config.model.name, config.model.options).state_dict()
        draws.append({name: fingerprint.digest(value) for name, value in state.items()})
        del state
    return {"model's loaded weights": fingerprint.digest(draws[0].items() & draws[1].items())}


def payload_size(config: Config) -> int:
    """The length of the configured model's updates."""
    return length_of(payload_shapes(config))


def payload_shapes(config: Config) -> list[tuple[int, ...]]:
    """The shapes of the configured model's trainable tensors. A built-in data set is not read for this."""
    with as_input_errors():
        if source := datasets.SOURCES.get(config.data.name):
            images = torch.rand(CLASSES, *source.shape, generator=torch.Generator().manual_seed(0))
            train = test = as_samples((images, torch.arange(CLASSES)), "training")
        else:
            train, test = read_sets(config, None)[1]
        return _learner(config, {}, train, test, CPU).payload.shapes


def describe_task(config: Config, task: Task) -> dict[str, Any]:
    """The task's sizes and digest, for the manifest. A run resumes only on a task with the same description."""
    source, model = datasets.SOURCES.get(config.data.name), task.learner.model
    digest = hashlib.sha256(str([(k, v.shape) for k, v in model.state_dict().items()]).encode())
    for samples in (task.train, task.test) if task.shares else [task.test]:
        with as_input_errors(), seeded(stream(0, "fingerprint")):
            unheld = (each for batch in samples.batches(BATCH) for each in tensors_in(batch.targets))
            for targets in unheld if samples.targets is None else [samples.targets]:
                digest.update(fingerprint.raw(targets).data)
    return {
        "data": source.title if source else config.data.name,
        **(describe_shares([len(share) for share in task.shares]) if task.shares else {}),
        "test_samples": len(task.test),
        "parameters": sum(each.numel() for each in model.parameters()),
        "payload_size": task.learner.payload.size,
        "eval_mode_layers": task.learner.eval_mode_layers,
        "targets_and_shapes_sha256": digest.hexdigest(),
    } | ({"classes": list(task.train.classes)} if task.train.classes else {})


def describe_shares(sizes: list[int]) -> dict[str, Any]:
    """The manifest's entries for the clients' numbers of samples."""
    return {"train_samples": sum(sizes), "client_samples": sizes}


def built_in_sizes(config: Config, train: Samples, test: Samples) -> Sizes | None:
    """The input shape and the number of outputs that a built-in model needs for this data. None for a user's model."""
    if config.model.name not in MODELS:
        return None
    first, second = (each.batch(torch.tensor(each.notable[:1])) for each in (train, test))
    inputs = tensors_in(first.inputs)
    if len(inputs) != 1 or not isinstance(first.targets, Tensor) or not isinstance(second.targets, Tensor):
        raise InputError(f"model.name: {config.model.name} needs samples of one input and one target")
    if config.data.name in datasets.SOURCES:
        outputs = CLASSES
    elif are_classes(first.targets):
        outputs = max(int(first.targets.max()), int(real(second.targets).max()), 1) + 1
        if outputs > MAX_CLASSES:
            raise InputError(
                f"data: a class is {outputs - 1}, and a built-in model has at most {MAX_CLASSES:,}. "
                "Count classes from 0, pass them as text, or pass values to regress as floats"
            )
    else:
        outputs = real(first.targets).numel()
    return tuple(inputs[0].shape[1:]), outputs


def _learner(
    config: Config,
    parts: Mapping[str, Any],
    train: Samples,
    test: Samples,
    device: torch.device,
    keeps_settings: bool = True,
) -> Learner:
    """Build the model and the loss, or take those in `parts`, and check them against the training set."""
    model = parts.get("model")
    with seeded(stream(config.seed, "loss")):
        loss = function(
            "training.loss", parts.get("loss", config.training.loss), config.training.loss_options
        )
        sizes = built_in_sizes(config, train, test) if model is None else None
    if isinstance(loss, nn.Module):
        if any(each.requires_grad for each in loss.parameters()):
            raise InputError(
                "training.loss: it has trainable parameters; move them into the model, or freeze them"
            )
        loss = loss.to(device)
    with seeded(stream(config.seed, "model"), device):
        if sizes:
            train.batch(torch.tensor([0]))  # what augmentation draws here is part of a seed's initial model
            model = models.build(config.model.name, *sizes, config.model.norm)
        elif model is None:
            model = made("model.name", config.model.name, config.model.options)
        if not isinstance(model, nn.Module):
            raise InputError(f"model: expected a torch.nn.Module, not a {type(model).__name__}")
        return Learner(copy_of(model, shared=frozen_of(model)), train, device, loss, keeps_settings)


def make_scheduler(config: Config, scheduler: Any = None) -> Scheduler:
    """Build the scheduler that the config names, or check the given one."""
    settings = config.training
    if scheduler is None and settings.scheduler in SCHEDULERS:
        counts = settings.scheduler in COUNTING_SCHEDULERS
        options = {"participants": settings.participants} if counts else settings.scheduler_options
        return make_part(
            Scheduler, "training.scheduler", settings.scheduler, options, "training.scheduler_options"
        )
    if scheduler is None:
        scheduler = made("training.scheduler", settings.scheduler, settings.scheduler_options)
    if not isinstance(scheduler, Scheduler):
        raise InputError(f"training.scheduler: expected an instance of an ota.Scheduler, not {scheduler!r}")
    return scheduler
