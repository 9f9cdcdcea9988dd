"""The receiving side of a payload: each piece is checked as it arrives, and only its values are kept."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from phy.energy import mean_square
from phy.errors import InputError, LinkError
from phy.link.repairs import Incomplete, Patchwork
from phy.link.segmentation import Piece, Segmentation
from phy.schemes.base import Outcome
from phy.schemes.client_correlation import extremes
from phy.schemes.transfer import Transfer
from phy.seams.air import client_name
from phy.units import from_db, ratio_db

CHECK_MARGIN = 4
"""The check values' error may be this many times the predicted one."""
CHANCE_SIGMAS = 3
"""The standard errors by which the check values' error must pass the predicted one to replace it."""


class Reassembly:
    """Collects a payload's pieces at its receivers: the server on the uplink, and each client on the downlink.

    Errors are per complex symbol, in the payload's own units, and NaN where they are not known.
    """

    def __init__(self, segmentation: Segmentation, receivers: int, error_floor_db: float) -> None:
        self.segmentation, self._floor = segmentation, from_db(error_floor_db)
        # numpy's zeros take no memory until a piece is written to them.
        self._received = torch.from_numpy(np.zeros((receivers, segmentation.size), np.complex64)).to(
            segmentation.device
        )
        self.mse, self.noise = np.zeros((2, receivers))
        """Each receiver's predicted error, and the part of it that is receiver noise: [receivers]."""
        self.checked_mse = 0.0 if segmentation.band.checks and segmentation.linear else np.nan
        """On the uplink: the error of the check values."""
        self.gains = np.zeros(len(segmentation.senders))
        """On the uplink: each sender's weight in the sum."""
        self.transmitted = np.ones(len(segmentation.senders), bool)
        """On the uplink: which senders were in a burst. All count as in until a piece has needed one."""
        self._silent = True
        self._patchworks: dict[int, dict[int, Patchwork]] = {}  # of incomplete pieces, by piece and receiver

    def check_sum(self, piece: Piece, transfer: Transfer, outcome: Outcome) -> Callable[[], None]:
        """Check one piece of a sum, and return a function that keeps it.

        Raises Spoiled if the check values show more error than the outcome predicts. Raises
        Incomplete if interference has left gaps, which a repair must fill first.
        """
        (outcome,) = _validated(transfer, [outcome])
        gains, transmitted = _senders_of(transfer, outcome)
        (outcome,) = self._completed(piece, transfer, [replace(outcome, gains=gains)], [0])
        assert outcome.gains is not None
        gains, transmitted = outcome.gains, transmitted | (outcome.gains != 0)
        (data, checks), miss = piece.unwrap(outcome.estimate[None]), 0.0
        if piece.checks:
            known, target_weights = piece.check_values(transfer.report.energy), transfer.weights
            aimed = np.where(np.isnan(gains), target_weights, gains)
            error, miss = (
                mean_square(checks[0] - transfer.tensor(each) @ known) for each in (aimed, target_weights)
            )
            apart, alike = extremes(target_weights, transfer.energy)
            at_checks = replace(outcome, mse=outcome.independent_mse or outcome.mse)
            if why := self._excess([error], [at_checks], max(apart, min(mean_square(data) - miss, alike)))[1]:
                transfer.spoil(why)
            corrected = _corrected(at_checks, error, piece.checks)
            if outcome.independent_mse and outcome.mse is not None and corrected.mse is not None:
                excess = corrected.mse - outcome.independent_mse  # damage, which harms the data as much
                miss = (miss - excess) * outcome.mse / outcome.independent_mse + excess
                corrected = replace(outcome, mse=outcome.mse + excess)
            outcome = corrected

        def keep() -> None:
            count_doubts(piece, transfer, outcome.mse)
            self._keep(piece, [0], data, [outcome])
            self.checked_mse += piece.share * self.segmentation.unit**2 * miss
            self.gains += piece.share * gains
            self.transmitted, self._silent = transmitted | (self.transmitted & (not self._silent)), False

        return keep

    def accept_silence(self, piece: Piece, weights: np.ndarray) -> None:
        """Count a piece that is zero at every sender, and so was not sent."""
        self.gains += piece.share * weights

    def accept_copies(
        self, piece: Piece, transfer: Transfer, outcomes: list[Outcome], rows: np.ndarray
    ) -> list[Outcome]:
        """Check each listener's copy of one piece, and keep them. Raises Missed for those whose checks fail.

        rows: the listeners' places among the receivers. Returns the whole piece's outcomes, as the check values
        correct them. Raises Incomplete if interference has left gaps, which a repair must fill first.
        """
        if not isinstance(outcomes, list | tuple) or len(outcomes) != len(rows):
            raise InputError(
                f"the downlink's `send` must return a list of {len(rows)} outcomes, one a client"
            )
        outcomes = self._completed(piece, transfer, _validated(transfer, outcomes), rows.tolist())
        estimates = [outcome.estimate for outcome in outcomes]
        data, checks = piece.unwrap(estimates[0][None] if len(estimates) == 1 else torch.stack(estimates))
        if piece.checks:
            errors = [mean_square(row) for row in checks - piece.check_values(transfer.report.energy)]
            wrong, why = self._excess(errors, outcomes, float(transfer.energy[0]))
            if why:
                transfer.spoil(why, wrong)
            outcomes = [_corrected(*each, piece.checks) for each in zip(outcomes, errors, strict=True)]
        count_doubts(piece, transfer, outcomes[0].mse)
        self._keep(piece, rows.tolist(), data, outcomes)
        return outcomes

    def values(self, receiver: int) -> Tensor:
        """One receiver's whole payload, unscrambled: [length]."""
        values = self.segmentation.gather(self._received[receiver])
        if not torch.stack(values.aminmax()).isfinite().all():
            raise LinkError(
                "what was received is not finite: the link's error is beyond the range of float32"
            )
        return values

    def _completed(
        self, piece: Piece, transfer: Transfer, outcomes: list[Outcome], rows: list[int]
    ) -> list[Outcome]:
        """The whole piece's outcomes, from this burst's and from those before it. Raises Incomplete if gaps remain."""
        lost, earlier = transfer.lost(*transfer.history), self._patchworks.pop(piece.index, {})
        if piece.repaired is None and not lost:
            return outcomes
        # A sum needs a symbol at every AP. A copy needs it only at its own client.
        uplink = transfer.context.direction == "uplink"
        radios = [list(lost)] if uplink else [[client_name(client)] for client in transfer.clients]
        patchworks, short = {}, []
        for row, outcome, names in zip(rows, outcomes, radios, strict=True):
            patchwork = patchworks[row] = (piece.repaired and earlier.get(row)) or Patchwork(piece)
            patchwork.add(piece, outcome, [symbol for name in names for symbol in lost.get(name, ())])
            if patchwork.lacking.any():
                short += names
        lacking = np.flatnonzero(np.any([each.lacking for each in patchworks.values()], 0))
        if not lacking.size:
            return [each.outcome() for each in patchworks.values()]
        self._patchworks[piece.index] = patchworks
        if transfer.damage:
            transfer.context.costs.count("spoiled_bursts")
        raise Incomplete(short, lacking)

    def _keep(self, piece: Piece, rows: list[int], data: Tensor, outcomes: list[Outcome]) -> None:
        if data.shape == self._received.shape:  # the whole payload, which then needs no second copy
            self._received = data
        else:
            self._received[rows, piece.part] = data
        predicted = np.array([(each.mse, each.noise) for each in outcomes], dtype=float).T
        self.mse[rows] += piece.share * self.segmentation.unit**2 * predicted[0]
        self.noise[rows] += piece.share * self.segmentation.unit**2 * predicted[1]

    def _excess(self, errors: list[float], outcomes: list[Outcome], signal: float) -> tuple[np.ndarray, str]:
        """Which receivers' errors are too large, and if any is, why."""
        predicted = np.array([np.inf if each.mse is None else each.mse for each in outcomes])
        wrong = np.array(errors) > CHECK_MARGIN * predicted + self._floor * signal
        if not wrong.any():
            return wrong, ""
        return wrong, (
            f"known values arrived with {ratio_db(np.array(errors)[wrong].max(), signal):.0f} dB of error, far "
            "more than the pilots explain: interference, clipping, or a channel that changed within the burst"
        )


