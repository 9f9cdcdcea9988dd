"""A model of the delays of the network and of the controller's own work, from the settings in `hosts`."""

import math
from collections.abc import Iterable, Mapping

from phy.seams.air import BeaconWatch, Emission, Hosted, Order
from phy.settings import Hosts

SAMPLE_BITS = 32


class Cable:
    """The controller's network link, which carries one message at a time each way. Times are the lab's ticks.

    A controller plans by it. A simulated lab also charges by it, so no result depends on the host's load.
    """

    def __init__(self, hosts: Hosts, lead_time_s: float, sample_rate_hz: float) -> None:
        self._hosts, self._lead_s, self._rate = hosts, lead_time_s, sample_rate_hz
        self._out = self._back = self._processed = -math.inf
        self.arrived = 0
        """The tick at which the captures that were booked last reach the controller."""

    def earliest(self, now: int, samples: int) -> int:
        """The first tick at which orders with so many samples in all can safely start."""
        return math.ceil(max(now, self._out) + self._ticks(samples, self._lead_s))

    def send(self, now: int, orders: Mapping[str, Order]) -> dict[str, int]:
        """Book the orders on the cable, and return the tick at which each reaches its node."""
        arrivals = {}
        for name, order in orders.items():
            self._out = max(now, self._out) + self._ticks(_carried(order))
            arrivals[name] = math.ceil(self._out + self._ticks(0, self._hosts.message_s))
        return arrivals

    def known(self, end: int, captured: Iterable[int]) -> int:
        """Book an exchange's captures on the cable, and return the tick at which the controller can act on them.

        end: the exchange's last tick. captured: the number of samples in each capture. The controller works through
        captures one after the other, so it falls behind where they come faster than it can process them.
        """
        hosts, samples = self._hosts, sum(captured)
        self._back = max(end, self._back) + self._ticks(samples)
        self.arrived = math.ceil(self._back + hosts.message_s * self._rate)
        self._processed = (
            max(self.arrived, self._processed) + samples / hosts.processing_samples_s * self._rate
        )
        return math.ceil(max(self._processed, self.arrived + hosts.planning_s * self._rate))

    def _ticks(self, samples: int, seconds: float = 0.0) -> float:
        return (samples * SAMPLE_BITS / self._hosts.network_bits_s + seconds) * self._rate


def size_in_samples(hosted: Hosted) -> int:
    """How many samples take as long on the cable as this recipe or report."""
    return 8 * (hosted.values.nbytes + len(hosted.text)) // SAMPLE_BITS


def _carried(order: Order) -> int:
    """An order's size on the cable, in samples."""
    if order.hosted:
        return size_in_samples(order.hosted)
    return order.samples.size if isinstance(order, Emission) else order.count * isinstance(order, BeaconWatch)
