"""The air between simulated radios: bursts go in at one radio's ticks, and come out at another's."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from phy.errors import InputError
from phy.seams.air import Levels, ap_name, client_name
from phy.settings import Clock, Direction, Ofdm
from phy.units import from_db, to_db
from sim_backend.channels.paths import ChannelModel, Paths
from sim_backend.channels.propagation import MAX_DELAY_SAMPLES, Propagation
from sim_backend.limits import timing_span
from sim_backend.scene import Scene
from sim_backend.settings import Impairments, Interference
from sim_backend.waveform import kernels
from sim_backend.waveform.interference import Interferer
from sim_backend.waveform.radio import Port, SimulatedRadio

HEADROOM_DB = 18
"""A receiver's room for peaks and fading, above the power of all transmitters adding in phase."""
BLOCK_TICKS = 1024
"""The most samples between two times at which a changing filter's taps are computed."""
SEGMENT_BLOCKS = 128
"""The blocks whose taps are held in memory at once."""
TURN_PER_BLOCK_RAD = 0.05
"""The most that a tap may rotate in a block, within which it is interpolated linearly. The error is under -70 dB."""
ONE, STILL, NO_SHIFT = np.ones((1, 1, 1), np.complex64), np.zeros(1), np.eye(1, 8, dtype=np.float32)
"""Neutral arguments of the kernels: a gain of 1, a delay of 0, and a filter that changes nothing."""
KAISER_BETA = 6.1
UNIT_PULSE = np.linspace(1, 0, kernels.PULSE_STEPS + 1, dtype=np.float32)
"""The interpolation pulse for delays of whole samples."""
REFERENCE_VALUES = 2**19
"""About the most filter taps that one call of Sionna's ApplyTimeChannel gets."""
OWN_LEAK = 10 ** (-75 / 20)
"""The amplitude gain from a device's transmitters into its own receivers, past the antennas. It is assumed."""


@dataclass(frozen=True)
class Wave:
    """A burst as it leaves the antennas."""

    sender: SimulatedRadio
    tick: int
    field: np.ndarray
    """The burst's I and Q in sqrt(mW): [antennas, 2, samples]."""

    @property
    def end(self) -> int:
        return self.tick + self.field.shape[2]


