"""Writes a recording: all samples that pass through an `Air`, and what a replay needs of each sum."""

import json
import tempfile
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fl.vectors import Rows
from otafl_hw.config.schema import Config
from otafl_hw.recordings.files import FORMAT_VERSION, INDEX, SignalFiles, may_continue, seal
from otafl_hw.storage.folders import is_unused, read_json, write_json
from otafl_hw.storage.tensors import as_bytes
from phy.errors import InputError
from phy.link.metrics import Sum, Truth
from phy.link.repairs import KeptBurst
from phy.link.segmentation import Segmentation
from phy.seams.air import Air, Emission, ExchangeResult, Levels, Order
from phy.seams.phy import Burst

RECORDED_SECTIONS = {"seed", "backend", "clock", "network", "ofdm", "uplink", "downlink", "beams", "faults"}


class Recorder:
    """An `Air` that records the samples of the one it wraps, and a `SumObserver` that records each sum.

    Samples are written to a draft folder as they pass. It becomes the round's folder when the round ends.
    """

    def __init__(self, air: Air, config: Config, folder: Path, linear: bool) -> None:
        self._air, self._ofdm, self._folder = air, config.ofdm, folder
        self._faults = config.faults
        self._round = self._exchanges = 0
        self._draft: SignalFiles | None = None
        self._ordered: dict[int, tuple[int, Mapping[str, Order]]] = {}
        self._pieces: dict[int, tuple[list[dict[str, Any]], dict[str, Tensor]]] = {}
        self._index = {
            "format_version": FORMAT_VERSION,
            "config": config.model_dump(mode="json", include=RECORDED_SECTIONS),
            "virtual": config.backend != "usrp" or config.usrp.virtual,
            "linear": linear,
        }
        if not is_unused(folder):
            earlier = read_json(folder / INDEX) if (folder / INDEX).is_file() else {}
            if not may_continue(self._index, earlier):
                raise InputError(f"{folder} is not empty, and is not a recording of this config")
            self._index = earlier  # its rounds are sealed with it

    @property
    def levels(self) -> Mapping[str, Levels]:
        return self._air.levels

    @property
    def time_doubt_s(self) -> float:
        return self._air.time_doubt_s

    def start_round(self, index: int) -> set[str]:
        self._round, self._exchanges, self._ordered = index, 0, {}
        return self._air.start_round(index)

    def recover(self) -> set[str]:
        return self._air.recover()

    def now(self) -> int:
        return self._air.now()

    def next_tick(self, sending: Mapping[str, int]) -> int:
        return self._air.next_tick(sending)

    def order(self, orders: Mapping[str, Order]) -> int:
        ticket, number = self._air.order(orders), self._exchanges
        self._exchanges += 1
        self._ordered[ticket] = number, orders
        for name, order in orders.items():
            if isinstance(order, Emission) and not order.hosted:
                self._drafted().keep(name, "sent", number, order.tick, order.samples)
        return ticket

    def result(self, ticket: int) -> ExchangeResult:
        exchange, (number, orders) = self._air.result(ticket), self._ordered.pop(ticket)
        for name, capture in exchange.captures.items():
            self._drafted().keep(name, "captured", number, orders[name].tick, capture)
        for name, report in exchange.reports.items():
            if report.samples.size:  # an audited client's
                kind = "sent" if isinstance(orders[name], Emission) else "captured"
                self._drafted().keep(name, kind, number, orders[name].tick, report.samples[None])
        return exchange

    def describe(self) -> dict[str, Any]:
        return self._air.describe()

    def close(self) -> None:
        try:
            self._air.close()
        finally:
            self.end_round()

    def accepted(self, index: int, bursts: list[KeptBurst]) -> None:
        """Note the bursts, precoders and beams of piece `index`, for `summed` to write."""
        records, arrays = self._pieces[index] = [], {}
        for kept in bursts:
            burst, record = kept.sent.burst, kept.sent.trace().arrival.record
            number = record["exchange"]
            held = {"precoder": burst.precoder} | (vars(burst.target) if burst.target else {})
            held |= _shared_arrays(burst)
            arrays |= {f"{name}-{number}": value for name, value in held.items() if value is not None}
            crc32 = {
                name: self._drafted().segments[name, "captured"][number].crc32 for name in record["radios"]
            }
            facts: dict[str, Any] = {
                "clients": burst.clients.tolist(),
                "pilots": asdict(burst.pilots),
                "crc32": crc32,
            }
            if sharing := burst.sharing:
                facts["sharing"] = {
                    name: getattr(sharing, name) for name in ("mark_tones", "hop", "noise_mw")
                }
                facts["shape"] = burst.shape and burst.shape.kind
            if kept.lost:
                facts["lost"] = {name: symbols.tolist() for name, symbols in kept.lost.items()}
            if kept.repair:
                facts |= {"repair": kept.repair, "repaired": kept.repaired}
            records.append(record | facts)

    def summed(
        self, segmentation: Segmentation, summed: Sum, truth: Truth, echo: tuple[Tensor, Rows] | None
    ) -> None:
        """Write what a replay needs of a sum. echo: the model and the clients' copies, if those were sent too."""
        everyone = np.arange(len(summed.intended))
        true_sum = truth.mean(summed.intended * summed.transmitted)
        pieces = [self._pieces[index] for index in range(len(segmentation.pieces))]
        arrays = {name: value for _, held in pieces for name, value in held.items()}
        arrays |= {
            "updates": Rows(truth.clients, truth.rows).among(everyone),
            "true_sum": true_sum,
            "estimate": summed.estimate,
        }
        if echo:
            arrays |= {"model": echo[0], "copies": echo[1].among(everyone)}
        content = as_bytes(arrays)
        bursts = {
            "format_version": FORMAT_VERSION,
            "round": self._round,
            "key": list(segmentation.key),
            "weights": summed.intended.tolist(),
            "participants": np.flatnonzero(summed.target_weights).tolist(),
            "trained": truth.known.tolist(),
            "scale": segmentation.unit,
            "band": asdict(segmentation.band),
            "sounds": segmentation.sounds,
            "faults": self._faults.model_dump(mode="json"),
            "pieces": [records for records, _ in pieces],
        }
        stem = self._drafted().folder / (
            "uplink" if len(segmentation.key) == 2 else f"uplink-{segmentation.key[-1]}"
        )
        stem.with_suffix(".safetensors").write_bytes(content)
        sealed = bursts | {"sha256": seal(self._index, bursts, content)}
        stem.with_suffix(".json").write_text(json.dumps(sealed), encoding="utf-8")

    def end_round(self) -> None:
        """Rename the draft to the round's folder, so that a round appears whole or not at all.

        The earlier folder of a round that is played again, after a resume, is set aside.
        """
        signals, self._draft = self._draft, None
        if signals is None:
            return
        signals.describe()
        draft = signals.folder
        final = self._folder / f"{'round' if any(draft.glob('uplink*.json')) else 'no-sum'}-{self._round:06d}"
        if final.exists():
            final.rename(self._folder / f"superseded-{final.name}-{draft.name.partition('-')[2]}")
        draft.chmod(self._folder.stat().st_mode)
        draft.rename(final)

    def _drafted(self) -> SignalFiles:
        """The round's draft folder, which is made when it is first needed."""
        if self._draft is None:
            self._folder.mkdir(parents=True, exist_ok=True)
            write_json(self._folder / INDEX, self._index)
            draft = Path(tempfile.mkdtemp(prefix="unfinished-", dir=self._folder))
            self._draft = SignalFiles(draft, self._ofdm, self._round, self.levels)
        return self._draft


def _shared_arrays(burst: Burst) -> dict[str, Tensor]:
    """Who shared which pilot in a burst, with the mean gains and the serving APs that the receiver went by."""
    if (sharing := burst.sharing) is None:
        return {}
    arrays = {"pilot": sharing.pilot, "mean_gains": sharing.gains, "serve": sharing.serve}
    return {name: torch.tensor(values) for name, values in arrays.items() if values is not None}
