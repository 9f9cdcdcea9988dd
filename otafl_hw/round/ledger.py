"""A round's accounts: what it has cost, and what its parts have logged and charged, as the metrics of its record."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from fl.logs import Log, bytes_of, over_clients, with_added
from fl.settings import CHARGED, LOGGED, RESERVED
from otafl_hw.round import messages as m
from otafl_hw.round.cohort import Cohort
from otafl_hw.round.figures import Figures
from phy.errors import InputError
from phy.link.round import AirRound
from phy.waveform.framed import FramedPhy

COMPUTE = "compute_s"
"""The name under which a part charges computing time, which then counts in `elapsed_s`."""


class Ledger:
    """Collects one round's logs, charges and figures, from the server, the clients and the air."""

    def __init__(self, cohort: Cohort, trusted: bool, traffic: Callable[[], int] | None) -> None:
        """trusted: whether the clients are in this process. traffic: counts the bytes to and from their hosts."""
        self._air, self._radios, self._trusted = cohort.air, cohort.radios, trusted
        self._traffic, self._traffic_before = traffic, traffic() if traffic else 0
        self.log = Log(cohort.radios.clients)
        """What the loop, the scheduler and the algorithm have logged at the server, and all the charges."""
        self.client_logs: dict[int, dict[str, float]] = {}
        """What the algorithm has logged at each client."""
        self.figures: list[Figures] = []
        """The figures of each mean of updates so far."""
        self._codec_logs: dict[int, dict[str, float]] = {}
        """What the codecs have logged at each client, in the latest aggregation."""
        self._decoded: dict[str, Any] = {}
        self._encoded: dict[str, Any] = {}
        """The latest figures that the codecs have logged at the server, and at the clients."""
        self._model_mse: np.ndarray | None = None
        self._compute_s = np.zeros(cohort.radios.clients)

    def add_model_errors(self, mse: np.ndarray | None) -> None:
        """Note the predicted errors [clients] of a model's copies. Of several models, each client's worst is kept."""
        earlier = self._model_mse
        self._model_mse = mse if earlier is None or mse is None else np.maximum(earlier, mse)

    def add_reports(self, reports: m.Reports) -> None:
        """Take the logs and the charges from the clients' reports on an order."""
        for client, (report, _) in reports.items():
            self.client_logs[client], self._codec_logs[client] = report.logs, report.codec_logs
            self.log.charge(**report.charges)
            self._compute_s[client] += report.charges.get(COMPUTE, 0)
            self._air.costs.side_channel_bytes += 4 * len(report.charges)

    def begin_aggregation(self) -> None:
        """Bill the last aggregation's codec logs to the side channel, since the clients now start new ones."""
        self._air.costs.side_channel_bytes += bytes_of(self._codec_logs)
        self._codec_logs = {}

    def add_codec_logs(self, at_server: Log, weights: np.ndarray) -> None:
        """Take an aggregation's codec logs: the server's, and the mean of the clients' by weights [clients]."""
        self._decoded |= at_server.means()
        self._encoded |= over_clients(self._codec_logs, weights)
        self.log.charge(**at_server.charges)

    def bill(self) -> dict[str, Any]:
        """The metrics that belong to the round so far, and to no single sum."""
        mse, air, costs = self._model_mse, self._air, self._air.costs
        noise = None if mse is None or not np.isfinite(mse).all() else mse.tolist()
        figures = {"downlink_nmse_db": None, "downlink_noise": noise, "attempts": air.attempts}
        carried = self._traffic() - self._traffic_before if self._traffic else None
        side_bytes = costs.side_channel_bytes + bytes_of(self.client_logs) + bytes_of(self._codec_logs)
        uses = costs.channel_uses(8 * side_bytes / air.settings.control_bits_per_symbol)
        totals = {"side_channel_bytes": side_bytes, "channel_uses": uses, "client_network_bytes": carried}
        billed = figures | costs.metrics() | totals
        senders = [client for each in self.figures for client in each["participants"]]
        at_server_s = max(self.charges().get(COMPUTE, 0) - self._compute_s.sum(), 0)
        computing_s = self._compute_s[senders].max(initial=0) + at_server_s
        return billed | {
            "client_energy_mj": costs.client_energy_mj[self._radios.of_client].tolist(),
            "elapsed_s": float(computing_s + (billed["link_time_s"] or billed["airtime_s"])),
        }

    def charges(self) -> dict[str, float]:
        """The costs that all parts have charged in this round so far."""
        while self._air.costs.charged:
            self.log.charge(**self._air.costs.charged.pop(0))
        return self.log.charges

    def metrics(self, figures: Figures, *logs: Mapping[str, Any]) -> dict[str, Any]:
        """A record of these figures, the bill, and all that the parts have logged and charged. logs: further values."""
        on_air = Log(self._radios.clients)
        for values in self._air.costs.logged:
            on_air(**values)
        record = figures | self.bill()
        for log in (self._decoded, self._encoded, on_air.means(), self.log.means(), *logs):
            record = self._with_added(record, log, LOGGED)
        return self._with_added(record, self.charges(), CHARGED)

    def _with_added(self, record: dict[str, Any], added: Mapping[str, Any], kind: str) -> dict[str, Any]:
        """Add metrics to a record. A taken name is an error, or only a note if a client's host may have sent it."""
        if not self._trusted and (taken := sorted(added.keys() & (record.keys() | RESERVED))):
            note = f"a log under {', '.join(taken)} was dropped, since another metric has that name"
            added = {name: value for name, value in added.items() if name not in taken}
            record = record | {"notes": [*record["notes"], note]}
        return with_added(record, added, kind)


def check_interval(air: AirRound) -> None:
    """Refuse a first round that outlasts `channel.round_interval_s`. A later one gets a note, as retries may cause it.

    A link without clocks takes its airtime, and on frames the wait for its last result.
    """
    if not (interval_s := air.settings.round_interval_s):
        return
    costs = air.costs.metrics()
    wait_s = air.phy.timing.round_trip_s if isinstance(air.phy, FramedPhy) else 0
    if (took_s := costs["link_time_s"] or costs["airtime_s"] + wait_s) <= interval_s:
        return
    if air.index == 1:
        raise InputError(
            f"channel.round_interval_s: the link takes {took_s:.3g} s for a round, so the next cannot begin "
            f"after {interval_s:g} s; raise it, with room for retries"
        )
    air.costs.note("the link took longer than channel.round_interval_s")
