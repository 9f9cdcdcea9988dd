"""Measures a lab's channels through the modem, and fits them with propagation paths for the simulator."""

from dataclasses import dataclass

import numpy as np

from otafl_hw.preflight.survey import Prober
from phy.errors import LinkError
from phy.seams.grid import used_bins
from phy.seams.phy import Burst, Pilots
from phy.settings import Direction, Ofdm
from phy.units import from_db
from phy.waveform.framed import FramedPhy
from sim_backend.channels.paths import Paths

STEP = 0.5
"""The spacing of the fitted paths' delays, in samples."""


@dataclass(frozen=True)
class Sounding:
    """The measured channels of one direction over several rounds, and the paths that were fitted to them."""

    response: np.ndarray
    """The frequency response, [rounds, clients, aps, antennas, tones]."""
    noise_mw: dict[str, float]
    """Each receiver's noise power on one subcarrier."""
    draws: list[Paths]
    """The fitted paths of each round."""


def sound(phy: FramedPhy, prober: Prober, direction: Direction, rounds: int) -> Sounding:
    """Measure the channels of one direction from pilots, once in each round, and fit paths to them."""
    config, size, uplink = prober.config, phy.size, direction == "uplink"
    senders, listeners = (prober.clients, prober.aps) if uplink else (prober.aps, prober.clients)
    power_mw = from_db(min(map(prober.power_dbm, senders))) / int(config.ofdm.tones)
    burst = Burst(direction, np.arange(size.clients), phy.band(direction, 1), Pilots(power_mw))
    readings = []
    for index in range(1, rounds + 1):
        phy.start_round(index)
        for _ in range(config.faults.retries + 1):
            if not (faults := (trace := phy.transmit(burst).trace()).verdict.faults):
                break
            phy.recover()
        else:
            lines = (f"{name}: {why}" for name, why in faults.items())
            raise LinkError(f"the {direction} could not be sounded: {'; '.join(lines)}")
        readings.append(trace.reading)
    # [rounds, listeners, their antennas, inputs, tones]
    channel = np.array([reading.channel for reading in readings])
    noise = np.mean([reading.noise for reading in readings], axis=0)
    # A simulated radio has one noise level. Scaling keeps each antenna's SNR.
    channel *= np.sqrt(noise.mean(1, keepdims=True) / noise)[:, :, None, None]
    by_link = channel.reshape(*channel.shape[:3], len(senders), -1, channel.shape[-1]).transpose(
        1, 3, 0, 2, 4, 5
    )
    arrivals = phy.channel.diagnostics()["radios"]  # type: ignore[attr-defined]
    fits = [
        _fit(
            links.reshape(len(senders), -1, links.shape[-1]),
            level / power_mw,
            config.ofdm,
            arrivals[name]["arrival_samples"],
        )
        for name, links, level in zip(listeners, by_link, noise.mean(1), strict=True)
    ]

    def by_client(values: np.ndarray) -> np.ndarray:
        """Reorder [listeners, senders, rounds * antennas, ...] as [rounds, clients, aps, antennas, ...]."""
        values = values.reshape(len(listeners), len(senders), rounds, size.antennas, -1)
        return values.transpose(2, 1, 0, 3, 4) if uplink else values.transpose(2, 0, 1, 3, 4)

    gains = by_client(np.array(fits))
    delays_s = STEP * np.arange(gains.shape[-1]) / config.ofdm.sample_rate_hz
    return Sounding(
        by_client(by_link),
        dict(zip(listeners, noise.mean(1).tolist(), strict=True)),
        [Paths(draw, delays_s) for draw in gains],
    )


def _fit(links: np.ndarray, noise: float, ofdm: Ofdm, arrival: float) -> np.ndarray:
    """Fit paths to one receiver's [senders, looks, tones]. Returns their gains, [senders, looks, paths].

    A look is one antenna in one round. The delays span one cyclic prefix, placed where it holds the most energy.
    Reweighted least squares keeps each link's paths few: spreading its energy over the whole prefix would add
    interference that the lab does not have.
    """
    bins = used_bins(ofdm)

    def ramps(delays: np.ndarray) -> np.ndarray:
        return np.exp(-2j * np.pi * np.outer(bins, delays) / ofdm.fft_size)

    candidates = arrival + np.arange(-ofdm.fft_size / 2, ofdm.fft_size / 2, STEP)
    spectrum = np.zeros((*links.shape[:2], len(candidates)), complex)
    spectrum[..., bins] = links * ramps(candidates[:1])[:, 0].conj()
    profiles = (abs(np.fft.ifft(spectrum)) ** 2).sum(1)
    paths = round(ofdm.cyclic_prefix / STEP) + 1
    start = np.convolve(profiles.sum(0), np.ones(paths) + 0.01 * np.hanning(paths), "valid").argmax()
    basis = ramps(candidates[start : start + paths])
    gram, gains = basis.conj().T @ basis, []
    for looks in links:
        matched, level = basis.conj().T @ looks.T, max(noise, 1e-5 * float(np.mean(abs(looks) ** 2)))
        powers = (abs(matched) ** 2).mean(1) / len(bins) ** 2
        for _ in range(30):
            root = np.sqrt(powers)[:, None]
            fitted = root * np.linalg.solve(root * gram * root.T + level * np.eye(paths), root * matched)
            powers = (abs(fitted) ** 2).mean(1)
        gains.append(fitted.T)
    return np.array(gains)