class Medium:
    """The simulated radios and the channel between them.

    Clients hear APs, and APs hear clients. Ticks are each radio's own. It is not thread-safe.
    """

    def __init__(
        self,
        scene: Scene,
        impairments: Impairments,
        clock: Clock,
        model: ChannelModel | None = None,
        devices: Mapping[str, str] | None = None,
    ) -> None:
        """devices: for each radio that shares a device, the first radio of that device, with the APs first."""
        self.scene, self._impairments = scene, impairments
        self.propagation = Propagation(
            scene, model, timing_span(impairments, clock, scene.ofdm), impairments.noise_dbm
        )
        self._latency = impairments.latency_samples if impairments.enabled else 0
        self._width = half_width(scene.ofdm)
        self._pulse = pulse(self._width)
        self._clients = {client_name(n): slice(n, n + 1) for n in range(scene.network.clients)}
        self._aps = {ap_name(n): slice(n, n + 1) for n in range(scene.network.aps)}
        self.ports = {name: self._port(name) for name in (*self._clients, *self._aps)}
        self.levels = {name: port.levels for name, port in self.ports.items()}
        self._radios: dict[str, SimulatedRadio] = {}
        for name in (*self._aps, *self._clients):
            device = self._radios.get((devices or {}).get(name, name))
            self._radios[name] = SimulatedRadio(self.ports[name], scene, impairments, clock, device)
        links = scene.network.clients, scene.network.aps, scene.network.antennas, 1
        self._own_leak = Paths(np.broadcast_to(np.complex64(OWN_LEAK), links), np.zeros(1))
        self.reset(0)
        self._compile()

    def reset(self, index: int, tick: int = 0) -> None:
        """Begin round `index` at `tick`, with empty air and with oscillators and noise of its own."""
        for radio in self._radios.values():
            radio.power_on(index)
        interference = self._impairments.interference if self._impairments.enabled else Interference()
        self.interferer = Interferer(interference, self.scene.ofdm.sample_rate_hz, (self.scene.seed, index))
        self._bursts: dict[Direction, list[Wave]] = {"uplink": [], "downlink": []}
        self._latest = tick
        self.start_round(index)

    def start_round(self, index: int) -> None:
        """Change to that round's channel, whose time counts from the latest tick so far."""
        self.propagation.start_round(index)
        self._round_tick = self._latest

    def emit(self, name: str, tick: int, samples: np.ndarray, gain_db: float = 0.0) -> None:
        """Send samples [antennas, count] from a radio. gain_db: relative to the gain at which `levels` hold."""
        radio, tick = self._radios[name], int(tick)
        samples = np.array(samples, np.complex64, order="C")
        if samples.ndim != 2 or len(samples) != radio.port.antennas:
            raise InputError(f"{name} sends [{radio.port.antennas}, samples], not {list(samples.shape)}")
        if not np.isfinite(samples.view(np.float32)).all():
            raise InputError(f"{name} was given NaN or infinite samples")
        if samples.size:
            burst = Wave(radio, tick, radio.transmit(tick, samples, float(gain_db)))
            self._bursts["uplink" if name in self._clients else "downlink"].append(burst)
        self._latest = max(self._latest, tick + samples.shape[1])

    def capture(self, name: str, tick: int, count: int, gain_db: float = 0.0) -> np.ndarray:
        """Capture [antennas, count] at a radio: all that has been emitted into this window, and noise."""
        radio, tick, count = self._radios[name], int(tick), int(count)
        field = np.zeros((radio.port.antennas, 2, count), np.float32)
        direction: Direction = "downlink" if name in self._clients else "uplink"
        for burst in sorted(self._bursts[direction], key=lambda burst: (burst.sender.port.name, burst.tick)):
            self._add(field, burst, radio, tick, self.propagation.paths(direction))
            if burst.sender.device is radio.device and self._impairments.enabled:
                self._add(field, burst, radio, tick, self._own_leak)
        self._latest = max(self._latest, tick + count)
        return radio.receive(tick, field, float(gain_db), self.interferer)

    def restart(self, name: str) -> None:
        """Give a radio's synthesisers new random phases, as after a retune."""
        self._radios[name].device.restart()

    def forget(self, before_tick: int) -> None:
        """Drop the bursts that no capture from this tick on can hear."""
        now = before_tick + min(radio.reference.late(before_tick) for radio in self._radios.values())
        pipeline = max(port.pipeline_samples for port in self.ports.values())
        horizon = now - MAX_DELAY_SAMPLES - self._latency - 2 * pipeline - self._width
        for bursts in self._bursts.values():
            bursts[:] = [b for b in bursts if b.end + b.sender.reference.late(b.end) > horizon]

    def _add(self, field: np.ndarray, burst: Wave, receiver: SimulatedRadio, tick: int, paths: Paths) -> None:
        """Add a burst x to a receiver's field: field[n] += sum over paths of gain(t) x(n - delay(n))."""
        names = burst.sender.port.name, receiver.port.name
        client, ap = names if names[0] in self._clients else names[::-1]
        link = self._clients[client], self._aps[ap]
        rate_hz, sender, listener = (
            self.scene.ofdm.sample_rate_hz,
            burst.sender.reference,
            receiver.reference,
        )
        # Sample n of the capture is at n - start - slip n of the burst, less the path's delay.
        apart = (sender.late(tick) - listener.late(tick)) / (1 + sender.stretch)
        start = burst.tick - tick + apart + self._latency
        start += burst.sender.port.pipeline_samples + receiver.port.pipeline_samples
        slip = (sender.stretch - listener.stretch) / (1 + sender.stretch)
        delays = (paths.delays_of(*link)[0, 0] * rate_hz).round(9)
        listed, shift = delays.ravel().tolist(), start - self._width
        begin = max(0, math.floor((shift + min(listed)) / (1 - slip)))
        end = min(
            field.shape[2], math.ceil((start + self._width + max(listed) + burst.field.shape[2]) / (1 - slip))
        )
        # Paths at whole samples share one real interpolator, which is cheaper than a pulse in every tap.
        shared = self.scene.channel.shortcuts and all(delay.is_integer() for delay in listed)

        turn_rad = np.pi * abs(slip) + 2 * np.pi * paths.max_doppler_hz / rate_hz
        block = max(1, int(min(BLOCK_TICKS, TURN_PER_BLOCK_RAD / turn_rad))) if turn_rad else BLOCK_TICKS
        for first in range(begin, end, SEGMENT_BLOCKS * block):
            count = min(end - first, SEGMENT_BLOCKS * block)
            knots = np.arange(first, first + count + block, block)
            times_s = (knots + (tick - self._round_tick + listener.late(tick))) / rate_hz
            gains = np.ascontiguousarray(paths.gains_at(times_s, *link)[:, 0, 0], np.complex64)
            moves = shift + slip * (knots if slip else STILL)
            if shared:
                pulses, pulse_lag = kernels.taps_of(ONE, STILL[None], moves, self._pulse)
                taps, lag = kernels.taps_of(gains, delays, STILL, UNIT_PULSE)
                pulses, lag = pulses[:, 0].real.copy(), lag + pulse_lag
            else:
                pulses, (taps, lag) = NO_SHIFT, kernels.taps_of(gains, delays, moves, self._pulse)
            taps = taps.reshape(len(taps), len(field), len(burst.field), -1)
            if self.scene.channel.shortcuts:
                kernels.convolve(field, first, count, burst.field, first - lag, pulses, taps, block)
            else:
                with_sionna(field, first, count, burst.field, first - lag, taps, block)

    def _compile(self) -> None:
        """Pass one sample through every kernel, so that no radio ever waits for the compiler."""
        client, ap = client_name(0), ap_name(0)
        delay_s = self.propagation.paths("uplink").delays_of().flat[0]
        late = self._radios[client].reference.late(0) - self._radios[ap].reference.late(0) + self._latency
        late += self.ports[client].pipeline_samples + self.ports[ap].pipeline_samples
        self.emit(client, 0, np.zeros((1, 1)))
        self.capture(ap, round(late + delay_s * self.scene.ofdm.sample_rate_hz), 1)
        self.reset(0)

    def _port(self, name: str) -> Port:
        """Make a radio's `Port`. By default its full scale is HEADROOM_DB over the most that it should hear."""
        scene, impairments = self.scene, self._impairments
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
        levels = Levels(impairments.full_scale_dbm, rx_full_scale_dbm)
        pipeline_samples = impairments.pipeline_samples.get(name, 0) * impairments.enabled
        return Port(name, antennas, levels, noise_mw, pipeline_samples)

    def _loudest_dbm(self, direction: Direction) -> float:
        """The highest mean power that a sender is set to. HEADROOM_DB covers pilots that are 3 dB stronger."""
        uplink = self.scene.uplink
        if direction == "uplink" and (uplink.alpha is not None or uplink.pilot_power_dbm is not None):
            return self._impairments.full_scale_dbm - self.scene.ofdm.backoff_db
        link = uplink if direction == "uplink" else self.scene.downlink
        return link.power_dbm + max(0, link.pilot_boost_db - 3)


