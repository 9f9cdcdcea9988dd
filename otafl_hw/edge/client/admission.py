"""A client's set-up: it checks the controller's settings against its own file, and builds its data and model."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from fl.clients import Method
from fl.data.samples import Samples
from fl.leaks import refuse_leaks
from fl.learner import Learner
from otafl_hw import fingerprint
from otafl_hw.build import task_data, tasks
from otafl_hw.build.parts import Parts, link_parts
from otafl_hw.config.schema import Config
from otafl_hw.edge import agreement
from otafl_hw.edge.client.faults import Refusal, refusal_for
from otafl_hw.edge.client.settings import ClientFile
from otafl_hw.edge.messages import Ready, Setup
from otafl_hw.links import check_device
from otafl_hw.storage.reading import validate
from phy.errors import InputError


@dataclass(frozen=True)
class Admitted:
    """All that a client needs to take part in a run, and its answer to `Setup`."""

    config: Config
    parts: Parts
    learner: Learner
    method: Method
    samples: Samples
    share: np.ndarray
    """This client's indices into `samples`."""
    ready: Ready
    concealed_data: str | None
    """The digest of the client's data, if a codec conceals the updates. `ready` then holds none."""
    reveals_errors: bool
    """Whether the controller may read any error's text: the run is audited, and the data is the experiment's."""


def admit(file: ClientFile, setup: Setup) -> Admitted:
    """Load the data and build the model that `setup` asks for. Raises `Refusal` if that is forbidden or fails."""
    try:
        config = _permitted(file, setup)
    except InputError as error:  # none of this host's data or parts has been opened yet
        raise Refusal(str(error)) from error
    own = file.data.name is not None
    reveal = config.edge.audit and not (file.data.name or file.data.options)
    with _failing_as(f"its {'own ' * own}data cannot be loaded", reveal):
        if own:
            samples, digests = task_data.own_samples(config, setup.classes, setup.names)
            share, shared = np.arange(len(samples)), {}
        else:
            (train, test), digests = task_data.load_data(config)
            samples, shares = task_data.dealt(config, train)
            share, shared = shares[setup.index], agreement.data_fingerprint(task_data.tested(config, test))
    with _failing_as("the model cannot be built, or fails on its data", reveal):
        learner = tasks.client_learner(config, samples, setup.sizes)
    with _failing_as("its algorithm, codecs or schemes cannot be built", reveal):
        parts = link_parts(config)
        method = tasks.method_of(config, codecs=parts.codecs)
        refuse_leaks(method, learner)
    concealed_data = fingerprint.digest([digests, len(share)]) if method.conceals else None
    items = "".join(digests.pop(f"{role} items", "") for role in ("training", "test"))
    ready = Ready(
        size=len(share),
        own_data=own,
        data=fingerprint.digest({} if method.conceals else digests),
        items="" if method.conceals else items,
        shared=shared | agreement.fingerprints(config, learner, own),
        versions=agreement.versions(),
    )
    return Admitted(config, parts, learner, method, samples, share, ready, concealed_data, reveal)


def _permitted(file: ClientFile, setup: Setup) -> Config:
    """The config that this client runs: the controller's settings, with the client file's data and device.

    Settings that are not meant for clients are dropped. Nothing is imported or opened until the file allows it.
    """
    received = validate(Config, setup.settings, "the controller's settings")
    settings = agreement.client_settings(received)
    data, own = settings["data"], file.data
    if own.name:
        data |= {"name": own.name, "options": {}, "partition": "iid", "partition_options": {}}
    data["options"] = {name: value for name, value in data["options"].items() if name not in own.options}
    parts = agreement.parts_in(received, bool(own.name))
    found = [
        f"{key} is {name}: list it under `parts` in the client's file"
        for key, name in parts.items()
        if name not in file.parts
    ] + [
        f"{key} is {text!r}, which may be a path: list it under `paths` in the client's file"
        for key, text in agreement.paths_in(settings).items()
        if text not in file.paths
    ]
    if received.edge.audit and not file.audit:
        found.append("edge.audit asks for its updates, and the client's file does not say `audit: true`")
    if setup.index >= received.network.clients:
        found.append(f"there is no client {setup.index} among {received.network.clients}")
    if found:
        raise InputError("; ".join(found))
    data |= {"options": data["options"] | own.options, "dir": own.dir}
    config = validate(Config, settings | {"backend": "usrp", "device": file.device}, "the client's settings")
    check_device(config)
    return config


@contextmanager
def _failing_as(step: str, reveal: bool) -> Iterator[None]:
    """Turn any error into a `Refusal` that names `step`, and quotes the error only with `reveal`."""
    try:
        yield
    except Exception as error:  # a user's part may raise anything
        raise refusal_for(error, step, reveal) from error
