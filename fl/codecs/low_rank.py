"""The `low-rank` codec: each weight matrix as two thin factors, by one step of power iteration a round."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

from fl.codecs.base import Client, Codec, Server
from fl.errors import TaskError
from fl.vectors import Shapes, length_of

LEFT, RIGHT = "left", "right"
"""The factors P and Q, by the names under which the server stores them."""


@dataclass(frozen=True)
class LowRank(Codec):
    """Low-rank compression of each weight matrix, with error feedback. The estimate is P Q^T.

    M is a client's update of a matrix, plus its residual. The server broadcasts one factor, made orthonormal, and the
    other is the mean of the clients' answers: P of M Q, or Q of M^T P. What its last answer misses of M is a
    client's new residual. With `alternate`, a round finds one factor, in one sum. Otherwise it finds P and then Q.
    """

    rank: Annotated[int, Field(ge=1, le=10**6)] = 4
    alternate: bool = True

    def encode(self, update: Tensor, client: Client) -> Tensor:
        """Send nothing yet: a zero takes no airtime. The server's reply then reaches clients who sat out, too."""
        if len(update) != length_of(client.shapes):
            raise TaskError("uplink.codecs: `low-rank` cannot follow a codec that changes the length")
        if not any(map(self._shrinks, client.shapes)):
            return update
        client.state["residual"] = update + client.state.get("residual", 0)
        return update.new_zeros(1)

    def reply(self, mean: Tensor, server: Server) -> Tensor | None:
        sought, state = self._sought(server.round), server.state
        if not any(map(self._shrinks, server.shapes)) or server.stage == len(sought):
            return None
        given = _other(sought[server.stage])
        heights = self._heights(server.shapes, given)
        if server.stage:
            state[given] = mean
        elif given not in state:
            state[given] = mean.new_tensor(server.shared_rng.standard_normal(self.rank * sum(heights)))
        factors = self._factors(state[given], heights)
        state[given] = torch.cat([torch.linalg.qr(each).Q for each in factors]).flatten()
        return state[given]

    def answer(self, reply: Tensor, client: Client) -> Tensor:
        """One factor of each matrix. The round's last sum also carries the tensors that go whole."""
        sought = self._sought(client.round)
        side, is_last = sought[client.stage - 1], client.stage == len(sought)
        matrices, whole = self._split(client.state["residual"], client.shapes)
        matrices = matrices if side == LEFT else [matrix.T for matrix in matrices]
        bases = self._factors(reply, self._heights(client.shapes, _other(side)))
        factors = [matrix @ basis for matrix, basis in zip(matrices, bases, strict=True)]
        sent = torch.cat([*(factor.flatten() for factor in factors), *(whole if is_last else ())])
        if is_last:
            for matrix, factor, basis in zip(matrices, factors, bases, strict=True):
                matrix -= factor @ basis.T
            for each in whole:
                each.zero_()
        return sent

    def decode(self, mean: Tensor, server: Server) -> Tensor:
        estimate = mean.new_empty(length_of(server.shapes))
        matrices, whole = self._split(estimate, server.shapes)
        if not matrices:
            return mean
        state, side = server.state, self._sought(server.round)[-1]
        lengths = [self.rank * sum(self._heights(server.shapes, side)), *map(len, whole)]
        state[side], *received = mean.split(lengths)
        for each, values in zip(whole, received, strict=True):
            each[:] = values
        lefts, rights = (
            self._factors(state[each], self._heights(server.shapes, each)) for each in (LEFT, RIGHT)
        )
        for matrix, left, right in zip(matrices, lefts, rights, strict=True):
            matrix[:] = left @ right.T
        return estimate

    def _sought(self, round: int) -> tuple[str, ...]:
        """The factors that a round's sums find, in order."""
        if not self.alternate:
            return LEFT, RIGHT
        return (RIGHT,) if round % 2 else (LEFT,)

    def _shrinks(self, shape: tuple[int, ...]) -> bool:
        """Whether factoring makes a tensor smaller. It is read as a matrix of its first axis by all the others."""
        return len(shape) > 1 and self.rank * (shape[0] + math.prod(shape[1:])) < math.prod(shape)

    def _heights(self, shapes: Shapes, side: str) -> list[int]:
        """The number of rows that one factor has, for each matrix that is factored."""
        return [shape[0] if side == LEFT else math.prod(shape[1:]) for shape in filter(self._shrinks, shapes)]

    def _split(self, values: Tensor, shapes: Shapes) -> tuple[list[Tensor], list[Tensor]]:
        """Split a vector [d] into views: the matrices that are factored, and the tensors that are sent whole."""
        parts = list(zip(values.split(list(map(math.prod, shapes))), shapes, strict=True))
        matrices = [part.view(shape[0], -1) for part, shape in parts if self._shrinks(shape)]
        return matrices, [part for part, shape in parts if not self._shrinks(shape)]

    def _factors(self, values: Tensor, heights: list[int]) -> Sequence[Tensor]:
        return values.reshape(-1, self.rank).split(heights)


def _other(side: str) -> str:
    return RIGHT if side == LEFT else LEFT
