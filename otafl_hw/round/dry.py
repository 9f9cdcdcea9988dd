"""A link without radios, on which a round can be tried before any is opened."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch

from otafl_hw.build.parts import Parts, link_settings
from otafl_hw.config.schema import Config
from otafl_hw.round.link import Link
from otafl_hw.round.pool import ClientPool
from otafl_hw.round.server import LinkState
from phy.energy import mean_square
from phy.schemes.base import Outcome, Scheme
from phy.schemes.downlink import IdealDownlink
from phy.schemes.transfer import Transfer
from phy.seams.phy import Band, Size

NMSE = 1e-3
"""The normalised mean squared error that a codec is told to expect in a dry sum."""


class DrySum(Scheme):
    """A scheme that gives the exact mean, and predicts a small error. It gives ones if the symbols stay on hosts."""

    linear, oracle = False, True

    def __init__(self, exact: bool = False, sees_symbols: bool = True) -> None:
        self.exact, self._sees_symbols = exact, sees_symbols

    def send(self, transfer: Transfer) -> Outcome:
        weights = transfer.tensor(transfer.weights)
        mean = weights @ transfer.symbols if self._sees_symbols else torch.ones(transfer.size).to(weights)
        return Outcome(mean, transfer.weights, NMSE * mean_square(mean))


def dry_link(config: Config, parts: Parts, clients: ClientPool) -> Link:
    """Make a link that uses no radios, with an exact downlink. parts: with a `DrySum` for their scheme."""
    size = Size(config.network.clients, config.network.aps, config.network.antennas)
    phy: Any = _NoRadios(size)
    return Link(phy, link_settings(config), LinkState(clients, replace(parts, downlink=IdealDownlink())))


class _NoRadios:
    """A stand-in for a `Phy`, for rounds in which nothing goes on air."""

    def __init__(self, size: Size) -> None:
        self.size = size

    def band(self, direction: str, payload: int, coherence: float = np.inf) -> Band:
        return Band(tones=1, subband_tones=1, symbol_s=0.0)

    def start_round(self, index: int) -> None:
        pass

    def describe(self) -> dict[str, object]:
        return {}

    def forget_soundings(self) -> None:
        pass

    def recover(self) -> None:
        pass

    def now_s(self) -> None:
        return None
