"""Surveys which radio hears which, how loudly and at what frequency. It needs no synchronisation by the modem."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
from scipy import fft

from otafl_hw.config.schema import Config
from otafl_hw.hardware.control.controller import Controller
from otafl_hw.hardware.node.radio import rotation
from otafl_hw.hardware.wire import Fault
from phy.seams.air import Emission, Role, Window
from phy.units import from_db
from phy.waveform.ofdm import Sync, Waveform

LISTEN_S, MIN_SAMPLES = 8e-3, 2048
TONE = 0.13
"""The test tone's frequency in cycles a sample, clear of the receiver's own leak at the carrier."""
BACK_OFF_DB = (0, 20, 40)
"""The steps by which a sender lowers its power, until a receiver that clipped can measure it."""
PEAK_FACTOR = 40
"""A tone is found if its peak in the power spectrum is this many times the median."""


@dataclass(frozen=True)
class Tone:
    """What a listener measured of one sender's test tone."""

    offset_hz: float
    error_hz: float
    snr: float
    """The SNR of one sample, at the best antenna."""
    jitter_rad2: float
    """The variance of the two radios' white phase noise."""


@dataclass
class Survey:
    """The noise of each radio, the level and tone of each link, and the faults that were met."""

    roles: Mapping[str, Role]
    noise: dict[str, np.ndarray] = field(default_factory=dict)
    """Each radio's noise power relative to full scale, [antennas]."""
    signal: dict[tuple[str, str], np.ndarray] = field(default_factory=dict)
    """The received power of each (sender, listener) relative to full scale, [sender's antennas, listener's].

    It is given for the sender's configured power.
    """
    tones: dict[tuple[str, str], Tone] = field(default_factory=dict)
    faults: dict[str, Fault] = field(default_factory=dict)


class Prober:
    """Makes a lab's test signals at the configured power, and the capture windows that lie well inside them."""

    def __init__(self, lab: Controller, config: Config) -> None:
        self.lab, self.config = lab, config
        self.rate, self.roles = config.ofdm.sample_rate_hz, lab.settings.roles
        self.count = max(MIN_SAMPLES, round(LISTEN_S * self.rate))
        self.margin = max(512, round(5e-3 * self.rate) * (config.clock == "free"))
        self.length = self.count + 2 * self.margin
        ready = [name for name in self.roles if name not in lab.faults]
        self.clients = [name for name in ready if self.roles[name].is_client]
        self.aps = [name for name in ready if not self.roles[name].is_client]
        self.listeners = [name for name in ready if self.listens(name)]

    def transmits(self, name: str) -> bool:
        """Whether the radio was opened to send."""
        return self.lab.settings.device_of[name].roles[name].tx_gain_db is not None

    def listens(self, name: str) -> bool:
        """Whether the radio was opened to listen."""
        return self.lab.settings.device_of[name].roles[name].rx_gain_db is not None

    def power_dbm(self, name: str) -> float:
        """The radio's configured power, limited by its full scale less the back-off."""
        config = self.config
        link = config.uplink if self.roles[name].is_client else config.downlink
        return min(link.power_dbm, self.lab.levels[name].full_scale_dbm - config.ofdm.backoff_db)

    def silence(self, name: str, count: int) -> np.ndarray:
        """A burst of zeros for the radio: [antennas, count]."""
        return np.zeros((self.roles[name].antennas, count), np.complex64)

    def emission(self, name: str, tick: int, shape: np.ndarray, antenna: int = 0) -> Emission:
        """The order to send `shape`, [length] samples of unit power, from one antenna at the configured power."""
        samples = self.silence(name, self.length)
        samples[antenna] = shape * from_db((self.power_dbm(name) - self.lab.levels[name].full_scale_dbm) / 2)
        return Emission(tick, samples.view(np.float32).clip(-1, 1).view(np.complex64))

    def windows(self, names: list[str], tick: int) -> dict[str, Window]:
        """The orders for these radios to capture the middle of a test signal that starts at `tick`."""
        return dict.fromkeys(names, Window(tick + self.margin, self.count))


