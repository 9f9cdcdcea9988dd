"""Puts a driver on the device that the node file names."""

from otafl_hw.hardware.clock import HostClock, NodeClock
from otafl_hw.hardware.node.driver import Driver, import_library
from otafl_hw.hardware.node.settings import Flowgraph, NodeFile
from otafl_hw.hardware.node.uhd_driver import UhdDriver
from otafl_hw.hardware.wire import Open, RadioError
from otafl_hw.virtual_lab import types
from otafl_hw.virtual_lab.port import Port
from otafl_hw.virtual_lab.usrp import virtual_uhd


class Devices:
    def __init__(self, file: NodeFile) -> None:
        self._file = file
        self._port = Port(file.virtual.air, file.virtual.name) if file.virtual else None
        self.clock: NodeClock = self._port or HostClock()

    def open(self, asked: Open) -> Driver:
        file, port, transmits = self._file, self._port, asked.tx_gain_db is not None
        if asked.driver == "uhd":
            if file.gnuradio != Flowgraph():
                raise RadioError("mismatch", "its node file adds to a flowgraph: give it driver: gnuradio")
            uhd = types.UHD if file.virtual and not file.virtual.bindings else import_library("uhd")
            return UhdDriver(virtual_uhd(uhd, port) if port else uhd, file.device, asked.antennas, transmits)
        gr_uhd = import_library("gnuradio.uhd")
        from otafl_hw.hardware.node.gnuradio_driver import GnuRadioDriver

        if port:
            from otafl_hw.virtual_lab.blocks import virtual_gr_uhd

            gr_uhd = virtual_gr_uhd(gr_uhd, port)
        return GnuRadioDriver(gr_uhd, file, asked.antennas, transmits, self.clock)
