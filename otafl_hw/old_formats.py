"""The one reader of what earlier releases stored: run folders, studies, link measurements and recordings.

Other modules pass stored data through these functions, and need not know which format version wrote it.
Light to import.
"""

import hashlib
import json
import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, replace
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from otafl_hw.config.load import load_config
from otafl_hw.config.schema import Config
from otafl_hw.plugins import is_plugin
from otafl_hw.storage.folders import CHECKPOINT, FORMAT_VERSION, flatten, read_json
from phy.settings import Ofdm
from phy.units import EXACT_DB

if TYPE_CHECKING:
    from torch import Tensor

Record = Mapping[str, Any]
BEGAN = "began_with_version"
"""The key, in a manifest or a study's record, of the format version under which it was first started."""


# Version 1 had other defaults for the frame and the simulated radios. What began under it keeps them.

_DEFAULTS = {
    **{"ofdm.burst_symbols": 256, "ofdm.tracking_period": 16, "impairments.gap_s": 0.05},
    **{"impairments.iq_gain_db": 0.0, "impairments.iq_phase_deg": 0.0, "impairments.leakage_dbfs": None},
}
_OSCILLATORS = {
    "impairments.phase_walk_deg_sqrt_s": {"shared": 3.0, "gpsdo": 3.0, "free": 10.0},
    "impairments.frequency_walk_hz_sqrt_s": {"shared": 0.0, "gpsdo": 0.05, "free": 1.0},
    "impairments.drift_deg_s": {"shared": 3.0, "gpsdo": 3.0, "free": 3.0},
    "impairments.clock_offset_s": {"shared": 0.0, "gpsdo": 50e-9, "free": 2e-3},
}
"""The value that null stood for in version 1, by key and by `clock`, at any carrier."""


def first_version(path: Path) -> int:
    """The format version under which a run or study began. path: its manifest or record, which may not exist yet."""
    if not path.is_file():
        return FORMAT_VERSION
    record = read_json(path, "format_version")
    return record.get(BEGAN, record["format_version"])


def config_to_continue(config: Config, version: int) -> Config:
    """The config with the defaults of that format version, for a run or study that began under it."""
    if version > 1:
        return config
    return load_config(config, _old_defaults(config.model_dump(exclude_unset=True)))


def stored_settings(config: Record, version: int) -> dict[str, Any]:
    """A stored config as dotted keys, with the defaults of its format version spelled out."""
    return flatten(config) | (_old_defaults(config) if version == 1 else {})


def _old_defaults(config: Record) -> dict[str, Any]:
    """Version 1's values for the keys that a dumped config leaves open."""
    given = flatten(config)
    walks = {key: by_clock[given.get("clock", "shared")] for key, by_clock in _OSCILLATORS.items()}
    found = {key: value for key, value in _DEFAULTS.items() if key not in given}
    return found | {key: value for key, value in walks.items() if given.get(key) is None}


# In version 1, `uplink_nmse_db` was the error against the senders alone, over parameters and statistics together.


def upgraded_rounds(records: list[dict[str, Any]], manifest: Record, folder: Path) -> list[dict[str, Any]]:
    """A run's rounds under today's metric names.

    Each record shows by its own keys whether it is old, so a folder is readable however far its rewriting got.
    """
    if all("missing_weight" in record for record in records):
        return records
    exact = _is_error_free(manifest["config"])
    mixed = not exact and _sent_statistics(manifest["task"], folder)
    return [
        record if "missing_weight" in record else _upgraded_round(record, exact, mixed) for record in records
    ]


def round_cautions(records: list[dict[str, Any]]) -> list[str]:
    """What a report must say about rounds that `upgraded_rounds` could not give in full."""
    if not any("payload_nmse_db" in record for record in records):
        return []
    return [
        "In rounds from format version 1, one NMSE covered the parameters and BatchNorm's statistics together. It "
        "is shown as the NMSE with statistics. The parameters' own error is unknown, and may be far larger."
    ]


def upgraded_measurement(stored: Record, config: Record) -> tuple[dict[str, Any], list[str]]:
    """The figures of a stored link measurement under today's names, and the cautions for its report.

    In version 1 a measurement already counted a lost client as error, but did not say how much weight was lost.
    """
    figures = dict(stored)
    if figures.pop("format_version", 1) > 1:
        return figures, []
    exact = _is_error_free(config) and config["backend"] != "replay"
    level = EXACT_DB if exact else figures["uplink_nmse_db"]
    equal_weights = "Under format version 1, a link was measured with all clients, at equal weights."
    return figures | {"uplink_nmse_db": level, "update_nmse_db": level}, [_NO_FINGERPRINT, equal_weights]


def _is_error_free(config: Record) -> bool:
    """Whether both links were ideal. Under `payload: models`, version 1 reported their rounding, near -113 dB."""
    return config["uplink"]["scheme"] == config["downlink"]["scheme"] == "ideal"


def _upgraded_round(record: dict[str, Any], exact: bool, mixed: bool) -> dict[str, Any]:
    senders = set(record["participants"])
    missing = sum((w for client, w in enumerate(record["intended_weights"]) if client not in senders), 0.0)
    level = EXACT_DB if exact else record["uplink_nmse_db"]
    if mixed:  # the statistics took most of the energy, so this says nothing of the parameters' error
        record = record | {"payload_nmse_db": level, "predicted_nmse_db": None}
        level = None
    whole = None if missing else level
    figures = {"uplink_nmse_db": whole, "update_nmse_db": whole, "senders_nmse_db": level}
    return record | figures | {"missing_weight": missing}


