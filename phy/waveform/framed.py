"""The `Phy` that sends each burst as an OFDM frame, and knows the channel only from the frames' pilots."""

from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import numpy as np
from torch import Tensor

from phy.errors import InputError
from phy.seams.air import ap_name, client_name
from phy.seams.grid import Arrival, FrameJob, GridChannel, PendingFrame, RadioControl, used_bins
from phy.seams.phy import OWN_PILOTS, Band, Burst, Interfered, Overhead, Size, Transmission, Verdict
from phy.seams.sharing import Marks, heard_shape, random_shape
from phy.settings import MAX_FRAMED_INPUTS, Direction, Ofdm
from phy.units import to_db
from phy.waveform.reader import FrameReader, Trace, mark_layout
from phy.waveform.receiver import FrameReading
from phy.waveform.timing import TimingBudget

FRESH_S = 0.2
"""For how long, beyond the round trip, the latest pilots can replace a new sounding."""
STILL = 0.05
"""The relative change under which a channel counts as still, so that its estimates are averaged."""
SMOOTHING = 0.3
"""The weight of a new estimate in that average."""
ON_BEAM = 0.1
"""The share of a client's precoded pilots that the sounding may leave unexplained before it counts as stale."""
ON_MARK = 0.02
"""The same share, for all the marks of a burst together."""
PILOT_REPEATS = 2
"""How many times a frame holds its pilots, for the rest of a round in which interference has destroyed a frame."""


@dataclass
class _LatestCsi:
    """One direction's latest channel estimate, with the sounding that it began with."""

    burst: Burst
    trace: Trace
    time_s: float
    """When pilots last confirmed the estimate."""


