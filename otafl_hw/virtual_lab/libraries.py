"""Gives a virtual node's drivers the modules `uhd` and `gnuradio.uhd`, with a virtual USRP. Light to import."""

from typing import Any

from otafl_hw.hardware.clock import NodeClock
from otafl_hw.hardware.node.devices import InstalledLibraries, Libraries
from otafl_hw.hardware.node.usrp_driver import import_library
from otafl_hw.hardware.node_file import NodeFile, Virtual
from otafl_hw.virtual_lab import types
from otafl_hw.virtual_lab.connection import AirConnection
from otafl_hw.virtual_lab.usrp import virtual_uhd


class VirtualLibraries:
    """The `Libraries` of a virtual node: UHD and gr-uhd, with a virtual USRP in place of the device."""

    virtual = True

    def __init__(self, settings: Virtual) -> None:
        self._bindings, self._air = settings.bindings, AirConnection(settings.air, settings.name)
        self.clock: NodeClock = self._air

    def uhd(self) -> Any:
        return virtual_uhd(import_library("uhd") if self._bindings else types.UHD, self._air)

    def gr_uhd(self) -> Any:
        installed = import_library("gnuradio.uhd")
        from otafl_hw.virtual_lab.blocks import virtual_gr_uhd

        return virtual_gr_uhd(installed, self._air)


def libraries_for(file: NodeFile) -> Libraries:
    """The virtual libraries if the node file has a section `virtual`, and else the installed ones."""
    return VirtualLibraries(file.virtual) if file.virtual else InstalledLibraries()
