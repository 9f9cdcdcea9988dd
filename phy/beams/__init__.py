"""Beams and powers for the multicast downlink and the phase-aligned uplink.

A link's gain is conj(h) @ w. Channels are [bands, clients, antennas], and the antennas belong to `aps`
equal consecutive groups. A budget limits the mean over bands, so power may move between bands.
"""

from phy.beams.design import Design, design_beams
from phy.beams.joint import Beams, joint_beams, objective
from phy.beams.links import beam_gains, downlink_beam, uplink_beam

__all__ = [
    "Beams",
    "Design",
    "beam_gains",
    "design_beams",
    "downlink_beam",
    "joint_beams",
    "objective",
    "uplink_beam",
]
