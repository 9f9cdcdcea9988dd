"""The interface to a modem that runs on its client's own host, so that its samples never reach the controller.

The controller still tracks that radio's clock and schedules its bursts. Each order then carries a recipe in place
of samples, and a report comes back in place of a capture.
"""

from typing import Protocol

from phy.seams.air import Hosted
from phy.seams.grid import FrameJob, HostReading
from phy.waveform.clocks import BeaconEstimate, Track


class ModemHost(Protocol):
    """Writes the recipes for one client's host, and parses its reports.

    `track` is the radio's clock at the tick of the order, and `margin` the samples by which a signal may be off.
    """

    def frame(self, track: Track, job: FrameJob) -> Hosted:
        """The recipe to send the client's part of an uplink frame, or to receive a downlink frame."""

    def send_beacon(self, track: Track, short: bool) -> Hosted:
        """The recipe to send a short or a long beacon."""

    def hear_beacon(self, track: Track, short: bool, margin: int) -> Hosted:
        """The recipe to follow a short beacon, or to search for a long one."""

    def beacon_estimate(self, report: Hosted) -> BeaconEstimate | None:
        """Parse the report on a long beacon. None if the beacon was not found, or the report is malformed."""

    def reading(self, report: Hosted) -> HostReading | None:
        """Parse the report on a downlink frame. None if it is malformed."""
