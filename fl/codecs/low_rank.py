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

Shapes = Sequence[tuple[int, ...]]


@dataclass(frozen=True)
class LowRank(Codec):
    """Low-rank compression of each weight matrix, with error feedback.

    M is a client's update of a matrix, plus its residual. The estimate is P Q^T, from three sums:

    0. The tensors that go whole. The server replies with the last round's Q, so that no client holds a stale one.
    1. M Q. The server replies with P, the orthonormalised mean.
    2. M^T P, whose mean is the new Q. The client stores M - P P^T M.
    """

    rank: Annotated[int, Field(ge=1, le=10**6)] = 4

    def encode(self, update: Tensor, client: Client) -> Tensor:
        if len(update) != sum(map(math.prod, client.shapes)):
            raise TaskError("uplink.codecs: `low-rank` cannot follow a codec that changes the length")
        total = client.state["residual"] = update + client.state.get("residual", 0)
        whole = self._split(total, client.shapes)[1]
        sent = torch.cat(whole) if whole else total.new_zeros(1)
        for each in whole:
            each.zero_()
        return sent

    def reply(self, mean: Tensor, server: Server) -> Tensor | None:
        state, (rows, columns) = server.state, self._sides(server.shapes)
        if server.stage == 0:
            state["whole"] = mean
            if not rows:
                return None
            if "right" not in state:
                state["right"] = mean.new_tensor(server.shared_rng.standard_normal(self.rank * sum(columns)))
            return self._orthonormal(state["right"], columns)
        if server.stage == 1:
            state["left"] = self._orthonormal(mean, rows)
            return state["left"]
        return None

    def answer(self, reply: Tensor, client: Client) -> Tensor:
        matrices = self._split(client.state["residual"], client.shapes)[0]
        rows, columns = self._sides(client.shapes)
        if client.stage == 1:
            rights = self._factors(reply, columns)
            return torch.cat(
                [matrix @ right for matrix, right in zip(matrices, rights, strict=True)]
            ).flatten()
        rights = []
        for matrix, left in zip(matrices, self._factors(reply, rows), strict=True):
            rights.append(matrix.T @ left)
            matrix -= left @ rights[-1].T
        return torch.cat(rights).flatten()

    def decode(self, mean: Tensor, server: Server) -> Tensor:
        estimate = mean.new_empty(sum(map(math.prod, server.shapes)))
        (matrices, whole), (rows, columns) = self._split(estimate, server.shapes), self._sides(server.shapes)
        received = server.state.pop("whole")
        for each in whole:
            each[:], received = received[: len(each)], received[len(each) :]
        if matrices:
            server.state["right"], lefts = mean, self._factors(server.state.pop("left"), rows)
            for matrix, left, right in zip(matrices, lefts, self._factors(mean, columns), strict=True):
                matrix[:] = left @ right.T
        return estimate

    def _shrinks(self, shape: tuple[int, ...]) -> bool:
        """Whether factoring makes a tensor smaller. It is read as a matrix of its first axis by all the others."""
        return len(shape) > 1 and self.rank * (shape[0] + math.prod(shape[1:])) < math.prod(shape)

    def _sides(self, shapes: Shapes) -> tuple[list[int], list[int]]:
        """The numbers of rows, and of columns, of the matrices that are factored."""
        shapes = list(filter(self._shrinks, shapes))
        return [shape[0] for shape in shapes], [math.prod(shape[1:]) for shape in shapes]

    def _split(self, values: Tensor, shapes: Shapes) -> tuple[list[Tensor], list[Tensor]]:
        """Split a vector [d] into views: the matrices that are factored, and the tensors that are sent whole."""
        parts = list(zip(values.split(list(map(math.prod, shapes))), shapes, strict=True))
        matrices = [part.view(shape[0], -1) for part, shape in parts if self._shrinks(shape)]
        return matrices, [part for part, shape in parts if not self._shrinks(shape)]

    def _factors(self, values: Tensor, heights: list[int]) -> Sequence[Tensor]:
        return values.reshape(-1, self.rank).split(heights)

    def _orthonormal(self, values: Tensor, heights: list[int]) -> Tensor:
        return torch.cat([torch.linalg.qr(each).Q for each in self._factors(values, heights)]).flatten()
