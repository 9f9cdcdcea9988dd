"""How a link's error is averaged and put into words, the same way everywhere. Light to import."""

from collections.abc import Mapping, Sequence
from typing import Any

from phy.units import EXACT_DB, from_db, to_db

ROUNDING_DB = -120
"""An NMSE under this is float32's rounding: the link was exact."""
NMSE_NAMES = {
    "uplink_nmse_db": "uplink NMSE",
    "senders_nmse_db": "senders' NMSE",
    "update_nmse_db": "update NMSE",
    "statistics_nmse_db": "statistics' NMSE",
    "payload_nmse_db": "NMSE with statistics",
    "predicted_nmse_db": "predicted NMSE",
    "estimated_nmse_db": "estimated NMSE",
    "downlink_nmse_db": "downlink NMSE",
}
_SAME_DB = 0.005


def is_exact(key: str, value: Any) -> bool:
    """Whether a metric is an NMSE so low that it is only float32's rounding."""
    return key in NMSE_NAMES and value is not None and value <= ROUNDING_DB


def mean_nmse_db(levels: Sequence[float | None]) -> float | None:
    """Average NMSEs in linear units, and return dB. An exact one counts as zero, and any None makes the mean None."""
    known = [from_db(level) if level > ROUNDING_DB else 0 for level in levels if level is not None]
    return to_db(sum(known) / len(known)) if known and len(known) == len(levels) else None


def numbers(record: Mapping[str, Any]) -> dict[str, Any]:
    """The scalar metrics of a record. An exact link's NMSE becomes EXACT_DB, and a silent link's power None."""
    found = {key: value for key, value in record.items() if isinstance(value, int | float | None)}
    for key, value in found.items():
        if is_exact(key, value):
            found[key] = EXACT_DB
        elif key.endswith("_dbm") and value is not None and value <= EXACT_DB:
            found[key] = None
    return found


def repeats_another(key: str, records: Sequence[Mapping[str, Any]]) -> bool:
    """Whether a metric adds nothing to `uplink_nmse_db` in any of the records, and so need not be shown."""
    if key == "missing_weight":
        return not any(record.get(key) for record in records)
    if key not in ("senders_nmse_db", "update_nmse_db"):
        return False
    pairs = [(record.get(key), record.get("uplink_nmse_db")) for record in records]
    return all(
        own is None or (whole is not None and abs(max(own, ROUNDING_DB) - max(whole, ROUNDING_DB)) < _SAME_DB)
        for own, whole in pairs
    )


def has_sum(record: Mapping[str, Any]) -> bool:
    """Whether any client was to send in a round."""
    return any(record.get("intended_weights", [1]))


def in_words(record: Mapping[str, Any]) -> list[str]:
    """Describe the uplink's error in a round or a run: ["uplink NMSE -3.1 dB", "25% of the weight missing"]."""
    if not has_sum(record):
        return ["no sum"]
    keys = ["uplink_nmse_db", "update_nmse_db", "statistics_nmse_db", "payload_nmse_db"]
    words = []
    if record.get("uplink_nmse_db") is None:
        words.append("uplink NMSE unknown")
        keys[0] = "estimated_nmse_db" if record.get("senders_nmse_db") is None else "senders_nmse_db"
    for key in keys:
        if (level := record.get(key)) is not None and not repeats_another(key, [record]):
            words.append(f"{NMSE_NAMES[key]} {'exact' if is_exact(key, level) else f'{level:.1f} dB'}")
    if missing := record.get("missing_weight"):
        words.append(f"{100 * missing:.3g}% of the weight missing")
    return words
