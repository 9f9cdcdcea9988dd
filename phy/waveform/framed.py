"""A Phy that knows only what its frames' pilots show."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from phy.seams.air import ap_name, client_name
from phy.seams.grid import GridChannel, Radios, used_bins
from phy.seams.phy import Burst, Overhead, Size, Transmission
from phy.settings import Ofdm
from phy.units import to_db
from phy.waveform.reader import FrameReader
from phy.waveform.receiver import fit_phases


class FramedPhy(FrameReader):
    def __init__(self, channel: GridChannel, size: Size, ofdm: Ofdm, device: str = "cpu") -> None:
        super().__init__(size, ofdm, device)
        self.channel = channel
        self._sounded: Transmission | None = None
        self._uplink: Transmission | None = None

    def start_round(self, index: int) -> None:
        self._sounded = None
        self.channel.start_round(index)

    def recover(self) -> None:
        self._sounded = None
        if isinstance(self.channel, Radios):
            self.channel.recover()

    def transmit(self, burst: Burst, symbols: Tensor | None = None) -> Transmission:
        sounded, self._sounded = self._sounded, None
        if burst.size:
            sent = self._send(burst, sounded is not None, symbols)
            if sounded and sounded.burst.direction == burst.direction and isinstance(self.channel, Radios):
                sent.metrics.update(self._drift(sounded, sent))
        else:
            sent = self._sounded = self._sound(burst)
        if burst.direction == "uplink":
            self._uplink = sent
        return sent

    def overhead(self, burst: Burst) -> Overhead:
        """Of as many bursts as the data needs. Beacons are left out, since the clock sets their number."""
        most = burst.band.tones * self._ofdm.burst_symbols
        count = max(1, -(-burst.size // most))
        preamble = Overhead(1, burst.pilots.power_mw * burst.band.tones) * self.channel.preamble_symbols
        return (self._pilots(replace(burst, size=-(-burst.size // count))) + preamble) * count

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
        return replace(second, overhead=first.overhead + second.overhead, faults=faults)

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

    def _send(self, burst: Burst, coherent: bool, symbols: Tensor | None = None) -> Transmission:
        frame = self._frame(burst)
        grid = frame.pilot_grid() * np.float32(self._pilot_amplitude(burst))
        if symbols is not None and burst.precoder is not None:
            precoder = burst.precoder.numpy(force=True).T[:, None]
            data = torch.nn.functional.pad(symbols, (0, frame.data_symbols * frame.tones - burst.size))
            data_grid = data.numpy(force=True).reshape(len(data), -1, frame.tones)
            grid = grid * precoder if frame.precoded else grid
            grid[:, frame.data_rows] = data_grid * precoder
        return self.interpret(burst, self.channel.carry(burst.direction, burst.clients, grid, coherent))
