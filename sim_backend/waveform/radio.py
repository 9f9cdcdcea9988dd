"""One imperfect radio: its oscillator, converters, mixers and amplifier."""

import math
from dataclasses import dataclass

import numpy as np

from phy.seams.air import Levels
from phy.settings import Clock, Ofdm
from phy.streams import stream
from phy.units import from_db
from sim_backend.scene import Scene
from sim_backend.settings import Impairments, Oscillator
from sim_backend.waveform import kernels
from sim_backend.waveform.interference import Interferer
from sim_backend.waveform.kernels import JITTER_TICKS, KNOT_TICKS

SLOWEST_HZ = 0.01
"""The lowest frequency among the sinusoids that make up an oscillator's random walks."""
TONES_PER_OCTAVE = 4
JITTER_KEPT = (2 + JITTER_TICKS**-2) / 3
"""The share of the jitter's variance that is left after interpolating between its values."""
PERFECT = Impairments(
    enabled=False,
    timing_offset_samples=0,
    chain_phase_deg=0,
    converter_bits=None,
    clipping=False,
    iq_gain_db=0,
    iq_phase_deg=0,
    leakage_dbfs=None,
)


class Reference:
    """A radio's reference oscillator, which sets when its ticks fall and its carrier's phase.

    It has no state, so any tick costs the same, in any order. The two random walks are one sum of sinusoids with
    Gaussian amplitudes and the phase spectrum (phase_walk^2 / f^2 + frequency_walk^2 / f^4) / (2 pi^2). They level
    off beyond 1 / SLOWEST_HZ.
    """

    def __init__(
        self, figures: Oscillator, ofdm: Ofdm, timing_samples: float, free: bool, rng: np.random.Generator
    ) -> None:
        """free: whether no PPS holds the time, so that the sample clock drifts with the carrier."""
        self._rate_hz = ofdm.sample_rate_hz
        error, drift_deg_s, offset_s = rng.uniform(-1, 1, 3) * (
            figures.frequency_offset_ppm * 1e-6,
            figures.drift_deg_s,
            figures.clock_offset_s,
        )
        self.stretch = float(-error / (1 + error)) if free else 0.0
        """How much longer a tick is than a nominal sample, in samples."""
        self._late = float(timing_samples + offset_s * self._rate_hz)
        offset_hz = float(error * ofdm.carrier_hz + drift_deg_s / 360)
        self._turns_per_knot = offset_hz / self._rate_hz * (1 + self.stretch) * KNOT_TICKS

        count = max(1, math.ceil(TONES_PER_OCTAVE * math.log2(self._rate_hz / KNOT_TICKS / 2 / SLOWEST_HZ)))
        hz = SLOWEST_HZ * 2 ** ((np.arange(count) + rng.random(count)) / TONES_PER_OCTAVE)
        walk_turns = figures.phase_walk_deg_sqrt_s / 360
        spectrum = walk_turns**2 / hz**2 + (figures.frequency_walk_hz_sqrt_s / (2 * np.pi)) ** 2 / hz**4
        variance = spectrum / (2 * np.pi**2) * hz * math.log(2) / TONES_PER_OCTAVE
        self._wander_hz, self._wander_turns = hz, rng.rayleigh(np.sqrt(variance))
        self._wander_phases = rng.uniform(0, 2 * np.pi, count)

    def late(self, tick: int) -> float:
        """How late `tick` falls, in nominal samples: its true time is tick + late(tick)."""
        return self._late + tick * self.stretch

    def turns(self, tick: int, count: int) -> np.ndarray:
        """The carrier's phase against a perfect one, at the multiples of KNOT_TICKS that span these ticks."""
        first, skipped = divmod(tick, KNOT_TICKS)
        knots = (skipped + count) // KNOT_TICKS + 2
        numerator, denominator = self._turns_per_knot.as_integer_ratio()  # a float product fails at GPS times
        turns = first * numerator % denominator / denominator + self._turns_per_knot * np.arange(knots)
        steps = 2 * np.pi * KNOT_TICKS / self._rate_hz * self._wander_hz
        angles = 2 * np.pi * (first * KNOT_TICKS) / self._rate_hz * self._wander_hz + self._wander_phases
        kernels.sum_of_cosines(self._wander_turns, angles, steps, turns)
        return turns


@dataclass(frozen=True)
class Port:
    """A simulated radio's name, antennas, levels, noise and delay."""

    name: str
    antennas: int
    levels: Levels
    noise_mw: float
    """The noise power per sample."""
    pipeline_samples: float
    """The delay between its samples and its antennas, in each direction."""


@dataclass(frozen=True)
class Chains:
    """The gain, phase and IQ imbalance of a radio's transmit or receive chains. Each array is [antennas]."""

    gain: np.ndarray
    image: np.ndarray | None
    """The image that IQ imbalance causes: the weight of conj(x) in the mixer's output."""

    @classmethod
    def draw(cls, impairments: Impairments, antennas: int, rng: np.random.Generator) -> "Chains":
        """Draw each chain's errors uniformly within the bounds of `impairments`."""
        phase, gain, iq_phase, iq_gain = rng.uniform(-1, 1, (4, antennas))
        chain = _phasor(gain * impairments.chain_gain_db, phase * impairments.chain_phase_deg)
        quadrature = _phasor(iq_gain * impairments.iq_gain_db, iq_phase * impairments.iq_phase_deg)
        return cls(chain, (1 - quadrature) / 2 if (quadrature != 1).any() else None)

    def mix(self, samples: np.ndarray) -> np.ndarray:
        """Apply the IQ imbalance: I + jQ becomes I + j g exp(j phi) Q."""
        return samples if self.image is None else samples + self.image[:, None] * (samples.conj() - samples)


