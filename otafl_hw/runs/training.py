"""Set a run up: its task, its link, its manifest and its folder."""

import inspect
import platform
import shutil
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from datetime import UTC, datetime
from functools import partial
from importlib.metadata import version
from pathlib import Path
from types import MethodType
from typing import Any

import numpy as np
import torch
from threadpoolctl import threadpool_limits

from fl.seeding import deterministic
from fl.server import GlobalModel
from fl.settings import MODELS
from fl.task import Task
from otafl_hw import identity, old_formats
from otafl_hw.build.parts import function
from otafl_hw.build.tasks import describe_shares, describe_task
from otafl_hw.config.conditions import unused_settings
from otafl_hw.config.load import load_config
from otafl_hw.config.schema import Config
from otafl_hw.edge.control.opening import open_edge_link
from otafl_hw.links import build_link
from otafl_hw.plugins import OBJECT
from otafl_hw.round.link import Link
from otafl_hw.runs import resuming
from otafl_hw.runs.record import RunRecord, read_run
from otafl_hw.runs.rounds import Rounds
from otafl_hw.storage import folders as files
from otafl_hw.validation import check_config
from phy.errors import InputError
from phy.streams import stream

PACKAGES = ("otafl-hw", "torch", "numpy", "scipy", "sionna-no-rt")
PART_KEYS = {
    "model": "model.name",
    "data": "data.name",
    "collate": "data.collate",
    "partition": "data.partition",
    "loop": "training.loop",
    "algorithm": "training.algorithm",
    "loss": "training.loss",
    "metrics": "training.metrics",
    "lr_schedule": "training.lr_schedule",
    "scheduler": "training.scheduler",
    "scheme": "uplink.scheme",
    "downlink": "downlink.scheme",
    "codecs": "uplink.codecs",
    "channel": "channel.model",
}
"""For each part that can be given as an object, the key that it replaces."""
_OF_THE_LINK = ("scheme", "downlink", "codecs", "channel")
_COPIED = (*_OF_THE_LINK, "scheduler", "algorithm", "loss", "loop")


def train(
    config: Config,
    folder: Path | None,
    parts: Mapping[str, Any],
    *,
    resume: bool = False,
    progress: bool = False,
    on_round: Callable[[dict[str, Any]], object] | None = None,
    at_end: Callable[[RunRecord], None] | None = None,
) -> RunRecord:
    """Train in `folder`, or in a new one, and return the record. `ota.run` describes the arguments.

    A run whose link failed is returned too, with the status `failed`. parts: the objects, by the names in PART_KEYS.
    at_end: called with the record, while the folder is still locked.
    """
    if resume and folder is None:
        raise InputError("resume needs `out`, the folder of the run to continue")
    config, manifest = _new_manifest(config, parts, folder if resume else None)
    # Settings are compared now, for a quick refusal, and everything again once the folder is locked.
    earlier = resuming.earlier_run(folder, manifest, resume) if folder else {}
    own = _copied_together({**parts, "on_round": on_round})
    on_round = function("training.on_round", own.pop("on_round") or config.training.on_round)
    purpose = "resume" if folder and (folder / files.CHECKPOINT).exists() else "run"
    keeps_settings = old_formats.keeps_layer_settings(earlier)
    checked = check_config(config, purpose, objects=parts, copies=own, keeps_settings=keeps_settings)
    assert checked.task
    task = checked.task
    manifest |= {
        "task": old_formats.task_to_continue(describe_task(config, task), earlier),
        "notes": list(task.notes),
        "fingerprint": checked.fingerprint,
        "edited": identity.edited_modules(identity.references(config)),
    }

    with ExitStack() as stack:
        folder = stack.enter_context(files.claimed(folder, config.name))
        earlier = resuming.earlier_run(folder, manifest, resume)
        if not earlier:
            stack.enter_context(_fresh_start(folder, config))
        if not resuming.is_over(earlier, manifest):
            stack.enter_context(thread_count(earlier.get("threads", manifest["threads"])))
            stack.enter_context(deterministic(torch.device(config.device)))
            link, model = _open(config, task, folder, manifest, earlier, own)
            with link:
                Rounds(config, folder, manifest, task, link, model, on_round).complete(earlier, progress)
        result = read_run(folder)
        if at_end:
            at_end(result)
    return result


def _new_manifest(
    config: Config, parts: Mapping[str, Any], resumed: Path | None
) -> tuple[Config, dict[str, Any]]:
    """The config as it will run, and a manifest that still lacks the task. resumed: the folder to continue, if any."""
    class_names = {PART_KEYS[role]: _class_names(role, part) for role, part in parts.items()}
    began = old_formats.first_version(resumed / files.MANIFEST) if resumed else files.FORMAT_VERSION
    config = _with_objects_marked(config, parts)
    unused = resuming.still_unused(resumed, config) if resumed else unused_settings(config)
    config = old_formats.config_to_continue(config, began)
    return config, {
        "format_version": files.FORMAT_VERSION,
        old_formats.BEGAN: began,
        "status": "running",
        "reason": None,
        "started": datetime.now(UTC).isoformat(timespec="seconds"),
        "versions": {"python": platform.python_version()} | {name: version(name) for name in PACKAGES},
        "threads": torch.get_num_threads(),
        "config": config.model_dump(mode="json"),
        "objects": class_names,
        "unused": unused,
        "changes": [],
    }


