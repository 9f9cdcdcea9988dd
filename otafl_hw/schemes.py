"""`ota.schemes`: the built-in uplinks and downlinks, and the classes for writing your own."""

from phy.schemes.aligned import Aligned
from phy.schemes.base import Outcome, Scheme
from phy.schemes.baselines import Ideal, TruncatedInversion
from phy.schemes.context import Spoiled
from phy.schemes.digital.scheme import Digital
from phy.schemes.downlink import Downlink, IdealDownlink, Multicast
from phy.schemes.fsk_vote import FskVote
from phy.schemes.mmse import LocalMmse, Mmse
from phy.schemes.mrc import Mrc, PaperMrc
from phy.schemes.power_control import PowerControl
from phy.schemes.transfer import Transfer
from phy.seams.phy import BeamTarget, Chunk, Transmission

__all__ = [
    "Aligned",
    "BeamTarget",
    "Chunk",
    "Digital",
    "Downlink",
    "FskVote",
    "Ideal",
    "IdealDownlink",
    "LocalMmse",
    "Mmse",
    "Mrc",
    "Multicast",
    "Outcome",
    "PaperMrc",
    "PowerControl",
    "Scheme",
    "Spoiled",
    "Transfer",
    "Transmission",
    "TruncatedInversion",
]
