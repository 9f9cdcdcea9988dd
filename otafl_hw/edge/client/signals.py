"""A client's half of the link: from recipes to the samples for its node, and from its captures to reports."""

import tempfile
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from otafl_hw.build.parts import link_settings
from otafl_hw.config.schema import Config
from otafl_hw.edge import recipes as r
from otafl_hw.edge.messages import ENERGY, SUBBANDS, Cutting, EdgeError, Setup
from otafl_hw.recordings.files import SignalFiles
from phy.errors import InputError
from phy.link.reassembly import Reassembly
from phy.link.repairs import Incomplete
from phy.link.segmentation import Piece, Segmentation
from phy.link.senders import Symbols, subband_energy
from phy.schemes.context import Missed, RoundCosts
from phy.schemes.downlink import Downlink
from phy.schemes.transfer import PieceReport, Transfer
from phy.seams.air import Hosted, client_name
from phy.seams.grid import Arrival, Hits
from phy.seams.phy import Band, Burst, Interfered, Overhead, Pilots, Size, Transmission
from phy.seams.sharing import MarkLayout, heard_shape, random_shape
from phy.units import from_db
from phy.waveform.clocks import Track
from phy.waveform.frame import Frame
from phy.waveform.modem import Modem, Signals, demodulate
from phy.waveform.reader import FrameReader

Finish = Callable[[np.ndarray], Hosted]
"""Makes the reply to an order that came with a recipe, from the node's capture if there is one."""


