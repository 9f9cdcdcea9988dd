"""Schedulers choose which clients train in a round, and which of them upload."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from numbers import Integral
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fl.errors import TaskError
from fl.logs import Charging, Log
from fl.seeding import Streams
from fl.state import State

Clients = Sequence[int] | np.ndarray | Tensor
Sound = Callable[[], tuple[np.ndarray, float, float | None]]
"""Measures the uplink. Returns the channel, and a subcarrier's noise and power limit in mW."""


@dataclass
class LinkAccess:
    """The calls by which a scheduler or a loop sounds the uplink and steers its channel. It caches the sounding."""

    sound: Sound
    steer: Callable[..., None] | None = None
    radios: np.ndarray | None = None
    """Each client's transmitter, [clients]. By default each has its own."""
    sounded: tuple[np.ndarray, float, float | None] | None = None


@dataclass
class RoundView(Charging):
    """The view of a round that schedulers and loops share: its number, the clients' sizes, and the uplink channel."""

    number: int
    """The round's number, from 1."""
    sizes: np.ndarray
    """Each client's number of samples, [clients]."""
    rng: np.random.Generator
    """A generator keyed by seed and round. Draw from it alone, and a resumed run equals an unbroken one."""
    log: Log
    """`log(name=number)` adds a metric to the round. It also takes a vector with a value for each client."""
    _access: LinkAccess = field(repr=False)
    previous: dict[str, Any] | None = field(default=None, repr=False)
    """The last round's record of metrics. None in the first round."""

    def steer(self, /, **settings: Any) -> None:
        """Call the channel model's `steer`. The fading stays, and the next look at `channel` sounds it again."""
        if self._access.steer:
            self._access.steer(**settings)
        self._access.sounded = None

    def _sounding(self) -> tuple[np.ndarray, float, float | None]:
        self._access.sounded = self._access.sounded or self._access.sound()
        return self._access.sounded

    @property
    def radios(self) -> np.ndarray:
        """The number of each client's transmitter, [clients]. Clients that share one share its channel and power."""
        radios = self._access.radios
        return np.arange(len(self.sizes)) if radios is None else radios.copy()

    @property
    def channel(self) -> np.ndarray:
        """The uplink [subbands, clients, antennas], zero for a client that was not heard.

        The round's first look at it, or at the figures below, has all clients send pilots, which are billed.
        """
        return self._sounding()[0]

    @property
    def gains(self) -> np.ndarray:
        """Each client's mean power gain to an antenna, [clients]."""
        return (np.abs(self.channel) ** 2).mean((0, 2))

    @property
    def noise_mw(self) -> float:
        """The noise power at an antenna, on one subcarrier."""
        return self._sounding()[1]

    @property
    def power_mw(self) -> float | None:
        """A client's power limit on one subcarrier. None under a fixed `uplink.alpha`."""
        return self._sounding()[2]


@dataclass
class Round(RoundView):
    """A scheduler's view of a round: its number, the clients' sizes and update norms, and the uplink channel."""

    norms: np.ndarray = field(kw_only=True)
    """The reported norm of each update, [clients]. Zero for a client that has not trained in this round."""


class Scheduler:
    """The base of all schedulers, under which every client trains and uploads. Override `invite` or `select`."""

    reads_updates = False
    """Whether `select` gets the updates, which take memory for all clients. True by default if you write one."""

    def __init_subclass__(cls) -> None:
        nearest = next(each for each in cls.__mro__ if vars(each).keys() & {"select", "reads_updates"})
        if "reads_updates" not in vars(nearest):  # it may be a mixin
            cls.reads_updates = True

    @cached_property
    def state(self) -> State:
        """The scheduler's memory from round to round. It is checkpointed, and attributes are not."""
        return {}

    def invite(self, round: Round) -> Clients:
        """The indices of the clients who train. With none, the round passes without a sum."""
        return np.arange(len(round.sizes))

    def select(self, round: Round, trained: np.ndarray, updates: Tensor) -> Clients:
        """The clients among `trained` who upload. updates: [clients, d], zero for all others; read only."""
        return trained


@dataclass(frozen=True)
class Random(Scheduler):
    """A scheduler that draws `participants` clients afresh in each round, to train and upload."""

    participants: int

    def invite(self, round: Round) -> Clients:
        return round.rng.choice(len(round.sizes), self.participants, replace=False)


@dataclass(frozen=True)
class Largest(Scheduler):
    """A scheduler under which all clients train, and the `participants` with the largest update norms upload."""

    participants: int
    reads_updates = False

    def select(self, round: Round, trained: np.ndarray, updates: Tensor) -> Clients:
        return trained[np.argsort(-round.norms[trained], kind="stable")[: self.participants]]


@dataclass(frozen=True)
class BestChannel(Scheduler):
    """A scheduler that invites the `participants` clients with the highest mean power gain in this round.

    Clients that share a radio have equal gains, and lots are drawn among them.
    """

    participants: int

    def invite(self, round: Round) -> Clients:
        lots = round.rng.random(len(round.sizes))
        return np.lexsort((lots, round.radios, -round.gains))[: self.participants]


class Schedule:
    """A scheduler's choices in one round, as weights [clients] that are 0 for the clients left out."""

    def __init__(
        self,
        scheduler: Scheduler,
        number: int,
        sizes: np.ndarray,
        streams: Streams,
        log: Log,
        access: LinkAccess,
        previous: dict[str, Any] | None = None,
    ) -> None:
        self._scheduler, rng, everyone = scheduler, streams("schedule", number), np.ones(len(sizes), bool)
        self._round = Round(number, sizes.copy(), rng, log, access, previous, norms=np.zeros(len(sizes)))
        invited = scheduler.invite(self._round)
        self.invited = sizes * as_mask(invited, everyone, "training.scheduler: invite() must return")

    def selected(
        self, trained: np.ndarray, norms: np.ndarray, reveal: Callable[[], Tensor | None]
    ) -> np.ndarray:
        """The weights of those who upload. One that was invited and could not train stays in, to count as missing.

        trained: [clients] bool. reveal: gives the updates [clients, d], or None where they stay on the clients' hosts.
        """
        if not trained.any():  # it is for the link to say why
            return self.invited
        updates = reveal() if self._scheduler.reads_updates else None
        updates = torch.empty(0).as_subclass(_Withheld) if updates is None else updates
        chosen = self._scheduler.select(replace(self._round, norms=norms), np.flatnonzero(trained), updates)
        return self.invited * (
            as_mask(chosen, trained, "training.scheduler: select() must return") | ~trained
        )


class _Withheld(Tensor):
    """A stand-in for the updates, where `select` may not read them. Any use of it is an error that says why."""

    @classmethod
    def __torch_function__(cls, *_: object, **__: object) -> None:
        raise TaskError(
            "training.scheduler: it reads the updates, which stay on the clients' hosts, or it declares "
            "`reads_updates = False`. Use `round.norms`, or set edge.audit: true"
        )


def as_mask(given: Clients, allowed: np.ndarray, demand: str) -> np.ndarray:
    """Convert a list of indices to a bool for each. demand: how the error begins, if one is not among `allowed`."""
    indices = np.array(given.tolist() if isinstance(given, Tensor) else given, dtype=object)
    whole = all(isinstance(each, Integral) and not isinstance(each, bool) for each in indices.flat)
    if indices.ndim != 1 or not whole or not set(indices) <= set(np.flatnonzero(allowed)):
        raise TaskError(f"{demand} a list of some of the indices {np.flatnonzero(allowed)}, not {indices}")
    return np.isin(np.arange(len(allowed)), indices.astype(int))
