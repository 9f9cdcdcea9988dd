"""A model of the network's delay between the controller and the nodes, from the settings in `hosts`."""

import math
from collections.abc import Iterable, Mapping

from phy.seams.air import BeaconWatch, Emission, Order
from phy.settings import HostSettings

SAMPLE_BITS = 64


class Cable:
    """The controller's network link, which carries one message at a time each way. Times are the lab's ticks.

    A controller plans by it. A simulated lab also charges by it, so no result depends on the host's load.
    """

    def __init__(self, hosts: HostSettings, lead_time_s: float, sample_rate_hz: float) -> None:
        self._hosts, self._lead_s, self._rate = hosts, lead_time_s, sample_rate_hz
        self._out = self._back = -math.inf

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

        end: the exchange's last tick. captured: the number of samples in each capture.
        """
        self._back = max(end, self._back) + self._ticks(sum(captured))
        return math.ceil(self._back + self._ticks(0, self._hosts.message_s + self._hosts.planning_s))

    def _ticks(self, samples: int, seconds: float = 0.0) -> float:
        return (samples * SAMPLE_BITS / self._hosts.network_bits_s + seconds) * self._rate


def _carried(order: Order) -> int:
    """An order's size on the cable, in samples."""
    if order.hosted:
        return order.hosted.values.size + 8 * len(order.hosted.text) // SAMPLE_BITS
    return order.samples.size if isinstance(order, Emission) else order.count * isinstance(order, BeaconWatch)
