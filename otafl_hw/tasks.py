"""The data, the model and the ways of learning that a config names, or that the caller hands over."""

import hashlib
import inspect
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset

from fl import models
from fl.algorithms import Algorithm
from fl.buffers import copy_of, frozen_of
from fl.clients import Method
from fl.data import datasets
from fl.data.formats import CLASSES
from fl.data.partitions import as_shares, partition
from fl.data.reading import as_samples, as_sets
from fl.data.samples import Samples, are_classes, tensors_in
from fl.errors import TaskError, cause
from fl.leaks import refuse_leaks
from fl.learner import Learner
from fl.losses import real
from fl.optimizers import Recipe, learning_rates, refused_under
from fl.schedulers import Scheduler
from fl.seeding import CPU, seeded
from fl.server import Policy
from fl.settings import COUNTING_SCHEDULERS, MODELS, PARTITIONS, SCHEDULERS
from fl.task import Task
from otafl_hw import fingerprint, plugins
from otafl_hw.config.schema import Config
from otafl_hw.parts import as_input_errors, make_codecs, make_part
from phy.errors import InputError
from phy.streams import stream

MAX_ITEMS = 2048
"""Of a data set that loads its items one by one, the fingerprint reads the inputs of so many."""
MAX_CLASSES = 100_000
"""Of a built-in model."""
_BATCH = 64
Sizes = tuple[tuple[int, ...], int]


def build_task(config: Config, data: Any = None, **parts: Any) -> Task:
    """parts: objects, by the names of `ota.run`'s arguments."""
    streams, device = partial(stream, config.seed), torch.device(config.device)
    with as_input_errors():
        method, policy = _ways(config, parts)
        train, test = _read(config, data, parts.get("collate"))[1]
        learner = _learner(config, parts, train, test, device)
        refuse_leaks(method, learner, policy.scheduler)
        with seeded(streams("check")):
            learner.check(test)
        train, shares = (train, []) if config.at_edge else dealt(config, train, parts.get("partition"))
        task = Task(learner, train, tested(config, test), shares, method, policy)
        task.rehearse(streams)
    return task


def tested(config: Config, test: Samples) -> Samples:
    """The same test samples under every seed."""
    return test.subset(config.data.test_samples, stream(0, "subset", "test"))


def client_learner(config: Config, train: Samples, sizes: Sizes | None) -> Learner:
    """On a client's host. sizes: the controller's, since this client's samples may lack a class."""
    model = None if sizes is None else models.build(config.model.name, *sizes, config.model.norm)
    return _learner(config, {"model": model}, train, train, torch.device(config.device))


def method_of(config: Config, algorithm: Any = None, codecs: Any = None) -> Method:
    settings = config.training
    given = settings.algorithm if algorithm is None else algorithm
    algorithm = make_part(
        Algorithm, "training.algorithm", given, settings.algorithm_options, "training.algorithm_options"
    )
    conceals = any(codec.conceals for codec in make_codecs(config, codecs))
    return Method(settings, algorithm, _recipe(config, "optimizer"), conceals)


def _ways(config: Config, parts: Mapping[str, Any]) -> tuple[Method, Policy]:
    settings, method, factor = (
        config.training,
        method_of(config, parts.get("algorithm"), parts.get("codecs")),
        None,
    )
    if "lr_schedule" in parts or ":" in (settings.lr_schedule or ""):
        given = parts.get("lr_schedule", settings.lr_schedule)
        factor = function("training.lr_schedule", given, settings.lr_schedule_options)
    with refused_under("lr_schedule"):
        rates = learning_rates(settings, factor)
    named = settings.metrics | parts.get("metrics", {})
    metrics = {name: function(f"training.metrics.{name}", each) for name, each in named.items()}
    scheduler = make_scheduler(config, parts.get("scheduler"))
    at_server = _recipe(config, "server_optimizer") if settings.server_optimizer else None
    return method, Policy(settings, method.algorithm, scheduler, rates, at_server, metrics)


def _recipe(config: Config, key: str) -> Recipe:
    name, options = getattr(config.training, key), getattr(config.training, f"{key}_options")
    if ":" in name:
        return Recipe(plugins.find(f"training.{key}", name), options)
    with refused_under(key):
        return Recipe.named(name, options)


def function(key: str, given: Any, options: Mapping[str, Any] | None = None) -> Any:
    """given: an object, a `module:name` or None. A class is made with the options, and a function is given them."""
    found = plugins.find(key, given) if isinstance(given, str) else given
    if inspect.isclass(found):
        with _users(key):
            found = plugins.build(key, found, options or {})
    elif options and callable(found):
        found = partial(found, **options)
    if found is not None and not callable(found):
        raise InputError(f"{key}: expected a function, not {found!r:.80}")
    return found


