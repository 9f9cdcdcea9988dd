"""Checks that a config can run. Each command calls `check_config` before it opens a radio or writes a file.

A `Config` has already passed `config.load`, which checks each key and their combinations without loading torch.
The steps here need more: this machine, the data, the model, users' parts and the simulator. `STEPS` says which
each command takes. The link's own checks are those of `open_link`. A command that opens its link at once, as a
run and `otafl link` do, meets them there, and the others open a simulated link on trial.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from importlib.util import find_spec
from typing import Any

from fl.data.datasets import SOURCES
from fl.settings import COSTS, TARGET
from fl.task import Task
from fl.vectors import Shapes
from otafl_hw import identity
from otafl_hw.build.parts import link_parts, make_part
from otafl_hw.build.task_data import client_sizes, load_data
from otafl_hw.build.tasks import build_task, loaded_weights, make_scheduler, payload_shapes
from otafl_hw.config.schema import Config
from otafl_hw.edge.control.opening import refuse_objects
from otafl_hw.hardware import keys
from otafl_hw.links import check_device, open_link
from otafl_hw.measure import run_trials
from otafl_hw.recordings.replay import replay
from otafl_hw.rehearsal import rehearse_codecs
from otafl_hw.storage.reading import suggestion
from phy.errors import InputError, LinkError
from phy.schemes.base import Scheme


@dataclass
class Validation:
    """A config under check, with the task and the fingerprint that the steps build for it, for the caller to use."""

    config: Config
    objects: Mapping[str, Any] = field(default_factory=dict)
    """The parts that were handed over in Python, by the names of `ota.run`'s arguments."""
    copies: Mapping[str, Any] = field(default_factory=dict)
    """The parts in `objects`, as the run will use them: most are copies. The fingerprint is taken of the originals."""
    keeps_settings: bool = True
    """Whether the model's layers keep their evaluation mode and a BatchNorm momentum of 0, as in all but old runs."""
    known_tasks: dict[str, tuple[Shapes, identity.Fingerprint]] = field(default_factory=dict)
    """The tasks that were already checked. A study's cases share it, so that each data set is read once."""
    task: Task | None = None
    shapes: Shapes = ()
    """The shapes of the model's trainable tensors."""
    fingerprint: identity.Fingerprint = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    """The cautions of the link that was opened on trial."""


def check_config(config: Config, purpose: str, **inputs: Any) -> Validation:
    """Raise InputError if the config cannot serve this purpose, a key of `STEPS`. inputs: fields of `Validation`."""
    validation = Validation(config, **inputs)
    for step in STEPS[purpose]:
        step(validation)
    return validation


def _check_edge_parts(validation: Validation) -> None:
    """Edge clients must be able to import each part by its name."""
    if validation.config.at_edge:
        refuse_objects(validation.config)


def _check_budgets(validation: Validation) -> None:
    """A budget must be on a built-in cost, unless a user's code could charge it."""
    config, known = validation.config, (*COSTS, TARGET)
    unknown = [name for name in config.training.until if name not in known]
    if unknown and not config.has_own_code:
        name = unknown[0]
        raise InputError(
            f"training.until: {name!r} is no cost that this run charges; {suggestion(name, known)}"
        )


def _check_machine(validation: Validation) -> None:
    """This machine must have the device, and TensorBoard if it is asked for."""
    check_device(validation.config)
    if validation.config.tensorboard and find_spec("tensorboard") is None:
        raise InputError("tensorboard: it needs the extra of that name: pip install 'otafl-hw[tensorboard]'")


def _build_task(validation: Validation) -> None:
    """Read the data, build the model, and take the fingerprint of both."""
    config, objects = validation.config, validation.objects
    data, of_data = load_data(config, objects.get("data"), objects.get("collate"))
    validation.fingerprint = of_data | loaded_weights(config)
    parts = {**validation.copies, "data": data}
    validation.task = build_task(config, **parts, keeps_settings=validation.keeps_settings)
    validation.shapes = validation.task.learner.payload.shapes


def _build_task_without_download(validation: Validation) -> None:
    """Build the task if its data is at hand, and otherwise only the model."""
    config = validation.config
    if config.data.dir or config.data.name == "mnist-5k":
        validation.shapes = build_task(config).learner.payload.shapes
    else:
        validation.shapes = payload_shapes(config)


