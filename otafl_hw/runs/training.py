"""Set a run up: its task, its link, its manifest and its folder."""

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
from typing import Any

import numpy as np
import torch
from threadpoolctl import threadpool_limits

from fl.seeding import deterministic
from fl.server import GlobalModel
from fl.settings import MODELS
from fl.task import Task
from otafl_hw.config.load import load_config
from otafl_hw.config.schema import Config
from otafl_hw.config.unused import unused_settings
from otafl_hw.edge.control.opening import open_edge_link, refuse_objects
from otafl_hw.links import build_link, check_device
from otafl_hw.parts import function
from otafl_hw.plugins import OBJECT
from otafl_hw.rehearsal import rehearse_codecs
from otafl_hw.round.link import Link
from otafl_hw.runs import identity, resuming, version1
from otafl_hw.runs.record import Run, load_run
from otafl_hw.runs.rounds import Rounds
from otafl_hw.runs.tensorboard import check_tensorboard
from otafl_hw.storage import folders as files
from otafl_hw.task_data import load_data
from otafl_hw.tasks import EVAL_MODE_LAYERS, build_task, describe_shares, describe_task, loaded_weights
from phy.errors import InputError
from phy.streams import stream

PACKAGES = ("otafl-hw", "torch", "numpy", "scipy", "sionna-no-rt")
PART_KEYS = {
    "model": "model.name",
    "data": "data.name",
    "collate": "data.collate",
    "partition": "data.partition",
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
_COPIED = (*_OF_THE_LINK, "scheduler", "algorithm", "loss")


def train(
    config: Config,
    folder: Path | None,
    parts: Mapping[str, Any],
    *,
    resume: bool = False,
    progress: bool = False,
    on_round: Callable[[dict[str, Any]], object] | None = None,
    at_end: Callable[[Run], None] | None = None,
) -> Run:
    """As `ota.run`. parts: the objects, by the names in PART_KEYS. at_end: called even if the link failed."""
    kinds = {PART_KEYS[role]: _kind(role, part) for role, part in parts.items()}
    config, began = _marked(config, parts), files.FORMAT_VERSION
    unused = unused_settings(config)
    if config.at_edge:
        refuse_objects(config)
    if resume and folder and (folder / files.MANIFEST).is_file():
        began = version1.began_with(files.read_manifest(folder))
    if began == 1:
        config, unused = (
            version1.pinned(config),
            {k: why for k, why in unused.items() if k not in version1.PINNED},
        )
    manifest: dict[str, Any] = {
        "format_version": files.FORMAT_VERSION,
        version1.BEGAN: began,
        "status": "running",
        "reason": None,
        "started": datetime.now(UTC).isoformat(timespec="seconds"),
        "versions": {"python": platform.python_version()} | {name: version(name) for name in PACKAGES},
        "threads": torch.get_num_threads(),
        "config": config.model_dump(mode="json"),
        "objects": kinds,
        "unused": unused,
        "changes": [],
    }
    if resume and folder is None:
        raise InputError("resume needs `out`, the folder of the run to continue")
    earlier = resuming.earlier_run(folder, manifest, resume) if folder else {}
    keeps_settings = not earlier or EVAL_MODE_LAYERS in earlier.get("task", {})
    check_device(config)
    check_tensorboard(config)
    on_round = function("training.on_round", on_round or config.training.on_round)
    data, used = load_data(config, parts.get("data"), parts.get("collate"))
    own = {role: _copied(role, part) if role in _COPIED else part for role, part in parts.items()}
    loaded = loaded_weights(config)
    task = build_task(config, **own | {"data": data}, keeps_settings=keeps_settings)
    manifest["task"], manifest["notes"] = describe_task(config, task), list(task.notes)
    if not keeps_settings:
        del manifest["task"][EVAL_MODE_LAYERS]
    named = identity.references(config)
    manifest["fingerprint"] = used | identity.of_references(named) | identity.of_objects(parts) | loaded
    manifest["edited"] = identity.edited_modules(named)
    if not (folder and (folder / files.CHECKPOINT).exists()):
        rehearse_codecs(config, task.learner.payload.shapes, own.get("codecs"))

    with ExitStack() as stack:
        folder = stack.enter_context(files.claimed(folder, config.name))
        earlier, error = resuming.earlier_run(folder, manifest, resume), None
        if not earlier:
            stack.enter_context(_fresh_start(folder, config))
        if not resuming.is_over(earlier, manifest):
            stack.enter_context(thread_count(earlier.get("threads", manifest["threads"])))
            stack.enter_context(deterministic(torch.device(config.device)))
            link, model = _open(config, task, folder, manifest, earlier, own)
            with link:
                rounds = Rounds(config, folder, manifest, task, link, model, on_round)
                error = rounds.complete(earlier, progress)
        result = load_run(folder)
        if at_end:
            at_end(result)
    if error:
        raise error
    return result


@contextmanager
def _fresh_start(folder: Path, config: Config) -> Iterator[None]:
    """Makes room for a new run. If its first round shows bad input, a simulation leaves nothing behind."""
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
    """The link with its clients, and the server's model. Edge clients add what they tell to the manifest."""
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
    """A user's model may come from an earlier run, whose privacy noise this run must not draw again."""
    if config.model.name in MODELS or not task.method.conceals:
        return 0
    return zlib.crc32(task.learner.payload.read().cpu().numpy().data)


@contextmanager
def thread_count(threads: int) -> Iterator[None]:
    """Sums are split by thread, so their last bits depend on the count."""
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        with threadpool_limits(threads):
            yield
    finally:
        torch.set_num_threads(before)


def _kind(role: str, part: Any) -> str:
    if role == "codecs" and not isinstance(part, list | tuple):
        raise InputError(f"codecs: should be a list of ota.Codec objects, not {part!r:.80}")
    if role == "metrics" and not (isinstance(part, Mapping) and all(isinstance(name, str) for name in part)):
        raise InputError(f"metrics: should be a dict of functions by name, not {part!r:.80}")
    return ", ".join(type(each).__qualname__ for each in (part if role == "codecs" else [part]))


def _copied(role: str, part: Any) -> Any:
    """The run's own, so that nothing passes from one run to the next."""
    try:
        return deepcopy(part)
    except (TypeError, RuntimeError) as error:
        raise InputError(f"{role}: a run works on a copy of it, and it cannot be copied: {error}") from error


def _marked(config: Config, parts: Mapping[str, Any]) -> Config:
    """Name no built-in part where an object replaced it, or config.yaml would describe another run."""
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
