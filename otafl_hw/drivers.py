"""`otafl_hw.drivers`: the classes and the check for a radio driver of your own. It needs only a node's packages."""

from otafl_hw.hardware.node.conformance import check_driver
from otafl_hw.hardware.node.driver import Driver, Tuning
from otafl_hw.hardware.wire import RadioError

__all__ = ["Driver", "RadioError", "Tuning", "check_driver"]
