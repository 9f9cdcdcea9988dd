"""What format version 1 stored, in today's terms: its rounds under today's names, and the defaults that it had.

There, `uplink_nmse_db` was the error against those who sent, over the whole payload. Each record shows by its
own keys whether it is old, so a folder is readable however far its rewriting got.
"""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from otafl_hw.config.load import load_config
from otafl_hw.config.schema import Config
from otafl_hw.storage.folders import CHECKPOINT, flatten
from phy.units import EXACT_DB

BEGAN = "began_with_version"
"""In a manifest or a study's record: the format version of its first start."""
DEFAULTS = {
    **{"ofdm.burst_symbols": 256, "ofdm.tracking_period": 16, "impairments.gap_s": 0.05},
    **{"impairments.iq_gain_db": 0.0, "impairments.iq_phase_deg": 0.0, "impairments.leakage_dbfs": None},
}
OSCILLATORS = {
    "impairments.phase_walk_deg_sqrt_s": {"shared": 3.0, "gpsdo": 3.0, "free": 10.0},
    "impairments.frequency_walk_hz_sqrt_s": {"shared": 0.0, "gpsdo": 0.05, "free": 1.0},
    "impairments.drift_deg_s": {"shared": 3.0, "gpsdo": 3.0, "free": 3.0},
    "impairments.clock_offset_s": {"shared": 0.0, "gpsdo": 50e-9, "free": 2e-3},
}
"""What null stood for, at any carrier."""
PINNED = (*DEFAULTS, *OSCILLATORS)


def began_with(record: Mapping[str, Any]) -> int:
    return record.get(BEGAN, record["format_version"])


def old_defaults(config: Mapping[str, Any]) -> dict[str, Any]:
    """Version 1's values for the keys that a dumped config leaves open."""
    given = flatten(config)
    walks = {key: by_clock[given.get("clock", "shared")] for key, by_clock in OSCILLATORS.items()}
    found = {key: value for key, value in DEFAULTS.items() if key not in given}
    return found | {key: value for key, value in walks.items() if given.get(key) is None}


def pinned(config: Config) -> Config:
    """For what began under version 1, so that it goes on with the radios and the frame that it had."""
    return load_config(config, old_defaults(config.model_dump(exclude_unset=True)))


def pinned_stored(config: Mapping[str, Any]) -> dict[str, Any]:
    """The same for a stored config, with dotted keys."""
    return flatten(config) | old_defaults(config)


def upgraded(
    records: list[dict[str, Any]], manifest: Mapping[str, Any], folder: Path
) -> list[dict[str, Any]]:
    if all("missing_weight" in record for record in records):
        return records
    exact = _is_error_free(manifest["config"])
    mixed = not exact and _sent_statistics(manifest["task"], folder)
    return [record if "missing_weight" in record else _round(record, exact, mixed) for record in records]


def upgraded_measurement(figures: dict[str, Any], config: Mapping[str, Any]) -> dict[str, Any]:
    """A link measurement already counted a lost client as error, but did not say how much weight was lost."""
    level = (
        EXACT_DB if _is_error_free(config) and config["backend"] != "replay" else figures["uplink_nmse_db"]
    )
    return figures | {"uplink_nmse_db": level, "update_nmse_db": level}


def _is_error_free(config: Mapping[str, Any]) -> bool:
    """Under `payload: models`, such a link showed the rounding of the model, at about -113 dB."""
    return config["uplink"]["scheme"] == config["downlink"]["scheme"] == "ideal"


def _round(record: dict[str, Any], exact: bool, mixed: bool) -> dict[str, Any]:
    senders = set(record["participants"])
    missing = sum((w for client, w in enumerate(record["intended_weights"]) if client not in senders), 0.0)
    level = EXACT_DB if exact else record["uplink_nmse_db"]
    if mixed:  # the statistics took most of the energy, so this says nothing of the parameters' error
        record = record | {"payload_nmse_db": level, "predicted_nmse_db": None}
        level = None
    whole = None if missing else level
    figures = {"uplink_nmse_db": whole, "update_nmse_db": whole, "senders_nmse_db": level}
    return record | figures | {"missing_weight": missing}


def _sent_statistics(task: Mapping[str, Any], folder: Path) -> bool:
    """Frozen parameters stayed at home, and may hide the statistics in the counts."""
    if task["payload_size"] >= task["parameters"]:
        return task["payload_size"] > task["parameters"]
    with suppress(OSError, SafetensorError), safe_open(folder / CHECKPOINT, "numpy") as checkpoint:
        return any("running_" in name for name in checkpoint.keys())  # noqa: SIM118 (it is no mapping)
    return True
