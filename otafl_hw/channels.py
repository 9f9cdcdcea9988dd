"""The classes for writing a channel model of your own, and `save_channel` for writing a channel file."""

from sim_backend.channels.files import save_channel
from sim_backend.channels.paths import ChannelModel, Paths

__all__ = ["ChannelModel", "Paths", "save_channel"]
