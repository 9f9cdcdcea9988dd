"""The receiver of the phase-aligned uplink, for clients that all send one common pilot.

The pilot shows the sum of all clients' gains through the beam, on each subcarrier. Each client also sends a *mark*, a
few resource elements of its own, which show its own gain.
"""

from dataclasses import dataclass

import numpy as np
from torch import Tensor

from phy.schemes.base import Outcome
from phy.schemes.client_correlation import client_correlation, extremes
from phy.schemes.transfer import Transfer
from phy.seams.phy import Chunk, Transmission
from phy.seams.sharing import Marks

MARK_TONES = 2
"""The fewest subcarriers in a client's mark, in a data burst."""
LOST, SIGMAS = 0.3, 4
"""A client whose marks bring less than this share of its weight, by so many standard errors, is missing."""
NEWTON_STEPS, RIDGE = 6, 1e-4
"""The iterations of `ap_turns`, and its regularisation relative to the APs' mean energy."""


@dataclass(frozen=True)
class Alignment:
    """How well a burst's clients were aligned, as energies in the sum."""

    signal: float
    misalignment: float
    noise: float
    drift: float
    """The share of the clients' own energies that is in error because each has turned as a whole."""


def combine(transfer: Transfer, sent: Transmission) -> tuple[Outcome, Alignment]:
    """Combine by the designed beam, z = w^H y, after correcting it by the common pilot.

    The pilot sets each AP's phase and each subcarrier's level. The marks show misalignment, and who is missing.
    """
    aim, energy, aps = sent.burst.aimed(), transfer.energy, transfer.context.phy.size.aps
    gains = aim.gains.real.mean(0).double().cpu().numpy()
    transfer.wait_for(sent)
    turns: list[np.ndarray] = []
    noise = np.zeros(1)

    def receiver(chunk: Chunk) -> Tensor:
        beam, common = aim.beam[chunk.subband].unflatten(1, (aps, -1)), chunk.channel[..., 0]
        parts = (beam.conj() * common.view(beam.shape)).sum(2)
        if not turns:
            turns.append(ap_turns(parts[: len(aim.beam)].T.numpy(force=True).astype(complex) / gains.sum()))
        turned = transfer.tensor(turns[0])
        beam = (beam * turned.conj()[:, None]).flatten(1)
        level = (parts @ turned) / gains.sum()
        variance = beam.abs().square() @ chunk.error[0].diagonal(dim1=1, dim2=2).real.flatten()
        spread = (level - 1).abs().square().mean()
        # The level is followed only as far as it varies by more than its own noise.
        level = 1 + (level - 1) * (1 - variance / gains.sum() ** 2 / spread.clamp(min=1e-20)).clamp(min=0)
        beam = beam * (level / level.abs().square().clamp(min=LOST))[:, None]
        noise[0] += float(chunk.share @ (beam.abs().square() @ chunk.noise_mw))
        return transfer.ap_outputs(beam, chunk)

    estimate = transfer.sum_aps(transfer.gather(sent, receiver))
    stray = drift = np.zeros(len(gains))
    if marks := transfer.marks(sent):
        parts, variance = through_beam(marks, aim.beam.numpy(force=True).conj())
        seen = turns[0] @ parts
        mean, doubt = marks.mean(seen), marks.mean(variance) / marks.counts.clip(1)
        lost = (
            (marks.counts > 0) & (abs(mean) < LOST * gains) & (SIGMAS**2 * doubt < (1 - LOST) ** 2 * gains**2)
        )
        transfer.blame(lost, "its mark did not arrive through the beam")
        stray = marks.mean(abs(seen - gains[marks.owner]) ** 2 - variance)
        drift = (abs(mean - gains) ** 2 - doubt) * (marks.counts > 0)
    misalignment, wanted = max(float(stray @ energy), 0), extremes(transfer.weights, energy)
    mix = client_correlation(estimate, extremes(gains, energy) + noise[0], len(gains))
    bias = max(float(extremes(gains - transfer.weights, energy) @ mix), 0)
    mse = bias + noise[0] + max(mix[0], 0) * misalignment
    outcome = Outcome(estimate, gains, mse, float(noise[0]), independent_mse=bias + noise[0] + misalignment)
    signal = float(max(wanted[0], wanted @ mix))
    return outcome, Alignment(signal, misalignment, float(noise[0]), float(drift @ energy / wanted[0]))


def through_beam(marks: Marks, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Combine the marks at each AP, with the antenna weights [tones, antennas].

    Returns each AP's output [aps, elements], and the noise variance of their sum [elements].
    """
    weights = weights[marks.tone].T.reshape(marks.values.shape)
    return (weights * marks.values).sum(1), ((abs(weights) ** 2).sum(1) * marks.noise).sum(0)


def ap_turns(parts: np.ndarray, start: np.ndarray | None = None) -> np.ndarray:
    """Fit a phase correction to each AP: the phasors u [aps] for which u @ parts [aps, n] is nearest to 1.

    It takes Gauss-Newton steps. With a `start`, only the magnitude is fitted, for clients whose phases are unknown.
    """
    gram, by_magnitude = parts.conj() @ parts.T, start is not None
    ridge = RIDGE * (np.trace(gram).real / len(parts) + 1e-300) * np.eye(len(parts))
    if start is None:
        start = 1 + np.linalg.solve(gram + ridge, parts.conj() @ (1 - parts.sum(0)))
    phases = np.angle(start)
    for _ in range(NEWTON_STEPS):
        turned = np.exp(1j * phases)[:, None] * parts
        total = turned.sum(0)
        if by_magnitude:
            slopes, miss = (1j * turned * np.exp(-1j * np.angle(total))).real, 1 - abs(total)
        else:
            slopes, miss = 1j * turned, 1 - total
        phases += np.linalg.solve((slopes.conj() @ slopes.T).real + ridge, (slopes.conj() @ miss).real)
    return np.exp(1j * phases)
