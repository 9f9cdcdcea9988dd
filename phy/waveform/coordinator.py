"""All radios' modems over one Air: who sends and who listens when, and the beacons that time them."""

from dataclasses import asdict
from typing import Any

import numpy as np

from phy.seams.air import Air, Exchange, client_name, roles_of
from phy.seams.grid import Arrival
from phy.seams.phy import Size
from phy.settings import Clock, Direction, Ofdm
from phy.units import to_db
from phy.waveform.clocks import Sighting
from phy.waveform.modem import MARGIN, Modem, Signals, demodulate_all, spectrum

ACQUISITION_S, TRACKING_S = 10e-3, 1e-3
"""How far a beacon is looked for, on a radio that has not heard one yet and on one that has."""
BEACON_AGE_S = 0.5
SPECTRUM_APS, POINTS_PER_BIN = 8, 4


class Coordinator:
    """A `GridChannel` with `Radios`."""

    def __init__(
        self, air: Air, size: Size, ofdm: Ofdm, clock: Clock, power_dbm: dict[Direction, float]
    ) -> None:
        """power_dbm: each link's limit, at which preambles and beacons are sent."""
        self.air, self._size, self._ofdm, self._clock = air, size, ofdm, clock
        self._signals = Signals(ofdm)
        roles = roles_of(size.clients, size.aps, size.antennas)
        self._aps = [name for name, role in roles.items() if not role.is_client]
        self._modems = {
            name: Modem(name, role.antennas, air.levels[name], power_dbm[role.sends], self._signals)
            for name, role in roles.items()
        }
        self._sighted: dict[str, int] = {}  # the tick of each radio's last beacon
        self._spectra: dict[str, np.ndarray] = {}
        self._exchanges = 0
        self._overhead = np.zeros(2)  # symbols and energy since the last arrival

    @property
    def preamble_symbols(self) -> int:
        return len(self._signals.preamble)

    @property
    def drifts(self) -> bool:
        return self._clock != "shared"

    def start_round(self, index: int) -> None:
        self._exchanges = 0
        self._forget(self.air.start_round(index))

    def recover(self) -> None:
        self._sighted = dict.fromkeys(self._sighted, -(2**62))  # so that the next frame has a fresh beacon
        self._forget(self.air.recover())

    def _forget(self, reset: set[str]) -> None:
        for name in reset:
            self._modems[name].reset()
            self._sighted.pop(name, None)

    def correct(self, residual_hz: dict[str, float], time_s: float) -> None:
        for name, hz in residual_hz.items():
            self._modems[name].follow(round(time_s * self._ofdm.sample_rate_hz), 0, hz)

    def carry(self, direction: Direction, clients: np.ndarray, grid: np.ndarray, coherent: bool) -> Arrival:
        names = [client_name(client) for client in clients]
        faults = self._acquire(names) if self._clock == "free" and not coherent else {}
        senders, listeners = (names, self._aps) if direction == "uplink" else (self._aps, names)
        grids = {
            name: self._modems[name].with_preamble(own)
            for name, own in zip(senders, np.split(grid, len(senders)), strict=True)
            if self._clock != "free" or name in self._sighted
        }
        self._charge(self.preamble_symbols, list(grids))
        tick, exchange = self._exchange(grids, listeners, self.preamble_symbols + grid.shape[1], MARGIN)
        faults, captures = exchange.faults | faults, exchange.captures
        found = {
            name: self._modems[name].detect(captures[name], tick) for name in listeners if name not in faults
        }
        self._spectra |= {
            name: spectrum(captures[name], POINTS_PER_BIN * self._ofdm.fft_size)
            for name in self._aps[:SPECTRUM_APS]
            if name in found
        }
        record = {"exchange": self._exchanges - 1, "symbols": grid.shape[1], "radios": found}
        antennas = self._size.antennas if direction == "uplink" else 1
        received = demodulate_all(self._signals.waveform, record, captures, listeners, antennas)
        (symbols, energy), self._overhead = self._overhead, np.zeros(2)
        return Arrival(
            received, tick / self._ofdm.sample_rate_hz, faults, None, float(symbols), float(energy), record
        )

    def describe(self) -> dict[str, Any]:
        facts = self.air.describe()
        radios = {
            name: asdict(levels) | facts.get("radios", {}).get(name, {})
            for name, levels in self.air.levels.items()
        }
        return facts | {"radios": radios}

    def diagnostics(self) -> dict[str, Any]:
        bins, rate_hz = self._ofdm.fft_size, self._ofdm.sample_rate_hz
        clients_first = sorted(self._modems, key=lambda name: name in self._aps)
        return {
            "radios": {name: self._modems[name].diagnostics() for name in clients_first},
            "spectrum_hz": np.fft.fftshift(np.fft.fftfreq(POINTS_PER_BIN * bins, 1 / rate_hz)).tolist(),
            "spectrum_dbfs": {
                name: [round(to_db(level / bins), 2) for level in density.tolist()]
                for name, density in self._spectra.items()
            },
        }

    def close(self) -> None:
        self.air.close()

    def _acquire(self, clients: list[str]) -> dict[str, str]:
        """Time the clients by an AP's beacon, and the other APs by a client's. Returns who heard none."""
        now, rate = self.air.next_tick(), self._ofdm.sample_rate_hz
        if all(
            now - self._sighted.get(name, -np.inf) < BEACON_AGE_S * rate for name in (*clients, *self._aps)
        ):
            return {}
        faults: dict[str, str] = {}
        for source in sorted(self._aps, key=lambda name: name not in self._sighted):
            tick, sightings, failed = self._send_beacon(source, clients)
            if sightings:
                break
            faults[source] = failed.get(source, "no client heard its beacon")
        else:
            return faults
        faults = {name: why for name, why in failed.items() if name in clients}
        self._follow(tick, sightings | {source: Sighting(0, 0, 0)})
        if len(self._aps) > 1:
            relay = max(sightings, key=lambda name: sightings[name].quality)
            tick, sightings, failed = self._send_beacon(relay, self._aps)
            if source not in sightings:
                return faults | {name: why for name, why in failed.items() if name != source}
            # What the source sees of its own beacon's echo is the radios' latency, which all APs share.
            echo = sightings[source]
            self._follow(
                tick, {n: Sighting(s.samples - echo.samples, s.hz - echo.hz, 0) for n, s in sightings.items()}
            )
            faults |= failed
        return faults

    def _send_beacon(
        self, source: str, listeners: list[str]
    ) -> tuple[int, dict[str, Sighting], dict[str, str]]:
        grid, known = (
            self._modems[source].beacon(),
            all(name in self._sighted for name in (source, *listeners)),
        )
        self._charge(grid.shape[1], [source])
        margin = max(MARGIN, int((TRACKING_S if known else ACQUISITION_S) * self._ofdm.sample_rate_hz))
        tick, exchange = self._exchange({source: grid}, listeners, grid.shape[1], margin)
        sightings, faults = {}, dict(exchange.faults)
        for name in listeners:
            if name not in faults and (
                sighting := self._modems[name].find_beacon(exchange.captures[name], tick, margin)
            ):
                sightings[name] = sighting
            else:
                faults.setdefault(name, f"it did not hear the beacon of {source}")
                self._sighted.pop(name, None)
        return tick, sightings, faults

    def _follow(self, tick: int, sightings: dict[str, Sighting]) -> None:
        for name, sighting in sightings.items():
            self._modems[name].follow(tick, sighting.samples, sighting.hz)
            self._sighted[name] = tick

    def _charge(self, symbols: int, senders: list[str]) -> None:
        self._overhead += symbols * np.array([1, sum(self._modems[name].symbol_mw for name in senders)])

    def _exchange(
        self, grids: dict[str, np.ndarray], listeners: list[str], symbols: int, margin: int
    ) -> tuple[int, Exchange]:
        tick = self.air.next_tick() + margin
        emissions = {name: self._modems[name].modulate(grid, tick) for name, grid in grids.items()}
        windows = {name: self._modems[name].window(tick, symbols, margin) for name in listeners}
        self._exchanges += 1
        return tick, self.air.exchange(emissions, windows)
