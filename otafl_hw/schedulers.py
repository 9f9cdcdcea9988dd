"""`ota.schedulers`: the built-in schedulers, and the classes for writing your own."""

from fl.schedulers import BestChannel, Largest, Random, Round, Scheduler
from otafl_hw.selection import ErrorTarget

__all__ = ["BestChannel", "ErrorTarget", "Largest", "Random", "Round", "Scheduler"]
