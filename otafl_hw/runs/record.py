"""A run, as read back from its folder."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from fl.settings import CHARGED, COSTS, LOGGED
from otafl_hw import old_formats
from otafl_hw.runs import figures
from otafl_hw.storage.folders import METRICS, REPORT, TIMING, read_manifest, read_rounds
from phy.errors import InputError
from phy.units import to_db

if TYPE_CHECKING:
    from torch import Tensor

_TOTALS = ("airtime_s", "pilot_airtime_s", "energy_mj", "pilot_energy_mj", "side_channel_bytes")
_TOTALS_IF_KNOWN = (*(cost for cost in COSTS if cost not in _TOTALS), "link_time_s")


@dataclass(frozen=True)
class RunRecord:
    """A run's manifest and metrics, as its folder holds them. `ota.Run` adds the display in a notebook."""

    folder: Path
    manifest: dict[str, Any] = field(repr=False)
    metrics: list[dict[str, Any]] = field(repr=False)
    """One record for each round. In simulation, equal configs give equal records."""
    wall_s: list[float] = field(repr=False)
    """The wall time of each round in seconds, evaluation included."""

    @property
    def status(self) -> str:
        """The run's state: `finished`, `diverged`, `failed`, `interrupted` or `running`."""
        return self.manifest["status"]

    @property
    def report(self) -> Path:
        """The path of the run's HTML report."""
        return self.folder / REPORT

    def state_dict(self) -> dict[str, "Tensor"]:
        """The global model after the last whole round, for `module.load_state_dict`."""
        from fl.learner import module_state
        from otafl_hw.runs.checkpoint import Checkpoint, load_base

        return load_base(self.folder) | module_state(Checkpoint.load(self.folder).model)

    @property
    def logged(self) -> list[str]:
        """The names of the metrics that parts logged, but for vectors."""
        names = {name: record[name] for record in self.metrics for name in record.get(LOGGED, ())}
        return [name for name, value in names.items() if not isinstance(value, list)]

    @property
    def charged(self) -> list[str]:
        """The names of the costs that parts charged."""
        return list({name: None for record in self.metrics for name in record.get(CHARGED, ())})

    @property
    def with_sums(self) -> list[dict[str, Any]]:
        """The records of the rounds in which any client was to send."""
        return list(filter(figures.has_sum, self.metrics))

    def column(self, key: str) -> list[Any]:
        """A metric's values, from the rounds that have one."""
        return [record[key] for record in self.metrics if record.get(key) is not None]

    def summary(self) -> dict[str, Any]:
        """The run in one row. `power_dbm` is the cell-free paper's P (eq. 5): the largest client's mean.

        Errors are means over the rounds that had a sum, and costs are totals; each is None if a round lacks it. A
        logged metric is its last value.
        """
        row: dict[str, Any] = {"status": self.status, "rounds": len(self.metrics)}
        for key in ("test_accuracy", "test_loss", *self.logged):
            row[key] = values[-1] if (values := self.column(key)) else None
        for key in figures.NMSE_NAMES:
            if key not in ("statistics_nmse_db", "payload_nmse_db") or self.column(key):
                row[key] = figures.mean_nmse_db([record.get(key) for record in self.with_sums])
        for key in ("missing_weight", "effective_clients", "signals_added"):
            total, sums = self._total(key), len(self.with_sums)
            row[key] = total / sums if total is not None and sums else None
        powers = self.column("client_power_mw")
        row["power_dbm"] = to_db(float(np.mean(powers, axis=0).max())) if np.any(powers) else None
        row |= {key: sum(self.column(key)) for key in (*_TOTALS, *self.charged)}
        if self.column("client_network_bytes"):
            row["client_network_bytes"] = self._total("client_network_bytes")
        return row | {key: self._total(key) for key in _TOTALS_IF_KNOWN} | {"wall_s": sum(self.wall_s)}

    def _total(self, key: str) -> float | None:
        values = self.column(key)
        return sum(values) if values and len(values) == len(self.metrics) else None

    def outcome(self) -> str:
        """One sentence on how the run ended, with its last accuracy and its mean link error."""
        row = self.summary()
        text = f"{self.status.capitalize()} after {row['rounds']} rounds"
        if reason := self.manifest.get("reason"):
            text += f": {reason}"
            if self.status != "finished":
                return text
        words = [text]
        if row["test_accuracy"] is not None:
            words.append(f"test accuracy {row['test_accuracy']:.1%}")
        elif row["test_loss"] is not None:
            words.append(f"test loss {row['test_loss']:.3g}")
        means = figures.in_words(row) if self.with_sums else []
        if row["power_dbm"] is not None:
            means.append(f"power {row['power_dbm']:.1f} dBm")
        return ", ".join(words) + (f"; mean {', '.join(means)}" if means else "")


def read_run(folder: str | Path) -> RunRecord:
    """Read a run's folder. The run may be unfinished, or still going."""
    folder = Path(folder).expanduser()
    manifest = read_manifest(folder)
    wall_s = [record.get("wall_s", 0.0) for record in read_rounds(folder / TIMING)]
    try:
        metrics = old_formats.upgraded_rounds(read_rounds(folder / METRICS), manifest, folder)
    except (KeyError, TypeError) as error:
        raise InputError(f"{folder / METRICS} or its manifest is damaged: {error!r}") from error
    return RunRecord(folder, manifest, metrics, wall_s)
