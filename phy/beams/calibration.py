"""Reciprocity calibration of the radios' RF chains, from one sounding each way of a reciprocal channel.

With t and r a chain's transmit and receive gains and p its oscillator's phase, let c = (t / r) exp(2jp). On each
subcarrier, the uplink from client k to antenna a, divided by the downlink, is then c_k / c_a. Each c is taken to be
one complex gain and one delay.
"""

from dataclasses import dataclass

import numpy as np

ROUNDS = 8
"""How often the clients and the antennas are fitted in turn."""
STRONG_SNR = 100
"""The SNR above which links count alike in a fit."""
STEPS_A_SAMPLE = 4
"""The candidate delays that are tried within one sample."""


@dataclass(frozen=True)
class Chains:
    """Some RF chains' calibration factors, c = gain exp(-2j pi frequency delay). A gain of 0 marks an unknown one."""

    gains: np.ndarray
    delays: np.ndarray
    """Each chain's delay in samples: [chains]."""

    def over(self, frequencies: np.ndarray) -> np.ndarray:
        """The factors c on each subcarrier: [tones, chains]. frequencies: in cycles a sample."""
        return self.gains * np.exp(-2j * np.pi * np.outer(frequencies, self.delays))


def balance(up: np.ndarray, down: np.ndarray, noise: float) -> np.ndarray:
    """A factor for each link, [clients, antennas], under which all strong links count alike in a fit.

    Otherwise each client would be tied to its nearest AP alone. noise: the variance in the channels' estimates.
    """
    return (abs(up * down).mean(0) + STRONG_SNR * noise) ** -0.5


def calibrate(up: np.ndarray, down: np.ndarray, frequencies: np.ndarray) -> Chains:
    """The antennas' chains, up to a factor that all share. up, down: the channels, [tones, clients, antennas].

    Clients and antennas are fitted in turn, starting from the antenna that hears best.
    """
    strongest = (abs(down) ** 2).sum((0, 1)).argmax()
    antennas = Chains(np.eye(down.shape[2], dtype=complex)[strongest], np.zeros(down.shape[2]))
    for _ in range(ROUNDS):
        clients = client_chains(up, down, antennas, frequencies).over(frequencies)
        antennas = fit_chains(down * clients[..., None], up * (clients != 0)[..., None], frequencies)
    return antennas


def client_chains(up: np.ndarray, down: np.ndarray, antennas: Chains, frequencies: np.ndarray) -> Chains:
    """Fit the clients' calibration factors, given the antennas'. up, down: [tones, clients, antennas]."""
    known = antennas.over(frequencies)[:, None]
    return fit_chains((up * known).mT, (down * (known != 0)).mT, frequencies)


def fit_chains(seen: np.ndarray, sent: np.ndarray, frequencies: np.ndarray) -> Chains:
    """Fit seen = c sent for each chain. Both are [tones, links, chains].

    Both hold noise, so the magnitude is the ratio of their energies, which noise in neither shrinks.
    """
    products = (seen * sent.conj()).sum(1)
    period = 1 / np.diff(frequencies).min()
    delays = best_delays(products, frequencies, np.arange(-period / 2, period / 2, 1 / STEPS_A_SAMPLE))
    turned = (products * np.exp(2j * np.pi * np.outer(frequencies, delays))).sum(0)
    energies = [(abs(each) ** 2).sum((0, 1)) for each in (seen, sent)]
    magnitudes = np.sqrt(energies[0] / energies[1].clip(1e-300)) * (turned != 0)
    return Chains(magnitudes * np.exp(1j * np.angle(turned)), delays)


def best_delays(values: np.ndarray, frequencies: np.ndarray, candidates: np.ndarray) -> np.ndarray:
    """For each column of values [tones, chains], the delay at which they add up best, refined between candidates."""
    sums = abs(np.exp(2j * np.pi * np.outer(candidates, frequencies)) @ values)
    best, columns = sums.argmax(0).clip(1, len(candidates) - 2), np.arange(values.shape[1])
    before, peak, after = (sums[best + step, columns] for step in (-1, 0, 1))
    between = ((after - before) / (2 * (2 * peak - before - after)).clip(1e-300)).clip(-1, 1)
    return candidates[best] + between * (candidates[1] - candidates[0])
