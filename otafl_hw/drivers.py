"""`otafl_hw.drivers`: what a driver of your own is written and tested with. It needs only a node's packages."""

from otafl_hw.hardware.node.conformance import check_driver
from otafl_hw.hardware.node.driver import Driver, Tuning
from otafl_hw.hardware.wire import RadioError

__all__ = ["Driver", "RadioError", "Tuning", "check_driver"]
