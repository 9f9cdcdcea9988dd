"""The files of a recording.

recording.json                     the format's version, and the config
round-000001/ue0-sent.sigmf-*      all that a radio sent in the round, one SigMF capture segment an exchange
round-000001/ap0-captured.sigmf-*  all that it captured
round-000001/uplink.json           the bursts that made up the sum, and how to demodulate them
round-000001/uplink.safetensors    updates, precoders, beams, the true sum and the estimate
"""

import warnings
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
import sigmf

from otafl_hw.storage.folders import read_json
from phy.errors import InputError
from phy.settings import Ofdm

FORMAT_VERSION = 1
INDEX, UPLINK, ARRAYS = "recording.json", "uplink.json", "uplink.safetensors"


class Segment(NamedTuple):
    exchange: int
    tick: int
    samples: np.ndarray
    """[antennas, samples]"""


def digest(samples: np.ndarray) -> int:
    return zlib.crc32(np.ascontiguousarray(samples, "<c8").data)


def write_segments(stem: Path, segments: list[Segment], ofdm: Ofdm, facts: Mapping[str, object]) -> None:
    data = stem.with_suffix(".sigmf-data")
    np.concatenate([segment.samples.T for segment in segments]).astype("<c8").tofile(data)
    described = {
        "core:datatype": "cf32_le",
        "core:sample_rate": ofdm.sample_rate_hz,
        "core:num_channels": len(segments[0].samples),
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
        start += segment.samples.shape[1]
    meta.tofile(stem.with_suffix(".sigmf-meta"))


def read_segments(stem: Path) -> dict[int, np.ndarray]:
    """By exchange: [antennas, samples]. The data is checked against its hash."""
    described = read_json(stem.with_suffix(".sigmf-meta"))
    try:
        with warnings.catch_warnings(action="error", category=UserWarning):
            meta = sigmf.SigMFFile(described, stem.with_suffix(".sigmf-data"))
            samples = meta.read_samples().reshape(-1, meta.get_global_field("core:num_channels")).T
        captures = meta.get_captures()
        parts = np.split(samples, [capture["core:sample_start"] for capture in captures[1:]], axis=1)
        return {capture["otafl:exchange"]: part for capture, part in zip(captures, parts, strict=True)}
    except (sigmf.error.SigMFError, OSError, ValueError, KeyError, TypeError, UserWarning) as error:
        raise InputError(f"{stem}.sigmf-* is missing or damaged: {error}") from error
