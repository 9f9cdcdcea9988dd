"""Which of the clients' replies are to be believed."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from otafl_hw.edge import messages as m
from otafl_hw.storage.tensors import Tensors

LARGEST = 1e30
MALFORMED = "its report is malformed"


@dataclass(frozen=True)
class Due:
    """What a command is to bring back."""

    like: Mapping[str, Tensor] = field(default_factory=dict)
    """The shape and type of each tensor."""
    lengths: Mapping[str, int | None] = field(default_factory=dict)
    """The vectors that it must make, with their lengths where these are known."""
    check: Callable[[Tensors], bool] = lambda tensors: True

    def flaw(self, reply: m.Reply, tensors: Tensors, audit: bool, longest: int) -> str | None:
        """audit: the vectors must come too. longest: the limit on their lengths."""
        if reply.fault:
            return reply.fault.message
        made = reply.done.lengths if reply.done else {}
        rows = {m.ROW + name: torch.empty(n, device="meta") for name, n in made.items() if audit}
        if not reply.done or _forms(tensors) != _forms({**self.like, **rows}):
            return f"{MALFORMED}: it has other tensors than are due"
        if any(name not in made or n not in (None, made[name]) for name, n in self.lengths.items()):
            return f"{MALFORMED}: a vector is missing, or of the wrong length"
        if max(made.values(), default=0) > longest:
            return f"it has a vector over the limit of {longest:,} values"
        huge = any(each.is_floating_point() and (each.abs() > LARGEST).any() for each in tensors.values())
        return f"{MALFORMED}: a figure is out of range" if huge or not self.check(tensors) else None


def outvoted(done: Mapping[int, m.Done]) -> dict[int, str]:
    """Who has other vectors than most. A tie goes to those who have fewer."""
    votes = Counter(frozenset(each.lengths.items()) for each in done.values())
    usual = dict(max(votes, key=lambda vectors: (votes[vectors], -len(vectors)), default=()))
    return {
        client: f"its vectors have {list(each.lengths.values())} values, and the others' {list(usual.values())}"
        for client, each in done.items()
        if each.lengths != usual
    }


def _forms(tensors: Mapping[str, Tensor]) -> dict[str, tuple[torch.Size, torch.dtype]]:
    return {name: (each.shape, each.dtype) for name, each in tensors.items()}
