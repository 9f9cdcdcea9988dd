"""An Air that keeps a copy of all that passes through it."""

import hashlib
import json
import tempfile
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import Tensor

from otafl_hw.config.schema import Config
from otafl_hw.recordings.files import ARRAYS, FORMAT_VERSION, INDEX, UPLINK, Segment, digest, write_segments
from otafl_hw.storage.folders import is_unused, read_json, write_json
from phy.errors import InputError
from phy.link.metrics import Aggregate, Broadcast
from phy.link.segmentation import Delivery
from phy.seams.air import Air, Emission, Exchange, Levels, Window

RECORDED_SECTIONS = ("seed", "backend", "clock", "network", "ofdm", "uplink", "downlink", "beams", "faults")


def seal(index: dict[str, Any], bursts: dict[str, Any], arrays: bytes) -> str:
    return hashlib.sha256(json.dumps([index, bursts], sort_keys=True).encode() + arrays).hexdigest()


class Recorder:
    def __init__(self, air: Air, config: Config, folder: Path, linear: bool) -> None:
        self._air, self._ofdm, self._folder = air, config.ofdm, folder
        self._segments: dict[tuple[str, str], list[Segment]] = defaultdict(list)
        self._round = self._exchanges = 0
        self._index = index = {
            "format_version": FORMAT_VERSION,
            "config": config.model_dump(mode="json", include=set(RECORDED_SECTIONS)),
            "virtual": config.backend != "usrp" or config.usrp.virtual,
            "linear": linear,
        }
        if not is_unused(folder) and not ((folder / INDEX).is_file() and read_json(folder / INDEX) == index):
            raise InputError(f"{folder} is not empty, and is not a recording of this config")

    @property
    def levels(self) -> Mapping[str, Levels]:
        return self._air.levels

    def start_round(self, index: int) -> set[str]:
        self._flush({})
        self._round, self._exchanges = index, 0
        return self._air.start_round(index)

    def recover(self) -> set[str]:
        return self._air.recover()

    def next_tick(self) -> int:
        return self._air.next_tick()

    def exchange(self, emissions: Mapping[str, Emission], windows: Mapping[str, Window]) -> Exchange:
        exchange = self._air.exchange(emissions, windows)
        for name, emission in emissions.items():
            self._segments[name, "sent"].append(Segment(self._exchanges, emission.tick, emission.samples))
        for name, capture in exchange.captures.items():
            self._segments[name, "captured"].append(Segment(self._exchanges, windows[name].tick, capture))
        self._exchanges += 1
        return exchange

    def describe(self) -> dict[str, Any]:
        return self._air.describe()

    def close(self) -> None:
        try:
            self._air.close()
        finally:
            self._flush({})

    def aggregated(
        self, updates: Tensor, broadcast: Broadcast | None, delivery: Delivery, result: Aggregate
    ) -> None:
        arrays = {"updates": updates, "true_sum": result.target, "estimate": result.estimate}
        if broadcast:
            arrays |= {"model": broadcast.model, "copies": broadcast.copies}
        pieces: list[list[dict[str, Any]]] = []
        for transfer in delivery.transfers:
            pieces.append([])
            for sent in transfer.history:
                burst, record = sent.burst, sent.trace.arrival.record
                held = {"precoder": burst.precoder} | (vars(burst.aim) if burst.aim else {})
                arrays |= {
                    f"{name}-{record['exchange']}": value for name, value in held.items() if value is not None
                }
                crc32 = {
                    name: digest(segment.samples)
                    for name in record["radios"]
                    for segment in self._segments[name, "captured"]
                    if segment.exchange == record["exchange"]
                }
                pieces[-1].append(
                    record
                    | {"clients": burst.clients.tolist(), "pilots": asdict(burst.pilots), "crc32": crc32}
                )
        content = safetensors.torch.save(
            {name: value.resolve_conj().contiguous().clone() for name, value in arrays.items()}
        )
        bursts = {
            "round": self._round,
            "weights": result.metrics["intended_weights"],
            "participants": result.metrics["participants"],
            "scale": delivery.unit,
            "pieces": pieces,
        }
        self._flush(
            {
                ARRAYS: content,
                UPLINK: json.dumps(bursts | {"sha256": seal(self._index, bursts, content)}).encode(),
            }
        )

    def _flush(self, files: dict[str, bytes]) -> None:
        """A round's folder appears whole or not at all. One that is done again, after a resume, is set aside."""
        if not self._segments and not files:
            return
        self._folder.mkdir(parents=True, exist_ok=True)
        write_json(self._folder / INDEX, self._index)
        draft = Path(tempfile.mkdtemp(prefix="unfinished-", dir=self._folder))
        for (name, kind), segments in self._segments.items():
            facts = {"radio": name, "round": self._round, **asdict(self.levels[name])}
            write_segments(draft / f"{name}-{kind}", segments, self._ofdm, facts)
        for name, content in files.items():
            (draft / name).write_bytes(content)
        self._segments.clear()
        final = self._folder / f"{'round' if files else 'no-sum'}-{self._round:06d}"
        if final.exists():
            final.rename(self._folder / f"superseded-{final.name}-{draft.name.partition('-')[2]}")
        draft.chmod(self._folder.stat().st_mode)
        draft.rename(final)
