"""Refuses set-ups in which a client's data would bypass a codec that conceals its update, such as `private`."""

from fl.algorithms import Algorithm
from fl.clients import Method
from fl.errors import TaskError
from fl.learner import Learner
from fl.schedulers import Scheduler


def refuse_leaks(method: Method, learner: Learner, scheduler: Scheduler | None = None) -> None:
    """Raise TaskError if the model's buffers, the algorithm or the scheduler would reveal what a codec conceals."""
    if not method.conceals:
        return
    found, algorithm = [], type(method.algorithm)
    if learner.payload.statistics or learner.payload.counters():
        found.append("the model has buffers that training changes, as BatchNorm does: use GroupNorm")
    if algorithm.sends or algorithm.answer is not Algorithm.answer:
        found.append(f"training.algorithm: {algorithm.__name__} has a `send` or an `answer` of its own")
    if scheduler and type(scheduler).select is not Scheduler.select:
        found.append(f"training.scheduler: {type(scheduler).__name__} selects after it has seen the updates")
    if found:
        raise TaskError("\n  ".join(["uplink.codecs: these would reveal what the codec conceals:", *found]))
