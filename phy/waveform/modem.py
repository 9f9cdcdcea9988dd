"""One radio's OFDM modem: between resource grids and its samples, on its own clock."""

from collections.abc import Iterable, Mapping
from dataclasses import asdict
from typing import Any

import numpy as np
from scipy import fft

from phy.errors import InputError
from phy.seams.air import BeaconWatch, Emission, Hosted, Levels, Window
from phy.seams.grid import FrameJob, Hits
from phy.settings import Ofdm
from phy.units import from_db, to_db
from phy.waveform.clocks import BeaconEstimate, LongBeacon, Track, locate
from phy.waveform.headroom import Drive, headroom_problems
from phy.waveform.hosted import ModemHost
from phy.waveform.ofdm import Sync, Waveform

MARGIN = 384
"""Samples captured before and after a burst: the largest delay that is left after ranging."""
PADDING = 32
"""Silent samples at both ends of an emission, for the radio's start-up and its filters' tails."""
PREAMBLE_SAMPLES, SHORT_BEACON_SAMPLES = 160, 240
FRAME_EXCESS_DB = 3.1
"""How far boosted pilots may lift a frame's mean power over the limit for data."""
SPECTRUM_SEGMENTS = 32


class Signals:
    """The waveform, preamble and beacons, which every radio knows in advance."""

    def __init__(self, ofdm: Ofdm) -> None:
        self.waveform = Waveform(ofdm)
        self.beacon = LongBeacon(self.waveform)
        self.preamble = self.waveform.known_symbols("preamble", PREAMBLE_SAMPLES)
        self.preamble_samples = self.waveform.modulate(self.preamble[None], Sync(0, 0, 0))[0]
        self.short_beacon = self.waveform.known_symbols("short beacon", SHORT_BEACON_SAMPLES)


