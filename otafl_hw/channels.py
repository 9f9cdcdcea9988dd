"""What a channel model of your own is written with."""

from sim_backend.channels.files import save_channel
from sim_backend.channels.paths import ChannelModel, Paths

__all__ = ["ChannelModel", "Paths", "save_channel"]