def survey(prober: Prober) -> Survey:
    """Measure each radio's noise, and then each link, with one sender at a time."""
    found, lab = Survey(prober.roles), prober.lab
    quiet, found.faults = lab.fire({}, prober.windows(prober.listeners, lab.next_tick({})))
    found.noise = {name: np.maximum(capture.var(1), 1e-12) for name, capture in quiet.items()}
    waveform = Waveform(prober.config.ofdm)
    symbols = waveform.known_symbols("survey", prober.length)
    wide = waveform.modulate(symbols[None], Sync(0, 0, 0))[0, : prober.length] / symbols.shape[1] ** 0.5
    tone = rotation(np.array([TONE]), 0, prober.length)[0]
    for senders, others in ((prober.clients, prober.aps), (prober.aps, prober.clients)):
        listeners = [name for name in others if name in quiet]
        for sender in (name for name in senders if prober.transmits(name)):
            heard = [
                _hear(prober, found, sender, n, wide, listeners) for n in range(prober.roles[sender].antennas)
            ]
            for name in (name for name in listeners if all(name in each for each in heard)):
                noise = found.noise[name]
                # A level that is lost in the noise is given as the least that could be measured.
                found.signal[sender, name] = np.array(
                    [
                        np.maximum(capture.var(1) - noise, 5 * noise / prober.count**0.5) * scale
                        for capture, scale in (each[name] for each in heard)
                    ]
                )
            levels = [level.sum(1) for (name, _), level in found.signal.items() if name == sender]
            loudest = int(np.sum(levels, axis=0).argmax())
            # While a device sends, its carrier leaks, also from the channels of its other roles.
            leaks = _hear(prober, found, sender, loudest, 0 * tone, listeners)
            for name, (capture, _) in _hear(prober, found, sender, loudest, tone, list(leaks)).items():
                if seen := _find_tone(capture, leaks[name][0], prober.rate):
                    found.tones[sender, name] = seen
    return found


def _hear(
    prober: Prober, found: Survey, sender: str, antenna: int, shape: np.ndarray, listeners: list[str]
) -> dict[str, tuple[np.ndarray, float]]:
    """Send a test signal. Returns each listener's capture, with the factor by which the power was lowered for it."""
    heard: dict[str, tuple[np.ndarray, float]] = {}
    for back_off_db in BACK_OFF_DB:
        if not listeners:
            break
        tick = prober.lab.next_tick({sender: prober.length})
        emission = prober.emission(sender, tick, shape * from_db(-back_off_db / 2), antenna)
        captures, faults = prober.lab.fire({sender: emission}, prober.windows(listeners, tick))
        found.faults = faults | found.faults
        if sender in faults:
            break
        heard |= {name: (capture, from_db(back_off_db)) for name, capture in captures.items()}
        listeners = [name for name, fault in faults.items() if fault.kind == "clipping"]
    return heard


def _find_tone(capture: np.ndarray, quiet: np.ndarray, rate_hz: float) -> Tone | None:
    """Measure the test tone in a capture [antennas, count], or return None if there is none.

    quiet: a capture while the sender sent zeros. Its spurs are not taken for the tone.
    """
    count = capture.shape[1]
    size = fft.next_fast_len(4 * count)
    spectrum, spurs = ((abs(fft.fft(samples, size)) ** 2).sum(0) for samples in (capture, quiet))
    peak = int((spectrum - 10 * spurs).argmax())
    if spectrum[peak] - 10 * spurs[peak] < PEAK_FACTOR * np.median(spectrum):
        return None
    cycles = fft.fftfreq(size)[peak]
    steady = capture * rotation(np.array([-cycles]), 0, count)
    best = steady[abs(steady.mean(1)).argmax()]
    first, second = best[: count // 2].mean(), best[-(count // 2) :].mean()
    finer = np.angle(second / first) / (np.pi * count)
    best = best * rotation(np.array([-finer]), 0, count)[0]
    best = best / best.mean()
    noise = max(2 * float(best.real.var()), 1e-12)
    error_hz = rate_hz * (8 * noise / count**3) ** 0.5 / (2 * np.pi)
    jitter_rad2 = float(best.imag.var() - best.real.var())
    return Tone(float(cycles + finer - TONE) * rate_hz, error_hz, 1 / noise, jitter_rad2)