@contextmanager
def _users(key: str) -> Iterator[None]:
    """Around a user's code, which may raise anything."""
    try:
        yield
    except (InputError, TaskError):
        raise
    except Exception as error:
        raise InputError(f"{key}: {cause(error)}") from error


def client_sizes(config: Config) -> np.ndarray:
    """How many samples each client would hold. Equal shares of a built-in data set need none of its files."""
    data, clients = config.data, config.network.clients
    if data.partition == "iid" and (source := datasets.SOURCES.get(data.name)):
        count = max(min(source.train_samples, data.train_samples or source.train_samples), clients)
        return count // clients + (np.arange(clients) < count % clients)
    with as_input_errors():
        return np.array([len(share) for share in dealt(config, _read(config, None)[1][0])[1]])


def dealt(config: Config, train: Samples, given: Any = None) -> tuple[Samples, list[np.ndarray]]:
    """given: index lists, or a function that returns them."""
    data, clients, rng = config.data, config.network.clients, stream(config.seed, "partition")
    if train.shares and data.partition != "iid":
        raise InputError("data.partition: the data comes as one set a client, and cannot be dealt again")
    if data.partition not in PARTITIONS:
        if given is None or callable(given):
            deal = function("data.partition", given or data.partition, data.partition_options)
            with _users("data.partition"), seeded(stream(config.seed, "partition", "global")):
                given = deal(
                    torch.arange(len(train)) if train.targets is None else train.targets.clone(), clients, rng
                )
        train = replace(train, shares=as_shares(given, len(train)))
    train = train.subset(data.train_samples, stream(config.seed, "subset", "train"))
    if train.shares is None:
        return train, partition(train, clients, data, rng)
    if len(train.shares) != clients:
        raise InputError(
            f"network.clients is {clients}, but the data is dealt to {len(train.shares)} clients"
        )
    if not min(map(len, train.shares)):
        raise InputError(f"data.train_samples: {data.train_samples} leave a client with no sample")
    return train, train.shares


def load_data(
    config: Config, data: Any = None, collate: Any = None
) -> tuple[tuple[Samples, Samples], dict[str, str]]:
    """(train, test) for `build_task`, and their fingerprint, which is the same under every seed."""
    with as_input_errors():
        sources, sets = _read(config, data, collate)
        found = {} if config.at_edge else _digests("training", sources[0], sets[0])
        return sets, found | _digests("test", sources[1], sets[1])


def own_samples(config: Config, classes: Sequence[str]) -> tuple[Samples, dict[str, str]]:
    """The training set that a client's file names, and its fingerprint."""
    data = config.data
    with as_input_errors(), seeded(stream(0, "data")):
        if data.name in datasets.SOURCES:
            source = samples = datasets.load(data.name, data.dir, data.augment)[0]
        else:
            source = _plugin("data.name", data.name, data.options)
            samples = as_samples(source, "training", function("data.collate", data.collate), classes)
        return samples, _digests("training", source, samples)


def _digests(role: str, source: Any, samples: Samples) -> dict[str, str]:
    return {
        f"{role} inputs": _inputs_digest(source, samples),
        f"{role} targets": fingerprint.digest(samples.targets),
    }


def _inputs_digest(source: Any, samples: Samples) -> str:
    """It covers the targets too, where they are not held."""

    def tensors(indices: Tensor) -> Iterator[Tensor]:
        for batch in map(samples.batch, indices.split(_BATCH)):
            yield from tensors_in([batch.inputs, batch.targets if samples.targets is None else None])

    def read(indices: Tensor) -> str:
        with seeded(stream(0, "fingerprint")):  # augmentation then draws the same each time
            return fingerprint.of_bytes(map(fingerprint.raw, tensors(indices)))

    in_memory = isinstance(source, Samples | tuple | list | Mapping) or type(source) is TensorDataset
    count = len(samples) if in_memory or hasattr(source, "iloc") else min(len(samples), MAX_ITEMS)
    spread = torch.arange(count) * len(samples) // count
    if read(spread[:_BATCH]) != read(spread[:_BATCH]):  # it augments from a generator of its own
        return fingerprint.digest(
            [a for each in (source if samples.shares else [source]) for a in _arrays_in(each)]
        )
    return fingerprint.digest([read(spread), _arrays_in(source) if count < len(samples) else []])


def _arrays_in(source: Any) -> list[Any]:
    """What a data set holds in memory, through wrappers such as torch's `Subset` and `ConcatDataset`."""
    found = []
    for name, held in getattr(source, "__dict__", {}).items():
        for each in held if isinstance(held, list | tuple) else [held]:
            if isinstance(each, Tensor | np.ndarray) and not isinstance(each, np.memmap):
                found.append(each)
            elif name in ("dataset", "datasets"):
                found += _arrays_in(each)
    return found


