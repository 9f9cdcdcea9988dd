"""What the server's code gets in place of the tensors that stay on the clients' hosts."""

from typing import Any, Self

import torch
from torch import Tensor

from phy.errors import InputError


class Held(Tensor):
    """Rows [clients, n] that stay on the hosts, under a label. They are NaN here, unless the run is audited."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    label: str

    @classmethod
    def of(cls, label: str, rows: Tensor) -> Self:
        held = rows.as_subclass(cls)
        held.label = label
        return held

    def to(self, *_: Any, **__: Any) -> Self:
        return self

    def clone(self, **_: Any) -> Self:
        return self

    def split(self, *_: Any) -> tuple[Self]:
        return (self,)


def label_of(rows: Tensor) -> str:
    assert isinstance(rows, Held)
    return rows.label


class Unseen(Tensor):
    """What a scheduler gets in place of updates that stay on the hosts."""

    @classmethod
    def __torch_function__(cls, *_: object, **__: object) -> None:
        raise InputError(
            "training.scheduler: it reads the updates, which stay on the clients' hosts. "
            "Use `round.norms`, or set edge.audit: true"
        )
