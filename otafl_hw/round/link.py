"""An open link: it starts each round, keeps what lasts between them, and takes tensors from a user's own loop."""

from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import replace
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from fl import state
from fl.clients import Trainers
from fl.codecs.clients import PART, Step
from fl.state import SERVER, Memory, States
from otafl_hw.build.parts import Parts, as_input_errors
from otafl_hw.round.aggregation import Origin
from otafl_hw.round.arguments import as_groups, as_mask, as_named, as_values, as_weights, with_gradient
from otafl_hw.round.client import ClientGroup, Membership
from otafl_hw.round.cohort import SENT, Cohort
from otafl_hw.round.pool import LocalPool
from otafl_hw.round.radios import ClientRadios
from otafl_hw.round.server import Aggregate, LinkState, Round, Updates
from otafl_hw.storage.tensors import under
from phy.link.burst_length import BurstLengthControl
from phy.link.round import AirRound, LinkSettings
from phy.seams.phy import Phy
from phy.streams import stream

SOUNDED_VALUES = 10_000
"""The length of the payload that the pilots of `sound` are made to suit."""
_KEPT = "kept/"
_STATE = "state/"
_FIRST_CODEC = ("codec 0", "")


def local_clients(
    count: int,
    parts: Parts,
    settings: LinkSettings,
    trainers: Trainers | None = None,
    secret_seed: int | None = None,
    apart: bool = False,
) -> LocalPool:
    """Make a pool of all clients in this process, as one group.

    apart: make a group for each client, with its own copies of the parts, as on its own host.
    """
    everyone, memory, streams = np.arange(count), Memory(), partial(stream, settings.seed)
    groups = [
        ClientGroup(
            Membership(members, count, streams, secret_seed),
            replace(parts, scheme=deepcopy(parts.scheme), codecs=deepcopy(parts.codecs)) if apart else parts,
            memory,
            trainers,
        )
        for members in np.split(everyone, count if apart else 1)
    ]
    return LocalPool(groups, settings.faults.error_floor_db)


