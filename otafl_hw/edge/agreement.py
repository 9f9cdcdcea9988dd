"""The settings that an edge client gets, and the fingerprints that show it has the controller's code and model."""

import os
import platform
from importlib.metadata import version
from importlib.resources import files
from pathlib import Path
from typing import Any

import numpy as np

from fl.buffers import buffers_of
from fl.data.samples import Samples
from fl.learner import Learner
from otafl_hw import fingerprint, sources
from otafl_hw.config.schema import Config
from phy.streams import stream

_SENT: dict[str, Any] = dict.fromkeys(("seed", "data", "model", "training", "ofdm", "record"), True) | {
    **dict.fromkeys(("uplink", "downlink", "beams", "faults"), True),
    "network": {"clients", "aps", "antennas"},
    "edge": {"audit"},
}
"""The config's sections and keys that clients get, less those in `_NOT_SENT`."""
_NOT_SENT = {
    "data": {"dir"},
    "training": {
        *("lr_schedule", "lr_schedule_options", "server_optimizer", "server_optimizer_options", "metrics"),
        *("on_round", "scheduler", "scheduler_options", "participants", "loop", "loop_options", "until"),
    },
}
_OWN_CODE = fingerprint.of_bytes(
    sources.read(path)
    for name in ("fl", "phy", "otafl_hw.round")
    for path in sorted(Path(str(files(name))).rglob("*.py"))
)
"""A digest of the code that clients run, since two checkouts may bear one version number. Taken at import."""
_RESTART = "; after an edit or an update, restart `otafl client` and the controller's Python"
_FIXED = "fixed at "
_LOAD_FROZEN = (
    ". Frozen values are never sent, and another processor or torch rounds random or computed ones differently. "
    "Save them to a file once, copy it to each host, and load it where the model is built"
)


def client_settings(config: Config) -> dict[str, Any]:
    """The part of `config` that is sent to the clients, as JSON."""
    return config.model_dump(mode="json", include=_SENT, exclude=_NOT_SENT)


def parts_in(config: Config, own_data: bool) -> dict[str, str]:
    """The `module:name` parts that a client imports, by key."""
    data, training = config.data, config.training
    named = {} if own_data else {"data.name": data.name, "data.partition": data.partition}
    named |= {"model.name": config.model.name}
    named |= {f"training.{key}": getattr(training, key) for key in ("algorithm", "optimizer")}
    named |= {"uplink.scheme": config.uplink.scheme, "downlink.scheme": config.downlink.scheme}
    named |= {f"uplink.codecs.{place}.name": each.name for place, each in enumerate(config.uplink.codecs)}
    named |= {"data.collate": data.collate or "", "training.loss": training.loss or ""}
    return {key: name for key, name in named.items() if ":" in name}


def paths_in(value: Any, key: str = "") -> dict[str, str]:
    """Find the texts in parts' options that may be paths, as values or as a mapping's keys.

    value: settings as JSON. Returns each text by the place where it stands, such as `model.options.weights`.
    """
    in_options = "options." in key
    if not isinstance(value, dict | list):
        return {key[1:]: value} if in_options and _may_be_a_path(value) else {}
    found = {}
    for place, (name, inner) in enumerate(value.items() if isinstance(value, dict) else enumerate(value)):
        # An option's own name, such as `data`, is no path merely because a file has that name.
        is_free_text = in_options or (key.endswith("options") and not str(name).isidentifier())
        if is_free_text and _may_be_a_path(name):
            found[f"key {place + 1} of {key[1:]}"] = str(name)
        found |= paths_in(inner, f"{key}.{name}")
    return found


def _may_be_a_path(text: Any) -> bool:
    if not isinstance(text, str):
        return False
    return any(mark in text for mark in "/\\~") or os.path.exists(text)  # noqa: PTH110 (it never raises)


def fingerprints(config: Config, learner: Learner, own_data: bool) -> dict[str, str]:
    """What must be equal at a client and at the controller: code, random numbers and the model's tensors.

    The keys are phrases for error messages. own_data: the client imports none of the data's parts.
    """
    rng, payload = stream(0, "agreement"), learner.payload
    found = {
        "otafl-hw's own code": _OWN_CODE,
        "numpy's random numbers": fingerprint.digest(np.append(rng.permutation(99), rng.random(9))),
    }
    for name in parts_in(config, own_data).values():
        found |= {
            f"module {name}": code for name, code in fingerprint.modules(name.partition(":")[0]).items()
        }
    base, buffers = learner.base(), buffers_of(learner.model)
    for name, tensor in learner.model.state_dict().items():
        fixed = name in base or (name in buffers and name not in payload.carried)
        kind = _FIXED + fingerprint.digest(tensor)[:12] if fixed else "changing"
        found[f"the model's `{name}`"] = f"{tensor.dtype} {list(tensor.shape)}, {kind}"
    return found | {"the model's order of tensors": fingerprint.digest([payload.shapes, payload.carried])}


def data_fingerprint(test: Samples) -> dict[str, str]:
    """A further fingerprint, for a client that takes a share of the experiment's data.

    It covers only the test set's targets, since the controller may have no training set.
    """
    return {"the data set": fingerprint.digest([test.targets, test.classes])}


def difference(theirs: dict[str, str], ours: dict[str, str]) -> str | None:
    """Describe the first difference between a client's fingerprints and the controller's, with what to do."""
    for name in ours | theirs:
        of_the_model = name.startswith("the model's `")
        if name in ours and theirs.get(name) != ours[name]:
            words, there = f"{name} differs from the controller's", theirs.get(name, "none")
            if not of_the_model:
                return words + (_RESTART if name.startswith(("module ", "otafl-hw")) else "")
            only_in_value = there.partition(_FIXED)[:2] == ours[name].partition(_FIXED)[:2]
            return (
                f"{words}: {there:.100} there, and {ours[name]} here{_LOAD_FROZEN if only_in_value else ''}"
            )
        if of_the_model and name not in ours:
            return f"{name:.200} is not in the controller's model"
    return None


def versions() -> dict[str, str]:
    """The versions of Python and its main libraries. They may differ between hosts, and the manifest lists them."""
    return {"python": platform.python_version()} | {
        name: version(name) for name in ("torch", "numpy", "scipy")
    }
