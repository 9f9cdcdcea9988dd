"""Sending a burst again, and going on without the radios that stay away."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeVar

import numpy as np

from phy.errors import LinkError, with_faults
from phy.schemes.context import Lasting, Missed, RoundCosts, Spoiled
from phy.seams.air import ap_name, client_name
from phy.seams.phy import Phy
from phy.settings import Faults

Result = TypeVar("Result")


class StaysSpoiled(LinkError):
    """A burst was spoiled in every attempt that `faults.retries` allows."""


@dataclass
class RetryPolicy:
    """Decides after each fault whether to try again or to give a radio up, and records who is out of the round."""

    phy: Phy
    policy: Faults
    costs: RoundCosts
    absent: dict[str, str] = field(default_factory=dict)
    """The radios that are out of this round, by name, with the reason."""
    repeats: int = 0
    """The number of repeated attempts in this round."""
    on_fault: Callable[[str], None] | None = None
    """A callback that gets the note of each retry and each radio given up, as it happens."""
    clients_on: dict[int, int] = field(default_factory=dict)
    """How many clients each transmitter counts as under `faults.min_clients`. One, where it is not listed."""

    def present(self, clients: np.ndarray) -> np.ndarray:
        """Those of `clients` that are still in the round. Raises LinkError if it cannot go on with them."""
        clients = np.array(
            [client for client in clients if client_name(client) not in self.absent], dtype=int
        )
        left = sum(self.clients_on.get(client, 1) for client in clients.tolist())
        if self.absent and left < self.policy.min_clients:
            raise _too_few(
                f"{left} clients are left, and faults.min_clients is {self.policy.min_clients}",
                self.absent,
            )
        if self.absent and all(ap_name(ap) in self.absent for ap in range(self.phy.size.aps)):
            raise _too_few("no AP is left", self.absent)
        return clients

    def leave_out(self, faults: dict[str, str]) -> None:
        """Give these radios up for the rest of the round. faults: why, by name."""
        self.absent.update(faults)
        for name, why in faults.items():
            self._note(f"went on without {name}: {why}")

    def judge(self, fault: Spoiled | Missed, failures: int) -> int:
        """Decide what follows a failed attempt, which had `failures` before it, and return the new count.

        Raises LinkError if there is to be no further attempt. Giving a radio up starts the count again.
        """
        policy = self.policy
        if isinstance(fault, Spoiled):
            if failures >= policy.retries:
                raise StaysSpoiled(f"{failures + 1} attempts failed: {fault}")
            self._note(f"sent again: {fault}")
            return failures + 1
        hopeless = all(isinstance(why, Lasting) for why in fault.faults.values())
        waits = policy.on_missing == "retry" or fault.interfered  # the radio itself is not missing
        if waits and failures < policy.retries and not hopeless:
            for name, why in fault.faults.items():
                self._note(f"sent again for {name}: {why}")
            return failures + 1
        if fault.faults.keys() <= self.absent.keys():
            raise _too_few("the link cannot go on", fault.faults)
        self.leave_out(fault.faults)
        return 0

    def prepare_repeat(self, clients: np.ndarray) -> None:
        """Let the radios recover for another attempt. Raises LinkError if too few of `clients` are left for one."""
        self.present(clients)
        self.phy.recover()
        self.repeats += 1

    def with_retries(self, clients: np.ndarray, attempt: Callable[[np.ndarray], Result]) -> Result:
        """Run a sounding's `attempt` on the clients that are present, until it succeeds."""
        failures = 0
        while True:
            try:
                return attempt(self.present(clients))
            except (Spoiled, Missed) as fault:
                failures = self.judge(fault, failures)
            self.prepare_repeat(clients)

    def _note(self, text: str) -> None:
        self.costs.note(text)
        if self.on_fault:
            self.on_fault(text)


def _too_few(summary: str, absent: dict[str, str]) -> LinkError:
    return LinkError(with_faults(summary, absent))
