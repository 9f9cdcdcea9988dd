"""The reference bench, a channel that a test writes down, and the simulated radios' true clock errors."""

from typing import NamedTuple

import numpy as np

from phy.settings import DownlinkSettings, Hosts, Ofdm, UplinkSettings
from sim_backend.channels.paths import Paths
from sim_backend.scene import Scene
from sim_backend.settings import Channel, Impairments, Network
from sim_backend.waveform.air import WaveformAir
from sim_backend.waveform.kernels import KNOT_TICKS

RATE_HZ = 1e6
TONES_HZ = np.r_[-26:0, 1:27] * RATE_HZ / 64
BENCH = {"clients": 4, "aps": 2, "antennas": 2, "client_gain_db": (-65, -55)}
CLEAN = {
    "timing_offset_samples": 0,
    "clock_offset_s": 0,
    "frequency_offset_ppm": 0,
    "phase_walk_deg_sqrt_s": 0,
    "frequency_walk_hz_sqrt_s": 0,
    "jitter_deg": 0,
    "drift_deg_s": 0,
    "chain_phase_deg": 0,
    "iq_gain_db": 0,
    "iq_phase_deg": 0,
    "leakage_dbfs": None,
    "converter_bits": None,
    "clipping": False,
    "full_scale_dbm": 0,
    "rx_full_scale_dbm": 0,
}


def scene(seed=0, network=BENCH, ofdm=None, **channel):
    channel = Channel(**{"model": "taps", "snr_db": 200} | channel)
    return Scene(seed, Network(**network), channel, Ofdm(**ofdm or {}), UplinkSettings(), DownlinkSettings())


def air_of(world, impairments, clock, model=None, lead_time_s=0.05, **hosts):
    return WaveformAir(world, impairments, clock, Hosts(**hosts), lead_time_s, model)


def only(**impairments):
    return Impairments(**CLEAN | impairments)


class Wire:
    """Every link is one path of gain 1."""

    def __init__(self, delay_s=0.0, doppler_hz=0.0):
        self.delay_s, self.doppler_hz = delay_s, doppler_hz

    def mean_gain(self, scene, direction):
        return np.ones((scene.network.clients, scene.network.aps))

    def draw(self, scene, direction, index, rng):
        shape = scene.network.clients, scene.network.aps, scene.network.antennas, 1
        return Paths(np.ones(shape), np.array([self.delay_s]), self.doppler_hz)


def multitone(positions, seed=0):
    """A signal that fills the used band, at any positions in samples."""
    phases = np.random.default_rng(seed).random(len(TONES_HZ))
    return 0.02 * np.exp(2j * np.pi * (np.multiply.outer(positions, TONES_HZ / RATE_HZ) + phases)).sum(-1)


def error_db(got, wanted):
    return 10 * np.log10(np.mean(abs(got - wanted) ** 2) / np.mean(abs(wanted) ** 2) + 1e-30)


class ClockError(NamedTuple):
    """The true errors of a simulated radio's time and carrier. A link has its sender's less its receiver's."""

    timing_samples: float
    frequency_hz: float


def clock_error(medium, name, tick=None):
    """A radio's true clock errors, at `tick` or else at the latest tick so far."""
    reference, tick = medium._radios[name].reference, medium._latest if tick is None else tick
    return ClockError(reference.late(tick), frequency_error_hz(reference, tick))


def frequency_error_hz(reference, tick):
    """An oscillator's carrier error, from how far its phase turns in the 10 ms around `tick`."""
    knots = round(0.01 * RATE_HZ / KNOT_TICKS)
    ticks = knots * KNOT_TICKS
    turns = reference.turns(tick - ticks // 2, ticks)
    return (turns[knots] - turns[0]) * RATE_HZ / (ticks * (1 + reference.stretch))