class Modem:
    """Makes one radio's orders to send and capture, and detects frames in its captures.

    Grids are [antennas, symbols, tones] in sqrt(mW), and ticks are the reference clock's. A modem knows no other
    radio, and keeps only its last samples.
    """

    def __init__(
        self,
        name: str,
        antennas: int,
        levels: Levels,
        power_dbm: float,
        signals: Signals,
        host: ModemHost | None = None,
    ) -> None:
        """power_dbm: its link's limit. host: the client's host, if the samples are made and read there."""
        self.host = host
        self._name, self._antennas, self._levels = name, antennas, levels
        self._signals, self._waveform, self._ofdm = signals, signals.waveform, signals.waveform.ofdm
        self.symbol_mw = from_db(min(power_dbm, levels.full_scale_dbm - self._ofdm.backoff_db))
        """The power of a preamble or a beacon."""
        self._sent: np.ndarray | None = None
        self._captured: np.ndarray | None = None
        self.reset()

    def reset(self) -> None:
        """Forget the clock estimates, after the radio's clock and phase have started again."""
        self.track, self._lag = Track(self._ofdm), 0
        self._found: object = None
        self.beacon_lag = 0
        """How late a short beacon comes, in samples."""

    def follow(self, tick: int, samples: float, hz: float) -> None:
        """From `tick` on, correct for this much more time and frequency offset."""
        self.track = self.track.shifted(tick, samples, hz)

    def send(
        self, grid: np.ndarray, tick: int, follows: bool = False, job: FrameJob | None = None
    ) -> Emission:
        """The order to send a frame after its preamble. A host builds the frame from `job`, and not from `grid`."""
        if recipe := self._frame_recipe(tick, job):
            return self._placeholder(len(self._signals.preamble) + grid.shape[1], tick, follows, recipe)
        self._check_power(grid)
        preamble = self._signals.preamble * np.float32(np.sqrt(self.symbol_mw / grid[:, 0].size))
        whole = np.concatenate([np.broadcast_to(preamble, (len(grid), *preamble.shape)), grid], axis=1)
        return self._modulate(whole, tick, follows)

    def beacon(self, short: bool, tick: int) -> Emission:
        """The order to send a short or a long beacon from the first antenna."""
        symbols = self._signals.short_beacon if short else self._signals.beacon.symbols
        if self.host:
            return self._placeholder(
                len(symbols), tick, False, self.host.send_beacon(self.track.at(tick), short)
            )
        return self.known_burst(symbols, tick)

    def known_burst(self, symbols: np.ndarray, tick: int) -> Emission:
        """The order to send unit symbols [symbols, tones] from the first antenna, at the link's power limit."""
        grid = np.zeros((self._antennas, *symbols.shape), np.complex64)
        grid[0] = symbols * np.sqrt(self.symbol_mw / symbols.shape[1])
        return self._modulate(grid, tick)

    def _modulate(self, grid: np.ndarray, tick: int, follows: bool = False) -> Emission:
        start, sync = self.track.place(tick)
        self._sent = samples = self._waveform.modulate(grid, sync, from_db(-self._levels.full_scale_dbm / 2))
        padded = np.empty((len(samples), samples.shape[1] + 2 * PADDING), np.complex64)
        padded[:, :PADDING] = padded[:, -PADDING:] = 0
        np.clip(samples.view(np.float32), -1, 1, out=padded[:, PADDING:-PADDING].view(np.float32))
        return Emission(start - PADDING, padded, follows)

    def _placeholder(self, symbols: int, tick: int, follows: bool, recipe: Hosted) -> Emission:
        """An emission whose samples the host will make. The zeros in it give only their count."""
        zeros = np.broadcast_to(np.complex64(0), (1, symbols * self._waveform.length + 2 * PADDING))
        return Emission(self.track.place(tick)[0] - PADDING, zeros, follows, recipe)

    def _frame_recipe(self, tick: int, job: FrameJob | None) -> Hosted | None:
        if self.host is None:
            return None
        assert job is not None, "a modem on a host needs the frame's job"
        return self.host.frame(self.track.at(tick), job)

    def window(self, tick: int, symbols: int, margin: int, job: FrameJob | None = None) -> Window:
        """The order to capture a frame at `tick` that may be `margin` samples early or late."""
        return self._window(tick, symbols, margin, self._frame_recipe(tick, job))

    def beacon_window(self, tick: int, margin: int) -> Window:
        """The order to capture a long beacon at `tick` that may be `margin` samples early or late."""
        recipe = self.host.hear_beacon(self.track.at(tick), False, margin) if self.host else None
        return self._window(tick, len(self._signals.beacon.symbols), margin, recipe)

    def _window(self, tick: int, symbols: int, margin: int, recipe: Hosted | None) -> Window:
        count = (symbols + 1) * self._waveform.length + 2 * margin
        return Window(self.track.place(tick, margin)[0], count, recipe)

    def watch(self, tick: int, margin: int, fresh: bool, wander: tuple[float, float]) -> BeaconWatch:
        """The order to look for a short beacon. Its pattern includes the offsets that this modem corrects."""
        start, sync = self.track.place(tick)
        pattern = self._waveform.modulate(self._signals.short_beacon[None], sync)[0]
        padded = np.zeros(len(pattern) + 2 * margin + self._waveform.length, np.complex64)
        padded[margin : margin + len(pattern)] = pattern / abs(pattern).max()
        recipe = self.host.hear_beacon(self.track.at(tick), True, margin) if self.host else None
        return BeaconWatch(start + self.beacon_lag - margin, padded, fresh, wander, recipe)

    def find_beacon(self, capture: np.ndarray, tick: int, margin: int) -> BeaconEstimate | None:
        """Estimate the radio's time and frequency offset from the capture of a `beacon_window`."""
        return self._signals.beacon.find(capture, self.track.place(tick, margin)[1])

    def forget_preamble(self) -> None:
        """Expect the next preamble where it is due, and not where the last one was found."""
        self._lag, self._found = 0, None

    def detect(self, capture: np.ndarray, tick: int, senders: object = None) -> dict[str, Any]:
        """Find a frame's preamble in a capture, and return what `demodulate` needs, JSON-ready.

        A preamble too weak to find is taken to be where the last one was. senders: any value that identifies who
        sent. While it stays the same, a preamble that was found once is not searched for again.
        """
        sync = self.track.place(tick, MARGIN)[1]
        head = capture[:, : 2 * MARGIN + len(self._signals.preamble) * self._waveform.length]
        if senders is None or senders != self._found:
            found = locate(self._waveform.derotate(head, sync), self._signals.preamble_samples)
            self._lag, self._found = (found[0] - MARGIN, senders) if found else (self._lag, None)
        self._captured = capture
        return {
            "sync": asdict(sync),
            "peak": MARGIN + self._lag,
            "full_scale_dbm": self._levels.rx_full_scale_dbm,
        }

    def diagnostics(self) -> dict[str, Any]:
        """The clock's offsets, and the levels of the last burst sent and the last one captured."""
        seen = {"clock_offset_samples": self.track.ahead, "frequency_offset_hz": self.track.offset_hz}
        if self._sent is not None and (power := abs(self._sent) ** 2).any():
            seen["papr_db"] = to_db(float(power.max() / power[power > 0].mean()))
            seen["clipped_share"] = float((abs(self._sent.view(np.float32)) > 1).mean())
        if self._captured is not None:
            seen["arrival_samples"] = self._lag
            seen["capture_peak_dbfs"] = to_db(float(abs(self._captured.view(np.float32)).max()) ** 2)
        return seen

    def _check_power(self, grid: np.ndarray) -> None:
        """Refuse a frame that would clip, as pilots or a fixed alpha can. The link limits other data."""
        symbol_mw = np.vecdot(grid, grid).real
        drives = (
            Drive(
                "uplink.alpha, or the pilots' power", to_db(float(symbol_mw.mean())), slack_db=FRAME_EXCESS_DB
            ),
            Drive("the pilots' power", to_db(float(symbol_mw[symbol_mw > 0][:1].sum())), pilots=True),
        )
        check_headroom(self._name, drives, self._ofdm, self._levels)


