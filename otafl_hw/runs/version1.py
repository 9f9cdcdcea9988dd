"""The rounds of format version 1, under today's names.

There, `uplink_nmse_db` was the error against those who sent, over the whole payload. Each record shows by its
own keys whether it is old, so a folder is readable however far its rewriting got.
"""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from otafl_hw.storage.folders import CHECKPOINT
from phy.units import EXACT_DB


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