class Link:
    """An open link, from `open_link`: it carries models down, and sums updates over the air."""

    def __init__(
        self, phy: Phy, settings: LinkSettings, shared: LinkState, facts: dict[str, Any] | None = None
    ) -> None:
        """facts: entries that `describe` adds to the backend's."""
        parts = shared.parts
        if parts.codecs and not settings.uplink.payload:  # what a codec gives need not fit a model
            settings = replace(settings, uplink=settings.uplink.model_copy(update={"payload": "differences"}))
        self.phy, self.settings, self.shared, self._facts = phy, settings, shared, facts or {}
        self.parts = parts
        self.radios = ClientRadios(shared.clients.count, phy.size.clients)
        """The numbers of `clients` and of `transmitters`, and the transmitter of each client, `of_client`."""
        self.scheme, self.downlink, self.codecs = parts.scheme, parts.downlink, parts.codecs
        self.shapes: Sequence[tuple[int, ...]] | None = None
        """The shapes of the model's tensors, for the codecs in `aggregate`. By default an update is one vector."""
        self._burst_length = BurstLengthControl(phy)
        self._kept: dict[str, np.ndarray] = {}
        self._round: Round | None = None
        self._index, self._is_open = 0, False
        self._origin: Origin | None = None
        """The model that the next `aggregate` starts from. None until the round's first `broadcast` or `aggregate`."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Release the radios. The end of a `with` block does so too."""
        self.phy.close()

    def describe(self) -> dict[str, Any]:
        """The backend, the network's layout, each transmitter's link budget, and any `notes` of caution."""
        facts, radios = self._facts | self.phy.describe(), self.radios
        if not radios.are_shared:
            return facts
        sharing = (
            f"The {radios.clients} clients share radios, and those of one radio are added up before it sends. "
            f"So the air adds no more signals than network.client_radios: {radios.transmitters}."
        )
        return facts | {
            "radio_of_client": radios.of_client.tolist(),
            "notes": [*facts.get("notes", []), sharing],
        }

    def diagnostics(self) -> dict[str, Any]:
        """On a sample-level backend: spectra, channels, radios, and some values sent and received."""
        signals = self.phy.diagnostics()
        return signals and signals | self.shared.sample

    # Rounds

    def start_round(self, index: int, weights: Any = None) -> Round:
        """Start round `index`, which keys its randomness. weights: [clients], in any unit; 0 for those who sit out.

        Given the latest round's index again, the link keeps that round's fading, with fresh noise. If that round has
        not ended, it goes on.
        """
        given = as_weights(weights, self.radios.clients)
        same = self._round if self._round and self._round.number == index else None
        if same and self._is_open:
            if weights is not None:
                same.cohort.invite(given)
            return same
        self.end_round()
        air = AirRound(
            self.phy,
            self.settings,
            index,
            self.radios.total(given),
            self._burst_length,
            self._kept,
            self.shared.steer,
        )
        self._burst_length.relax()
        if same:
            air.before = same.air.before + same.air.counts
            self.phy.recover()
        else:
            self.phy.start_round(index)
        self._round = Round(Cohort(air, self.radios, given), self.shared)
        self._index, self._is_open = index, True
        return self._round

    def end_round(self) -> None:
        """End the round in progress, so that the next `broadcast` or `aggregate` starts another."""
        self._is_open, self._origin = False, None
        if self.shared.observer:
            self.shared.observer.end_round()

    def reached(self) -> np.ndarray:
        """Which clients hold a usable copy of the model, and are expected to train: [clients] bool."""
        return self._round.cohort.reached if self._round else np.ones(self.radios.clients, bool)

    def broadcast(self, model: Any) -> Tensor:
        """Send a model [d], and return each client's copy, [clients, d]. Rows of clients not `reached` are zero."""
        values, round = as_values(model, "model", None, self.settings.device).clone(), self._current_round()
        sent = round.broadcast(values, is_model=self._origin is None)
        self._origin = self._origin or round.origin(sent)
        copies = values.expand(self.radios.clients, -1) if sent.mse is None else round.reveal(sent.copies)
        assert copies is not None
        is_kept = sent.mse is None or sent is self._origin.echo or sent is self.shared.changes.last
        return copies.to(self._device_of(model), copy=is_kept)  # the caller may train in place

    def aggregate(
        self,
        updates: Any,
        weights: Any = None,
        *,
        last: bool = True,
        beside: Mapping[str, Any] | None = None,
        trained: np.ndarray | None = None,
        groups: Sequence[Sequence[int]] | None = None,
        aps: Sequence[Sequence[int]] | None = None,
    ) -> Aggregate:
        """The weighted mean of updates [clients, d], each a trained model less that client's copy.

        last: end the round. beside: further [clients, n] by name, which skip the codecs. Each is a sum of its own,
        over the same clients. trained: [clients] bool, whose rows are real; by default those that were `reached`.
        groups: lists of clients, whose means are all taken from the same resource elements. aps: for each group,
        the APs that may receive it; by default all. Gradients pass to `updates` by the clients' actual weights.
        """
        count, device = self.radios.clients, self.settings.device
        rows = as_values(updates, "updates", count, device)
        others = {
            name: as_values(each, name, count, device) for name, each in as_named(beside or {}, count).items()
        }
        given = None if weights is None else as_weights(weights, count)
        known = None if trained is None else as_mask(trained, "trained", count)
        round = self._current_round()
        origin, self._origin = self._origin or Origin(), Origin()
        try:
            with as_input_errors():
                known = round.cohort.reached if known is None else known
                held = Updates(round.give(rows), self.shapes or [rows.shape[1:]], known, origin)
                handles = {name: round.give(each) for name, each in others.items()}
                given = round.cohort.weights if given is None else given
                parted = as_groups(groups, aps, given, self.phy.size.aps)
                result = round.aggregate(held, given, beside=handles, groups=parted)
        finally:
            if last:
                self.end_round()
        result = result.to(self._device_of(updates))
        intended = (parted.weights if parted else given) * (np.array(result.status) == SENT)
        intended = intended / intended.sum(-1, keepdims=True).clip(1e-300)
        actual = np.where(np.isnan(result.weights), intended, result.weights)
        return replace(
            result,
            estimate=with_gradient(result.estimate, updates, actual),
            target=with_gradient(result.target, updates, intended),
            beside={
                name: with_gradient(result.beside[name], each, actual)
                for name, each in (beside or {}).items()
            },
        )

    def steer(self, /, **settings: Any) -> None:
        """Call the channel model's `steer`, in the round in progress or else the next. It drops earlier soundings."""
        self._current_round().air.steer(**settings)

    def sound(self) -> tuple[np.ndarray, float]:
        """Measure the uplink by pilots, which are billed to the round in progress or else the next.

        Returns h [subbands, clients, antennas], with y = h x, and the noise on a subcarrier in mW.
        """
        return self._current_round().sound(torch.ones(SOUNDED_VALUES))[:2]

    def _current_round(self) -> Round:
        """The round in progress, or else the next one."""
        return self.start_round(self._index + (not self._is_open))

    def _device_of(self, given: Any) -> torch.device:
        return given.device if isinstance(given, Tensor) else torch.device(self.settings.device)

    # State

    def state_dict(self) -> dict[str, Tensor]:
        """The link's state for a checkpoint: the round's number, what it has measured, and its parts' states."""
        with as_input_errors():
            packed = {_STATE + name: value for name, value in state.pack(self._states()).items()}
        clients = self.shared.clients
        own = self._burst_length.state_dict() | self.shared.changes.state_dict(clients) | clients.state_dict()
        own |= {_KEPT + name: torch.tensor(values) for name, values in self._kept.items()}
        return {"round": torch.tensor(self._index)} | own | self.shared.advice.state_dict() | packed

    def load_state_dict(self, tensors: dict[str, Tensor]) -> None:
        """Restore the link from a `state_dict`. The privacy that this link has spent stays spent."""
        self._round, self._index, self._is_open = None, int(tensors["round"]), False
        self._burst_length.load_state_dict(tensors)
        self._kept = {name: each.cpu().numpy().copy() for name, each in under(_KEPT, tensors).items()}
        self.shared.advice.load_state_dict(tensors)
        self.shared.clients.load_state_dict(tensors)
        self.shared.changes.load_state_dict(tensors, self.shared.clients, self.settings.device)
        self._restore(state.maximum(self.spent(), state.unpack(under(_STATE, tensors))))

    @property
    def conceals(self) -> bool:
        """Whether a codec conceals the updates, for privacy."""
        return self.parts.conceals

    def spent(self) -> States:
        """The privacy spent so far: the server's states of the codec that conceals, which is always the first."""
        if not self.conceals:
            return {}
        first = {key: each for key, each in self.shared.codec_states.states.items() if Step.is_first(key[1])}
        return {_FIRST_CODEC: getattr(self.codecs[0], "state", {})} | first

    def add_spent(self, spent: States) -> None:
        """Also count the privacy that another link has `spent` on the same clients."""
        self._restore(state.maximum(self._states(), spent))

    def forfeit_round(self) -> None:
        """Tell the codecs of a round that left no record, and in which any client may have sent."""
        for codec in self.codecs:
            codec.expect(np.ones(self.radios.clients, bool))

    def reset_codecs(self) -> None:
        """Drop the codecs' states, which do not fit updates of other shapes. Spent privacy is kept."""
        self._restore_codecs(self.spent())

    def _states(self) -> States:
        at_clients = {
            key: each for key, each in self.shared.clients.memory.states.items() if is_of_codec(key)
        }
        own = {(name, ""): part.state for name, part in self._stateful().items()}
        return self.shared.codec_states.states | at_clients | own

    def _restore(self, states: States) -> None:
        self._restore_codecs(states)
        for name, part in self._stateful().items():
            part.state.clear()
            part.state.update(states.get((name, ""), {}))

    def _restore_codecs(self, states: States) -> None:
        self.shared.codec_states.restore(states, [SERVER])
        memory = self.shared.clients.memory
        others = {key: each for key, each in memory.states.items() if not is_of_codec(key)}
        memory.restore(others | states, range(self.radios.clients))

    def _stateful(self) -> dict[str, Any]:
        """The parts that have a `state` of their own. A codec's are those of its clients and its server."""
        return {role: part for role, part in self.parts.by_role().items() if hasattr(part, "state")}


def is_of_codec(key: tuple[Any, str]) -> bool:
    """Whether a client's state is a codec's, which is saved with the link. The others are saved with the server's."""
    return key[1].startswith(PART)
