"""The receiving half of a framed link: from a frame that has arrived to chunks, and to who was heard."""

from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from phy.seams.air import ap_name, client_name
from phy.seams.grid import Arrival
from phy.seams.phy import Band, Burst, Chunk, Overhead, Size, Transmission
from phy.settings import Direction, Ofdm
from phy.units import to_db
from phy.waveform.frame import Frame
from phy.waveform.receiver import Reading, read_frame
from phy.waveform.smoothing import Smoother

CHECKS = 64
CHUNK_ENTRIES = 1 << 20
INTERFERENCE_FACTOR = 10
"""A noise floor this far over a radio's usual one is interference."""
STREAMS_A_STEP = 8
"""A mean over a burst takes every data symbol, and one in s from s times this many streams on. The symbols differ
only by their tracked phases, and each costs the square of the streams."""


@dataclass(frozen=True)
class Trace:
    frame: Frame
    arrival: Arrival
    reading: Reading


class FrameReader:
    def __init__(self, size: Size, ofdm: Ofdm, device: str = "cpu") -> None:
        self.size, self._ofdm, self._device = size, ofdm, device
        self._smoother = Smoother(ofdm)
        self._floors: dict[str, deque[float]] = defaultdict(lambda: deque(maxlen=15))

    def band(self, direction: Direction, payload: int) -> Band:
        ofdm = self._ofdm
        checks = min(CHECKS, int(ofdm.tones) * ofdm.burst_symbols // 2)
        return Band(int(ofdm.tones), 1, ofdm.symbol_s, ofdm.burst_symbols, ofdm.burst_symbols, checks)

    def interpret(self, burst: Burst, arrival: Arrival) -> Transmission:
        """Run the receiver on a frame that has arrived."""
        frame, uplink = self._frame(burst), burst.direction == "uplink"
        names = self._receivers(burst)
        reading = read_frame(frame, arrival.grid, self._pilot_amplitude(burst), self._smoother, len(names))
        heard = np.ravel(reading.heard.any(0 if uplink else 1))
        stopped = reading.cut_short if uplink else reading.stopped.sum(1) > 0
        faults = {}
        for client, was_heard, has_stopped in zip(burst.clients, heard, stopped, strict=True):
            if not was_heard:
                faults[client_name(client)] = "its pilots were not heard" if uplink else "it heard no pilots"
            elif has_stopped:
                faults[client_name(client)] = "the signal stopped part way through the burst"
        if all(ap_name(ap) in arrival.faults for ap in range(self.size.aps)):
            faults = {}  # the clients are not to blame
        for name, noise in zip(names, reading.noise.mean(1), strict=True):
            if name not in arrival.faults:
                usual = self._floors[name]
                if usual and noise > INTERFERENCE_FACTOR * np.median(usual):
                    faults[name] = (
                        f"interference raised its noise floor by {to_db(noise / np.median(usual)):.0f} dB"
                    )
                usual.append(noise)
        overhead = self._pilots(burst) + Overhead(arrival.overhead_symbols, arrival.overhead_energy)
        return Transmission(burst, overhead, Trace(frame, arrival, reading), faults | arrival.faults)

    def receive(self, sent: Transmission) -> Iterator[Chunk]:
        burst, frame, reading = sent.burst, sent.trace.frame, sent.trace.reading
        radios, antennas, streams, tones = reading.channel.shape
        perfect = burst.pilots.csi == "perfect"
        noise = self._tensor(reading.noise.ravel()).real
        error = torch.diag_embed(self._tensor(reading.error * (not perfect)).permute(2, 0, 1))
        channel = self._tensor(reading.channel).permute(3, 0, 1, 2)
        subband = torch.arange(tones, device=self._device)
        if not burst.size:
            channel = self._truth(sent, np.array([0]))[0] if perfect else channel.flatten(1, 2)
            share = torch.ones_like(subband) / tones
            yield Chunk(channel[..., :0], channel, error, noise, subband, subband[:, None][:, :0], share)
            return
        places = torch.arange(frame.data_symbols * tones, device=self._device).view(-1, tones)
        skip = min(max(1, streams // STREAMS_A_STEP), frame.data_symbols)
        counted = (places < burst.size) & (places // tones % skip == (skip - 1) // 2)
        shares = counted / counted.sum()
        step = max(1, CHUNK_ENTRIES // (tones * streams * max(streams, radios * antennas)))
        for start in range(0, frame.data_symbols, step):
            rows = slice(start, start + step)
            if perfect:
                moved = self._truth(sent, frame.data_rows[rows])
            else:
                moved = (channel * self._tensor(reading.turn[rows])[:, None, :, None]).flatten(2, 3)
            received = self._tensor(reading.data[:, :, rows]).flatten(0, 1).flatten(1).T[..., None]
            where, share = places[rows].reshape(-1, 1).clamp(max=burst.size), shares[rows].flatten()
            yield Chunk(received, moved.flatten(0, 1), error, noise, subband.repeat(len(moved)), where, share)

    def _pilots(self, burst: Burst) -> Overhead:
        frame, power_mw = self._frame(burst), burst.pilots.power_mw
        if frame.precoded:
            power_mw = float(burst.pilot_beam(self.size.aps).abs().square().sum(1).mean())
        energy = float((abs(frame.pilot_grid()) ** 2).sum()) * power_mw
        return Overhead(frame.symbols - frame.data_symbols, energy)

    def _frame(self, burst: Burst) -> Frame:
        tones, precoded = burst.band.tones, burst.pilots.precoded
        inputs = len(burst.clients) if burst.direction == "uplink" else self.size.aps * self.size.antennas
        return Frame(
            tones, 1 if precoded else inputs, -(-burst.size // tones), self._ofdm.tracking_period, precoded
        )

    def _pilot_amplitude(self, burst: Burst) -> float:
        if burst.pilots.precoded and burst.precoder is not None:
            return float(burst.pilot_beam(self.size.aps).norm() / burst.precoder.norm())
        return burst.pilots.power_mw**0.5

    def _receivers(self, burst: Burst) -> list[str]:
        uplink = burst.direction == "uplink"
        return list(map(ap_name, range(self.size.aps)) if uplink else map(client_name, burst.clients))

    def _truth(self, sent: Transmission, rows: np.ndarray) -> Tensor:
        """[rows, tones, outputs, streams]"""
        truth, precoder = sent.trace.arrival.channel, sent.burst.precoder
        channel = self._tensor(truth[np.minimum(rows, len(truth) - 1)])
        return (
            (channel * precoder[:, None]).sum(3, keepdim=True)
            if sent.trace.frame.precoded and precoder is not None
            else channel
        )

    def _tensor(self, values: np.ndarray) -> Tensor:
        return torch.from_numpy(values.astype(np.complex64)).to(self._device)
