"""What a client keeps on disk for one run: its state after each round, and a digest of its data.

Each state names the run, the client, and the start of the run during which it was written. A start is the first
`otafl run` or a resume. Copies of a run's folder share their earlier starts but no later one, so the state of
another copy is told apart. Files bear the client's name, so that several clients may share a folder.
"""

import json
from collections.abc import Hashable, Mapping
from contextlib import suppress
from pathlib import Path

import torch

from fl import state
from fl.state import State, States
from otafl_hw.edge.client.faults import Refusal
from otafl_hw.edge.messages import Setup
from otafl_hw.storage.folders import replace
from otafl_hw.storage.tensors import read_tensors, write_tensors
from phy.errors import InputError
from phy.seams.air import client_name

ORIGIN = "origin"
"""The name of the tensor that holds [run, client, start] as JSON."""
PRIVATE = 0o700
_FOREIGN = "its `folder` holds another client's state: check that no two addresses under `radios` are swapped"


class Snapshots:
    """One client's states, a file for each round. The controller says which round's state counts.

    A state is stored before the signal that depends on it goes on air, so the host may die at any time.
    """

    def __init__(self, folder: Path, setup: Setup) -> None:
        """folder: that of the run, within the client file's `folder`."""
        self._folder, self._setup, self._name = folder, setup, client_name(setup.index)
        self._history = setup.history or ("",)

    def join(self, concealed_data: str | None) -> None:
        """Make the folder private, and refuse the run if the folder shows another client, copy or data.

        concealed_data: the digest of this client's data, if the controller is not told it and so cannot compare it.
        """
        marker = self._folder / f"data-{self._name}.txt"
        own = self._files()
        for path in own:
            with suppress(_Unreadable):  # it may not be needed, and `go_on_from` reports it if it is
                self._read(path)
        if marker.exists():
            if concealed_data and marker.read_bytes() != concealed_data.encode():
                raise Refusal("its data has changed since the run began")
        elif set(self._folder.glob("state-*.safetensors")) - own:
            raise Refusal(_FOREIGN)
        elif concealed_data and self._setup.rejoins:
            raise Refusal(
                "its `folder` lacks this client's files of this run, so it cannot tell whether its data has changed"
            )
        try:
            self._folder.parent.mkdir(PRIVATE, parents=True, exist_ok=True)
            self._folder.mkdir(PRIVATE, exist_ok=True)
            self._folder.chmod(PRIVATE)
            replace(marker, concealed_data or "")
        except OSError as error:
            raise Refusal(f"it cannot write to its `folder`: {error.strerror}") from error

    def store(self, round: int, states: Mapping[tuple[Hashable, str], State], heard: bool = True) -> bool:
        """Write this round's states. heard: whether they are for the case that the client is heard in the sum.

        Returns whether there is such a file. If the states for being heard are empty, none is written.
        """
        tensors, path = state.pack(states), self._path(round, heard)
        if tensors or path.exists() or not heard:
            origin = json.dumps([self._setup.run, self._setup.index, self._history[-1]]).encode()
            self._folder.mkdir(PRIVATE, parents=True, exist_ok=True)
            write_tensors(path, tensors | {ORIGIN: torch.tensor(list(origin), dtype=torch.uint8)})
        return path.exists()

    def go_on_from(self, round: int, heard: bool = True) -> States:
        """Read that round's states, or none for round 0, and delete this client's files of all other rounds."""
        path = self._path(round, heard)
        if not path.exists():
            path = self._folder / f"state-{round:06d}.safetensors"  # as format version 2 named it
        try:
            states = self._read(path) if round else {}
        except _Unreadable as error:
            raise Refusal(f"its state of round {round} is missing or damaged in its `folder`") from error
        for other in self._files() - {path}:
            other.unlink(missing_ok=True)
        return states

    def _read(self, path: Path) -> States:
        try:
            tensors = read_tensors(path)
        except InputError as error:
            raise _Unreadable from error
        if ORIGIN in tensors:  # format version 2 has none, and names only the owner of each value
            run, client, start = json.loads(bytes(tensors.pop(ORIGIN).tolist()))
            if client != self._setup.index:
                raise Refusal(_FOREIGN)
            if run != self._setup.run or start not in self._history:
                raise Refusal(
                    "its state is from another copy of this run's folder, which has been continued. Only that "
                    "copy can go on"
                )
        states = state.unpack(tensors)
        if any(isinstance(owner, int) and owner != self._setup.index for owner, _ in states):
            raise Refusal(_FOREIGN)
        return states

    def _path(self, round: int, heard: bool = True) -> Path:
        return self._folder / f"state-{self._name}-{round:06d}{'' if heard else '-unheard'}.safetensors"

    def _files(self) -> set[Path]:
        """This client's state files, and those of format version 2, which bear no client's name."""
        patterns = (f"state-{self._name}-*.safetensors", "state-[0-9]*.safetensors")
        return {path for pattern in patterns for path in self._folder.glob(pattern)}


class _Unreadable(Exception):
    """A state file is missing or damaged."""
