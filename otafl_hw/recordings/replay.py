"""Running the uplink's receiver again, on recorded captures."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache, reduce
from operator import add
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
from torch import Tensor

from otafl_hw.backends import size_of
from otafl_hw.config.load import load_config
from otafl_hw.config.schema import Config
from otafl_hw.links import make_scheme
from otafl_hw.measure import Trial, summarise
from otafl_hw.recordings.files import ARRAYS, INDEX, UPLINK, digest, read_segments
from otafl_hw.recordings.writer import seal
from otafl_hw.storage.folders import read_json
from otafl_hw.storage.reading import validate
from phy.errors import InputError, LinkError
from phy.link.metrics import energy
from phy.link.rounds import Link, LinkSettings
from phy.schemes import SCHEMES
from phy.schemes.base import Outcome, Scheme
from phy.schemes.transfer import Transfer
from phy.seams.air import ap_name
from phy.seams.grid import Arrival
from phy.seams.phy import BeamTarget, Burst, Pilots
from phy.settings import Direction
from phy.units import ratio_db
from phy.waveform.framed import FramedPhy
from phy.waveform.modem import demodulate_all
from phy.waveform.ofdm import Waveform


@dataclass(frozen=True)
class Replayed(Trial):
    round: int = 0
    recorded_estimate: Tensor | None = None

    @property
    def estimate(self) -> Tensor:
        return self.result.estimate


def replay(config: Config | str | PathLike[str], combiner: Scheme | None = None) -> Iterator[Replayed]:
    """For each round in `replay.dir`: the `estimate` now, and the `recorded_estimate`."""
    config = load_config(config, {"backend": "replay"})
    folder, index, recorded = _open(config)
    receiver = _Receiver(_combiner(config, recorded, combiner), recorded, index["linear"])
    faults = recorded.faults.model_copy(update={"retries": 0})
    settings = LinkSettings(recorded.seed, recorded.uplink, recorded.downlink, recorded.beams, faults)
    link = Link(receiver.phy, receiver, settings, {})
    rounds = sorted(folder.glob("round-*"))
    if not rounds:
        raise InputError(f"{folder} holds no finished round")
    for path in rounds:
        bursts, arrays = _read_round(path, index)
        updates, weights = arrays["updates"], np.zeros(recorded.network.clients)
        weights[bursts["participants"]] = np.array(bursts["weights"])[bursts["participants"]]
        receiver.load(path, bursts["pieces"], arrays)
        link.start_round(bursts["round"], weights)
        try:
            result = link.aggregate(updates + arrays.get("copies", 0))
        except LinkError as error:
            raise InputError(f"{path} does not decode with this combiner and {INDEX}: {error}") from error
        estimate, target = result.estimate - arrays.get("model", 0), arrays["true_sum"]
        nmse_db = ratio_db(float(energy(estimate - target)), float(energy(target)))
        result = replace(
            result, estimate=estimate, target=target, metrics=result.metrics | {"uplink_nmse_db": nmse_db}
        )
        yield Replayed(updates, result, None, bursts["round"], arrays["estimate"])


def measure_recording(config: Config) -> dict[str, Any]:
    differences = []

    def rounds() -> Iterator[Replayed]:
        for each in replay(config):
            assert each.recorded_estimate is not None
            change = energy(each.estimate - each.recorded_estimate)
            differences.append(ratio_db(float(change), float(energy(each.recorded_estimate))))
            yield each

    figures = {
        key: value
        for key, value in summarise(rounds()).items()
        if "airtime" not in key and key != "energy_mj"
    }
    facts = {"backend": "replay", "virtual": _open(config)[1]["virtual"]}
    return figures | {"difference_from_recorded_db": max(differences), "link": facts, "diagnostics": {}}


def _open(config: Config) -> tuple[Path, dict[str, Any], Config]:
    folder = config.replay.dir
    assert folder is not None
    folder = folder if (folder / INDEX).is_file() else folder / "recordings"
    if not (folder / INDEX).is_file():
        raise InputError(f"replay.dir: {config.replay.dir} holds no recording; make one with `record: true`")
    index = read_json(folder / INDEX, "format_version", "config", "virtual", "linear")
    recorded = validate(Config, index["config"], folder / INDEX)
    counts = ("clients", "aps", "antennas")
    for section, keys in (("network", counts), ("ofdm", type(config.ofdm).model_fields)):
        ours, theirs = getattr(config, section), getattr(recorded, section)
        for key in keys:
            if key in ours.model_fields_set and getattr(ours, key) != getattr(theirs, key):
                raise InputError(
                    f"{section}.{key} is {getattr(ours, key)}, but {folder} was recorded with {getattr(theirs, key)}"
                )
    return folder, index, recorded


def _combiner(config: Config, recorded: Config, given: Scheme | None) -> Scheme:
    if given or config.replay.combiner:
        return make_scheme("replay", given or str(config.replay.combiner), dict(config.replay.options))
    name = recorded.uplink.scheme
    if name not in SCHEMES:  # a recording is data, and does not choose which code is imported
        raise InputError(
            f"replay.combiner: this was recorded with a user's scheme, {name!r}; name it here to use it"
        )
    if name in ("ideal", "digital"):
        raise InputError(f"replay.dir: `{name}` puts no updates on air, so there is nothing to replay")
    return make_scheme("uplink", name, recorded.uplink.options)


def _read_round(path: Path, index: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Tensor]]:
    bursts = read_json(path / UPLINK, "sha256")
    try:
        content = (path / ARRAYS).read_bytes()
    except OSError as error:
        raise InputError(f"{path / ARRAYS}: {error.strerror}") from error
    if bursts.pop("sha256") != seal(index, bursts, content):
        raise InputError(
            f"{path}: {INDEX}, {UPLINK} or {ARRAYS} is damaged, or they are from different recordings"
        )
    return bursts, safetensors.torch.load(content)


class _Silence:
    """The carrier of a link that sends nothing."""

    preamble_symbols = 0

    def start_round(self, index: int) -> None: ...

    def carry(self, direction: Direction, clients: np.ndarray, grid: np.ndarray, coherent: bool) -> Arrival:
        raise InputError("replay.combiner: a recording can be received again, but nothing new can be sent")

    def describe(self) -> dict[str, Any]:
        return {}

    def close(self) -> None: ...


class _Receiver(Scheme):
    """Answers each piece of the payload with the bursts that were recorded for it."""

    def __init__(self, combiner: Scheme, recorded: Config, linear: bool) -> None:
        if combiner.linear != linear:
            raise InputError(
                "replay.combiner: a linear and a non-linear scheme cannot read each other's bursts"
            )
        self.linear, self._combiner, self._waveform = linear, combiner, Waveform(recorded.ofdm)
        self.phy = FramedPhy(_Silence(), size_of(recorded), recorded.ofdm)

    def load(self, path: Path, pieces: list[list[dict[str, Any]]], arrays: dict[str, Tensor]) -> None:
        self._path, self._pieces, self._arrays = path, iter(pieces), arrays
        self._captures = cache(lambda name: read_segments(path / f"{name}-captured"))

    def encode(self, updates: Tensor) -> Tensor:
        return self._combiner.encode(updates)

    def decode(self, values: Tensor) -> Tensor:
        return self._combiner.decode(values)

    def send(self, transfer: Transfer) -> Outcome:
        records = next(self._pieces, None)
        if not records:
            raise InputError(f"{self._path} holds fewer bursts than its updates need")
        return reduce(add, (self._receive(transfer, record) for record in records))

    def _receive(self, whole: Transfer, record: dict[str, Any]) -> Outcome:
        transfer, exchange = (
            whole.among(np.searchsorted(whole.clients, record["clients"])),
            record["exchange"],
        )
        captures = {name: self._captures(name).get(exchange, np.zeros(0)) for name in record["radios"]}
        for name, capture in captures.items():
            if digest(capture) != record["crc32"][name]:
                raise InputError(
                    f"{self._path}: {name}-captured is not the capture that {UPLINK} was written for"
                )
        aps = [ap_name(ap) for ap in range(self.phy.size.aps)]
        grid = demodulate_all(self._waveform, record, captures, aps, self.phy.size.antennas)
        precoder = self._arrays[f"precoder-{exchange}"]
        beam, gains = (self._arrays.get(f"{name}-{exchange}") for name in ("beam", "gains"))
        aim = None if beam is None or gains is None else BeamTarget(beam, gains)
        pilots = Pilots(**record["pilots"])
        burst = Burst(
            "uplink", transfer.clients, transfer.route.band, pilots, transfer.symbols, precoder, aim
        )
        transfer.route.ledger.client_power_mw[transfer.clients] = transfer.power_mw(precoder)
        return self._combiner.combine(transfer, self.phy.interpret(burst, Arrival(grid, 0)))
