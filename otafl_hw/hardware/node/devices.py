"""Puts a driver on the device that the node file names."""

from typing import Any, Protocol

from otafl_hw.hardware.clock import HostClock, NodeClock
from otafl_hw.hardware.node.driver import Driver, import_library
from otafl_hw.hardware.node.settings import Flowgraph, NodeFile
from otafl_hw.hardware.node.uhd_driver import UhdDriver
from otafl_hw.hardware.wire import Open, RadioError


class Libraries(Protocol):
    """What is beneath the drivers. The node is handed the installed ones, or a virtual USRP's."""

    virtual: bool
    clock: NodeClock

    def uhd(self) -> Any: ...

    def gr_uhd(self) -> Any: ...


class InstalledLibraries:
    virtual = False
    clock: NodeClock = HostClock()

    def uhd(self) -> Any:
        return import_library("uhd")

    def gr_uhd(self) -> Any:
        return import_library("gnuradio.uhd")


def open_driver(libraries: Libraries, file: NodeFile, asked: Open) -> Driver:
    transmits = asked.tx_gain_db is not None
    if asked.driver == "uhd":
        if file.gnuradio != Flowgraph():
            raise RadioError("mismatch", "its node file adds to a flowgraph: give it driver: gnuradio")
        return UhdDriver(libraries.uhd(), file.device, asked.antennas, transmits)
    gr_uhd = libraries.gr_uhd()
    from otafl_hw.hardware.node.gnuradio_driver import GnuRadioDriver

    return GnuRadioDriver(gr_uhd, file, asked.antennas, transmits, libraries.clock)
