"""The table of a link's radios that a run shows in the terminal. Light to import."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

MAX_ROWS = 12
_HEADINGS = ("SNR dB", "Peak dBFS", "Offset Hz", "Lock", "Margin ms")
_UNKNOWN = "-"


@dataclass(frozen=True)
class RadioStatus:
    """One radio's signal and timing in the latest round. A figure that is not measured is None."""

    name: str
    lost_for: str | None
    """The reason why the radio is lost, or None while it is present."""
    snr_db: float | None
    peak_dbfs: float | None
    """The highest sample of the radio's last capture."""
    frequency_offset_hz: float | None
    is_locked: bool | None
    """Whether the radio is locked to its 10 MHz reference."""
    timing_margin_s: float | None
    """The shortest time between a timed order's arrival at the radio and its start."""

    def rank(self) -> tuple[bool, bool, bool, float]:
        """A sort key that puts the worst radios first: the lost, the unlocked, the late, and then the weakest."""
        is_late = self.timing_margin_s is not None and self.timing_margin_s <= 0
        snr_db = math.inf if self.snr_db is None else self.snr_db
        return self.lost_for is None, self.is_locked is not False, not is_late, snr_db

    def row(self) -> str:
        if self.lost_for is not None:
            return f"{_row(self.name)}lost: {self.lost_for}"
        margin_ms = None if self.timing_margin_s is None else 1e3 * self.timing_margin_s
        lock = {True: "yes", False: "NO", None: _UNKNOWN}[self.is_locked]
        signal = (self.snr_db, self.peak_dbfs, self.frequency_offset_hz)
        return _row(self.name, *map(_number, signal), lock, _number(margin_ms))


def radio_statuses(
    facts: Mapping[str, Any], diagnostics: Mapping[str, Any], lost: Mapping[str, str]
) -> list[RadioStatus]:
    """Each radio's status, from a link's `describe()` and `diagnostics()`. lost: the reasons, by name."""
    statuses = []
    for name, radio in facts.get("radios", {}).items():
        signals = diagnostics.get("radios", {}).get(name, {})
        status = RadioStatus(
            name,
            lost_for=lost.get(name),
            snr_db=signals.get("pilot_snr_db"),
            peak_dbfs=signals.get("capture_peak_dbfs"),
            frequency_offset_hz=signals.get("frequency_offset_hz"),
            is_locked=radio.get("reference_locked"),
            timing_margin_s=radio.get("timing_margin_s"),
        )
        statuses.append(status)
    return statuses


def radio_table(statuses: list[RadioStatus]) -> str:
    """A table with a row for each radio, or for the MAX_ROWS worst ones if there are more."""
    lines = [_row("Radio", *_HEADINGS)]
    if len(statuses) <= MAX_ROWS:
        lines += [status.row() for status in statuses]
    else:
        lines += [status.row() for status in sorted(statuses, key=RadioStatus.rank)[:MAX_ROWS]]
        lines.append(f"The {MAX_ROWS} worst of {len(statuses)} radios")
    return "\n".join(lines)


def _row(name: str, *cells: str) -> str:
    return f"{name:<6}" + "".join(f"{cell:>11}" for cell in cells)


def _number(value: float | None) -> str:
    return _UNKNOWN if value is None else f"{value:.1f}"