class FramedPhy(FrameReader):
    """A `Phy` over any `GridChannel`. It adds pilots to each burst, and reuses recent ones in place of a sounding."""

    def __init__(
        self, channel: GridChannel, size: Size, ofdm: Ofdm, timing: TimingBudget, device: str = "cpu"
    ) -> None:
        super().__init__(size, ofdm, device)
        self.channel, self.timing = channel, timing
        self._radios = channel if isinstance(channel, RadioControl) else None
        self._known: dict[Direction, _LatestCsi] = {}
        self._repeating: set[Direction] = set()
        self._heard: dict[int, np.ndarray] = {}
        """What each client heard of the latest beam pilot, unless it keeps that on its own host."""
        self._uplink: tuple[Burst, FrameReading] | None = None

    def band(self, direction: Direction, payload: int, coherence: float = np.inf) -> Band:
        return self.timing.band(
            self._ofdm,
            direction,
            coherence,
            min(self.size.clients, OWN_PILOTS) if direction == "uplink" else 1,
        )

    def start_round(self, index: int) -> None:
        self._known, self._repeating = {}, set()
        self.channel.start_round(index)

    def forget_soundings(self) -> None:
        self._known = {}

    def recover(self) -> None:
        self.forget_soundings()
        if self._radios:
            self._radios.recover()

    def take_restart(self) -> bool:
        return self._radios is not None and self._radios.take_restart()

    def has_room(self) -> bool:
        return self._radios is not None and self._radios.has_room()

    def now_s(self) -> float | None:
        return self.channel.now_s() if self._radios else None

    def transmit(self, burst: Burst, symbols: Tensor | None = None) -> Transmission:
        known = self._known.get(burst.direction)
        slipped = self._radios and self._radios.has_slipped(burst.direction)
        if known and (slipped or not np.array_equal(known.burst.clients, burst.clients)):
            known = None
        if (
            known
            and burst.is_sounding
            and self.channel.now_s() - known.time_s < FRESH_S + self.timing.round_trip_s
        ):
            trace = known.trace
            return Transmission(burst, Overhead(0, 0), lambda: trace)
        if burst.direction in self._repeating:
            burst = replace(burst, pilots=replace(burst.pilots, repeats=PILOT_REPEATS))
        wants_channel = burst.is_sounding or bool(burst.size and known)
        job, factors = FrameJob(burst, self._pilot_amplitude(burst), wants_channel), self._factors(burst)
        grid = self._grid(burst, symbols, factors)
        pending = self.channel.carry(burst.direction, burst.clients, grid, burst.is_sounding, job)
        if burst.sharing and burst.pilots.precoded and burst.pilots.csi == "perfect" and factors is not None:
            pending = replace(pending, arrival=partial(_with_pilots_truth, pending, burst, factors))
        arrived = partial(self._arrived, burst, pending, known, known.time_s if known else 0.0)
        return Transmission(burst, self._pilots(burst) + pending.overhead, cache(arrived))

    def overhead(self, burst: Burst) -> Overhead:
        """The pilots and preambles of as many bursts as the data needs. Beacons are not counted."""
        count = max(1, -(-burst.size // (burst.band.tones * (burst.band.max_symbols or 1))))
        preamble = Overhead(1, burst.pilots.power_mw * burst.band.tones) * self.channel.preamble_symbols
        return (self._pilots(replace(burst, size=-(-burst.size // count))) + preamble) * count

    def describe(self) -> dict[str, Any]:
        """The grid channel's facts, and each client's link budget as measured on the last uplink burst."""
        facts = self.channel.describe()
        if self._uplink:
            burst, reading = self._uplink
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
        """The links' gains and delays in the last uplink burst, and each radio's levels and offsets."""
        if not (self._uplink and self._radios):
            return {}
        burst, reading = self._uplink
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
        signals = self._radios.diagnostics()
        # A link's delay is its client's lateness less its AP's. The first AP is the reference.
        late = {ap_name(ap): (delays[0] - row).mean() for ap, row in enumerate(delays)}
        late |= {
            client_name(client): (column + (delays[:1] - delays).mean(1)).mean()
            for client, column in zip(burst.clients, delays.T, strict=True)
        }
        for name, samples in late.items():
            radio = signals["radios"][name]
            radio["timing_offset_samples"] = float(samples) - radio["clock_offset_samples"]
        # The pilots' SNR at one antenna: each client's at its best AP, and each AP's of its strongest client.
        snr = ((abs(reading.channel) ** 2).mean(3) / reading.noise[..., None]).mean(1) * burst.pilots.power_mw
        names = [*map(client_name, burst.clients), *map(ap_name, range(len(snr)))]
        for name, best in zip(names, [*snr.max(0), *snr.max(1)], strict=True):
            signals["radios"][name]["pilot_snr_db"] = to_db(float(best))
        return signals | {"tones_hz": tones_hz, "links": links}

    def close(self) -> None:
        self.channel.close()

    def _factors(self, burst: Burst) -> np.ndarray | None:
        """The whole precoder, [tones or 1, inputs]. None if there is none, or if its shape is made on other hosts."""
        if burst.precoder is None:
            return None
        precoder, shape = burst.precoder.numpy(force=True), burst.shape
        if shape is None:
            return precoder
        if shape.kind == "random":
            return precoder * random_shape(shape.key, burst.clients, burst.band.tones)
        if not self._heard:
            return None
        assert shape.delays is not None
        heard = np.stack([self._heard[client] for client in burst.clients.tolist()], axis=1)
        return precoder * heard_shape(shape.kind, heard, shape.delays, self.frequencies)

    def _grid(self, burst: Burst, symbols: Tensor | None, factors: np.ndarray | None) -> np.ndarray:
        frame = self.frame(burst)
        if frame.streams > MAX_FRAMED_INPUTS:
            raise InputError(
                f"a frame has pilots for at most {MAX_FRAMED_INPUTS} clients, and {frame.streams} were to send their "
                "own at once: let them take turns, or share pilots"
            )
        if burst.sharing:
            grid = frame.shared_grid(
                burst.sharing.pilot, mark_layout(burst).grid(np.arange(len(burst.clients)))
            )
        else:
            grid = frame.pilot_grid()
        grid *= np.float32(self._pilot_amplitude(burst))
        if factors is None:
            return grid
        data = None if symbols is None else symbols.numpy(force=True)
        return frame.carrying(grid, data, factors, burst.shape.limit_mw if burst.shape else np.inf)

    def _arrived(
        self, burst: Burst, pending: PendingFrame, known: _LatestCsi | None, planned_from_s: float
    ) -> Trace:
        """Wait for a frame, run the receiver, and update the latest channel estimate.

        known, planned_from_s: the estimate that the burst was planned from, and its time.
        """
        trace = self.interpret(burst, pending.arrival())
        if burst.direction == "downlink" and trace.arrival.bridged:  # APs that drift apart look like motion
            trace = replace(trace, verdict=replace(trace.verdict, coherence=np.inf))
        time_s = trace.arrival.time_s
        interfered = any(isinstance(why, Interfered) for why in trace.verdict.faults.values())
        if interfered:
            self._repeating.add(burst.direction)
        if burst.is_sounding and interfered:
            self._known.pop(burst.direction, None)
        elif burst.is_sounding:
            self._known[burst.direction] = _LatestCsi(burst, trace, time_s)
        elif burst.direction == "downlink" and not burst.size:
            hosted = trace.arrival.reports is not None
            self._heard = (
                {}
                if hosted
                else dict(zip(burst.clients.tolist(), trace.reading.channel[:, 0, 0], strict=True))
            )
        elif burst.sharing:
            if known and not burst.shape and (marks := trace.verdict.marks) and not interfered:
                known.time_s = time_s if _as_sounded(burst, marks, known.trace.reading) else -np.inf
        elif known and burst.direction == "downlink" and not interfered:
            known.time_s = time_s if _on_beam(burst, trace.reading, known.trace.reading) else -np.inf
        elif known and burst.direction == "uplink":
            trace = self._refresh(known, trace)
        if known and burst.size and self._radios and np.isfinite(planned_from_s):
            trace.verdict.metrics["sounding_delay_s"] = time_s - planned_from_s
        if burst.direction == "uplink" and not (burst.pilots.precoded or (interfered and self._uplink)):
            self._uplink = burst, trace.reading
        return trace

    def _refresh(self, known: _LatestCsi, trace: Trace) -> Trace:
        """Rotate each AP's frame back to its phase at the sounding, and update the estimate from its pilots."""
        reading, before = trace.reading, known.trace.reading.channel
        if (record := trace.arrival.record) is not None:
            products = (reading.channel * before.conj()).sum((1, 3))
            ap_rad = np.angle(products.sum(1))
            back = np.exp(-1j * ap_rad).astype(np.complex64)[:, None, None, None]
            reading = replace(reading, data=reading.data * back, channel=reading.channel * back)
            for ap, angle in enumerate(ap_rad.tolist()):
                if found := record["radios"].get(ap_name(ap)):  # so that a replay turns it too
                    found["sync"]["phase"] -= angle
            drift_rad = np.angle((products * back[..., 0, 0]).sum(0))
            trace.verdict.metrics["phase_drift_deg"] = float(np.degrees(drift_rad.std()))
        trace = replace(trace, reading=reading)
        if trace.verdict.faults.keys() <= known.trace.verdict.faults.keys():
            change = (abs(reading.channel - before) ** 2).sum((0, 1, 3))
            noise = (reading.error + known.trace.reading.error).sum((0, 1)) * before.shape[3]
            still = change < STILL * (abs(before) ** 2).sum((0, 1, 3)) + 2 * noise
            weight = np.where(still, SMOOTHING, 1)[:, None]
            channel = replace(reading, channel=before + weight * (reading.channel - before))
            known.trace = replace(trace, reading=channel, verdict=Verdict(trace.verdict.faults))
            known.time_s = trace.arrival.time_s
        return trace


def _on_beam(burst: Burst, seen: FrameReading, sounded: FrameReading) -> bool:
    """Whether each client's precoded pilots show the gain that the sounding predicted, up to a phase."""
    assert burst.precoder is not None
    promised = (sounded.channel[:, 0] * burst.precoder.numpy(force=True).T).sum(1)
    gains, noise = seen.channel[:, 0, 0], seen.error[:, 0, 0] * promised.shape[1]
    energy = (abs(gains) ** 2).sum(1)
    explained = abs((gains * promised.conj()).sum(1)) ** 2 / (abs(promised) ** 2).sum(1).clip(1e-300)
    return bool((energy - explained < ON_BEAM * energy + 2 * noise).all())


def _as_sounded(burst: Burst, marks: Marks, sounded: FrameReading) -> bool:
    """Whether the marks of precoded clients are what their sounding predicts, up to each AP's phase."""
    assert burst.precoder is not None
    precoder = np.broadcast_to(burst.precoder.numpy(force=True), (burst.band.tones, len(burst.clients)))
    promised = sounded.channel[:, :, marks.owner, marks.tone] * precoder[marks.tone, marks.owner]
    energy = (abs(promised) ** 2).sum()
    wrong = (
        energy + (abs(marks.values) ** 2).sum() - 2 * abs((marks.values * promised.conj()).sum((1, 2))).sum()
    )
    return bool(wrong <= ON_MARK * energy + 2 * promised.shape[1] * marks.noise.sum())


def _with_pilots_truth(pending: PendingFrame, burst: Burst, factors: np.ndarray) -> Arrival:
    """Wait for a frame, and turn the simulator's true channel of each client into that of each precoded pilot."""
    arrival = pending.arrival()
    assert arrival.channel is not None and burst.sharing is not None
    members = np.eye(burst.sharing.pilots, dtype=np.complex64)[burst.sharing.pilot]
    return replace(arrival, channel=arrival.channel @ (factors[..., None] * members))
