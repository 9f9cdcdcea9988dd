"""Checks the edge clients' replies against what each order must bring back, and against one another."""

from collections import Counter
from collections.abc import Mapping

import torch
from torch import Tensor

from otafl_hw.edge import messages as m
from otafl_hw.round.messages import Expected
from otafl_hw.storage.tensors import Tensors

LARGEST = 1e30
"""A reply whose tensors hold a larger magnitude than this is malformed."""
MALFORMED = "its report is malformed"


def flaw(
    reply: m.CommandReply, tensors: Tensors, expected: Expected, audit: bool, longest: int
) -> str | None:
    """Why a reply is not what its order must bring back; None if it is.

    audit: the vectors must come too. longest: the limit on their lengths.
    """
    if reply.fault:
        return reply.fault.message
    made = _lengths(reply.done) if reply.done else {}
    rows = {m.ROW + name: torch.empty(n, device="meta") for name, n in made.items() if audit}
    if not reply.done or _forms(tensors) != _forms(expected.tensors | rows):
        return f"{MALFORMED}: it has other tensors than are due"
    if any(name not in made or n not in (None, made[name]) for name, n in expected.lengths.items()):
        return f"{MALFORMED}: a vector is missing, or of the wrong length"
    if max(made.values(), default=0) > longest:
        return f"it has a vector over the limit of {longest:,} values"
    huge = any(each.is_floating_point() and (each.abs() > LARGEST).any() for each in tensors.values())
    return f"{MALFORMED}: a figure is out of range" if huge or not expected.check(tensors) else None


def outvoted(done: Mapping[int, m.Done]) -> dict[int, str]:
    """The clients whose vectors differ in name or length from the majority's, each with the reason.

    A tie goes to the clients that have fewer vectors.
    """
    lengths = {client: _lengths(each) for client, each in done.items()}
    votes = Counter(frozenset(each.items()) for each in lengths.values())
    usual = dict(max(votes, key=lambda vectors: (votes[vectors], -len(vectors)), default=()))
    return {
        client: f"its vectors have {list(each.values())} values, and the others' {list(usual.values())}"
        for client, each in lengths.items()
        if each != usual
    }


def _lengths(done: m.Done) -> dict[str, int]:
    return {name: each.length for name, each in done.vectors.items()}


def _forms(tensors: Mapping[str, Tensor]) -> dict[str, tuple[torch.Size, torch.dtype]]:
    return {name: (each.shape, each.dtype) for name, each in tensors.items()}
