"""The data, the model and the scheduler that a config names, or that the caller hands over."""

import hashlib
import math
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset

from fl import models
from fl.buffers import copy_of
from fl.data import datasets
from fl.data.formats import CLASSES
from fl.data.partitions import partition
from fl.data.samples import Samples, as_samples
from fl.learner import Learner
from fl.schedulers import Largest, Random, Scheduler
from fl.seeding import CPU, seeded
from fl.server import Task
from fl.settings import MODELS, SCHEDULERS
from otafl_hw import fingerprint, plugins
from otafl_hw.config.schema import Config
from otafl_hw.parts import as_input_errors
from phy.errors import InputError
from phy.streams import stream

MAX_ITEMS = 2048
"""Of a data set that loads its items one by one, the fingerprint reads the inputs of so many."""
_BATCH = 64


def build_task(config: Config, model: Any = None, data: Any = None, scheduler: Any = None) -> Task:
    streams = partial(stream, config.seed)
    with as_input_errors():
        scheduler, device = make_scheduler(config, scheduler), torch.device(config.device)
        train, test = _read(config, data)[1]
        learner = _learner(config, model, train, _outputs(config, train, test), device)
        with seeded(streams("check")):
            learner.check(test)
        train, shares = _dealt(config, train)
        # The same test samples under every seed.
        test = test.subset(config.data.test_samples, stream(0, "subset", "test"))
    return Task(learner, train, test, shares, scheduler)


def client_sizes(config: Config) -> np.ndarray:
    """How many samples each client would hold. Equal shares of a built-in data set need none of its files."""
    data, clients = config.data, config.network.clients
    if data.partition == "iid" and (source := datasets.SOURCES.get(data.name)):
        count = max(min(source.train_samples, data.train_samples or source.train_samples), clients)
        return count // clients + (np.arange(clients) < count % clients)
    with as_input_errors():
        return np.array([len(share) for share in _dealt(config, _read(config, None)[1][0])[1]])


def _dealt(config: Config, train: Samples) -> tuple[Samples, list[np.ndarray]]:
    train = train.subset(config.data.train_samples, stream(config.seed, "subset", "train"))
    return train, partition(train, config.network.clients, config.data, stream(config.seed, "partition"))


def load_data(config: Config, data: Any = None) -> tuple[tuple[Samples, Samples], dict[str, str]]:
    """(train, test) for `build_task`, and their fingerprint, which is the same under every seed."""
    with as_input_errors():
        sources, sets = _read(config, data)
    found = {}
    for role, source, samples in zip(("training", "test"), sources, sets, strict=True):
        found[f"{role} inputs"] = _inputs_digest(source, samples)
        found[f"{role} targets"] = fingerprint.digest(samples.targets)
    return sets, found


def _inputs_digest(source: Any, samples: Samples) -> str:
    def read(indices: Tensor) -> str:
        with seeded(stream(0, "fingerprint")):  # augmentation then draws the same each time
            return fingerprint.of_bytes(fingerprint.raw(samples.inputs(b)) for b in indices.split(_BATCH))

    in_memory = isinstance(source, Samples | tuple | list) or type(source) is TensorDataset
    count = len(samples) if in_memory else min(len(samples), MAX_ITEMS)
    spread = torch.arange(count) * len(samples) // count
    if read(spread[:_BATCH]) != read(spread[:_BATCH]):  # it augments from a generator of its own
        return fingerprint.digest(_arrays_in(source))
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
    return {"model's loaded weights": fingerprint.digest(draws[0].items() & draws[1].items())}


def payload_size(config: Config) -> int:
    """The length of the configured model's updates."""
    return sum(map(math.prod, payload_shapes(config)))


def payload_shapes(config: Config) -> list[tuple[int, ...]]:
    """Of the configured model's trainable tensors. A built-in data set is not read for this."""
    with as_input_errors():
        if source := datasets.SOURCES.get(config.data.name):
            images = torch.rand(CLASSES, *source.shape, generator=torch.Generator().manual_seed(0))
            train = test = Samples(images.__getitem__, torch.arange(CLASSES))
        else:
            train, test = _read(config, None)[1]
        payload = _learner(config, None, train, _outputs(config, train, test), CPU).payload
    return [tuple(each.shape) for each in payload.parameters]


def describe_task(config: Config, task: Task) -> dict[str, Any]:
    """For the manifest. A run resumes only on a task with the same description."""
    source, model = datasets.SOURCES.get(config.data.name), task.learner.model
    digest = hashlib.sha256(str([(k, v.shape) for k, v in model.state_dict().items()]).encode())
    for samples in (task.train, task.test):
        digest.update(samples.targets.numpy().tobytes())
    return {
        "data": source.title if source else config.data.name,
        "train_samples": len(task.train),
        "test_samples": len(task.test),
        "client_samples": [len(share) for share in task.shares],
        "parameters": sum(each.numel() for each in model.parameters()),
        "payload_size": task.learner.payload.size,
        "targets_and_shapes_sha256": digest.hexdigest(),
    }


def _plugin(key: str, name: str, options: dict[str, Any]) -> Any:
    factory = plugins.find(key, name)
    if isinstance(factory, nn.Module) or not callable(factory):
        raise InputError(f"{key}: {name} must be a function or a class, not a {type(factory).__name__}")
    return plugins.build(key, factory, options)


def _read(config: Config, data: Any) -> tuple[Any, tuple[Samples, Samples]]:
    """(train, test) as they were given, and as samples."""
    if data is None and config.data.name in datasets.SOURCES:
        data = datasets.load(config.data.name, config.data.dir)
    # Seed 0: a data set that draws itself is the same one in every run of a study.
    with seeded(stream(0, "data")):
        if data is None:
            data = _plugin("data.name", config.data.name, config.data.options)
        if not isinstance(data, tuple | list) or len(data) != 2:
            raise InputError(f"data: expected a pair (train, test), not a {type(data).__name__}")
        return data, (as_samples(data[0], "training"), as_samples(data[1], "test"))


def _outputs(config: Config, train: Samples, test: Samples) -> int:
    if config.data.name in datasets.SOURCES:
        return CLASSES
    if train.classifies:
        return int(max(train.targets.max(), test.targets.max())) + 1
    return train.targets[0].numel()


def _learner(config: Config, model: Any, train: Samples, outputs: int, device: torch.device) -> Learner:
    with seeded(stream(config.seed, "model"), device):
        if model is None and config.model.name in MODELS:
            model = models.build(config.model.name, tuple(train.inputs(torch.tensor([0])).shape[1:]), outputs)
        elif model is None:
            model = _plugin("model.name", config.model.name, config.model.options)
        if not isinstance(model, nn.Module):
            raise InputError(f"model: expected a torch.nn.Module, not a {type(model).__name__}")
        return Learner(copy_of(model), train, device)


def make_scheduler(config: Config, scheduler: Any = None) -> Scheduler:
    settings = config.training
    if scheduler is None and settings.scheduler in SCHEDULERS:
        count = settings.participants or config.network.clients
        return {"all": Scheduler(), "random": Random(count), "largest": Largest(count)}[settings.scheduler]
    if scheduler is None:
        scheduler = _plugin("training.scheduler", settings.scheduler, settings.scheduler_options)
    if not isinstance(scheduler, Scheduler):
        raise InputError(f"training.scheduler: expected an instance of an ota.Scheduler, not {scheduler!r}")
    return scheduler