def check_headroom(name: str, drives: Iterable[Drive], ofdm: Ofdm, levels: Levels) -> None:
    """Raise an `InputError` if any of these powers would clip at the radio `name`."""
    if found := headroom_problems(drives, ofdm, levels.full_scale_dbm, f"the full scale of {name}"):
        raise InputError("\n".join(found))


def demodulate(
    waveform: Waveform, capture: np.ndarray, found: Mapping[str, Any], symbols: int
) -> tuple[np.ndarray, Hits]:
    """A capture's resource grid in sqrt(mW) and its interference, without the preamble. found: from `Modem.detect`."""
    preamble, sync = -(-PREAMBLE_SAMPLES // waveform.length), Sync(**found["sync"])
    full_scale_mw = from_db(found["full_scale_dbm"])
    whole, hits = waveform.demodulate(capture, preamble + symbols, found["peak"], sync, full_scale_mw**0.5)
    return whole[:, preamble:], hits.after(preamble, full_scale_mw)


def demodulate_all(
    waveform: Waveform,
    record: dict[str, Any],
    captures: Mapping[str, np.ndarray],
    listeners: list[str],
    antennas: int,
) -> tuple[np.ndarray, Hits]:
    """The frame at all listeners, [outputs, symbols, tones], and its interference. Zero where `record` lacks one."""
    grid = np.zeros((len(listeners), antennas, record["symbols"], int(waveform.ofdm.tones)), np.complex64)
    hits = [Hits.none(record["symbols"])] * len(listeners)
    for place, name in enumerate(listeners):
        if found := record["radios"].get(name):
            grid[place], hits[place] = demodulate(waveform, captures[name], found, record["symbols"])
    return grid.reshape(-1, *grid.shape[2:]), Hits.stack(hits)


def spectrum(capture: np.ndarray, size: int) -> np.ndarray:
    """Welch's density of a burst's start: [size], lowest frequency first. Its mean is the samples' power."""
    samples = capture[:, MARGIN : MARGIN + (SPECTRUM_SEGMENTS + 1) * size // 2]
    samples = np.pad(samples, ((0, 0), (0, max(0, size - samples.shape[1]))))
    segments = np.lib.stride_tricks.sliding_window_view(samples, size, axis=1)[:, :: size // 2]
    taper = np.hanning(size).astype(np.float32)
    return fft.fftshift((abs(fft.fft(segments * taper)) ** 2).mean((0, 1))) / (taper @ taper)
