"""Means and confidence intervals over the seeds of a case."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence

import numpy as np
from scipy.special import stdtrit

from otafl_hw.reports.results import Entry
from otafl_hw.runs.figures import is_exact, mean_nmse_db

Key = tuple[tuple[str, object], ...]


def interval(values: Sequence[float]) -> tuple[float, float]:
    """The mean, and the half-width of its 95% Student interval; NaN for a single value."""
    count = len(values)
    half = stdtrit(count - 1, 0.975) * np.std(values, ddof=1) / count**0.5 if count > 1 else np.nan
    return float(np.mean(values)), float(half)


def pooled(metric: str, values: Sequence[float | None]) -> tuple[float, float] | None:
    """A metric's mean over seeds and its 95% half-width, or None unless every seed has a value.

    An exact NMSE has no level in dB, so where there is one the mean is linear, and has no interval.
    """
    known = [value for value in values if value is not None]
    if not known or len(known) < len(values):
        return None
    if any(is_exact(metric, value) for value in known) and (mean := mean_nmse_db(known)) is not None:
        return mean, np.nan
    return interval(known)


def grouped(entries: Iterable[Entry], ignoring: Collection[str | None] = ()) -> dict[Key, list[Entry]]:
    """Group entries by their labels, leaving out the axes in `ignoring`."""
    groups = defaultdict(list)
    for entry in entries:
        groups[tuple(item for item in entry.labels.items() if item[0] not in ignoring)].append(entry)
    return groups


def finished(entries: Iterable[Entry]) -> list[Entry]:
    return counted(entries, with_diverged=False)


def counted(entries: Iterable[Entry], with_diverged: bool) -> list[Entry]:
    """The entries that go into a mean: the finished ones, and optionally those that diverged."""
    return [e for e in entries if e.status == "finished" or (with_diverged and e.status == "diverged")]


def shortfall(entries: Sequence[Entry]) -> str:
    """How many runs did not finish, in words such as `2 of 5 diverged`. Empty if all finished."""
    counts = Counter(entry.status for entry in entries if entry.status != "finished")
    return ", ".join(f"{count} of {len(entries)} {status}" for status, count in counts.items())