def _sent_statistics(task: Record, folder: Path) -> bool:
    """Whether the run sent BatchNorm's statistics. Frozen parameters were not sent, and may hide them in the counts."""
    from safetensors import SafetensorError, safe_open

    if task["payload_size"] >= task["parameters"]:
        return task["payload_size"] > task["parameters"]
    with suppress(OSError, SafetensorError), safe_open(folder / CHECKPOINT, "numpy") as checkpoint:
        return any("running_" in name for name in checkpoint.keys())  # noqa: SIM118 (it is no mapping)
    return True


# Version 1 kept no fingerprint of the code and the inputs.

_NO_FINGERPRINT = (
    "Made under format version 1, whose results kept no fingerprint: that their code and inputs were the same "
    "could not be checked in full."
)


def comparison_cautions(manifest: Record) -> list[str]:
    """What a comparison must say about a run that has no fingerprint."""
    return [] if "fingerprint" in manifest else [_NO_FINGERPRINT]


def resume_notes(manifest: Record) -> list[str]:
    """What is added to the `changes` of a run that resumes with no fingerprint to compare."""
    note = "begun under format version 1, which kept no fingerprint: code, inputs and files were not compared"
    return [] if "fingerprint" in manifest else [note]


def run_fingerprint(manifest: Record) -> dict[str, str]:
    """A run's fingerprint, or else version 1's digest of the targets, unless they were a subset drawn by the seed."""
    if "fingerprint" in manifest:
        return manifest["fingerprint"]
    digest = manifest.get("task", {}).get("targets_and_shapes_sha256")
    return (
        {"targets and shapes": digest} if digest and not manifest["config"]["data"]["train_samples"] else {}
    )


def case_fingerprint(
    case_id: str, stored: Record, config: Config, fingerprint: Mapping[str, str], trials: int | None
) -> tuple[dict[str, str], list[str]]:
    """For a study's case that was stored with no fingerprint: the one that stands in for it, and what has changed.

    The case's id was a hash of its config, its files and its trials, so it is worked out again from the files as
    they are now. Files named in options were not in the hash, so their paths must still be the same.
    stored: the config of then. config, fingerprint, trials: of the case as it is now.
    """
    hashed = {name: digest for name, digest in fingerprint.items() if "options." not in name}
    if _case_id(stored, config, trials) == case_id:
        return hashed, []
    return hashed, ["`measure`, `trials`, or a file or a module that the config names: changed"]


def _case_id(stored: Record, config: Config, trials: int | None) -> str:
    from fl.data import datasets

    trains = trials is None
    settings = {key: value for key, value in flatten(stored).items() if key not in ("name", "seed")}
    paths = [path for path in (config.network.file, config.channel.file) if path]
    for value in settings.values():
        if isinstance(value, str) and is_plugin(value):
            paths.append(Path(getattr(sys.modules.get(value.partition(":")[0]), "__file__", None) or ""))
    if trains and config.data.reads_folder:
        paths += datasets.locate(config.data.name, config.data.dir)
    if not trains or config.data.reads_folder or not settings["data.dir"]:
        del settings["data.dir"]
    contents = [_sha256(path, path.stat().st_ctime_ns) for path in paths if path.is_file()]
    whole = hashlib.sha256(json.dumps([settings, contents], sort_keys=True).encode()).hexdigest()
    return hashlib.sha256(f"{whole} {trials}".encode()).hexdigest()[:12]


@cache
def _sha256(path: Path, changed_ns: int) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


# Version 1 recorded one sum a round, with fewer facts.


def upgraded_sum(facts: Record, ofdm: Ofdm, updates: "Tensor") -> dict[str, Any]:
    """A recorded sum's JSON facts, with those that version 1 left out. updates: [clients, d], as recorded."""
    from phy.waveform.timing import TimingBudget

    found = {"key": ["uplink", facts["round"]], "sounds": False, **facts}
    if "band" not in facts:
        found["band"] = asdict(replace(TimingBudget().band(ofdm, "uplink"), fast_scrambler=False))
    if "trained" not in facts:  # a client that did not train has a row of zeros
        senders = set(facts["participants"])
        found["trained"] = [client in senders or bool(row.any()) for client, row in enumerate(updates)]
    return found


# Version 1 lacks the following entries, and so do some runs of version 2.

OPTIONAL_DIGESTS = ("training items", "test items")
"""The digests of all a data set's items. They are compared only where both fingerprints have them."""
_EVAL_MODE_LAYERS = "eval_mode_layers"


def keeps_layer_settings(manifest: Record) -> bool:
    """Whether a run honours its model's layers in evaluation mode, and a BatchNorm momentum of 0.

    A run whose task lists no such layers began by overriding both, and resumes so. manifest: empty for a new run.
    """
    return not manifest or _EVAL_MODE_LAYERS in manifest.get("task", {})


def task_to_continue(task: Record, manifest: Record) -> dict[str, Any]:
    """A task's description for the run's next manifest, from which `keeps_layer_settings` gives the same answer."""
    return {
        key: value
        for key, value in task.items()
        if key != _EVAL_MODE_LAYERS or keeps_layer_settings(manifest)
    }
