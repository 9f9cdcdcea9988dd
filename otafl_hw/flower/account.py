"""The privacy that a Flower training has spent, which outlasts any one `OverTheAir`."""

import hashlib
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from fl import state
from otafl_hw.flower.layout import Arrays, real
from otafl_hw.storage.tensors import read_tensors, write_tensors
from phy.errors import InputError

_TRAINING, _PLACES = ("flower", "training"), ("flower", "places")
_BY_MODEL: dict[bytes, "Account"] = {}
"""The account of each model that private training in this process has made, by the model's digest."""


@dataclass
class Account:
    """A Flower training's rounds so far, each node's client index, and the privacy that each client has spent."""

    rounds: int = 0
    places: dict[int, int] = field(default_factory=dict)
    spent: state.States = field(default_factory=dict)

    @classmethod
    def read(cls, path: Path) -> "Account":
        """Read an account's file. Returns an empty account if there is no such file yet."""
        if not path.exists():
            return cls()
        try:
            states = state.unpack(read_tensors(path))
            rounds, places = states.pop(_TRAINING)["rounds"], states.pop(_PLACES, {})
        except (InputError, KeyError, TypeError, ValueError) as error:
            raise InputError(f"account: {path} is damaged, or is no privacy account: {error}") from error
        return cls(rounds, places, states)

    def write(self, path: Path) -> None:
        own: state.States = {_TRAINING: {"rounds": self.rounds}, _PLACES: self.places}
        try:
            write_tensors(path, state.pack(self.spent | own))
        except OSError as error:
            raise InputError(f"account: cannot write {path}: {error.strerror}") from error

    def claim(self, model: Arrays) -> None:
        """Record that this training made the model, so that a later one that starts from it can `inherit`."""
        _BY_MODEL[_digest(model)] = self

    def inherit(self, model: Arrays) -> None:
        """Take over the privacy spent by the training that made this model, if that ran in this process."""
        self.add(_BY_MODEL.get(_digest(model), self))

    def add(self, earlier: "Account") -> None:
        """Also count what another account holds."""
        self.rounds, self.places = max(self.rounds, earlier.rounds), self.places or dict(earlier.places)
        self.spent = state.maximum(self.spent, earlier.spent)


def _digest(model: Arrays) -> bytes:
    """The digest of a model's values in float32, so that a trip through torch or a file does not change it."""
    digest = hashlib.sha256()
    for values in model.values():
        with np.errstate(over="ignore"):
            digest.update(np.ascontiguousarray(real(values), np.float32).data)
    return digest.digest()