def accept_sums(piece: Piece, sums: Sequence[tuple[Reassembly, Transfer, Outcome]]) -> None:
    """Check one piece of each sum that shared a burst, and keep them all or none. Raises as `check_sum` does."""
    checked, gaps = [], None
    for received, transfer, outcome in sums:
        try:
            checked.append(received.check_sum(piece, transfer, outcome))
        except Incomplete as incomplete:  # every sum must still note what it has
            gaps = incomplete
    if gaps:
        raise gaps
    for keep in checked:
        keep()


def count_doubts(piece: Piece, transfer: Transfer, mse: float | None) -> None:
    """Count a piece that was taken although it is damaged, or with no way to tell. mse: as predicted."""
    if transfer.damage:
        transfer.context.costs.count("spoiled_bursts")
    if transfer.context.band.checks and transfer.history and (not piece.checks or mse is None):
        transfer.context.costs.count("unchecked_bursts")


def _corrected(outcome: Outcome, measured_mse: float, checks: int) -> Outcome:
    """The outcome with the check values' error, if that is clearly over the predicted one.

    A receiver's prediction leaves out motion and distortion.
    """
    if outcome.mse is not None and measured_mse > outcome.mse * (1 + CHANCE_SIGMAS / checks**0.5):
        return replace(outcome, mse=measured_mse)
    return outcome


