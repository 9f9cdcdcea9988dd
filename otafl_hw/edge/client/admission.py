"""From a controller's settings to this host's data and model, as far as the client file allows."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass

import numpy as np

from fl.clients import Method
from fl.data.samples import Samples
from fl.errors import TaskError
from fl.leaks import refuse_leaks
from fl.learner import Learner
from otafl_hw import fingerprint, task_data, tasks
from otafl_hw.config.schema import Config
from otafl_hw.edge import agreement
from otafl_hw.edge.client.settings import ClientFile
from otafl_hw.edge.messages import Ready, Setup
from otafl_hw.links import check_device
from otafl_hw.parts import Parts, link_parts
from otafl_hw.storage.reading import validate
from phy.errors import InputError

log = logging.getLogger("otafl.client")
UNTRAINABLE = "training failed on its own data: the client's log says why"
"""An error's own words may quote a file's name, a label or a row."""


@dataclass(frozen=True)
class Admitted:
    config: Config
    parts: Parts
    learner: Learner
    method: Method
    samples: Samples
    share: np.ndarray
    ready: Ready


def admit(file: ClientFile, setup: Setup) -> Admitted:
    config, own = _permitted(file, setup), file.data.name is not None
    if own:
        with _kept_here(Exception, "its own data cannot be loaded: the client's log says why"):
            samples, digests = task_data.own_samples(config, setup.classes, setup.names)
        share, shared = np.arange(len(samples)), {}
    else:
        (train, test), digests = task_data.load_data(config)
        samples, shares = task_data.dealt(config, train)
        share, shared = shares[setup.index], agreement.of_data(task_data.tested(config, test))
    with _kept_here(TaskError, UNTRAINABLE) if own else nullcontext():
        learner = tasks.client_learner(config, samples, setup.sizes)
    parts = link_parts(config)
    method = tasks.method_of(config, codecs=parts.codecs)
    refuse_leaks(method, learner)
    items = "".join(digests.pop(f"{role} items", "") for role in ("training", "test"))
    ready = Ready(
        size=len(share),
        own_data=own,
        data=fingerprint.digest({} if method.conceals else digests),
        items="" if method.conceals else items,
        shared=shared | agreement.shared(config, learner, own),
        versions=agreement.versions(),
    )
    return Admitted(config, parts, learner, method, samples, share, ready)


def _permitted(file: ClientFile, setup: Setup) -> Config:
    """Only the keys that a client is told are read, and nothing is imported or opened before they pass."""
    told = validate(Config, setup.settings, "the controller's settings")
    settings = agreement.told(told)
    data, own = settings["data"], file.data
    if own.name:
        data |= {"name": own.name, "options": {}, "partition": "iid", "partition_options": {}}
    data["options"] = {name: value for name, value in data["options"].items() if name not in own.options}
    found = [
        f"{key} is {name}: list it under `parts` in the client's file"
        for key, name in agreement.parts_in(told, bool(own.name)).items()
        if name not in file.parts
    ] + [
        f"{key} is {text!r}, which may be a path: list it under `paths` in the client's file"
        for key, text in agreement.paths_in(settings).items()
        if text not in file.paths
    ]
    if told.edge.audit and not file.audit:
        found.append("edge.audit asks for its updates, and the client's file does not say `audit: true`")
    if setup.index >= told.network.clients:
        found.append(f"there is no client {setup.index} among {told.network.clients}")
    if found:
        raise InputError("; ".join(found))
    data |= {"options": data["options"] | own.options, "dir": own.dir}
    config = validate(Config, settings | {"backend": "usrp", "device": file.device}, "the client's settings")
    check_device(config)
    return config


@contextmanager
def _kept_here(kind: type[Exception], instead: str) -> Iterator[None]:
    try:
        yield
    except kind as error:
        log.error("%s", error, exc_info=not isinstance(error, InputError | TaskError))
        raise InputError(instead) from error
