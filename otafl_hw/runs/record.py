"""A run, as read back from its folder."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from otafl_hw.storage.folders import METRICS, REPORT, TIMING, read_manifest, read_rounds
from phy.units import EXACT_DB, from_db, to_db

if TYPE_CHECKING:
    from torch import Tensor

ROUNDING_DB = -120
"""An NMSE under this is float32's rounding: the link was exact."""


def shown(record: Mapping[str, Any], key: str) -> Any:
    """A metric, or None where there is nothing to show: an exact link's NMSE, or a silent one's power."""
    value = record.get(key)
    floor = ROUNDING_DB if key.endswith("nmse_db") else EXACT_DB if key.endswith("_dbm") else None
    return None if value is None or (floor is not None and value <= floor) else value


@dataclass(frozen=True)
class Run:
    folder: Path
    manifest: dict[str, Any] = field(repr=False)
    metrics: list[dict[str, Any]] = field(repr=False)
    """A record a round. In simulation, equal configs give equal records."""
    wall_s: list[float] = field(repr=False)
    """How long each round took, evaluation included."""

    @property
    def status(self) -> str:
        return self.manifest["status"]

    @property
    def report(self) -> Path:
        return self.folder / REPORT

    def state_dict(self) -> dict[str, "Tensor"]:
        """The global model after the last whole round, for `module.load_state_dict`."""
        from otafl_hw.runs.checkpoint import Checkpoint

        return Checkpoint.load(self.folder).model

    def column(self, key: str) -> list[Any]:
        """A metric's values, from the rounds that have one."""
        return [record[key] for record in self.metrics if record.get(key) is not None]

    def summary(self) -> dict[str, Any]:
        """The run in one row. `power_dbm` is the cell-free paper's P (eq. 5): the largest client's mean."""
        row: dict[str, Any] = {"status": self.status, "rounds": len(self.metrics)}
        for key in ("test_accuracy", "test_loss"):
            row[key] = values[-1] if (values := self.column(key)) else None
        for key in ("uplink_nmse_db", "predicted_nmse_db", "downlink_nmse_db"):
            levels = [from_db(level) if level > ROUNDING_DB else 0 for level in self.column(key)]
            row[key] = to_db(float(np.mean(levels))) if any(levels) else None
        powers = self.column("client_power_mw")
        row["power_dbm"] = to_db(float(np.mean(powers, axis=0).max())) if np.any(powers) else None
        effective = self.column("effective_clients")
        row["effective_clients"] = float(np.mean(effective)) if effective else None
        for key in ("airtime_s", "pilot_airtime_s", "energy_mj", "pilot_energy_mj", "side_channel_bytes"):
            row[key] = sum(self.column(key))
        return row | {"wall_s": sum(self.wall_s)}

    def outcome(self) -> str:
        row = self.summary()
        text = f"{self.status.capitalize()} after {row['rounds']} rounds"
        if reason := self.manifest.get("reason"):
            return f"{text}: {reason}"
        figures = {
            "test accuracy {:.1%}": row["test_accuracy"],
            "test loss {:.3g}": row["test_loss"] if row["test_accuracy"] is None else None,
            "uplink NMSE {:.1f} dB": row["uplink_nmse_db"],
            "power {:.1f} dBm": row["power_dbm"],
        }
        return ", ".join([text, *(form.format(x) for form, x in figures.items() if x is not None)])


def load_run(folder: str | Path) -> Run:
    """Read a run's folder. The run may be unfinished, or still going."""
    folder = Path(folder).expanduser()
    manifest = read_manifest(folder)
    wall_s = [record.get("wall_s", 0.0) for record in read_rounds(folder / TIMING)]
    return Run(folder, manifest, read_rounds(folder / METRICS), wall_s)