def _validated(transfer: Transfer, outcomes: list[Outcome]) -> list[Outcome]:
    """A scheme's outcomes, with their estimates as tensors on the link's device. Raises InputError for a bad one."""
    for outcome in outcomes:
        if not isinstance(outcome, Outcome):
            raise InputError(f"the scheme returned a {type(outcome).__name__}, not an ota.Outcome")
        if (shape := list(np.shape(outcome.estimate))) != [transfer.size]:
            raise InputError(f"the scheme returned an estimate of shape {shape} for {transfer.size} symbols")
        if any(each is not None and (np.ndim(each) or each < 0) for each in (outcome.mse, outcome.noise)):
            raise InputError("an outcome's `mse` and `noise` should each be one number, 0 or more")
    return [replace(outcome, estimate=transfer.tensor(outcome.estimate)) for outcome in outcomes]


def _senders_of(transfer: Transfer, outcome: Outcome) -> tuple[np.ndarray, np.ndarray]:
    """Each client's gain, NaN where the scheme gives none, and whether it transmitted. Both [clients]."""
    gains = np.full(len(transfer.clients), np.nan)
    ordered, transmitted = np.zeros(0, int), np.zeros(len(gains), bool)
    for sent in transfer.history:
        assert sent.burst.precoder is not None
        places = np.searchsorted(transfer.clients, sent.burst.clients)
        ordered = np.append(ordered, places[~np.isin(places, ordered)])
        transmitted[places] |= sent.burst.precoder.any(0).cpu().numpy()
    if outcome.gains is not None:
        given = torch.as_tensor(outcome.gains).numpy(force=True).real
        if given.shape not in (gains.shape, ordered.shape):
            raise InputError(
                f"the scheme returned gains of shape {list(given.shape)} for {len(gains)} clients"
            )
        as_sent = given.shape == ordered.shape and (outcome.in_turns or given.shape != gains.shape)
        gains[ordered if as_sent else slice(None)] = given
    if not transfer.history:  # it stands for the air
        transmitted = gains != 0
    return np.where(transmitted, gains, 0), transmitted