def half_width(ofdm: Ofdm) -> int:
    """The samples on each side of the interpolation pulse's peak that keep it accurate over the used band."""
    guard = 1 - (2 * math.ceil(int(ofdm.tones) / 2) + ofdm.dc_tones - 1) / ofdm.fft_size
    return max(11, math.ceil(2 / max(guard, 1 / 64)))


def pulse(width: int) -> np.ndarray:
    """A Kaiser-windowed sinc from -width to width samples, with exact zeros at whole samples."""
    offsets = np.linspace(-width, width, 2 * width * kernels.PULSE_STEPS + 1)
    return (np.sinc(offsets) * np.kaiser(len(offsets), KAISER_BETA)).round(12).astype(np.float32)


def with_sionna(
    heard: np.ndarray, first: int, count: int, sent: np.ndarray, offset: int, taps: np.ndarray, block: int
) -> None:
    """Do as `kernels.convolve` does without a shift, but by Sionna's ApplyTimeChannel, as a reference."""
    import torch  # seconds to import, and only this path needs them

    from sim_backend.seeding import channel

    lags = taps.shape[-1]
    step = max(lags, REFERENCE_VALUES // taps[0].size)
    for start in range(0, count, step):
        size = min(step, count - start)
        ticks = offset + np.arange(start - lags + 1, start + size)
        piece = sent.take(ticks, 2, mode="clip") * ((ticks >= 0) & (ticks < sent.shape[2]))
        place = np.arange(start - lags + 1, start + size + lags - 1) / block
        knot = place.astype(int).clip(0, len(taps) - 1)
        share = (place - knot).astype(np.float32)[:, None, None, None]
        response = taps[knot] + share * (taps[(knot + 1).clip(max=len(taps) - 1)] - taps[knot])
        apply = channel.ApplyTimeChannel(len(ticks), lags, precision="single", device="cpu")
        h_time = torch.from_numpy(response).permute(1, 2, 0, 3)[None, None, :, None]
        output = apply(torch.from_numpy(piece[:, 0] + 1j * piece[:, 1])[None, None], h_time)[0, 0]
        parts = torch.view_as_real(output[:, lags - 1 : len(ticks)]).transpose(1, 2)
        heard[..., first + start : first + start + size] += parts.numpy()
