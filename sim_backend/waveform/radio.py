"""One imperfect radio, between its samples and its antennas."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from phy.air import Levels
from phy.settings import Clock
from phy.streams import complex_normal, stream
from sim_backend.scene import Scene
from sim_backend.settings import Impairments
from sim_backend.waveform.oscillator import Reference

BLOCK_TICKS = 2048
PERFECT = Impairments(
    enabled=False, timing_offset_samples=0, chain_phase_deg=0, converter_bits=None, clipping=False
)


@dataclass(frozen=True)
class Port:
    """What stays the same of a radio from round to round."""

    name: str
    antennas: int
    levels: Levels
    noise_mw: float
    """Per sample."""


@dataclass(frozen=True)
class Chains:
    """One direction's analogue paths: each array is [antennas, 1]."""

    gain: np.ndarray
    image: np.ndarray
    """The weight of conj(x) in the mixer's output."""

    @classmethod
    def draw(cls, impairments: Impairments, antennas: int, rng: np.random.Generator) -> "Chains":
        phase, gain, iq_phase, iq_gain = rng.uniform(-1, 1, (4, antennas, 1))
        chain = _phasor(gain * impairments.chain_gain_db, phase * impairments.chain_phase_deg)
        quadrature = _phasor(iq_gain * impairments.iq_gain_db, iq_phase * impairments.iq_phase_deg)
        return cls(chain, (1 - quadrature) / 2)

    def mix(self, samples: np.ndarray) -> np.ndarray:
        """I + jQ becomes I + j g exp(j phi) Q."""
        return samples + self.image * (samples.conj() - samples) if self.image.any() else samples


class Radio:
    def __init__(self, port: Port, scene: Scene, impairments: Impairments, clock: Clock, epoch: int) -> None:
        """The seed fixes the timing error and the chains; `epoch` also keys the oscillator and the noise."""
        self.port = port
        self._impairments = impairments = impairments if impairments.enabled else PERFECT
        self._seed, self._epoch, self._restarts = scene.seed, epoch, 0
        built = stream(scene.seed, "radio", port.name)
        timing_samples = built.uniform(-1, 1) * impairments.timing_offset_samples
        self._tx, self._rx = (Chains.draw(impairments, port.antennas, built) for _ in range(2))
        figures = impairments.oscillator(clock)
        self._jitter_turns = figures.jitter_deg / 360
        self.reference = Reference(
            figures, scene.ofdm, timing_samples, clock == "free", self._stream("clock")
        )
        self.restart()

    def restart(self) -> None:
        """The two synthesisers lock at new phases."""
        turns = (
            self._stream("lock", self._restarts).uniform(-1, 1, 2) * self._impairments.chain_phase_deg / 360
        )
        self._tx_turns, self._rx_turns = turns
        self._restarts += 1

    def transmit(self, tick: int, samples: np.ndarray, gain_db: float) -> np.ndarray:
        """Samples to sqrt(mW) at the antennas: converter, mixer, gain, amplifier, chain and carrier."""
        samples = self._tx.mix(self._convert(np.array(samples, np.complex64, order="C")))
        samples *= 10 ** (gain_db / 20)
        if (saturation_dbfs := self._impairments.amplifier_saturation_dbfs) is not None:
            samples = compress(samples, 10 ** (saturation_dbfs / 20), self._impairments.amplifier_smoothness)
        samples *= self._tx.gain * 10 ** (self.port.levels.full_scale_dbm / 20)
        samples *= self._carrier(tick, samples.shape[1], self._tx_turns)
        return samples

    def receive(self, tick: int, field: np.ndarray, gain_db: float) -> np.ndarray:
        """sqrt(mW) at the antennas to samples: carrier, chain, noise, gain, mixer and converter."""
        antennas, count = field.shape
        samples = field * self._carrier(tick, count, self._rx_turns).conj() * self._rx.gain
        noise = self._at_ticks("noise", tick, count, lambda rng: complex_normal(rng, antennas, BLOCK_TICKS))
        samples += noise * self.port.noise_mw**0.5
        samples *= 10 ** ((gain_db - self.port.levels.rx_full_scale_dbm) / 20)
        return self._convert(self._rx.mix(samples))

    def _carrier(self, tick: int, count: int, locked_turns: float) -> np.ndarray:
        turns = self.reference.turns(tick, count) + locked_turns
        if self._jitter_turns:
            jitter = self._at_ticks("jitter", tick, count, lambda rng: rng.standard_normal(BLOCK_TICKS, "f"))
            turns += self._jitter_turns * jitter
        angles = (2 * np.pi * (turns - np.rint(turns))).astype(np.float32)
        carrier = np.empty(count, np.complex64)
        carrier.real, carrier.imag = np.cos(angles), np.sin(angles)
        return carrier

    def _convert(self, samples: np.ndarray) -> np.ndarray:
        """Clip and round I and Q, in place."""
        parts = samples.view(np.float32)
        if self._impairments.clipping:
            parts.clip(-1, 1, out=parts)
        if bits := self._impairments.converter_bits:
            np.rint(parts * 2 ** (bits - 1), out=parts)
            parts /= 2 ** (bits - 1)
        return samples

    def _at_ticks(
        self, purpose: str, tick: int, count: int, draw: Callable[[np.random.Generator], np.ndarray]
    ) -> np.ndarray:
        """White draws that belong to their ticks, however a capture is cut into pieces."""
        first, skipped = divmod(tick, BLOCK_TICKS)
        blocks = range(first, (tick + count - 1) // BLOCK_TICKS + 1)
        draws = np.concatenate([draw(self._stream(purpose, block)) for block in blocks], axis=-1)
        return draws[..., skipped : skipped + count]

    def _stream(self, *key: str | int) -> np.random.Generator:
        return stream(self._seed, "radio", self.port.name, self._epoch, *key)


def compress(samples: np.ndarray, saturation: float, smoothness: float) -> np.ndarray:
    """Rapp's amplifier: x / (1 + |x / saturation|^(2p))^(1 / 2p)."""
    drive = abs(samples).astype(float) / saturation
    return samples * ((1 + drive ** (2 * smoothness)) ** (-0.5 / smoothness)).astype(np.float32)


def _phasor(gain_db: np.ndarray, phase_deg: np.ndarray) -> np.ndarray:
    return (10 ** (gain_db / 20) * np.exp(1j * np.radians(phase_deg))).astype(np.complex64)
