"""The receiving half of `FramedPhy`, which replays and edge clients also use: from a frame to faults and chunks."""

from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from phy.seams.air import ap_name, client_name
from phy.seams.grid import Arrival, Hits, HostReading, used_bins
from phy.seams.phy import Burst, Chunk, Interfered, Overhead, Size, Transmission, Verdict
from phy.seams.sharing import MarkLayout, Marks, beam_level
from phy.settings import Ofdm
from phy.units import to_db
from phy.waveform.frame import Frame
from phy.waveform.marks import by_client, missing_marks, read_marks
from phy.waveform.receiver import FrameReading, mean_where, read_frame
from phy.waveform.smoothing import Smoother

CHUNK_ENTRIES = 1 << 20
INTERFERENCE_FACTOR = 10
"""A noise floor this far over a radio's usual one is interference that covers the whole frame."""
OWN_LEAK = 1e-3
"""Up to this share of a frame's power, a noise floor may be the senders' own leak into the blanks, which fades."""
STREAMS_A_STEP = 8
"""Thins the symbols in a mean over a burst: with s times this many streams, one symbol in s counts.

The symbols differ only by their tracked phases, and each costs the square of the streams.
"""
MERGED_RAD2 = 3e-5
"""Symbols share a block if that leaves no more than this variance in their tracked phases: -45 dB."""
HIT_PILOTS = Interfered("interference hit the pilots")
HIT_ALL = Interfered("interference left none of the data")

_shared_frame = lru_cache(maxsize=8)(Frame)
"""A cache of frames. A payload's bursts share a layout, whose tables are then computed once."""


@dataclass(frozen=True)
class Trace:
    """All that the receiver has of one frame: its layout, what arrived, the estimates, and the faults."""

    frame: Frame
    arrival: Arrival
    reading: FrameReading
    verdict: Verdict
    readings: dict[int, HostReading] = field(default_factory=dict)
    """The reports by client, where the clients read a downlink frame on their own hosts."""


