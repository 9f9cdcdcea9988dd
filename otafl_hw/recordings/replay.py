"""Replays a recording: it runs the uplink's receiver again, on the recorded captures."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, partial, reduce
from itertools import groupby
from operator import add
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
from torch import Tensor

from fl.vectors import Rows
from otafl_hw import old_formats
from otafl_hw.build.backends import size_of
from otafl_hw.build.parts import link_settings, make_part
from otafl_hw.config.load import load_config
from otafl_hw.config.schema import Config
from otafl_hw.recordings.files import INDEX, MAY_DIFFER, digest, seal, segment_reader
from otafl_hw.round.client import encoded
from otafl_hw.round.radios import ClientRadios, Mixing
from otafl_hw.round.server import Aggregate
from otafl_hw.storage.folders import read_json
from otafl_hw.storage.reading import validate
from phy.errors import InputError, LinkError
from phy.link.metrics import Truth, decoded_sum, errors_of
from phy.link.reassembly import Reassembly, accept_sums
from phy.link.repairs import Incomplete, load_burst
from phy.link.segmentation import Piece, Segmentation
from phy.link.senders import Symbols, loader
from phy.schemes import SCHEMES
from phy.schemes.base import Outcome, Scheme, with_fronthaul
from phy.schemes.context import Missed, RoundCosts, Spoiled
from phy.schemes.transfer import Transfer
from phy.seams.air import ap_name
from phy.seams.grid import Arrival
from phy.seams.phy import Band, BeamTarget, Burst, Overhead, Pilots, Transmission, Verdict
from phy.seams.sharing import Shape, Sharing
from phy.settings import Faults
from phy.units import to_db
from phy.waveform.modem import demodulate_all
from phy.waveform.ofdm import Waveform
from phy.waveform.reader import FrameReader


@dataclass(frozen=True)
class Replayed:
    """One recorded sum, as `replay` has received it again."""

    round: int
    updates: Tensor
    """The recorded updates after the codecs, [clients, d]."""
    result: Aggregate
    recorded_estimate: Tensor

    @property
    def estimate(self) -> Tensor:
        return self.result.estimate


def replay(config: Config | str | PathLike[str], combiner: Scheme | None = None) -> Iterator[Replayed]:
    """Receive each sum in `replay.dir` again, and yield its `estimate` now beside its `recorded_estimate`."""
    recording = Recording(load_config(config, {"backend": "replay"}))
    scheme = recording.combiner(combiner)
    for path in recording.sums():
        try:
            yield _RecordedSum(recording, path).receive(scheme)
        except (Spoiled, Missed, LinkError) as error:
            raise InputError(f"{path} does not decode with this combiner and {INDEX}: {error}") from error


class Recording:
    """A folder of recorded rounds, checked against the config that is to replay it."""

    def __init__(self, config: Config) -> None:
        assert config.replay.dir is not None
        self._asked, given = config.replay, config.replay.dir
        self.folder = folder = given if (given / INDEX).is_file() else given / "recordings"
        if not (folder / INDEX).is_file():
            raise InputError(f"replay.dir: {given} holds no recording; make one with `record: true`")
        self.index = read_json(folder / INDEX, "format_version", "config", "virtual", "linear")
        self.virtual: bool = self.index["virtual"]
        self.config = validate(Config, self.index["config"], folder / INDEX)
        for section, keys in (
            ("network", ("clients", "aps", "antennas")),
            ("ofdm", type(config.ofdm).model_fields),
        ):
            ours, theirs = getattr(config, section), getattr(self.config, section)
            for key in keys:
                is_compared = key in ours.model_fields_set and f"{section}.{key}" not in MAY_DIFFER
                if is_compared and getattr(ours, key) != getattr(theirs, key):
                    raise InputError(
                        f"{section}.{key} is {getattr(ours, key)}, but {folder} was recorded with "
                        f"{getattr(theirs, key)}"
                    )
        self.reader = FrameReader(size_of(self.config), self.config.ofdm)

    def sums(self) -> list[Path]:
        """The JSON file of each recorded sum, in order."""
        rounds = sorted(self.folder.glob("round-*"))
        if not rounds:
            raise InputError(f"{self.folder} holds no finished round")
        found = [
            sorted(each.glob("uplink*.json"), key=lambda path: (len(path.name), path)) for each in rounds
        ]
        return [
            path
            for each, paths in zip(rounds, found, strict=True)
            for path in paths or [each / "uplink.json"]
        ]

    def combiner(self, given: Scheme | None) -> Scheme:
        """The scheme to receive with: the given one, else `replay.combiner`, else the recorded one if built in."""
        asked, uplink = self._asked, self.config.uplink
        if given or asked.combiner:
            scheme = make_part(Scheme, "replay.combiner", given or asked.combiner, asked.options)
        elif uplink.scheme in SCHEMES:
            scheme = make_part(Scheme, "uplink.scheme", uplink.scheme, uplink.options)
            if scheme.oracle:
                raise InputError(
                    f"replay.dir: `{uplink.scheme}` puts no updates on air, so there is nothing to replay"
                )
        else:  # a recording is data, and does not choose which code is imported
            raise InputError(
                f"replay.combiner: this was recorded with a user's scheme, {uplink.scheme!r}; name it here to use it"
            )
        if scheme.linear != self.index["linear"]:
            raise InputError(
                "replay.combiner: a linear and a non-linear scheme cannot read each other's bursts"
            )
        return scheme


class _RecordedSum:
    """One sum of a recording, read from its files and checked against its seal."""

    def __init__(self, recording: Recording, path: Path) -> None:
        self._recording, self._path = recording, path
        self._facts = read_json(path, "sha256")
        arrays = path.with_suffix(".safetensors")
        try:
            content = arrays.read_bytes()
        except OSError as error:
            raise InputError(f"{arrays}: {error.strerror}") from error
        if self._facts.pop("sha256") != seal(recording.index, self._facts, content):
            raise InputError(
                f"{path.parent}: {INDEX}, {path.name} or {arrays.name} is damaged, or they are from different "
                "recordings"
            )
        self._arrays = safetensors.torch.load(content)
        self._facts = old_formats.upgraded_sum(self._facts, recording.config.ofdm, self._arrays["updates"])
        self._captured: Callable[[str], Callable[[int], np.ndarray]] = cache(
            lambda name: segment_reader(path.with_name(f"{name}-captured"))
        )

    def receive(self, scheme: Scheme) -> Replayed:
        """Rebuild the clients' reports from the recorded updates, and run the scheme's receiver on the captures."""
        reader, settings, facts = self._recording.reader, link_settings(self._recording.config), self._facts
        if "faults" in facts:  # a resumed run may have changed them since the index was written
            settings = replace(settings, faults=validate(Faults, facts["faults"], self._path))
        weights, clients = np.array(facts["weights"]), np.array(facts["participants"])
        updates, model = self._arrays["updates"], self._arrays.get("model")
        everyone = np.arange(len(updates))
        trained, key, band = np.array(facts["trained"]), tuple(facts["key"]), Band(**facts["band"])
        on_air = encoded(scheme, Rows(everyone, updates + self._arrays.get("copies", 0)), everyone, clients)
        mixing = Mixing(ClientRadios(len(weights), reader.size.clients), weights, np.isin(everyone, clients))
        senders = np.flatnonzero(mixing.sent_weights)
        sent_weights = mixing.sent_weights[mixing.sent_weights > 0]
        handling = (band, facts["sounds"], scheme.linear, settings.uplink.scramble)
        segmentation = Segmentation(
            settings.seed, key, senders, on_air.values.shape[1], facts["scale"], *handling
        )
        costs, target_weights = RoundCosts(np.zeros(reader.size.clients)), sent_weights / sent_weights.sum()
        context = settings.context(reader, band, key, costs, segmentation.unit)
        load = loader(
            [Symbols(segmentation, senders, [mixing.signal(each, on_air) for each in senders.tolist()])], band
        )
        received = Reassembly(segmentation, 1, settings.faults.error_floor_db)
        recorded = filter(None, facts["pieces"])
        for index in range(len(segmentation.pieces)):
            piece = Piece(segmentation, index)
            if not load(piece)[0].energy.any():
                received.accept_silence(piece, target_weights)
                continue
            for _, group in groupby(next(recorded, []), lambda burst: burst.get("repair", 0)):
                bursts = sorted(group, key=lambda burst: burst["clients"])
                piece = Piece(segmentation, index, bursts[0].get("repaired"))
                transfer = Transfer(context, senders, target_weights, *load_burst(load, piece))
                outcome = reduce(add, (self._combine(scheme, transfer, burst) for burst in bursts))
                with suppress(Incomplete):  # a repair follows
                    accept_sums(piece, [(received, transfer, outcome)])
                    break
            else:
                raise InputError(f"{self._path} holds fewer bursts than its updates need")
        summed = mixing.by_client(
            decoded_sum(
                scheme, received, updates.shape[1], mixing.scheduled_weights, model, None, settings.beams
            )
        )
        truth = Truth(everyone, updates, trained, model)
        status = ["sent" if sent else "not in the sum" for sent in summed.transmitted]
        spent = {"tx_power_dbm": to_db(float(costs.client_power_mw.max())), "notes": costs.notes}
        spent |= costs.measured  # the counts of damaged and unchecked bursts
        metrics, target = errors_of(summed, truth) | summed.figures | spent, self._arrays["true_sum"]
        result = Aggregate(summed.estimate, target, summed.gains, status, summed.predicted_error, metrics, {})
        return Replayed(facts["round"], truth.rows, result, self._arrays["estimate"])

    def _combine(self, scheme: Scheme, whole: Transfer, record: dict[str, Any]) -> Outcome:
        """Demodulate one recorded burst, and have the scheme combine it. whole: the transfer of its piece."""
        reader, exchange = self._recording.reader, record["exchange"]
        transfer = whole.among(np.searchsorted(whole.clients, record["clients"]))
        captures = {name: self._captured(name)(exchange) for name in record["radios"]}
        for name, capture in captures.items():
            if digest(capture) != record["crc32"][name]:
                raise InputError(
                    f"{self._path.parent}: {name}-captured is not the capture that {self._path.name} was written for"
                )
        aps, waveform = [ap_name(ap) for ap in range(reader.size.aps)], Waveform(self._recording.config.ofdm)
        grid, hits = demodulate_all(waveform, record, captures, aps, reader.size.antennas)
        precoder, beam, gains = (
            self._arrays.get(f"{name}-{exchange}") for name in ("precoder", "beam", "gains")
        )
        assert precoder is not None
        target = None if beam is None or gains is None else BeamTarget(beam, gains)
        band, pilots = transfer.context.band, Pilots(**record["pilots"])
        burst = Burst("uplink", transfer.clients, band, pilots, transfer.size, precoder, target)
        if "sharing" in record:
            burst = replace(
                burst, sharing=self._sharing(record), shape=record["shape"] and Shape(record["shape"])
            )
        transfer.spend(0, transfer.power_mw(precoder), 0)
        verdict = Verdict(lost={name: np.array(symbols) for name, symbols in record.get("lost", {}).items()})
        trace = reader.interpret(burst, Arrival(grid, 0, hits=hits))
        # The recorded verdict stands: the burst was accepted, except for the symbols that were sent again.
        trace = replace(trace, verdict=replace(verdict, marks=trace.verdict.marks))
        whole.history.append(Transmission(burst, Overhead(0, 0), lambda: trace))
        transfer = transfer.of(whole.history[-1])
        return with_fronthaul(scheme, transfer, partial(scheme.combine, transfer, whole.history[-1]))

    def _sharing(self, record: dict[str, Any]) -> Sharing:
        """Rebuild a burst's assignment of shared pilots from its record and the sum's arrays."""
        held = (self._arrays.get(f"{name}-{record['exchange']}") for name in ("pilot", "mean_gains", "serve"))
        pilot, gains, serve = (None if each is None else each.numpy() for each in held)
        assert pilot is not None
        return Sharing(pilot, gains=gains, serve=serve, **record["sharing"])
