"""Sending a burst again, and going on without the radios that stay away."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeVar

import numpy as np

from phy.errors import LinkError, with_faults
from phy.schemes.context import Missed, RoundCosts, Spoiled
from phy.seams.air import ap_name, client_name
from phy.seams.phy import Phy
from phy.settings import Faults

Result = TypeVar("Result")


@dataclass
class RetryPolicy:
    """A round's radios, under the fault policy."""

    phy: Phy
    policy: Faults
    costs: RoundCosts
    absent: dict[str, str] = field(default_factory=dict)
    """Those that the policy has given up on, with the reason."""
    repeats: int = 0
    """Attempts that were not the first."""

    def present(self, clients: np.ndarray) -> np.ndarray:
        """Those of `clients` that are left. Raises LinkError if the round cannot go on with them."""
        clients = np.array(
            [client for client in clients if client_name(client) not in self.absent], dtype=int
        )
        if self.absent and len(clients) < self.policy.min_clients:
            raise _too_few(
                f"{len(clients)} clients are left, and faults.min_clients is {self.policy.min_clients}",
                self.absent,
            )
        if self.absent and all(ap_name(ap) in self.absent for ap in range(self.phy.size.aps)):
            raise _too_few("no AP is left", self.absent)
        return clients

    def with_retries(
        self, clients: np.ndarray, attempt: Callable[[np.ndarray], Result], failed: Exception | None = None
    ) -> Result:
        """Run `attempt` on the clients that are present, until it succeeds. failed: how a first one has ended."""
        policy, failures, clients = self.policy, 0, self.present(clients)
        while True:
            try:
                if failed:
                    raise failed
                return attempt(clients)
            except Spoiled as spoiled:
                failures += 1
                if failures > policy.retries:
                    raise LinkError(f"{failures} attempts failed: {spoiled}") from spoiled
                self.costs.note(f"sent again: {spoiled}")
            except Missed as missed:
                hopeless = all(why == "no usable channel" for why in missed.faults.values())
                waiting = policy.on_missing == "retry" and failures < policy.retries and not hopeless
                if waiting:
                    failures += 1
                elif missed.faults.keys() <= self.absent.keys():
                    raise _too_few("the link cannot go on", missed.faults) from None
                else:
                    failures = 0
                    self.absent.update(missed.faults)
                for name, why in missed.faults.items():
                    self.costs.note(f"{'sent again for' if waiting else 'went on without'} {name}: {why}")
            failed, clients = None, self.present(clients)
            self.phy.recover()
            self.repeats += 1


def _too_few(summary: str, absent: dict[str, str]) -> LinkError:
    return LinkError(with_faults(summary, absent))
