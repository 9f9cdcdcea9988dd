"""The pre-flight test of `otafl check`."""

from otafl_hw.preflight.check import check_lab

__all__ = ["check_lab"]
