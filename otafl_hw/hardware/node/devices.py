"""Opens the right driver on the device that the node file names."""

import gc
from typing import Any, Protocol

from otafl_hw.hardware.clock import HostClock, NodeClock
from otafl_hw.hardware.node.driver import Driver, import_library
from otafl_hw.hardware.node.settings import Flowgraph, NodeFile
from otafl_hw.hardware.node.uhd_driver import UhdDriver
from otafl_hw.hardware.wire import Open, RadioError

UBX_CLOCK_HZ, UBX_LOW_BAND_HZ = 20e6, 1e9
"""The daughterboard clock that UHD's manual asks for with a UBX in an X3x0, and the carrier under which it does."""


class Libraries(Protocol):
    """Gives the drivers the modules `uhd` and `gnuradio.uhd`: the installed ones, or a virtual USRP's."""

    virtual: bool
    clock: NodeClock

    def uhd(self) -> Any: ...

    def gr_uhd(self) -> Any: ...


class InstalledLibraries:
    """The `Libraries` of a real radio, imported when first needed."""

    virtual = False
    clock: NodeClock = HostClock()

    def uhd(self) -> Any:
        return import_library("uhd")

    def gr_uhd(self) -> Any:
        return import_library("gnuradio.uhd")


def open_driver(libraries: Libraries, file: NodeFile, asked: Open) -> Driver:
    """Open the device with the driver that was asked for.

    A UBX needs a clock argument at low carriers. It shows only once the device is open, which is then opened again.
    """
    driver = _open(libraries, file, asked)
    if asked.carrier_hz >= UBX_LOW_BAND_HZ or "dboard_clock_rate" in file.device:
        return driver
    facts = driver.facts()
    if (
        not (facts["model"] in ("X300", "X310") and "UBX" in facts["front_end"])
        or facts["master_clock_hz"] % UBX_CLOCK_HZ
    ):
        return driver
    driver.close()
    del driver
    device = f"{file.device},dboard_clock_rate={UBX_CLOCK_HZ:.0f}".lstrip(",")
    return _open(libraries, file.model_copy(update={"device": device}), asked)


def _open(libraries: Libraries, file: NodeFile, asked: Open) -> Driver:
    gc.collect()  # An old flowgraph holds the device until it is collected.
    transmits = asked.tx_gain_db is not None
    if asked.driver == "uhd":
        if file.gnuradio != Flowgraph():
            raise RadioError("mismatch", "its node file adds to a flowgraph: give it driver: gnuradio")
        return UhdDriver(libraries.uhd(), file.device, asked.antennas, transmits)
    gr_uhd = libraries.gr_uhd()
    from otafl_hw.hardware.node.gnuradio_driver import GnuRadioDriver

    return GnuRadioDriver(gr_uhd, file, asked.antennas, transmits, libraries.clock)