class Transceiver:
    """An edge client's modem: it makes the samples of its own bursts, and receives its own copy of a broadcast."""

    def __init__(self, config: Config, downlink: Downlink, setup: Setup, folder: Path) -> None:
        self._config, self._downlink, self._setup, self._folder = config, downlink, setup, folder
        self._settings, self._signals = link_settings(config), Signals(config.ofdm)
        self._name = client_name(setup.index)
        self._modem = Modem(self._name, 1, setup.levels, config.uplink.power_dbm, self._signals)
        network = config.network
        self._reader = FrameReader(
            Size(network.clients, network.aps, network.antennas), config.ofdm, config.device
        )
        self._payload: int | None = None
        """The id of the command that announced the payload which is now being sent or received."""
        self._band = Band(int(config.ofdm.tones), 1, config.ofdm.symbol_s, tracking_period=1)
        """The band of the latest payload. Any band will do for a sounding."""
        self._timing = object()
        """The key under which the modem remembers a frame's timing. A new key makes it search for the next frame."""
        self._recorded: SignalFiles | None = None
        self._heard: np.ndarray | None = None
        """Its channel through the latest beam pilot, [tones, 1], which never leaves this host."""

    def begin(self, round: int) -> None:
        """Start a round: drop the last one's payload, and open this one's recording if the run keeps one here."""
        self.close()
        if self._config.record and not self._config.edge.audit:
            (folder := self._folder / "recordings").mkdir(parents=True, exist_ok=True)
            folder = Path(tempfile.mkdtemp(prefix=f"round-{round:06d}-", dir=folder))  # it may be done again
            self._recorded = SignalFiles(folder, self._config.ofdm, round, {self._name: self._setup.levels})

    def close(self) -> None:
        """Finish the round's recording, and refuse further bursts of the current payload."""
        if self._recorded:
            self._recorded.describe()
        self._payload = self._recorded = None

    def segmentation(self, number: int, cutting: Cutting) -> Segmentation:
        """Make the payload of command `number` the current one, and return how it is cut."""
        self._payload, self._band, config = number, cutting.band, self._config
        what = (cutting.key, np.array(cutting.senders), cutting.length, cutting.unit, cutting.band)
        return Segmentation(
            config.seed, *what, cutting.sounds, cutting.linear, config.uplink.scramble, config.device
        )

    def prepare(self, segmentation: Segmentation, symbols: Symbols) -> dict[str, Tensor]:
        """Get each piece ready to send. Returns their energies, whole and by sub-band."""
        pieces = [symbols.piece(Piece(segmentation, index)) for index in range(len(segmentation.pieces))]
        self._segmentation, self._pieces = segmentation, [wrapped for _, wrapped in pieces]
        subbands = [subband_energy(wrapped[0], segmentation.band) for _, wrapped in pieces]
        return {
            ENERGY: torch.tensor([energy[0] for energy, _ in pieces], dtype=torch.float64),
            SUBBANDS: torch.tensor(np.array(subbands, np.float64)),
        }

    def expect(self, number: int, cutting: Cutting) -> Reassembly:
        """Get ready for the broadcast of command `number`. The result fills as its pieces arrive."""
        self._reassembly = Reassembly(
            self.segmentation(number, cutting), 1, self._config.faults.error_floor_db
        )
        self._segmentation = self._reassembly.segmentation
        self._accepted: dict[int, dict[str, Any]] = {}  # what was reported of each piece that is whole
        self._timing = object()
        return self._reassembly

    def order(self, recipe: r.Recipe, values: np.ndarray, number: int) -> tuple[np.ndarray | None, Finish]:
        """Follow a recipe. Returns the samples for the node's order `number`, and a function to finish its reply."""
        job, tick, modem = recipe.job, recipe.tick, self._modem
        self._check(job)
        modem.track = track = Track(self._config.ofdm, tick, *recipe.track)
        if isinstance(job, r.Watch):
            return modem.watch(tick, job.margin, False, (0, 0)).pattern, lambda _: Hosted(b"")
        if isinstance(job, r.Send | r.Beacon):
            sent = (
                modem.beacon(job.short, tick)
                if isinstance(job, r.Beacon)
                else modem.send(self._grid(job, values), tick)
            )
            shown = self._record("sent", number, tick, sent.samples)
            return sent.samples, lambda _: Hosted(b"", samples=shown)
        return None, partial(self._finish, job, track, number)

    def _finish(self, job: r.Read | r.Search, track: Track, number: int, capture: np.ndarray) -> Hosted:
        """Make the report on a capture: the reading of a downlink frame, or the estimate from a long beacon."""
        self._check(job)
        self._modem.track, capture = track, capture[None]
        shown = self._record("captured", number, track.tick, capture)
        if isinstance(job, r.Read):
            reading, channel = self._read(job, track.tick, capture)
            return Hosted(reading.model_dump_json(exclude_defaults=True).encode(), channel, shown)
        seen = self._modem.find_beacon(capture, track.tick, job.margin)
        return Hosted(
            r.BeaconReport.dump_json((float(seen.samples), seen.hz, seen.quality) if seen else None),
            samples=shown,
        )

    def _check(self, job: r.Job) -> None:
        if isinstance(job, r.Send | r.Read) and job.piece and job.piece.payload != self._payload:
            raise EdgeError("lost", "its client does not hold this payload")

    def _piece(self, named: r.NamedPiece) -> Piece:
        piece = Piece(self._segmentation, named.index, named.repaired)
        if piece.repaired and (len(piece.repaired) > piece.symbols or max(piece.repaired) >= piece.symbols):
            raise EdgeError("malformed", "the repair names symbols that its piece does not have")
        return piece

    def _grid(self, job: r.Send, precoder: np.ndarray) -> np.ndarray:
        """Build the resource elements of this client's uplink frame: its pilots, and any precoded data."""
        band, symbols = self._band, None
        if job.piece:
            whole = self._pieces[job.piece.index]
            symbols = (self._piece(job.piece).pick(whole) if job.piece.repaired else whole).numpy(force=True)
        data_symbols = 0 if symbols is None else -(-symbols.size // band.tones)
        frame = Frame(
            band.tones, job.streams, data_symbols, band.tracking_period, False, job.repeats, uplink=True
        )
        if sharing := job.sharing:
            marks = MarkLayout(band.tones, job.streams, sharing.mark_tones, sharing.hop)
            frame = replace(frame, streams=sharing.pilots, precoded=sharing.precoded, marks=marks.symbols)
            grid = frame.shared_grid(np.array([sharing.pilot]), marks.grid(np.array([job.place])))
        else:
            grid = frame.pilot_grid()[[job.place]]
        grid *= np.float32(job.pilot)
        if not precoder.size:
            return grid
        if job.shape is None:
            return frame.carrying(grid, symbols, precoder[:, None])
        uplink = self._config.uplink
        limit_mw = np.inf if uplink.alpha or job.shape.kind == "random" else from_db(uplink.power_dbm)
        return frame.carrying(grid, symbols, precoder[:, None] * self._shape(job.shape), limit_mw)

    def _shape(self, shape: r.OwnShape) -> np.ndarray:
        """This client's own part of its precoder: [tones, 1]."""
        if shape.kind == "random":
            return random_shape(shape.key, np.array([self._setup.index]), self._band.tones)
        if self._heard is None:
            raise EdgeError("lost", "its client has heard no beam pilot to precode by")
        return heard_shape(shape.kind, self._heard, np.array([shape.delay]), self._reader.frequencies)

    def _read(self, job: r.Read, tick: int, capture: np.ndarray) -> tuple[r.Reading, np.ndarray]:
        """Demodulate a downlink frame. Returns its report, and the channel estimate if the job asks for it."""
        piece = self._piece(job.piece) if job.piece else None
        if piece is None:
            self._timing = object()
        pilots = Pilots(job.pilot**2, precoded=job.precoded, repeats=job.repeats)
        me = np.array([self._setup.index])
        burst = Burst("downlink", me, self._band, pilots, piece.burst_size if piece else 0)
        found = self._modem.detect(capture, tick, self._timing)
        grid, hits = demodulate(self._signals.waveform, capture, found, self._reader.frame(burst).symbols)
        trace = self._reader.interpret(burst, Arrival(grid, 0.0, hits=Hits.stack([hits])))
        fault = trace.verdict.faults.get(self._name)
        facts: dict[str, Any] = {"fault": fault and str(fault), "interfered": isinstance(fault, Interfered)}
        if piece and piece.repaired and piece.index in self._accepted:  # the repair is for other clients
            facts = dict(self._accepted[piece.index])
        elif piece and job.piece and not fault:
            facts |= self._equalise(
                piece, job.piece.energy, Transmission(burst, Overhead(0, 0), lambda: trace)
            )
        seen = trace.reading
        if trace.verdict.coherence < np.inf:
            facts["coherence"] = trace.verdict.coherence
        facts["interference_db"] = trace.verdict.metrics.get("interference_db")
        if job.precoded and piece is None:
            self._heard, facts["beam_level"] = seen.channel[0, 0].T, trace.verdict.beam_levels.item()
        error = tuple(seen.error.ravel().tolist())
        channel = seen.channel.ravel() if job.reports_channel else np.zeros(0)
        return r.Reading(noise=seen.noise.item(), error=error, **facts), channel

    def _equalise(self, piece: Piece, energy: float, sent: Transmission) -> dict[str, Any]:
        """Equalise a received piece of a broadcast, and keep it. Returns the outcome, as fields of a `Reading`."""
        segmentation = self._reassembly.segmentation
        costs = RoundCosts(np.zeros(self._config.network.clients))
        context = self._settings.context(
            self._reader, segmentation.band, segmentation.key, costs, segmentation.unit
        )
        transfer = Transfer(
            context, sent.burst.clients, np.ones(1), PieceReport(piece.burst_size, np.array([energy]))
        )
        transfer.history.append(sent)
        self._accepted.pop(piece.index, None)
        try:
            outcomes = self._downlink.finish(transfer, sent)
            outcomes = self._reassembly.accept_copies(piece, transfer, outcomes, np.zeros(1, int))
        except Incomplete as incomplete:
            return {"lacking": tuple(incomplete.symbols.tolist())}
        except Missed as missed:
            return {"fault": missed.faults[self._name]}
        if costs.charged:
            raise InputError(
                "downlink.scheme: on a client's host, `charge` works in `launch`, not in `equalise`"
            )
        logs = {name: float(value) for each in costs.logged for name, value in each.items()}
        mse = None if outcomes[0].mse is None else float(outcomes[0].mse)
        self._accepted[piece.index] = {"mse": mse, "logs": logs, "spoiled": bool(transfer.damage)}
        return self._accepted[piece.index]

    def _record(self, kind: str, number: int, tick: int, samples: np.ndarray) -> np.ndarray:
        """Record samples on this host if the run asks for it.

        Returns the samples to send to the controller: all in a recorded audit, and otherwise none.
        """
        if self._config.record and self._config.edge.audit:
            return samples.ravel()
        if self._recorded:
            self._recorded.keep(self._name, kind, number, tick, samples)
        return samples[0, :0]
