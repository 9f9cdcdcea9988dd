"""A disk cache of the ray tracer's results, keyed by the scene's content and the arguments."""

import hashlib
import io
import json
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

from phy.errors import InputError
from sim_backend.arrays import blaming
from sim_backend.channels.scenery import scene_digest
from sim_backend.child import Child, Crash
from sim_backend.settings import Channel

TRACER = Path(__file__).with_name("tracer.py")
LIBRARIES = ("sionna-rt", "mitsuba", "drjit")
SEAL_BYTES = 32
"""The length of the SHA-256 checksum at the start of a cache entry."""


class Traces:
    """Calls the ray tracer's functions for one scene, through the cache."""

    def __init__(self, channel: Channel) -> None:
        try:
            versions = [metadata.version(name) for name in LIBRARIES]
        except metadata.PackageNotFoundError:
            raise InputError(
                "channel.model: `scene` needs Sionna RT. Install the extra: pip install 'otafl-hw[sionna-rt]'"
            ) from None
        self.source = f"channel.file: {channel.file}" if channel.file else f"channel.scene: {channel.scene}"
        self._file = (channel.file or _built_in(channel.scene)).absolute()
        with blaming("channel.file", self._file):
            self._digest = scene_digest(self._file)
        self._key = [versions, hashlib.sha256(TRACER.read_bytes()).hexdigest(), self._digest]
        self._tracer = Child.of(TRACER)

    def ask(self, function: str, *arguments: Any) -> dict[str, np.ndarray]:
        """The result of a function in `tracer.py`. A cache entry has a checksum, and is made again if damaged."""
        key = hashlib.sha256(json.dumps([self._key, function, arguments]).encode()).digest()
        entry = cache_folder() / key.hex()[:32]
        try:
            if not (content := _unsealed(entry, key)):
                entry.parent.mkdir(parents=True, exist_ok=True)
                with FileLock(entry.with_suffix(".lock")):  # a study's runs ask at the same time
                    content = _unsealed(entry, key) or self._make(entry, key, function, arguments)
        except OSError as error:
            raise InputError(
                f"channel.model: cannot keep a trace in {entry.parent}: {error.strerror}. On Linux, "
                "XDG_CACHE_HOME names another place"
            ) from error
        with np.load(io.BytesIO(content)) as arrays:
            return dict(arrays)

    def _make(self, entry: Path, key: bytes, function: str, arguments: tuple[Any, ...]) -> bytes:
        try:
            arrays = self._tracer.call(function, str(self._file), self._digest, *arguments)
            if scene_digest(self._file) != self._digest:
                raise ValueError("it was changed while in use")
        except ValueError as error:
            raise InputError(f"{self.source}: {' '.join(str(error).split())[:600]}") from error
        except Crash as error:
            raise InputError(
                f"{self.source}: the ray tracer stopped ({error}). It needs a recent LLVM, and aborts under "
                "LLVM 15. On Debian: apt install libllvm19, and set DRJIT_LIBLLVM_PATH to its libLLVM.so.19.1. "
                "If it ran out of memory, lower channel.rays"
            ) from error
        np.savez_compressed(buffer := io.BytesIO(), **arrays)
        content, draft = buffer.getvalue(), entry.with_suffix(".draft")
        draft.write_bytes(hashlib.sha256(key + content).digest() + content)
        draft.replace(entry)
        return content


def cache_folder() -> Path:
    """The folder for traces, within the user's cache."""
    import pooch  # slow to import

    return Path(pooch.os_cache("otafl-hw")) / "traces"


def _unsealed(entry: Path, key: bytes) -> bytes | None:
    """A cache entry's content, or None if it is missing or its checksum is wrong."""
    stored = entry.read_bytes() if entry.is_file() else b""
    seal, content = stored[:SEAL_BYTES], stored[SEAL_BYTES:]
    return content if hashlib.sha256(key + content).digest() == seal else None


def _built_in(name: str) -> Path:
    """The file of a scene that Sionna RT ships, found without importing it."""
    folder = Path(str(metadata.distribution("sionna-rt").locate_file("sionna/rt/scenes")))
    scenes = {path.stem: path for path in sorted(folder.glob("*/*.xml"))}
    if name not in scenes:
        raise InputError(
            f"channel.scene: {name!r} is none of {', '.join(scenes)}. A scene of your own goes in channel.file"
        )
    return scenes[name]
