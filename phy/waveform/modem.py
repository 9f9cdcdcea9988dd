"""The OFDM modem: resource grids over an Air, with timing and frequency corrected at every radio."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import numpy as np
from scipy import signal

from phy.errors import InputError
from phy.seams.air import Air, Emission, Exchange, Window, ap_name, client_name
from phy.seams.grid import Arrival
from phy.seams.phy import Size
from phy.settings import PILOT_BACKOFF_DB, Clock, Direction, Ofdm
from phy.units import from_db, to_db
from phy.waveform.clocks import Beacon, Sighting, Track
from phy.waveform.detection import locate
from phy.waveform.ofdm import Sync, Waveform

MARGIN = 384
"""Samples captured before and after a burst: the largest delay that the radios' pipelines may add."""
PADDING = 32
"""Silent samples at both ends of an emission, for the radio's start-up and its filters' tails."""
PREAMBLE_SAMPLES = 160
ACQUISITION_S, TRACKING_S = 10e-3, 1e-3
"""How far a beacon is looked for, on a radio that has not heard one yet and on one that has."""
BEACON_AGE_S = 0.5


class Modem:
    def __init__(
        self, air: Air, size: Size, ofdm: Ofdm, clock: Clock, power_dbm: dict[Direction, float]
    ) -> None:
        """power_dbm: each link's limit, at which preambles and beacons are sent."""
        self.air, self._size, self._ofdm, self._clock = air, size, ofdm, clock
        self._waveform = Waveform(ofdm)
        self._beacon = Beacon(self._waveform)
        self._preamble = self._waveform.known_symbols("preamble", PREAMBLE_SAMPLES)
        self._preamble_samples = self._waveform.modulate(self._preamble[None], Sync(0, 0, 0))[0]
        self._aps = [ap_name(ap) for ap in range(size.aps)]
        self._tracks = {name: Track(ofdm) for name in [*map(client_name, range(size.clients)), *self._aps]}
        self._power_mw = {
            name: from_db(power_dbm["downlink" if name in self._aps else "uplink"]) for name in self._tracks
        }
        self._sighted: dict[str, int] = {}  # the tick of each radio's last beacon
        self._lags: dict[str, int] = {}
        self._seen: dict[str, dict[str, Any]] = {name: {} for name in self._tracks}
        self._spectra: dict[str, np.ndarray] = {}
        self._exchanges = 0
        self._overhead = np.zeros(2)  # symbols and energy since the last arrival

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
            self._tracks[name] = Track(self._ofdm)
            self._sighted.pop(name, None)
            self._lags.pop(name, None)

    def correct(self, residual_hz: dict[str, float], time_s: float) -> None:
        for name, hz in residual_hz.items():
            self._tracks[name] = self._tracks[name].shifted(round(time_s * self._ofdm.sample_rate_hz), 0, hz)

    def carry(self, direction: Direction, clients: np.ndarray, grid: np.ndarray, coherent: bool) -> Arrival:
        names = [client_name(client) for client in clients]
        faults = self._acquire(names) if self._clock == "free" and not coherent else {}
        senders, listeners = (names, self._aps) if direction == "uplink" else (self._aps, names)
        grids = {}
        for name, own in zip(senders, np.split(grid, len(senders)), strict=True):
            if self._clock != "free" or name in self._sighted:
                symbol_mw = self._highest_mw(name)
                preamble = self._preamble * np.float32(np.sqrt(symbol_mw / own[:, 0].size))
                grids[name] = np.concatenate(
                    [np.broadcast_to(preamble, (len(own), *preamble.shape)), own], axis=1
                )
                self._check_power(name, own)
                self._overhead[1] += symbol_mw * len(preamble)
        self._overhead[0] += len(self._preamble)
        tick, syncs, exchange = self._exchange(grids, listeners, len(self._preamble) + grid.shape[1], MARGIN)
        faults = exchange.faults | faults
        record: dict[str, Any] = {"exchange": self._exchanges - 1, "symbols": grid.shape[1], "radios": {}}
        for name in listeners:
            if name not in faults:
                record["radios"][name] = {
                    "sync": asdict(syncs[name]),
                    "peak": self._detect(name, exchange.captures[name], syncs[name]),
                    "full_scale_dbm": self.air.levels[name].rx_full_scale_dbm,
                }
                self._observe(name, exchange.captures[name])
        antennas = self._size.antennas if direction == "uplink" else 1
        received = demodulate_all(self._waveform, record, exchange.captures, listeners, antennas)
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
        radios = {
            name: self._seen[name]
            | {"clock_offset_samples": track.ahead, "frequency_offset_hz": track.offset_hz}
            for name, track in self._tracks.items()
        }
        size, spectra = 4 * self._ofdm.fft_size, {}
        for name, capture in self._spectra.items():
            density = signal.welch(capture, nperseg=size, return_onesided=False, detrend=False)[1].mean(0)
            spectra[name] = [
                round(to_db(level), 2) for level in np.fft.fftshift(density) / self._ofdm.fft_size
            ]
        frequencies_hz = np.fft.fftshift(np.fft.fftfreq(size, 1 / self._ofdm.sample_rate_hz)).tolist()
        return {"radios": radios, "spectrum_hz": frequencies_hz, "spectrum_dbfs": spectra}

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
        symbols, known = self._beacon.symbols, all(name in self._sighted for name in (source, *listeners))
        grid = np.zeros((self._size.antennas if source in self._aps else 1, *symbols.shape), np.complex64)
        power_mw = self._highest_mw(source)
        grid[0] = symbols * np.sqrt(power_mw / symbols.shape[1])
        self._overhead += len(symbols) * np.array([1, power_mw])
        margin = max(MARGIN, int((TRACKING_S if known else ACQUISITION_S) * self._ofdm.sample_rate_hz))
        tick, syncs, exchange = self._exchange({source: grid}, listeners, len(symbols), margin)
        sightings, faults = {}, dict(exchange.faults)
        for name in listeners:
            if name not in faults and (sighting := self._beacon.find(exchange.captures[name], syncs[name])):
                sightings[name] = sighting
            else:
                faults.setdefault(name, f"it did not hear the beacon of {source}")
                self._sighted.pop(name, None)
        return tick, sightings, faults

    def _follow(self, tick: int, sightings: dict[str, Sighting]) -> None:
        for name, sighting in sightings.items():
            self._tracks[name] = self._tracks[name].shifted(tick, sighting.samples, sighting.hz)
            self._sighted[name] = tick

    def _exchange(
        self, grids: dict[str, np.ndarray], listeners: list[str], symbols: int, margin: int
    ) -> tuple[int, dict[str, Sync], Exchange]:
        tick = self.air.next_tick() + margin
        emissions, windows, syncs = {}, {}, {}
        for name, grid in grids.items():
            start, sync = self._tracks[name].place(tick)
            samples = self._waveform.modulate(grid, sync) * np.float32(
                from_db(-self.air.levels[name].full_scale_dbm / 2)
            )
            emissions[name] = Emission(
                start - PADDING, np.pad(self._clip(name, samples), ((0, 0), (PADDING, PADDING)))
            )
        for name in listeners:
            start, syncs[name] = self._tracks[name].place(tick, margin)
            windows[name] = Window(start, (symbols + 1) * self._waveform.length + 2 * margin)
        self._exchanges += 1
        return tick, syncs, self.air.exchange(emissions, windows)

    def _clip(self, name: str, samples: np.ndarray) -> np.ndarray:
        parts, power = samples.view(np.float32), abs(samples) ** 2
        if power.any():
            papr_db = to_db(float(power.max() / power[power > 0].mean()))
            self._seen[name] |= {"papr_db": papr_db, "clipped_share": float((abs(parts) > 1).mean())}
        return parts.clip(-1, 1).view(np.complex64)

    def _detect(self, name: str, capture: np.ndarray, sync: Sync) -> int:
        """Where the burst starts. A preamble too weak to find is taken to be where the last one was."""
        head = capture[:, : 2 * MARGIN + len(self._preamble) * self._waveform.length]
        if found := locate(self._waveform.derotate(head, sync), self._preamble_samples):
            self._lags[name] = found[0] - MARGIN
        self._seen[name]["arrival_samples"] = self._lags.get(name, 0)
        return MARGIN + self._lags.get(name, 0)

    def _observe(self, name: str, capture: np.ndarray) -> None:
        self._seen[name]["capture_peak_dbfs"] = to_db(float(abs(capture.view(np.float32)).max()) ** 2)
        if name in self._aps[:8]:
            self._spectra[name] = capture[:, MARGIN:]

    def _highest_mw(self, name: str) -> float:
        return min(
            self._power_mw[name], from_db(self.air.levels[name].full_scale_dbm - self._ofdm.backoff_db)
        )

    def _check_power(self, name: str, grid: np.ndarray) -> None:
        """Data is held to the configured limit elsewhere. This catches a fixed alpha, and pilots, that would clip."""
        full_scale_dbm = self.air.levels[name].full_scale_dbm
        mean_dbm = to_db(float((abs(grid) ** 2).sum(2).mean()))
        first_dbm = to_db(float((abs(grid) ** 2).sum(2)[grid.any(2)][:1].sum()))
        if (
            mean_dbm > full_scale_dbm - self._ofdm.backoff_db + 3.1
            or first_dbm > full_scale_dbm - PILOT_BACKOFF_DB + 1e-3
        ):
            raise InputError(
                f"{name} would send {max(mean_dbm, first_dbm):.1f} dBm, too near its full scale of "
                f"{full_scale_dbm:g} dBm: lower uplink.alpha or the pilots' power"
            )


def demodulate_all(
    waveform: Waveform,
    record: dict[str, Any],
    captures: Mapping[str, np.ndarray],
    listeners: list[str],
    antennas: int,
) -> np.ndarray:
    """The frame at all listeners, in sqrt(mW) and less its preamble: [outputs, symbols, tones]."""
    preamble, symbols = -(-PREAMBLE_SAMPLES // waveform.length), record["symbols"]
    grid = np.zeros((len(listeners), antennas, symbols, int(waveform.ofdm.tones)), np.complex64)
    for place, name in enumerate(listeners):
        if radio := record["radios"].get(name):
            sync = Sync(**radio["sync"])
            whole = waveform.demodulate(
                waveform.derotate(captures[name], sync), preamble + symbols, radio["peak"], sync
            )
            grid[place] = whole[:, preamble:] * from_db(radio["full_scale_dbm"] / 2)
    return grid.reshape(-1, *grid.shape[2:])