@contextmanager
def _fresh_start(folder: Path, config: Config) -> Iterator[None]:
    """Set a false start aside before a new run. If round 1 then shows bad input, a simulation leaves no files."""
    if not files.is_unused(folder):
        files.set_aside(folder)
    try:
        yield
    except InputError:
        if config.backend != "usrp" and files.is_false_start(folder):
            shutil.rmtree(files.set_aside(folder))
        raise


def _open(
    config: Config,
    task: Task,
    folder: Path,
    manifest: dict[str, Any],
    earlier: dict[str, Any],
    own: dict[str, Any],
) -> tuple[Link, GlobalModel]:
    """Open the link with its clients, and build the server's model. Edge clients' details go into the manifest."""
    streams = partial(stream, config.seed)
    if config.at_edge:
        link, manifest["edge"] = open_edge_link(
            config, task, folder, earlier.get("edge", {}), own.get("channel")
        )
        sizes = [client["size"] for client in manifest["edge"]["clients"]]
        manifest["task"] |= describe_shares(sizes)
    else:
        parts = {role: part for role, part in own.items() if role in _OF_THE_LINK}
        parts |= {"size": task.learner.payload.trainable, "secret_seed": _secret_seed(config, task)}
        recordings = folder / files.RECORDINGS if config.record else None
        link = build_link(config, task.trainers(streams), record_dir=recordings, **parts)
        sizes = [len(share) for share in task.shares]
    return link, task.global_model(np.array(sizes), streams)


def _secret_seed(config: Config, task: Task) -> int:
    """The seed of the privacy noise, taken from a user's initial model.

    That model may come from an earlier run, whose noise this run must not draw again.
    """
    if config.model.name in MODELS or not task.method.conceals:
        return 0
    return zlib.crc32(task.learner.payload.read().cpu().numpy().data)


@contextmanager
def thread_count(threads: int) -> Iterator[None]:
    """Set the number of threads of torch and BLAS for the block. The last bits of a sum depend on it."""
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        with threadpool_limits(threads):
            yield
    finally:
        torch.set_num_threads(before)


def _class_names(role: str, part: Any) -> str:
    """The class of a part that was given as an object, for the manifest. Refuses codecs or metrics of a wrong form."""
    if role == "codecs" and not isinstance(part, list | tuple):
        raise InputError(f"codecs: should be a list of ota.Codec objects, not {part!r:.80}")
    if role == "metrics" and not (isinstance(part, Mapping) and all(isinstance(name, str) for name in part)):
        raise InputError(f"metrics: should be a dict of functions by name, not {part!r:.80}")
    return ", ".join(type(each).__qualname__ for each in (part if role == "codecs" else [part]))


def _copied_together(parts: Mapping[str, Any]) -> dict[str, Any]:
    """The parts as a run uses them. Most are deep copies, so that no state passes from one run to the next.

    A part that holds another holds its copy. A function that is a method of a copied object becomes the copy's.
    """
    copies: dict[int, Any] = {}
    for role in parts.keys() & _COPIED:
        try:
            deepcopy(parts[role], copies)
        except (TypeError, RuntimeError) as error:
            raise InputError(
                f"{role}: a run works on a copy of it, and it cannot be copied: {error}"
            ) from error

    def own(part: Any) -> Any:
        if inspect.ismethod(part) and id(part.__self__) in copies:
            return MethodType(part.__func__, copies[id(part.__self__)])
        return copies.get(id(part), part)

    return {role: own(part) for role, part in parts.items()}


def _with_objects_marked(config: Config, parts: Mapping[str, Any]) -> Config:
    """The config with `python:object` for each part given as an object, so that config.yaml names no wrong part."""
    marks: dict[str, Any] = {PART_KEYS[role]: OBJECT for role in parts}
    if "codecs" in parts:
        marks["uplink.codecs"] = [{"name": OBJECT} for _ in parts["codecs"]]
    if "metrics" in parts:
        marks["training.metrics"] = dict.fromkeys(parts["metrics"], OBJECT)
    named = list(identity.leaves(config.model_dump()))
    for name, key in PART_KEYS.items():
        if key not in marks and any(at.startswith(key) and value == OBJECT for at, value in named):
            raise InputError(f"{key}: this run was given a Python object; pass it to ota.run as `{name}=`")
    return load_config(config, marks) if marks else config