def _build_measured_task(validation: Validation) -> None:
    """Build what a link measurement needs. It reads a built-in data set only to deal it unequally."""
    config = validation.config
    validation.shapes = payload_shapes(config)
    client_sizes(config)
    make_scheduler(config)
    deals = config.data.partition != "iid" and config.backend != "replay"
    if deals or config.data.name not in SOURCES:
        validation.fingerprint = load_data(config)[1]


def _once_for_each_task(build: "Step") -> "Step":
    """Wrap a step, so that it is skipped for a config whose task is among `known_tasks`."""

    def step(validation: Validation) -> None:
        config, known = validation.config, validation.known_tasks
        key = repr((config.data, config.model, config.training, config.network.clients, config.device))
        if key not in known:
            build(validation)
            known[key] = validation.shapes, validation.fingerprint
        validation.shapes, validation.fingerprint = known[key]

    return step


def _fingerprint_parts(validation: Validation) -> None:
    """Add users' files, modules and objects to the fingerprint, before a codec's trial can write to any of them."""
    named = identity.of_references(identity.references(validation.config))
    validation.fingerprint = validation.fingerprint | named | identity.of_objects(validation.objects)


def _try_codecs(validation: Validation) -> None:
    """Play one round of the codecs on made-up updates."""
    rehearse_codecs(validation.config, validation.shapes or None, validation.copies.get("codecs"))


def _check_modules_unedited(validation: Validation) -> None:
    """A study's workers import users' modules afresh, so the files must hold what this process imported."""
    if edited := identity.edited_modules(identity.references(validation.config)):
        raise InputError(
            f"module {edited[0]}: changed after Python imported it, so the workers would run other "
            "code than this process checks: restart Python, or call importlib.reload"
        )


def _try_link(validation: Validation) -> None:
    """Open and close a simulated link. For radios or a recording, only load the parts and the keys."""
    config = validation.config
    if config.backend == "replay":
        if config.replay.combiner:
            make_part(Scheme, "replay.combiner", config.replay.combiner, config.replay.options)
    elif config.backend == "usrp":
        link_parts(config)
        _read_keys(config)
    else:
        with open_link(config.model_copy(update={"record": False})):
            pass


def _read_keys(config: Config) -> None:
    if config.usrp.virtual:
        return
    if config.usrp.key:
        keys.key_pair(config.usrp.key)
    for radio in config.radios.values():
        if radio.key:
            keys.public_key(radio.key)


def _try_round(validation: Validation) -> None:
    """Open a simulated link for its cautions. Under `round_interval_s`, send one round, to see that it fits."""
    config = validation.config
    with open_link(config.model_copy(update={"record": False})) as link:
        if config.channel.round_interval_s:
            with suppress(LinkError):  # the run's own updates may fare better
                next(run_trials(link, 1, validation.shapes, scheduler=make_scheduler(config)))
        validation.notes = link.describe().get("notes", [])


def _replay_recording(validation: Validation) -> None:
    for _ in replay(validation.config):
        pass


Step = Callable[[Validation], None]
_TRAINING = (_check_edge_parts, _check_budgets, _check_machine)
STEPS: dict[str, Sequence[Step]] = {
    "run": (*_TRAINING, _build_task, _fingerprint_parts, _try_codecs),
    "resume": (*_TRAINING, _build_task, _fingerprint_parts),
    "link": (_try_codecs,),
    "check simulation": (*_TRAINING, _build_task_without_download, _try_codecs, _try_round),
    "check lab": (*_TRAINING, _build_task_without_download, _try_codecs),
    "check recording": (_replay_recording,),
    "sweep training": (
        *_TRAINING,
        _once_for_each_task(_build_task),
        _try_codecs,
        _check_modules_unedited,
        _try_link,
    ),
    "sweep link": (_once_for_each_task(_build_measured_task), _check_modules_unedited, _try_link),
    "deploy": (_check_edge_parts,),
}
"""The steps of each purpose, in order. `resume` is a run that has a checkpoint, whose codecs have worked before."""
