"""`ota.algorithms`: the built-in algorithms, and the classes for writing your own."""

from fl.algorithms import Algorithm, FedAvg, FedProx, Scaffold, Server
from fl.data.samples import Batch
from fl.local import Client, Trainer

__all__ = ["Algorithm", "Batch", "Client", "FedAvg", "FedProx", "Scaffold", "Server", "Trainer"]