def loaded_weights(config: Config) -> dict[str, str]:
    """The fingerprint of what a named model loads, such as pretrained weights: all that two seeds agree on."""
    if config.model.name in (*MODELS, plugins.OBJECT):
        return {}
    draws = []
    for seed in (0, 1):
        with seeded(stream(seed, "model")):
            state = _plugin("model.name", config.model.name, config.model.options).state_dict()
        draws.append({name: fingerprint.digest(value) for name, value in state.items()})
        del state
    return {"model's loaded weights": fingerprint.digest(draws[0].items() & draws[1].items())}


def payload_size(config: Config) -> int:
    """The length of the configured model's updates."""
    return sum(map(math.prod, payload_shapes(config)))


def payload_shapes(config: Config) -> list[tuple[int, ...]]:
    """Of the configured model's trainable tensors. A built-in data set is not read for this."""
    with as_input_errors():
        if source := datasets.SOURCES.get(config.data.name):
            images = torch.rand(CLASSES, *source.shape, generator=torch.Generator().manual_seed(0))
            train = test = as_samples((images, torch.arange(CLASSES)), "training")
        else:
            train, test = _read(config, None)[1]
        return _learner(config, {}, train, test, CPU).payload.shapes


def describe_task(config: Config, task: Task) -> dict[str, Any]:
    """For the manifest. A run resumes only on a task with the same description."""
    source, model = datasets.SOURCES.get(config.data.name), task.learner.model
    digest = hashlib.sha256(str([(k, v.shape) for k, v in model.state_dict().items()]).encode())
    for samples in (task.train, task.test) if task.shares else [task.test]:
        with as_input_errors(), seeded(stream(0, "fingerprint")):
            unheld = (each for batch in samples.batches(_BATCH) for each in tensors_in(batch.targets))
            for targets in unheld if samples.targets is None else [samples.targets]:
                digest.update(fingerprint.raw(targets).data)
    return {
        "data": source.title if source else config.data.name,
        **(describe_shares([len(share) for share in task.shares]) if task.shares else {}),
        "test_samples": len(task.test),
        "parameters": sum(each.numel() for each in model.parameters()),
        "payload_size": task.learner.payload.size,
        "targets_and_shapes_sha256": digest.hexdigest(),
    } | ({"classes": list(task.train.classes)} if task.train.classes else {})


def describe_shares(sizes: list[int]) -> dict[str, Any]:
    return {"train_samples": sum(sizes), "client_samples": sizes}


def _plugin(key: str, name: str, options: dict[str, Any]) -> Any:
    factory = plugins.find(key, name)
    if isinstance(factory, nn.Module) or not callable(factory):
        raise InputError(f"{key}: {name} must be a function or a class, not a {type(factory).__name__}")
    with _users(key):
        return plugins.build(key, factory, options)


def _read(config: Config, data: Any, collate: Any = None) -> tuple[Any, tuple[Samples, Samples]]:
    """(train, test) as they were given, and as samples."""
    if data is None and config.data.name in datasets.SOURCES:
        data = datasets.load(
            config.data.name, config.data.dir, config.data.augment, training=not config.at_edge
        )
    # Seed 0: a data set that draws itself is the same one in every run of a study.
    with seeded(stream(0, "data")):
        if data is None:
            data = _plugin("data.name", config.data.name, config.data.options)
        if not isinstance(data, tuple | list) or len(data) != 2:
            raise InputError(f"data: expected a pair (train, test), not a {type(data).__name__}")
        if isinstance(data[0], Samples):
            return data, (data[0], data[1])
        if data[0] is None and not config.at_edge:
            raise InputError(
                "data: the training set is None, which needs edge clients with data of their own"
            )
        collate = function("data.collate", collate or config.data.collate)
        return data, as_sets(data[1] if data[0] is None else data[0], data[1], collate)


def built_in_sizes(config: Config, train: Samples, test: Samples) -> Sizes | None:
    """For a built-in model: the shape of an input, and the number of outputs."""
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
    config: Config, parts: Mapping[str, Any], train: Samples, test: Samples, device: torch.device
) -> Learner:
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
            model = _plugin("model.name", config.model.name, config.model.options)
        if not isinstance(model, nn.Module):
            raise InputError(f"model: expected a torch.nn.Module, not a {type(model).__name__}")
        return Learner(copy_of(model, shared=frozen_of(model)), train, device, loss)


def make_scheduler(config: Config, scheduler: Any = None) -> Scheduler:
    settings = config.training
    if scheduler is None and settings.scheduler in SCHEDULERS:
        counts = settings.scheduler in COUNTING_SCHEDULERS
        options = {"participants": settings.participants} if counts else settings.scheduler_options
        return make_part(
            Scheduler, "training.scheduler", settings.scheduler, options, "training.scheduler_options"
        )
    if scheduler is None:
        scheduler = _plugin("training.scheduler", settings.scheduler, settings.scheduler_options)
    if not isinstance(scheduler, Scheduler):
        raise InputError(f"training.scheduler: expected an instance of an ota.Scheduler, not {scheduler!r}")
    return scheduler
