"""The progress display of a training run, on standard error.

Each retry, and each radio that is lost or returns, gets a line. A terminal also has a progress bar and a table of the
radios, which are redrawn in place. A file or a pipe gets a line for each round in their stead.
"""

import time
from collections.abc import Mapping
from typing import Any, Self

import numpy as np
from rich.console import Console, Group
from rich.live import Live
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from rich.text import Text

from otafl_hw.round.link import Link
from otafl_hw.runs import figures, notices
from otafl_hw.runs.radio_table import radio_statuses, radio_table
from phy.link.round import AirRound
from phy.seams.air import client_name

TABLE_SHARE = 0.01
"""The table of radios skips rounds as needed to take no more than this share of a run's time."""


class LiveView:
    """A run's display, open as a context. Call `begin_round` and `end_round` around each round."""

    def __init__(self, manifest: Mapping[str, Any], done: int, link: Link) -> None:
        """done: the number of rounds that were played before this start."""
        self._manifest, self._link = manifest, link
        self._rounds, self._number = manifest["config"]["training"]["rounds"], done
        self._console = console = Console(stderr=True, highlight=False)
        columns = (BarColumn(), MofNCompleteColumn(), TimeRemainingColumn(), TextColumn("{task.description}"))
        self._bar = Progress("Round", *columns, console=console)
        self._job = self._bar.add_task("", total=self._rounds, completed=done)
        self._redraws = console.is_interactive or console.is_jupyter
        self._live = Live(self._bar, console=console)
        self._lost: dict[str, str] = {}
        """The radios that are lost, with the reasons."""
        self._said: set[str] = set()
        """The notes that have been printed, so that one which recurs is printed only once."""
        self._errors, self._table = "", ""
        self._table_due = 0.0

    def __enter__(self) -> Self:
        config, task = self._manifest["config"], self._manifest["task"]
        self._console.out(
            f"{task['data']}; {config['network']['clients']} clients, "
            f"{task['parameters']:,} parameters, backend {config['backend']}"
        )
        for line in notices.of_run(self._manifest, []):
            self._console.out(line)
        if self._redraws:
            self._live.start()
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        try:
            if self._redraws and self._table and not error:
                self._table_due = 0.0  # the table that stays on the screen is the last round's
                self._redraw()
        finally:
            self._live.stop()

    def begin_round(self, air: AirRound) -> None:
        """Have the round's retries and lost radios shown as they happen."""
        self._number = air.index
        air.retries.on_fault = self._say

    def end_round(self, air: AirRound, record: Mapping[str, Any], wall_s: float) -> None:
        """Show a round's result, its new notes, and the radios that have gone or come back."""
        for note in record["notes"]:
            if note not in self._said:
                self._say(note)
        self._follow_radios(air.retries.absent, record["participants"])
        accuracy, errors = record["test_accuracy"], figures.in_words(record)
        if hit := record.get("interfered_bursts"):  # their repairs are too many for a line each
            errors.append(f"bursts hit by interference: {hit:.0f}")
        learning = [] if accuracy is None else [f"accuracy {accuracy:.1%}"]
        if self._redraws:
            self._bar.update(self._job, advance=1, description=learning[0] if learning else None)
            self._errors = "Last round: " + ", ".join(errors)
            self._redraw()
        else:
            losses = {"test loss": record["test_loss"], "train loss": record["train_loss"]}
            learning += [f"{name} {loss:.3g}" for name, loss in losses.items() if loss is not None]
            self._write(", ".join([*learning, *errors, f"{wall_s:.2f} s"]))

    def _follow_radios(self, absent: Mapping[str, str], participants: list[int]) -> None:
        """Print a line for each radio that is back, and for each that only its node reports as faulty."""
        faults = {name: radio["fault"] for name, radio in self._radios().items() if radio.get("fault")}
        for name, why in faults.items():
            if name not in absent and name not in self._lost:
                self._write(f"lost {name}: {why}")
        radio_of = self._link.radios.of_client
        unheard = {client_name(radio) for radio in np.setdiff1d(radio_of, radio_of[participants])}
        # A client's radio is back only once it has sent again.
        lost = {name: why for name, why in self._lost.items() if name in unheard}
        lost |= {name: notices.one_line(why) for name, why in {**faults, **absent}.items()}
        for name in sorted(self._lost.keys() - lost.keys()):
            self._write(f"{name} is back")
        if lost.keys() != self._lost.keys():
            self._table_due = 0.0
        self._lost = lost

    def _radios(self) -> dict[str, dict[str, Any]]:
        """Each radio's status as its node reports it, by name. Empty in a simulator, which has no nodes."""
        is_lab = self._manifest["config"]["backend"] == "usrp"
        return self._link.describe()["radios"] if is_lab else {}

    def _redraw(self) -> None:
        start = time.perf_counter()
        if self._manifest["config"]["backend"] != "sionna" and start >= self._table_due:
            statuses = radio_statuses(self._link.describe(), self._link.diagnostics(), self._lost)
            self._table = radio_table(statuses)
            self._table_due = start + (time.perf_counter() - start) / TABLE_SHARE
        table = [Text(self._table, no_wrap=True, overflow="crop")] if self._table else []
        self._live.update(Group(self._bar, Text(self._errors), *table))

    def _say(self, note: str) -> None:
        self._said.add(note)
        self._write(note)

    def _write(self, text: str) -> None:
        """Write a line with the time and the round, and flush it."""
        self._console.out(
            f"{time.strftime('%H:%M:%S')} round {self._number}/{self._rounds}: {notices.one_line(text)}"
        )
