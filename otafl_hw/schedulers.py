"""`ota.schedulers`: the built-in schedulers, and what they are written with."""

from fl.schedulers import Largest, Random, Round, Scheduler

__all__ = ["Largest", "Random", "Round", "Scheduler"]
