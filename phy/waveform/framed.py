"""A Phy that knows only what its frames' pilots show."""

from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from phy.seams.air import ap_name, client_name
from phy.seams.grid import Arrival, GridChannel, Radios, used_bins
from phy.seams.phy import Band, Burst, Chunk, Size, Transmission
from phy.settings import Direction, Ofdm
from phy.units import to_db
from phy.waveform.frame import Frame
from phy.waveform.receiver import Reading, fit_phases, read_frame
from phy.waveform.smoothing import Smoother

CHECKS = 64
CHUNK_ENTRIES = 1 << 20
INTERFERENCE_FACTOR = 10
"""A noise floor this far over a radio's usual one is interference."""


@dataclass(frozen=True)
class Trace:
    frame: Frame
    arrival: Arrival
    reading: Reading


class FramedPhy:
    def __init__(self, channel: GridChannel, size: Size, ofdm: Ofdm, device: str = "cpu") -> None:
        self.channel, self.size, self._ofdm, self._device = channel, size, ofdm, device
        self._smoother = Smoother(ofdm)
        self._sounded: Transmission | None = None
        self._uplink: Transmission | None = None
        self._floors: dict[str, deque[float]] = defaultdict(lambda: deque(maxlen=15))

    def band(self, direction: Direction, payload: int) -> Band:
        ofdm = self._ofdm
        checks = min(CHECKS, int(ofdm.tones) * ofdm.burst_symbols // 2)
        return Band(int(ofdm.tones), 1, ofdm.symbol_s, ofdm.burst_symbols, ofdm.burst_symbols, checks)

    def start_round(self, index: int) -> None:
        self._sounded = None
        self.channel.start_round(index)

    def recover(self) -> None:
        self._sounded = None
        if isinstance(self.channel, Radios):
            self.channel.recover()

    def transmit(self, burst: Burst) -> Transmission:
        sounded, self._sounded = self._sounded, None
        if burst.size:
            sent = self._send(burst, coherent=sounded is not None)
            if sounded and sounded.burst.direction == burst.direction and isinstance(self.channel, Radios):
                sent.metrics.update(self._drift(sounded, sent))
        else:
            sent = self._sounded = self._sound(burst)
        if burst.direction == "uplink":
            self._uplink = sent
        return sent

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
        overhead = frame.symbols - frame.data_symbols + arrival.overhead_symbols
        pilots = float((abs(frame.pilot_grid()) ** 2).sum()) * burst.pilots.power_mw
        if frame.precoded:
            pilots *= (
                float(burst.pilot_beam(self.size.aps).abs().square().sum(1).mean()) / burst.pilots.power_mw
            )
        trace = Trace(frame, arrival, reading)
        return Transmission(burst, overhead, pilots + arrival.overhead_energy, trace, faults | arrival.faults)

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
            yield Chunk(channel[..., :0], channel, error, noise, subband, subband[:, None][:, :0])
        step = max(1, CHUNK_ENTRIES // (tones * streams * max(streams, radios * antennas)))
        for start in range(0, frame.data_symbols, step):
            rows = slice(start, start + step)
            if perfect:
                moved = self._truth(sent, frame.data_rows[rows])
            else:
                moved = (channel * self._tensor(reading.turn[rows])[:, None, :, None]).flatten(2, 3)
            received = self._tensor(reading.data[:, :, rows]).flatten(0, 1).flatten(1).T[..., None]
            where = (start * tones + torch.arange(len(received), device=self._device)).clamp(max=burst.size)
            yield Chunk(
                received, moved.flatten(0, 1), error, noise, subband.repeat(len(moved)), where[:, None]
            )

    def describe(self) -> dict[str, Any]:
        facts = self.channel.describe()
        if self._uplink:
            reading, burst = self._uplink.trace.reading, self._uplink.burst
            gain = (abs(reading.channel) ** 2).mean(3)
            snr = (gain / reading.noise[..., None]).sum((0, 1)) * burst.pilots.power_mw
            facts["link_budget"] = [
                {
                    "client": client_name(client),
                    "best_ap": int(gain[..., place].mean(1).argmax()),
                    "measured_gain_db": to_db(gain[..., place].mean(1).max()),
                    "noise_dbm": to_db(reading.noise.mean()),
                    "combined_pilot_snr_db": to_db(snr[place]),
                }
                for place, client in enumerate(burst.clients)
            ]
        return facts

    def diagnostics(self) -> dict[str, Any]:
        """Of the last uplink burst, and of the radios."""
        if not (self._uplink and isinstance(self.channel, Radios)):
            return {}
        burst, reading = self._uplink.burst, self._uplink.trace.reading
        gain, delays = (abs(reading.channel) ** 2).mean(1), self._smoother.delays(reading.channel)
        links = [
            {
                "client": client_name(client),
                "ap": ap_name(ap),
                "delay_samples": float(delays[ap, place]),
                "gain_db": [round(to_db(tone), 2) for tone in gain[ap, place]],
            }
            for place, client in enumerate(burst.clients)
            for ap in np.argsort(-gain[:, place].sum(1))[:4].tolist()
        ]
        tones_hz = (used_bins(self._ofdm) * self._ofdm.subcarrier_spacing_hz).tolist()
        signals = self.channel.diagnostics()
        # A link's delay is its client's lateness less its AP's. The first AP is the reference.
        late = {ap_name(ap): (delays[0] - row).mean() for ap, row in enumerate(delays)}
        late |= {
            client_name(client): (column + (delays[:1] - delays).mean(1)).mean()
            for client, column in zip(burst.clients, delays.T, strict=True)
        }
        for name, samples in late.items():
            radio = signals["radios"][name]
            radio["timing_offset_samples"] = float(samples) - radio["clock_offset_samples"]
        return signals | {"tones_hz": tones_hz, "links": links}

    def close(self) -> None:
        self.channel.close()

    def _sound(self, burst: Burst) -> Transmission:
        """Without a shared clock, sound twice: the phases that moved between the two show each radio's frequency."""
        first = self._send(burst, coherent=False)
        if not (isinstance(self.channel, Radios) and self.channel.drifts):
            return first
        second = self._send(burst, coherent=True)
        time_s = second.trace.arrival.time_s
        client_rad, ap_rad = self._moved(first, second)
        to_hz = 1 / (2 * np.pi * (time_s - first.trace.arrival.time_s))
        names = [*map(client_name, burst.clients), *map(ap_name, range(self.size.aps))]
        faults = first.faults | second.faults
        residuals = zip(names, to_hz * np.concatenate([client_rad, ap_rad]), strict=True)
        self.channel.correct({name: float(hz) for name, hz in residuals if name not in faults}, time_s)
        return replace(
            second,
            overhead_symbols=first.overhead_symbols + second.overhead_symbols,
            overhead_energy=first.overhead_energy + second.overhead_energy,
            faults=faults,
        )

    def _moved(self, before: Transmission, after: Transmission) -> tuple[np.ndarray, np.ndarray]:
        """How far each client's and each AP's oscillator has advanced on the strongest AP's, in radians."""
        products = (after.trace.reading.channel * before.trace.reading.channel.conj()).sum((1, 3))
        if after.burst.direction == "downlink":
            products = products.reshape(len(products), self.size.aps, -1).sum(2).conj().T
        aps, clients = fit_phases(products)
        reference = aps[abs(products).sum(1).argmax()]
        return np.angle(np.exp(1j * (clients + reference))), np.angle(np.exp(1j * (reference - aps)))

    def _drift(self, sounded: Transmission, sent: Transmission) -> dict[str, float]:
        metrics = {"sounding_delay_s": sent.trace.arrival.time_s - sounded.trace.arrival.time_s}
        comparable = not sent.trace.frame.precoded and np.array_equal(
            sounded.burst.clients, sent.burst.clients
        )
        if comparable and not sent.faults:
            metrics["phase_drift_deg"] = float(np.degrees(self._moved(sounded, sent)[0].std()))
        return metrics

    def _send(self, burst: Burst, coherent: bool) -> Transmission:
        frame = self._frame(burst)
        grid = frame.pilot_grid() * np.float32(self._pilot_amplitude(burst))
        if burst.symbols is not None and burst.precoder is not None:
            precoder = burst.precoder.numpy(force=True).T[:, None]
            data = torch.nn.functional.pad(burst.symbols, (0, frame.data_symbols * frame.tones - burst.size))
            data_grid = data.numpy(force=True).reshape(len(data), -1, frame.tones)
            grid = grid * precoder if frame.precoded else grid
            grid[:, frame.data_rows] = data_grid * precoder
        return self.interpret(burst, self.channel.carry(burst.direction, burst.clients, grid, coherent))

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