class SimulatedRadio:
    """Turns samples into a field at the antennas, and back, with a radio's impairments."""

    def __init__(
        self,
        port: Port,
        scene: Scene,
        impairments: Impairments,
        clock: Clock,
        device: "SimulatedRadio | None",
    ) -> None:
        """Draw the timing error and the chains, which the seed fixes for all rounds.

        device: another radio of the same device, whose clock and synthesisers this one uses.
        """
        self.port, self._scene, self._free = port, scene, clock == "free"
        self.device, self._shared = device or self, clock == "shared"
        self._impairments = impairments = impairments if impairments.enabled else PERFECT
        self._figures = impairments.oscillator(clock, scene.ofdm.carrier_hz)
        jitter_turns = self._figures.jitter_deg / 360 / JITTER_KEPT**0.5
        self._jitter = (kernels.QUANTILES * jitter_turns * 2**32).astype(np.int64)
        built = stream(scene.seed, "radio", port.name)
        self._timing_samples = built.uniform(-1, 1) * impairments.timing_offset_samples
        self._tx, self._rx = (Chains.draw(impairments, port.antennas, built) for _ in range(2))
        self._leak = None
        if impairments.leakage_dbfs is not None:
            self._leak = _phasor(
                np.array(impairments.leakage_dbfs), built.uniform(0, 360, (port.antennas, 1))
            )
        self._limit = np.float32(1 if impairments.clipping else np.inf)
        self._steps = np.float32(2 ** (impairments.converter_bits - 1) if impairments.converter_bits else 0)

    def power_on(self, index: int) -> None:
        """Draw the oscillator and the noise keys of round `index`. A shared clock keeps the phases."""
        self._rng = rng = stream(self._scene.seed, "radio", self.port.name, index)
        self._keys = rng.bit_generator.random_raw(self.port.antennas + 1)
        self._reference = Reference(self._figures, self._scene.ofdm, self._timing_samples, self._free, rng)
        if self._shared:
            self._rng = stream(self._scene.seed, "synthesisers", self.port.name)
        self.restart()

    @property
    def reference(self) -> Reference:
        return self.device._reference

    def restart(self) -> None:
        """Draw new phases for the two synthesisers, as when they lock again."""
        self._tx_turns, self._rx_turns = self._rng.uniform(-1, 1, 2) * self._impairments.chain_phase_deg / 360

    def transmit(self, tick: int, samples: np.ndarray, gain_db: float) -> np.ndarray:
        """Turn samples into a field in sqrt(mW): converter, mixer, amplifier, carrier. `samples` is overwritten."""
        samples = self._tx.mix(self._convert(samples))
        if self._leak is not None:
            samples += self._leak
        if (saturation_dbfs := self._impairments.amplifier_saturation_dbfs) is not None:
            saturation = 10 ** ((saturation_dbfs - gain_db) / 20)
            samples = compress(samples, saturation, self._impairments)
        gains = self._tx.gain * 10 ** ((gain_db + self.port.levels.full_scale_dbm) / 20)
        return kernels.mix_up(samples, gains, self._carrier(tick, samples.shape[1], self.device._tx_turns))

    def receive(self, tick: int, field: np.ndarray, gain_db: float, interferer: Interferer) -> np.ndarray:
        """Pass a field in sqrt(mW) through carrier, chain, noise, gain, mixer and converter, to samples."""
        scale = 10 ** ((gain_db - self.port.levels.rx_full_scale_dbm) / 20)
        carrier = self._carrier(tick, field.shape[2], self.device._rx_turns)
        gains, noise = self._rx.gain * scale, np.float32(self.port.noise_mw**0.5 * scale)
        samples = kernels.mix_down(field, gains, carrier, noise, tick, self._keys)
        loud = noise * np.float32((1 + from_db(interferer.settings.level_db)) ** 0.5)
        for hit in interferer.bursts(tick + round(self.reference.late(tick)), field.shape[2]):
            part = np.ascontiguousarray(field[..., hit])
            samples[:, hit] = kernels.mix_down(part, gains, carrier[hit], loud, tick + hit.start, self._keys)
        return self._convert(self._rx.mix(samples))

    def _carrier(self, tick: int, count: int, locked_turns: float) -> np.ndarray:
        turns = self.reference.turns(tick, count) + locked_turns
        return kernels.carrier(turns, tick, count, self._jitter, self.device._keys[-1])

    def _convert(self, samples: np.ndarray) -> np.ndarray:
        kernels.convert(samples.view(np.float32).reshape(-1), self._limit, self._steps)
        return samples


def compress(samples: np.ndarray, saturation: float, amplifier: Impairments) -> np.ndarray:
    """An amplifier, with d = |x| / saturation.

    Its gain is Rapp's, (1 + d^2p)^(-1 / 2p). It turns the phase as Saleh's does, by turn 2 d^2 / (1 + d^2).
    """
    drive, smoothness = (abs(samples).astype(float) / saturation) ** 2, amplifier.amplifier_smoothness
    gain_db = -10 / smoothness * np.log10(1 + drive**smoothness)
    return samples * _phasor(gain_db, amplifier.amplifier_turn_deg * 2 * drive / (1 + drive))


def _phasor(gain_db: np.ndarray, phase_deg: np.ndarray) -> np.ndarray:
    return (10 ** (gain_db / 20) * np.exp(1j * np.radians(phase_deg))).astype(np.complex64)
