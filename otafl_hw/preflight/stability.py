"""Measures how long the radios' phase stays stable, from tones that are repeated at equal intervals."""

import math
from collections import deque
from dataclasses import dataclass

import numpy as np
from scipy.optimize import nnls

from otafl_hw.hardware.node.radio import rotation
from otafl_hw.preflight.survey import Prober, Survey, Tone
from phy.errors import LinkError

BURSTS = 48
PERIOD_S = {"shared": 0.07, "gpsdo": 0.07, "free": 0.025}
"""The interval of the tones, by `clock`: long enough to show the phase's wander, but not for it to wrap."""
AHEAD_S = 0.25
"""How far ahead the tones are ordered, beyond the lead time and the hosts' own delays."""
LAGS = np.array([1, 2, 4])
"""The lags, in periods, at which the phase's second differences are taken."""
HOLD_DEG = 20
"""The RMS phase error, over both radios of a link, up to which the phase counts as stable.

The receiver makes up for part of such an error, when it fits its combiner again.
"""
LONGEST_S = 60.0


@dataclass(frozen=True)
class Walk:
    """The random walks of phase and frequency on one link, which are those of its two oscillators together."""

    phase_rad2_s: float
    frequency_hz2_s: float
    drift_rad_s: float
    """The steady rotation under a shared clock, which no sounding removes. It is 0 under other clocks."""

    def error_rad2(self, delay_s: np.ndarray) -> np.ndarray:
        """The error variance of a phase that is extrapolated over this delay from two soundings."""
        return _terms(delay_s) @ [self.phase_rad2_s, self.frequency_hz2_s] + (self.drift_rad_s * delay_s) ** 2

    @property
    def holds_s(self) -> float:
        """The longest delay over which the phase error stays within HOLD_DEG."""
        delays_s = np.geomspace(1e-4, LONGEST_S, 500)
        return float(delays_s[self.error_rad2(delays_s) <= np.radians(HOLD_DEG) ** 2].max(initial=0))


@dataclass(frozen=True)
class Stability:
    """The measured phase of each client over time, and the walks fitted to each client and to all together."""

    period_s: float
    phases_rad: dict[str, np.ndarray]
    """Each client's phase at its best AP, with the steady rotation removed."""
    walks: dict[str, Walk]
    pooled: Walk


def _terms(delay_s: np.ndarray) -> np.ndarray:
    """The variance of the phase's second difference at these delays, for unit walks of phase and of frequency."""
    return np.stack([2 * delay_s, 2 / 3 * (2 * np.pi) ** 2 * delay_s**3], axis=-1)


def measure_stability(prober: Prober, found: Survey) -> Stability:
    """Track each client's phase at its best AP, and fit the random walks of its phase and frequency."""
    best = {
        name: max((link for link in found.tones if link[0] == name), key=lambda link: found.tones[link].snr)
        for name in prober.clients
    }
    tones = {name: found.tones[link] for name, link in best.items()}
    period_s, seen = _repeat_tones(prober, {name: ap for name, (_, ap) in best.items()}, tones)
    return _fit_walks(prober, period_s, seen, tones)


def _repeat_tones(
    prober: Prober, best_ap: dict[str, str], surveyed: dict[str, Tone]
) -> tuple[float, dict[str, np.ndarray]]:
    """Have all clients send BURSTS tones at once, each on its own frequency, with its phase tied to device time.

    Returns their period in seconds, and each client's phasors at its best AP: [BURSTS, antennas], NaN where lost.
    """
    lab, rate, clients = prober.lab, prober.rate, prober.clients
    cycles = 0.02 + 0.3 * (np.arange(len(clients)) + 0.5) / len(clients)
    shifted = cycles + np.array([surveyed[name].offset_hz for name in clients]) / rate
    hosts = prober.config.hosts
    period = max(
        round(PERIOD_S[prober.config.clock] * rate), prober.length + round(1.2 * hosts.turnaround_s * rate)
    )
    ahead = math.ceil(
        (AHEAD_S + hosts.planning_s + prober.config.usrp.lead_time_s + lab.time_doubt_s) * rate / period
    )
    taper = np.hanning(prober.count).astype(np.float32)
    seen = {
        name: np.full((BURSTS, prober.roles[best_ap[name]].antennas), np.nan, complex) for name in clients
    }
    queued: deque[tuple[int, int]] = deque()

    def read_oldest() -> None:
        index, ticket = queued.popleft()
        exchange, start = lab.result(ticket), first + index * period + prober.margin
        for name, mixer in zip(clients, rotation(-shifted, start, prober.count), strict=True):
            if name not in exchange.faults and best_ap[name] in exchange.captures:
                seen[name][index] = exchange.captures[best_ap[name]] @ (mixer * taper)

    sending = dict.fromkeys(clients, prober.length)
    first = lab.next_tick(sending) + period
    for index in range(BURSTS):
        if len(queued) > ahead:
            read_oldest()
        if (tick := first + index * period) >= lab.next_tick(sending):
            tones = zip(clients, rotation(cycles, tick, prober.length), strict=True)
            emissions = {name: prober.emission(name, tick, tone) for name, tone in tones}
            queued.append((index, lab.order({**emissions, **prober.windows(prober.aps, tick)})))
    while queued:
        read_oldest()
    return period / rate, seen


def _fit_walks(
    prober: Prober, period_s: float, seen: dict[str, np.ndarray], surveyed: dict[str, Tone]
) -> Stability:
    """Fit the walks to the second differences of each client's phase, less the share of the receiver's noise."""
    shared = prober.config.clock == "shared"
    phases, variances, drifts = {}, {}, {}
    for name, values in seen.items():
        tone = surveyed[name]
        steps = (values[1:] * values[:-1].conj()).sum(1)
        bends = np.angle(steps[1:] * steps[:-1].conj())
        # A longer lag's second difference is a triangular sum of the shortest one's, so nothing wraps.
        longer = [np.convolve(bends, np.convolve(np.ones(lag), np.ones(lag)), "valid") for lag in LAGS]
        if all(np.isfinite(each).any() for each in longer):
            noise = 6 * 0.75 / (tone.snr * prober.count)
            variances[name] = np.array([max(np.nanmean(each**2) - noise, 1e-12) for each in longer])
            drifts[name] = shared * (np.angle(np.nansum(steps)) / period_s + 2 * np.pi * tone.offset_hz)
            turns = np.unwrap(np.nan_to_num(np.angle(steps / np.nansum(steps))))
            phases[name] = np.cumsum([0, *(turns - turns.mean())])

    def fit(variance: np.ndarray, drift_rad_s: float) -> Walk:
        phase, frequency = nnls(_terms(LAGS * period_s) / variance[:, None], np.ones(len(LAGS)))[0]
        return Walk(float(phase), float(frequency), float(drift_rad_s))

    if not variances:
        raise LinkError("too many tones were late to measure the phase: raise usrp.lead_time_s")
    pooled = fit(np.mean([*variances.values()], 0), np.mean(np.square([*drifts.values()])) ** 0.5)
    return Stability(
        period_s, phases, {name: fit(variances[name], drifts[name]) for name in variances}, pooled
    )
