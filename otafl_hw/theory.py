"""`ota.theory`: the publications' beam designs and convergence bounds, as functions."""

from typing import TYPE_CHECKING

import numpy as np

from phy.beams import design_beams
from phy.errors import InputError
from phy.seams.phy import KnownStatistics, Pilots
from phy.theory.bounds import (
    MrcUplink,
    beamforming_loss_bound,
    mrc_distance_bound,
    mrc_distance_floor,
    mrc_error_bound,
    mrc_loss_bound,
)
from phy.theory.closed_form import paper_constants
from phy.units import from_db

if TYPE_CHECKING:
    from otafl_hw.round.link import Link

__all__ = [
    "MrcUplink",
    "beamforming_loss_bound",
    "design_beams",
    "mrc_distance_bound",
    "mrc_distance_floor",
    "mrc_error_bound",
    "mrc_loss_bound",
    "mrc_uplink",
]


def mrc_uplink(link: "Link", parameters: int) -> MrcUplink:
    """The constants of the cell-free paper's Theorem 1 for an open link, whose clients all send `parameters` values."""
    if link.radios.are_shared:
        raise InputError("network.client_radios: the bound assumes a radio for each client; set it to null")
    phy, uplink = link.phy, link.settings.uplink
    clients, band = phy.size.clients, phy.band("uplink", -(-parameters // 2))
    if not isinstance(phy, KnownStatistics) or uplink.alpha is None or uplink.pilot_power_dbm is None:
        raise InputError("the bound needs `channel.model: rayleigh`, uplink.alpha and uplink.pilot_power_dbm")
    pilots = Pilots(from_db(uplink.pilot_power_dbm), uplink.csi, shared=True)
    estimator = phy.estimator(np.arange(clients), pilots, band)
    return MrcUplink(
        **paper_constants(estimator),
        clients=clients,
        parameters=parameters,
        noise_mw=estimator.noise_mw,
        alpha=uplink.alpha,
    )
