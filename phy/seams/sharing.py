"""Uplink frames whose length does not grow with the clients: shared pilots, marks, and precoders made at the clients.

Clients on one pilot cannot be told apart by it. So each also sends a *mark*: a few resource elements of its own.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np

from phy.streams import stream

INVERSE_FLOOR, GRADIENT_FLOOR = 0.003, 0.05
"""e in the shapes `inverse` and `gradient`, as a share of the mean |f|^2. It bounds the power on a faded subcarrier."""
MARK_GAIN = 10
"""The most power on a mark's subcarrier, over a pilot's. A precoder may already be strong there, and must not clip."""
LEAK = 1e-3
"""The share of a mark's power that mixers and phase noise may put on the other subcarriers of its symbol."""


@dataclass(frozen=True)
class Sharing:
    """Which clients of an uplink burst send the same pilot, and how their marks lie."""

    pilot: np.ndarray
    """Each client's pilot, counted from 0 with none left out: [clients]."""
    mark_tones: int
    """The fewest subcarriers in a client's mark, or 0 for no marks."""
    hop: int = 0
    """Moves the marks along the band, so that no client stays on a faded subcarrier."""
    gains: np.ndarray | None = None
    """Each link's mean power gain, [clients, aps]. With it, the receiver notices a client whose mark is missing."""
    noise_mw: float = 0.0
    serve: np.ndarray | None = None
    """Whether each AP serves each client: [clients, aps]."""

    @classmethod
    def one_pilot(cls, clients: int, mark_tones: int, rng: np.random.Generator) -> "Sharing":
        """All clients on one pilot, with their marks at a random place in the band."""
        return cls(np.zeros(clients, int), mark_tones, int(rng.integers(2**16)))

    @property
    def pilots(self) -> int:
        return int(self.pilot.max()) + 1


@dataclass(frozen=True)
class MarkLayout:
    """Where each client's mark lies: a comb of subcarriers in one of the frame's last symbols."""

    tones: int
    clients: int
    mark_tones: int
    hop: int

    @property
    def symbols(self) -> int:
        return -(-self.clients // max(1, self.tones // self.mark_tones)) if self.mark_tones else 0

    @cached_property
    def owner(self) -> np.ndarray:
        """The client of each resource element, or -1: [symbols, tones]."""
        teeth = -(-self.clients // max(1, self.symbols))
        owner = teeth * np.arange(self.symbols)[:, None] + (np.arange(self.tones) + self.hop) % teeth
        return np.where(owner < self.clients, owner, -1)

    @cached_property
    def amplitude(self) -> np.ndarray:
        """Each element's amplitude: [symbols, tones]. A mark has at most the energy of a full-band pilot."""
        counts = np.bincount(self.owner[self.owner >= 0], minlength=self.clients)
        return np.sqrt((self.tones / counts.clip(1)).clip(max=MARK_GAIN))[self.owner]

    def grid(self, places: np.ndarray) -> np.ndarray:
        """The marks of the clients at these places in the burst: [places, symbols, tones]."""
        return (self.owner == places[:, None, None]) * self.amplitude


@dataclass(frozen=True)
class Marks:
    """The marks of a burst as the APs received them, without those that interference hit."""

    values: np.ndarray
    """Each element's channel, with the precoder in it if the pilots are precoded: [aps, antennas, elements]."""
    owner: np.ndarray
    """Its client's place in the burst: [elements]."""
    tone: np.ndarray
    noise: np.ndarray
    """The variance of its noise: [aps, elements]."""
    floor: np.ndarray
    """The same, with what may have leaked into it from the other marks."""
    clients: int

    def total(self, values: np.ndarray) -> np.ndarray:
        """Sum over each client's elements: [..., elements] -> [clients, ...]."""
        totals = np.zeros((self.clients, *values.shape[:-1]), values.dtype)
        np.add.at(totals, self.owner, np.moveaxis(values, -1, 0))
        return totals

    def mean(self, values: np.ndarray) -> np.ndarray:
        """Average over each client's elements, and 0 for one that has none: [..., elements] -> [clients, ...]."""
        return (self.total(values).T / self.counts.clip(1)).T

    @cached_property
    def counts(self) -> np.ndarray:
        """How many elements each client has: [clients]."""
        return np.bincount(self.owner, minlength=self.clients)

    @cached_property
    def energy(self) -> np.ndarray:
        """Each element's power at an antenna, less the noise: [aps, elements]."""
        return (abs(self.values) ** 2).mean(1) - self.noise

    def trust(self, expected: np.ndarray) -> np.ndarray:
        """How far each link's mark stands over the floor, from 0 to 1. expected: its power, [clients, aps]."""
        return (expected / (expected + 10 * self.mean(self.floor) + 1e-300)) ** 2 * (self.counts > 0)[:, None]


ShapeKind = Literal["random", "inverse", "gradient"]


@dataclass(frozen=True)
class Shape:
    """The part of the precoders that the clients make themselves, so that no cable carries it. Its mean power is 1.

    With f a client's channel through the downlink's latest beam pilot, on each subcarrier:

    random    a phase, drawn from `key` and the client's index
    inverse   conj(f) / (|f|^2 + e)
    gradient  conj(f) / (|f|^2 + e)^2
    """

    kind: ShapeKind
    key: int = 0
    delays: np.ndarray | None = None
    """By how many samples each client sends early, to make up for its chains: [clients]."""
    limit_mw: float = np.inf
    """The power that each client's data keeps to, whatever its shape."""


def random_shape(key: int, clients: np.ndarray, tones: int) -> np.ndarray:
    """The shape `random`: [tones, clients]."""
    return np.exp(
        2j * np.pi * np.stack([stream(key, "phases", int(each)).random(tones) for each in clients], 1)
    )


def heard_shape(
    kind: ShapeKind, heard: np.ndarray, delays: np.ndarray, frequencies: np.ndarray
) -> np.ndarray:
    """The shape `inverse` or `gradient`, [tones, clients]. heard: f, the same. frequencies: in cycles a sample."""
    return _unit_shape(kind, heard) * np.exp(2j * np.pi * np.outer(frequencies, delays))


def beam_level(heard: np.ndarray, error: np.ndarray) -> np.ndarray:
    """Each client's mean gain through the beam under the shape `inverse`: [tones, clients] -> [clients].

    It is all that a client reports of a beam pilot. error: [clients], the variance of the noise in `heard`. A shape
    that follows the noise gains nothing by it.
    """
    signal = (1 - error / _rms(heard) ** 2).clip(0)
    return signal * (heard * _unit_shape("inverse", heard)).real.mean(0)


def _unit_shape(kind: ShapeKind, heard: np.ndarray) -> np.ndarray:
    heard = heard / _rms(heard)
    power = abs(heard) ** 2
    shape = heard.conj() / (power + INVERSE_FLOOR if kind == "inverse" else (power + GRADIENT_FLOOR) ** 2)
    return shape / _rms(shape)


def _rms(values: np.ndarray) -> np.ndarray:
    return np.sqrt((abs(values) ** 2).mean(0)).clip(1e-150)
