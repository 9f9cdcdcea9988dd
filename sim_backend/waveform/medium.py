"""The air between simulated radios: bursts go in at one radio's ticks, and come out at another's."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from phy.air import Levels, ap_name, client_name
from phy.errors import InputError
from phy.settings import Clock, Direction
from phy.units import from_db, to_db
from sim_backend.channels.paths import ChannelModel
from sim_backend.channels.propagation import MAX_DELAY_SAMPLES, Propagation
from sim_backend.limits import timing_span
from sim_backend.scene import Scene
from sim_backend.settings import Impairments
from sim_backend.waveform import filters
from sim_backend.waveform.radio import Port, Radio

HEADROOM_DB = 18
"""For peaks and fading, above the power of all transmitters adding in phase."""
SEGMENT_BLOCKS = 64


class Truth(NamedTuple):
    timing_samples: float
    """How late the radio's ticks are. A link is delayed by its sender's figure less its receiver's."""
    frequency_hz: float
    """How high its carrier is. A link turns at its sender's figure less its receiver's."""


@dataclass(frozen=True)
class Burst:
    sender: Radio
    tick: int
    field: np.ndarray
    """[antennas, samples] in sqrt(mW)."""


class Medium:
    """Clients hear APs and APs hear clients. Ticks are each radio's own. Not thread-safe."""

    def __init__(
        self, scene: Scene, impairments: Impairments, clock: Clock, model: ChannelModel | None = None
    ) -> None:
        self._scene, self._impairments, self._clock = scene, impairments, clock
        self.propagation = Propagation(scene, model, timing_span(impairments, clock, scene.ofdm))
        self._latency = impairments.latency_samples if impairments.enabled else 0
        self._width = filters.half_width(scene.ofdm)
        self._filter = filters.overlap_save if scene.channel.shortcuts else filters.with_sionna
        self._clients = {client_name(n): slice(n, n + 1) for n in range(scene.network.clients)}
        self._aps = {ap_name(n): slice(n, n + 1) for n in range(scene.network.aps)}
        self.ports = {name: self._port(name) for name in (*self._clients, *self._aps)}
        self.levels = {name: port.levels for name, port in self.ports.items()}
        self.reset(0)

    def reset(self, index: int, tick: int = 0) -> None:
        """Begin round `index` at `tick`, with empty air and with oscillators and noise of its own."""
        self._radios = {
            name: Radio(port, self._scene, self._impairments, self._clock, index)
            for name, port in self.ports.items()
        }
        self._bursts: dict[Direction, list[Burst]] = {"uplink": [], "downlink": []}
        self._latest = tick
        self.start_round(index)

    def start_round(self, index: int) -> None:
        """Change to that round's channel, whose time counts from the latest tick so far."""
        self.propagation.start_round(index)
        self._round_tick = self._latest

    def emit(self, name: str, tick: int, samples: np.ndarray, gain_db: float = 0.0) -> None:
        """samples: [antennas, count]. gain_db is relative to the gain at which `levels` hold."""
        radio, tick = self._radios[name], int(tick)
        if samples.ndim != 2 or len(samples) != radio.port.antennas:
            raise InputError(f"{name} sends [{radio.port.antennas}, samples], not {list(samples.shape)}")
        if not np.isfinite(samples).all():
            raise InputError(f"{name} was given NaN or infinite samples")
        if samples.size:
            burst = Burst(radio, tick, radio.transmit(tick, samples, float(gain_db)))
            self._bursts["uplink" if name in self._clients else "downlink"].append(burst)
        self._latest = max(self._latest, tick + samples.shape[1])

    def capture(self, name: str, tick: int, count: int, gain_db: float = 0.0) -> np.ndarray:
        """[antennas, count]: all that has been emitted into this window, and noise."""
        radio, tick, count = self._radios[name], int(tick), int(count)
        field = np.zeros((radio.port.antennas, count), np.complex64)
        direction: Direction = "downlink" if name in self._clients else "uplink"
        for burst in sorted(self._bursts[direction], key=lambda burst: (burst.sender.port.name, burst.tick)):
            self._add(field, burst, radio, tick, direction)
        self._latest = max(self._latest, tick + count)
        return radio.receive(tick, field, float(gain_db)) if count else field

    def restart(self, name: str) -> None:
        """New phases for what the radio sends and captures from now on, as after a retune."""
        self._radios[name].restart()

    def forget(self, before_tick: int) -> None:
        """Drop the bursts that no capture from this tick on can hear."""
        now = min(radio.reference.time_of(int(before_tick)) for radio in self._radios.values())
        horizon = now - math.ceil(MAX_DELAY_SAMPLES + self._latency + self._width)
        for bursts in self._bursts.values():
            bursts[:] = [b for b in bursts if b.sender.reference.time_of(b.tick + b.field.shape[1]) > horizon]

    def truth(self, name: str, tick: int | None = None) -> Truth:
        """What the radio hides, at `tick` or else at the latest tick so far."""
        reference, tick = self._radios[name].reference, self._latest if tick is None else int(tick)
        return Truth(float(reference.time_of(tick) - tick), reference.frequency_hz(tick))

    def _add(self, field: np.ndarray, burst: Burst, receiver: Radio, tick: int, direction: Direction) -> None:
        """field[n] += sum over paths of gain(t) x(n - delay(n)), where x is the burst as a waveform."""
        names = burst.sender.port.name, receiver.port.name
        client, ap = names if direction == "uplink" else names[::-1]
        link, paths = (self._clients[client], self._aps[ap]), self.propagation.paths(direction)
        rate_hz, length = self._scene.ofdm.sample_rate_hz, burst.field.shape[1]
        now = receiver.reference.time_of(tick)
        start = float(burst.tick - burst.sender.reference.tick_at(now)) + self._latency
        slip = float(1 - receiver.reference.period / burst.sender.reference.period)
        delays = start + paths.delays_of(*link)[0, 0] * rate_hz
        begin = max(0, math.floor((delays.min() - self._width) / (1 - slip)))
        end = min(field.shape[1], math.ceil((delays.max() + self._width + length) / (1 - slip)))

        turn_rad = np.pi * abs(slip) + 2 * np.pi * paths.max_doppler_hz / rate_hz
        lags = math.ceil(np.ptp(delays)) + 2 * self._width + 2 + bool(slip)
        block = filters.block_length(lags, turn_rad)
        for first in range(begin, end, SEGMENT_BLOCKS * block):
            count = min(end - first, SEGMENT_BLOCKS * block)
            blocks = -(-count // block)
            knots = first + block * np.arange(blocks + 1 if turn_rad else 1)
            moved = delays + slip * (knots if slip else knots[:1])[:, None, None]
            soonest = math.floor(moved.min()) - self._width
            lags = max(lags, math.ceil(moved.max()) + self._width - soonest)
            pulses = filters.interpolator(soonest + np.arange(lags) - moved[..., None], self._width)
            gains = paths.gains_at((float(now - self._round_tick) + knots) / rate_hz, *link)[:, 0, 0]
            taps = gains[:, :, None].astype(np.complex64) @ pulses
            samples = _padded(burst.field, first - soonest - lags + 1, blocks * block + lags - 1)
            heard = self._filter(samples, taps if direction == "uplink" else taps.swapaxes(1, 2), block)
            field[:, first : first + count] += heard[:, :count]

    def _port(self, name: str) -> Port:
        scene, impairments = self._scene, self._impairments
        direction: Direction = "downlink" if name in self._clients else "uplink"
        noise_mw = self.propagation.noise_mw(direction)
        if name in impairments.noise_dbm:
            noise_mw = from_db(impairments.noise_dbm[name])
        noise_mw *= scene.ofdm.fft_size
        rx_full_scale_dbm = impairments.rx_full_scale_dbm
        if rx_full_scale_dbm is None:
            gain = self.propagation.gain(direction)
            gain = (
                gain[:, self._aps[name]]
                if name in self._aps
                else gain[self._clients[name]] * scene.network.antennas
            )
            coherent_mw = from_db(self._loudest_dbm(direction)) * float(np.sqrt(gain).sum()) ** 2
            rx_full_scale_dbm = to_db(coherent_mw + noise_mw) + HEADROOM_DB
        antennas = scene.network.antennas if name in self._aps else 1
        return Port(name, antennas, Levels(impairments.full_scale_dbm, rx_full_scale_dbm), noise_mw)

    def _loudest_dbm(self, direction: Direction) -> float:
        """A sender's mean power. The headroom covers pilots that are 3 dB up."""
        uplink = self._scene.uplink
        if direction == "uplink" and (uplink.alpha is not None or uplink.pilot_power_dbm is not None):
            return self._impairments.full_scale_dbm - self._scene.ofdm.backoff_db
        link = uplink if direction == "uplink" else self._scene.downlink
        return link.power_dbm + max(0, link.pilot_boost_db - 3)


def _padded(samples: np.ndarray, first: int, count: int) -> np.ndarray:
    """samples[:, first : first + count], with silence outside them."""
    padded = np.zeros((len(samples), count), np.complex64)
    inside = samples[:, max(first, 0) : max(first + count, 0)]
    padded[:, max(-first, 0) : max(-first, 0) + inside.shape[1]] = inside
    return padded
