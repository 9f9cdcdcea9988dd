"""The beam designs and the bounds, as functions."""

from phy.beams import design_beams
from phy.theory.bounds import (
    MrcUplink,
    beamforming_loss_bound,
    mrc_distance_bound,
    mrc_distance_floor,
    mrc_error_bound,
    mrc_loss_bound,
)

__all__ = [
    "MrcUplink",
    "beamforming_loss_bound",
    "design_beams",
    "mrc_distance_bound",
    "mrc_distance_floor",
    "mrc_error_bound",
    "mrc_loss_bound",
]