class FrameReader:
    """A `Receiver` for OFDM frames. It remembers each radio's usual noise floor, to detect interference."""

    def __init__(self, size: Size, ofdm: Ofdm, device: str = "cpu") -> None:
        self.size, self._ofdm, self._device = size, ofdm, device
        self._smoother = Smoother(ofdm)
        self.frequencies = used_bins(ofdm) / ofdm.fft_size
        self._floors: dict[str, deque[float]] = defaultdict(lambda: deque(maxlen=15))

    def interpret(self, burst: Burst, arrival: Arrival) -> Trace:
        """Run the receiver on a frame that has arrived, or collect the reports of the hosts that ran it."""
        if arrival.reports is not None:
            return self._from_reports(burst, arrival, arrival.reports)
        frame, names = self.frame(burst), self._receivers(burst)
        hits = arrival.hits or Hits.none(len(names), frame.symbols)
        reading = read_frame(
            frame, arrival.grid, hits, self._pilot_amplitude(burst), self._smoother, burst.band
        )
        marks, levels_db = None, []
        if sharing := burst.sharing:
            if sharing.mark_tones:
                amplitude = self._pilot_amplitude(burst)
                marks = read_marks(frame, mark_layout(burst), arrival.grid, reading, hits, amplitude)
            faults = _missing_clients(burst, marks, [name in arrival.faults for name in names])
            reading = reading if frame.precoded else by_client(reading, sharing)
        else:
            faults = _client_faults(burst, frame, reading, hits)
        lost = {name: np.flatnonzero(row) for name, row in zip(names, reading.lost, strict=True) if row.any()}
        grids = arrival.grid.reshape(len(names), -1, *arrival.grid.shape[1:])
        for place, name in enumerate(names):
            if name in arrival.faults:
                continue
            noise = reading.noise[place].mean()
            if rise_db := self._floor_rise_db(name, frame, grids[place], noise):
                levels_db.append(rise_db)
                faults[name] = Interfered(f"interference raised its noise floor by {rise_db:.0f} dB")
            elif name in lost or hits.strong[place].any():
                levels_db.append(to_db(np.median(hits.power[place, hits.raised[place]]) / noise))
                if hits.strong[place, frame.pilot_rows].all((0, 1)).any():
                    faults[name] = HIT_PILOTS
                elif burst.size and reading.lost[place].all():
                    faults[name] = HIT_ALL
        verdict = self._verdict(faults, arrival, reading.coherence, levels_db)
        if frame.is_broadcast and not burst.size:
            verdict = replace(
                verdict, beam_levels=beam_level(reading.channel[:, 0, 0].T, reading.error.ravel())
            )
        return Trace(frame, arrival, reading, replace(verdict, lost=lost, marks=marks))

    def _floor_rise_db(self, name: str, frame: Frame, grid: np.ndarray, noise: float) -> float | None:
        """How far interference that covers a whole frame has raised a radio's noise, or None if there is none.

        No symbol then stands out, so only the radio's earlier frames show it. grid: [antennas, symbols, tones].
        """
        usual, leak = self._floors[name], OWN_LEAK * np.vdot(grid, grid).real / grid.size
        # A late echo fills only the first blank.
        quieter = (abs(grid[:, frame.blanks]) ** 2).mean((0, 2)).min()
        if usual and min(noise, quieter) > max(leak, INTERFERENCE_FACTOR * np.median(usual)):
            return to_db(noise / np.median(usual))
        usual.append(noise)
        return None

    def wait_for(self, sent: Transmission) -> Verdict:
        return sent.trace().verdict

    def receive(self, sent: Transmission) -> Iterator[Chunk]:
        """Wait for the frame, and yield its data and channel estimates in chunks of bounded size.

        `sent.trace` must be a function that waits for the frame and returns its `Trace`.
        """
        burst, frame, reading = sent.burst, sent.trace().frame, sent.trace().reading
        radios, antennas, streams, tones = reading.channel.shape
        perfect = burst.pilots.csi == "perfect"
        heard_mw = (
            mean_where(np.vecdot(reading.data, reading.data).real, ~reading.lost) / tones
            if burst.size and burst.band.distortion
            else 0
        )
        noise = self._tensor((reading.noise + burst.band.distortion * heard_mw).ravel()).real
        error = torch.diag_embed(self._tensor(reading.error * (not perfect)).permute(2, 0, 1))
        channel = self._tensor(reading.channel).permute(3, 0, 1, 2)
        subband = torch.arange(tones, device=self._device)
        if not burst.size:
            channel = self._truth(sent, np.array([0]))[0] if perfect else channel.flatten(1, 2)
            share = torch.ones_like(subband) / tones
            yield Chunk(channel[..., :0], channel, error, noise, subband, subband[:, None][:, :0], share)
            return
        merges = burst.band.merges or (burst.sharing is not None and streams == 1)
        data, turn, merged = _merged(reading) if merges and not perfect else (reading.data, reading.turn, 1)
        places = torch.arange(len(turn) * merged * tones, device=self._device).view(-1, merged, tones).mT
        skip = min(max(1, streams // STREAMS_A_STEP // merged), len(turn))
        counted = (places < burst.size).sum(2)
        counted[torch.arange(len(turn)) % skip != (skip - 1) // 2] = 0
        shares = counted / counted.sum()
        by_block = self._tensor(data).view(radios * antennas, -1, merged, tones)
        step = max(1, CHUNK_ENTRIES // (tones * max(streams, merged) * max(streams, radios * antennas)))
        for start in range(0, len(turn), step):
            rows = slice(start, start + step)
            if perfect:
                moved = self._truth(sent, frame.data_rows[rows])
            else:
                moved = (channel * self._tensor(turn[rows])[:, None, :, None]).flatten(2, 3)
            received = by_block[:, rows].permute(1, 3, 0, 2).flatten(0, 1)
            where, share = places[rows].flatten(0, 1).clamp(max=burst.size), shares[rows].flatten()
            yield Chunk(received, moved.flatten(0, 1), error, noise, subband.repeat(len(moved)), where, share)

    def _from_reports(self, burst: Burst, arrival: Arrival, reports: dict[str, HostReading | None]) -> Trace:
        """The trace of a downlink frame that the clients read on their hosts. It has channels, and no data."""
        frame, count = self.frame(burst), len(burst.clients)
        channel = np.zeros((count, 1, frame.streams, frame.tones), complex)
        error, noise = np.zeros((count, 1, frame.streams)), np.full((count, 1), 1e-20)
        faults, readings = {}, {}
        for place, client in enumerate(burst.clients.tolist()):
            if (name := client_name(client)) in arrival.faults:
                continue
            report = reports.get(name)
            sizes = (0, channel[place].size) if frame.precoded else (channel[place].size,)
            if not report or len(report.error) != frame.streams or report.channel.size not in sizes:
                faults[name] = "its client's report is malformed"
                continue
            if report.channel.size:
                channel[place, 0] = report.channel.reshape(frame.streams, frame.tones)
            error[place, 0], noise[place], readings[client] = report.error, report.noise, report
            if report.fault:
                faults[name] = Interfered(report.fault) if report.interfered else report.fault
        coherence = min((report.coherence or np.inf for report in readings.values()), default=np.inf)
        unseen = np.zeros(0)
        reading = FrameReading(unseen, channel, error, noise, unseen, unseen, unseen, unseen, coherence)
        levels_db = [each.interference_db for each in readings.values() if each.interference_db is not None]
        levels = np.array(
            [readings[each].beam_level if each in readings else 0 for each in burst.clients.tolist()]
        )
        verdict = replace(self._verdict(faults, arrival, coherence, levels_db), beam_levels=levels)
        return Trace(frame, arrival, reading, verdict, readings)

    def _verdict(
        self, faults: dict[str, str], arrival: Arrival, coherence: float, levels_db: list[float]
    ) -> Verdict:
        """Join the receiver's `faults` with the radios'. If every AP failed, the clients are not blamed.

        levels_db: of the interference at each radio that was hit.
        """
        faults, aps = faults | arrival.faults, list(map(ap_name, range(self.size.aps)))
        if all(name in faults for name in aps):
            faults = {name: faults[name] for name in aps} | arrival.faults
        if any(isinstance(why, Interfered) for why in faults.values()):
            coherence = np.inf  # what such a frame shows of motion may be false
        metrics = {"interference_db": max(levels_db)} if levels_db else {}
        return Verdict(faults, metrics, arrival.notes, coherence)

    def _pilots(self, burst: Burst) -> Overhead:
        """The airtime and energy of a burst's pilots and blank symbols."""
        frame = self.frame(burst)
        power_mw = burst.pilots.power_mw * (len(burst.clients) if frame.uplink else frame.streams)
        if frame.precoded:
            power_mw = burst.precoded_pilot_mw(self.size.aps)
        energy = frame.pilot_energy * power_mw
        return Overhead(frame.symbols - frame.data_symbols, energy)

    def frame(self, burst: Burst) -> Frame:
        """The layout of a burst's frame."""
        tones, precoded = burst.band.tones, burst.pilots.precoded
        uplink, symbols = burst.direction == "uplink", -(-burst.size // tones)
        if burst.sharing:
            streams, marks = burst.sharing.pilots, mark_layout(burst).symbols
        elif uplink:
            streams, marks = len(burst.clients), 0
        else:
            streams, marks = 1 if precoded else self.size.aps * self.size.antennas, 0
        return _shared_frame(
            tones, streams, symbols, burst.band.tracking_period, precoded, burst.pilots.repeats, uplink, marks
        )

    def _pilot_amplitude(self, burst: Burst) -> float:
        if burst.pilots.precoded and burst.precoder is not None:
            return burst.pilot_gain(self.size.aps) ** 0.5
        return burst.pilots.power_mw**0.5

    def _receivers(self, burst: Burst) -> list[str]:
        uplink = burst.direction == "uplink"
        return list(map(ap_name, range(self.size.aps)) if uplink else map(client_name, burst.clients))

    def _truth(self, sent: Transmission, rows: np.ndarray) -> Tensor:
        """The simulator's true channel at these rows of the frame: [rows, tones, outputs, streams]."""
        truth, precoder = sent.trace().arrival.channel, sent.burst.precoder
        channel = self._tensor(truth[np.minimum(rows, len(truth) - 1)])
        return (
            (channel * precoder[:, None]).sum(3, keepdim=True)
            if sent.trace().frame.is_broadcast and precoder is not None
            else channel
        )

    def _tensor(self, values: np.ndarray) -> Tensor:
        return torch.from_numpy(np.ascontiguousarray(values, np.complex64)).to(self._device)


def mark_layout(burst: Burst) -> MarkLayout:
    """Where the marks of a burst with shared pilots lie."""
    assert burst.sharing is not None
    return MarkLayout(burst.band.tones, len(burst.clients), burst.sharing.mark_tones, burst.sharing.hop)


def _missing_clients(burst: Burst, marks: Marks | None, failed_aps: list[bool]) -> dict[str, str]:
    """The clients on shared pilots whose marks are missing, if the burst says how strong they should be."""
    assert burst.sharing is not None
    if marks is None or burst.sharing.gains is None:
        return {}
    expected = burst.sharing.gains * burst.mark_power[:, None] * np.logical_not(failed_aps)
    return {
        client_name(client): "its mark was not heard"
        for client in burst.clients[missing_marks(marks, expected)]
    }


def _client_faults(burst: Burst, frame: Frame, reading: FrameReading, hits: Hits) -> dict[str, str]:
    """The clients whose pilots were not heard, or whose signal stopped, with the reasons."""
    if burst.pilots.csi == "perfect":  # then it needs no pilots, and its simulated radios cannot fail
        return {}
    uplink, faults = burst.direction == "uplink", dict[str, str]()
    hit = np.asarray(hits.strong[:, frame.pilot_rows].any((1, 2)))  # [radios, streams]
    heard = np.ravel(reading.heard.any(0 if uplink else 1))
    excused = np.ravel(hit.all(0) if uplink else hit.any(1))
    for place, name in enumerate(map(client_name, burst.clients)):
        if not heard[place] and excused[place]:
            faults[name] = HIT_PILOTS
        elif not heard[place]:
            faults[name] = "its pilots were not heard" if uplink else "it heard no pilots"
        elif burst.size and reading.stopped[place]:
            faults[name] = "the signal stopped part way through the burst"
    return faults


def _merged(reading: FrameReading) -> tuple[np.ndarray, np.ndarray, int]:
    """Group the data symbols into runs whose tracked phases hardly differ, so that each run needs one beam.

    Returns the data, with each radio's common phase undone and padded to whole runs; each run's phasors; and the
    length of a run.
    """
    common = _unit(reading.turn.sum(2))
    own, length = reading.turn * common.conj()[..., None], 1
    turn = sums = own
    while length < len(own):
        sums = np.add.reduceat(sums, np.arange(0, len(sums), 2))
        if 2 * (1 - abs(sums).sum(dtype=float) / own.size) > MERGED_RAD2:
            break
        turn, length = sums, min(2 * length, len(own))
    turn = _unit(turn)
    data = np.zeros((*reading.data.shape[:2], len(turn) * length, reading.data.shape[3]), np.complex64)
    np.multiply(
        reading.data, common.T.conj()[:, None, :, None].astype(np.complex64), out=data[:, :, : len(own)]
    )
    return data, turn, length


def _unit(values: np.ndarray) -> np.ndarray:
    return values / abs(values).clip(1e-30)
