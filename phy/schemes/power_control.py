"""The `power-control` uplink: the powers of least error, at the price of a bias against weak clients."""

import numpy as np

from phy.beams import beam_gains, uplink_beam
from phy.schemes.aligned import Aligned
from phy.schemes.transfer import Transfer
from phy.seams.phy import BeamTarget, Transmission


class PowerControl(Aligned):
    """Power control for the least MSE: in each sub-band weak clients send at full power, and the rest invert.

    Several antennas are first joined into one, by the unbiased beam. The receiver is that of `Aligned`.
    """

    steers = unbiased = False

    def __init__(self) -> None:
        super().__init__(noise_limit=None)

    def launch(self, transfer: Transfer) -> list[Transmission]:
        channel, noise_mw = transfer.sound()
        weights, budgets, level = transfer.weights, transfer.budgets, np.sqrt(transfer.energy)
        beam, _ = uplink_beam("unbiased", channel, weights, budgets, transfer.context.rng)
        gain = beam_gains(beam, channel)
        reach = np.sqrt(budgets) * abs(gain)
        factor = receive_factor(reach * level, weights * level, noise_mw)[:, None]
        shares = np.minimum(weights, factor * reach)
        aim = BeamTarget(transfer.tensor(factor * beam), transfer.tensor(shares))
        return [transfer.transmit(shares / (factor * gain), aim)]


def receive_factor(reach: np.ndarray, wanted: np.ndarray, noise: float) -> np.ndarray:
    """The receiver's scale c of least MSE, which minimises sum_k max(0, wanted_k - c reach_k)^2 + c^2 noise.

    reach: [subbands, clients], the amplitudes that arrive at full power. wanted: [clients]. Returns [subbands].
    """
    weakest_first = np.argsort(reach / wanted, axis=1)
    reach = np.take_along_axis(reach, weakest_first, 1)
    return ((reach * wanted[weakest_first]).cumsum(1) / (noise + (reach**2).cumsum(1))).max(1)
