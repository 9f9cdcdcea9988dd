"""`ota.codecs`: the built-in codecs, and the classes for writing your own."""

from fl.codecs.base import Client, Codec, Server
from fl.codecs.low_rank import LowRank
from fl.codecs.private import Private
from fl.codecs.sign import Sign
from fl.codecs.sparse import SparseProjection
from fl.codecs.top_k import TopK

__all__ = ["Client", "Codec", "LowRank", "Private", "Server", "Sign", "SparseProjection", "TopK"]
