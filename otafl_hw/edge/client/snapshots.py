"""A client's states on disk, one file a round. The controller says which of them counts."""

from collections.abc import Hashable, Mapping
from pathlib import Path

from fl import state
from fl.state import State
from otafl_hw.storage.tensors import read_tensors, write_tensors
from phy.errors import InputError


class Snapshots:
    """A round's state is stored before its signal is on air, so a host may die at any time."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def store(self, round: int, states: Mapping[tuple[Hashable, str], State]) -> bool:
        """Returns whether the round has a file. States that have become empty replace what it held."""
        tensors, path = state.pack(states), self._path(round)
        if tensors or path.exists():
            self._folder.mkdir(parents=True, exist_ok=True, mode=0o700)
            write_tensors(path, tensors)
        return path.exists()

    def go_on_from(self, round: int) -> dict[tuple[Hashable, str], State]:
        """That round's states; none for round 0. The other rounds' files are deleted."""
        try:
            states = state.unpack(read_tensors(self._path(round))) if round else {}
        except InputError as error:
            raise InputError(f"its state of round {round} is missing or damaged in its `folder`") from error
        for path in set(self._folder.glob("state-*.safetensors")) - {self._path(round)}:
            path.unlink()
        return states

    def _path(self, round: int) -> Path:
        return self._folder / f"state-{round:06d}.safetensors"
