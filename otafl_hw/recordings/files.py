"""The layout of a recording's folder, its SigMF files, and the checksums that tie its files together.

recording.json                     the format's version, and the config
round-000001/ue0-sent.sigmf-*      all that a radio sent in the round, one SigMF capture segment an exchange
round-000001/ap0-captured.sigmf-*  all that it captured
round-000001/uplink.json           the bursts that made up the sum, and how to demodulate them
round-000001/uplink.safetensors    updates, precoders, beams, the true sum and the estimate
round-000001/uplink-1.*            the same for the round's next sum
"""

import hashlib
import json
import warnings
import zlib
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import sigmf

from otafl_hw import identity
from otafl_hw.plugins import OBJECT
from otafl_hw.storage.folders import flatten, read_json
from phy.errors import InputError
from phy.seams.air import Levels
from phy.settings import Ofdm

FORMAT_VERSION = 2
INDEX = "recording.json"
MAY_DIFFER = ("network.file", *identity.ADJUSTABLE)
"""The settings that may differ between a recording and a link that adds to it.

A replay takes none of them from `recording.json`: each sum holds its own `faults`, its bursts' length and its
receivers' levels.
"""


@dataclass(frozen=True)
class Segment:
    """One radio's samples of one exchange in a SigMF file: their start tick, their shape and their checksum."""

    exchange: int
    tick: int
    antennas: int
    count: int
    crc32: int


def digest(samples: np.ndarray) -> int:
    """The CRC-32 of samples, as they are stored."""
    return zlib.crc32(np.ascontiguousarray(samples, "<c8").data)


def seal(index: dict[str, Any], bursts: dict[str, Any], arrays: bytes) -> str:
    """The SHA-256 that ties a sum's JSON facts and arrays to the recording's index."""
    return hashlib.sha256(json.dumps([index, bursts], sort_keys=True).encode() + arrays).hexdigest()


def may_continue(index: dict[str, Any], earlier: dict[str, Any]) -> bool:
    """Whether a link with this index may add rounds to the recording with the `earlier` one.

    Not compared: keys that the recording's release did not have, and parts that are now given as objects.
    """
    if any(earlier.get(key) != index[key] for key in ("virtual", "linear")):
        return False
    old, new = flatten(earlier.get("config", {})), flatten(index["config"])
    unknown = [key for key, value in new.items() if key not in old or value == OBJECT]
    return not identity.compare(old, new, ignoring=[*MAY_DIFFER, *unknown]).essential


def append_segment(stem: Path, exchange: int, tick: int, samples: np.ndarray) -> Segment:
    """Append samples [antennas, samples] to a SigMF data file, and describe the new segment."""
    with stem.with_suffix(".sigmf-data").open("ab") as file:
        file.write(np.ascontiguousarray(samples.T, "<c8").data)
    return Segment(exchange, tick, len(samples), samples.shape[1], digest(samples))


def describe_segments(stem: Path, segments: list[Segment], ofdm: Ofdm, facts: Mapping[str, object]) -> None:
    """Write the SigMF metadata of a data file, with a capture for each segment."""
    data = stem.with_suffix(".sigmf-data")
    described = {
        "core:datatype": "cf32_le",
        "core:sample_rate": ofdm.sample_rate_hz,
        "core:num_channels": segments[0].antennas,
        "core:recorder": "otafl-hw",
        "core:extensions": [{"name": "otafl", "version": f"{FORMAT_VERSION}.0.0", "optional": True}],
        "otafl:ofdm": ofdm.model_dump(),
    }
    meta = sigmf.SigMFFile(
        data_file=data, global_info=described | {f"otafl:{k}": v for k, v in facts.items()}
    )
    start = 0
    for segment in segments:
        placed = {
            "core:frequency": ofdm.carrier_hz,
            "otafl:exchange": segment.exchange,
            "otafl:tick": segment.tick,
        }
        meta.add_capture(start, placed)
        start += segment.count
    meta.tofile(stem.with_suffix(".sigmf-meta"))


class SignalFiles:
    """Writes the SigMF files of what some radios sent and captured in one round."""

    def __init__(self, folder: Path, ofdm: Ofdm, round: int, levels: Mapping[str, Levels]) -> None:
        self.folder, self._ofdm, self._round, self._levels = folder, ofdm, round, levels
        self.segments: dict[tuple[str, str], dict[int, Segment]] = defaultdict(dict)

    def keep(self, name: str, kind: str, exchange: int, tick: int, samples: np.ndarray) -> None:
        """Append one radio's samples of an exchange. kind: `sent` or `captured`."""
        self.segments[name, kind][exchange] = append_segment(
            self.folder / f"{name}-{kind}", exchange, tick, samples
        )

    def describe(self) -> None:
        """Write the metadata of all the files, once the round has ended."""
        for (name, kind), segments in self.segments.items():
            facts = {"radio": name, "round": self._round, **asdict(self._levels[name])}
            describe_segments(self.folder / f"{name}-{kind}", list(segments.values()), self._ofdm, facts)


def segment_reader(stem: Path) -> Callable[[int], np.ndarray]:
    """Open a SigMF file and verify its hash. Returns a function from an exchange to its [antennas, samples].

    The array is empty for an exchange that the file does not have.
    """
    described = read_json(stem.with_suffix(".sigmf-meta"))
    try:
        with warnings.catch_warnings(action="error", category=UserWarning):
            meta = sigmf.SigMFFile(described, stem.with_suffix(".sigmf-data"))
        antennas, captures = meta.get_global_field("core:num_channels"), meta.get_captures()
        samples = np.memmap(stem.with_suffix(".sigmf-data"), "<c8", "r").reshape(-1, antennas).T
        parts = np.split(samples, [capture["core:sample_start"] for capture in captures[1:]], axis=1)
        segments = {capture["otafl:exchange"]: part for capture, part in zip(captures, parts, strict=True)}
    except (sigmf.error.SigMFError, OSError, ValueError, KeyError, TypeError, UserWarning) as error:
        raise InputError(f"{stem}.sigmf-* is missing or damaged: {error}") from error
    return lambda exchange: np.array(segments.get(exchange, ()))
