"""The controller's half of the link to edge clients. It times their bursts, and never sees their samples."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from pydantic import ValidationError
from torch import Tensor

from otafl_hw.edge import recipes as r
from phy.seams.air import Emission, Exchange, Hosted, Role, Watch, Window, client_name
from phy.seams.grid import Arrival
from phy.seams.phy import Burst, Transmission
from phy.waveform.clocks import BeaconEstimate
from phy.waveform.coordinator import Coordinator, Ordered
from phy.waveform.framed import FramedPhy
from phy.waveform.modem import PADDING, Modem
from phy.waveform.reader import Trace
from phy.waveform.receiver import Reading

MALFORMED = "its client's report is malformed"
NO_VALUES = np.zeros(0, np.complex64)


class HostedModem(Modem):
    """Stands for a modem on a client's host. It keeps that radio's clock, and orders by recipe."""

    job: r.Job
    """For the frame that is being ordered."""
    values = NO_VALUES

    def send(self, grid: np.ndarray, tick: int, follows: bool = False) -> Emission:
        symbols = len(self._signals.preamble) + grid.shape[1]
        return self._emission(symbols, tick, follows, self._hosted(tick, self.job, self.values))

    def beacon(self, short: bool, tick: int) -> Emission:
        symbols = self._signals.short_beacon if short else self._signals.beacon.symbols
        return self._emission(len(symbols), tick, False, self._hosted(tick, r.Beacon(short=short)))

    def window(self, tick: int, symbols: int, margin: int) -> Window:
        return replace(super().window(tick, symbols, margin), hosted=self._hosted(tick, self.job))

    def beacon_window(self, tick: int, margin: int) -> Window:
        return replace(
            super().beacon_window(tick, margin), hosted=self._hosted(tick, r.Search(margin=margin))
        )

    def watch(self, tick: int, margin: int, fresh: bool, wander: tuple[float, float]) -> Watch:
        hosted = self._hosted(tick, r.Watch(margin=margin))
        return replace(super().watch(tick, margin, fresh, wander), hosted=hosted)

    def _emission(self, symbols: int, tick: int, follows: bool, hosted: Hosted) -> Emission:
        blank = np.broadcast_to(np.complex64(0), (1, symbols * self._waveform.length + 2 * PADDING))
        return Emission(self.track.place(tick)[0] - PADDING, blank, follows, hosted)

    def _hosted(self, tick: int, job: r.Job, values: np.ndarray = NO_VALUES) -> Hosted:
        now = self.track.at(int(tick))
        recipe = r.Recipe(
            tick=now.tick, track=(float(now.ahead), float(now.phase), float(now.offset_hz)), job=job
        )
        return Hosted(recipe.model_dump_json(exclude_none=True).encode(), values)


class EdgeCoordinator(Coordinator):
    def _modem(self, role: Role) -> type[Modem]:
        return HostedModem if role.is_client else Modem

    def _read(self, frame: Ordered, exchange: Exchange, faults: dict[str, str], notes: list[str]) -> Arrival:
        if frame.direction == "uplink":
            return super()._read(frame, exchange, faults, notes)
        return Arrival(NO_VALUES, frame.tick / self._rate, faults, notes=notes, reports=exchange.reports)

    def _sightings(self, exchange: Exchange, tick: int, margin: int) -> dict[str, BeaconEstimate | None]:
        found = super()._sightings(exchange, tick, margin)
        for name, report in exchange.reports.items():
            try:
                seen = r.Sighted.validate_json(report.text) if report.text else None
            except ValidationError:
                seen = None
            found[name] = BeaconEstimate(*seen) if seen and abs(seen[0]) <= 2 * margin else None
        return found


@dataclass(frozen=True)
class ReadAtHosts(Trace):
    readings: dict[int, r.Reading]


class EdgePhy(FramedPhy):
    def transmit(self, burst: Burst, symbols: Tensor | None = None) -> Transmission:
        assert isinstance(self.channel, Coordinator)
        piece, pilot = burst.piece and r.Piece(**vars(burst.piece)), self._pilot_amplitude(burst)
        for place, client in enumerate(burst.clients):
            modem = self.channel.modems[client_name(client)]
            assert isinstance(modem, HostedModem)
            if burst.direction == "uplink":
                modem.job = r.Send(streams=len(burst.clients), place=place, pilot=pilot, piece=piece)
                modem.values = (
                    NO_VALUES if burst.precoder is None else burst.precoder[:, place].numpy(force=True)
                )
            else:
                modem.job = r.Read(pilot=pilot, piece=piece)
        return super().transmit(burst, symbols)

    def interpret(self, burst: Burst, arrival: Arrival) -> Trace:
        if burst.direction == "uplink":
            return super().interpret(burst, arrival)
        frame, count = self.frame(burst), len(burst.clients)
        channel, error = (
            np.zeros((count, 1, frame.streams, frame.tones), complex),
            np.zeros((count, 1, frame.streams)),
        )
        noise, faults, readings = np.full((count, 1), 1e-20), {}, {}
        for place, client in enumerate(burst.clients.tolist()):
            if (name := client_name(client)) in arrival.faults:
                continue
            try:
                report = arrival.reports[name]
                told = r.Reading.model_validate_json(report.text)
                if not (abs(report.values) < 1e6).all() or len(told.error) != frame.streams:
                    raise ValueError
                channel[place, 0] = report.values.reshape(frame.streams, frame.tones)
            except (ValueError, KeyError):
                faults[name] = MALFORMED
                continue
            error[place, 0], noise[place], readings[client] = told.error, told.noise, told
            faults |= {name: told.fault} if told.fault else {}
        unknown: Any = None
        reading = Reading(unknown, channel, error, noise, unknown, unknown, unknown)
        coherence = min((told.coherence or np.inf for told in readings.values()), default=np.inf)
        verdict = self._verdict(faults, arrival, coherence)
        return ReadAtHosts(frame, arrival, reading, verdict, readings)
