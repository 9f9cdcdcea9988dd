"""What the terminal and the reports must say about an experiment's settings and history. Light to import."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

VERSION_1 = (
    "Made under format version 1, whose results kept no fingerprint: that their code and inputs were the same "
    "could not be checked in full."
)
EQUAL_WEIGHTS = "Under format version 1, a link was measured with all clients, at equal weights."
WITH_STATISTICS = (
    "In rounds from format version 1, one NMSE covered the parameters and BatchNorm's statistics together. It "
    "is shown as the NMSE with statistics. The parameters' own error is unknown, and may be far larger."
)


def of_unused(unused: Mapping[str, str]) -> list[str]:
    """unused: as from `unused_settings`. A line for each reason."""
    keys = defaultdict(list)
    for key, reason in unused.items():
        keys[reason].append(key)
    return [f"Left unused: {', '.join(each)} ({reason})" for reason, each in keys.items()]


def of_run(manifest: Mapping[str, Any], metrics: list[dict[str, Any]]) -> list[str]:
    found = of_unused(manifest.get("unused", {}))
    found += [f"Resumed after round {c['after_round']}: {c['change']}" for c in manifest.get("changes", [])]
    return found + [WITH_STATISTICS] * any("payload_nmse_db" in record for record in metrics)
