"""`ota.codecs`: what a codec is written with."""

from fl.codecs.base import Client, Codec, Server

__all__ = ["Client", "Codec", "Server"]
