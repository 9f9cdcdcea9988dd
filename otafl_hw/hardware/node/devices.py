"""Opens the right driver on the device that the node file names."""

import gc
import tempfile
from contextlib import nullcontext
from pathlib import Path
from typing import Any, Protocol

from filelock import FileLock

from otafl_hw.hardware.clock import HostClock, NodeClock
from otafl_hw.hardware.node.driver import Driver
from otafl_hw.hardware.node.uhd_driver import UhdDriver
from otafl_hw.hardware.node.usrp_driver import import_library
from otafl_hw.hardware.node_file import Flowgraph, NodeFile
from otafl_hw.hardware.wire import Open, RadioError
from otafl_hw.plugins import find
from phy.errors import InputError

UBX_CLOCK_HZ, UBX_LOW_BAND_HZ = 20e6, 1e9
"""UHD's manual asks for this daughterboard clock when an X3x0's UBX front end is tuned below this carrier."""
DISCOVERY_LOCK = Path(tempfile.gettempdir()) / "otafl-uhd.lock"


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
    """Open the device with the node file's own driver, or else with the one that was asked for."""
    if file.driver:
        try:
            make = find("driver", file.driver)
        except InputError as error:
            raise RadioError("no_driver", str(error)) from error
        return make(file.device, asked.channels, bool(asked.users("tx")))
    # UHD's discovery claims every free B2x0 of a host, so two nodes that open at once would spoil each other's.
    with nullcontext() if libraries.virtual else FileLock(DISCOVERY_LOCK, mode=0o666):
        return _open_usrp(libraries, file, asked)


def _open_usrp(libraries: Libraries, file: NodeFile, asked: Open) -> Driver:
    """Open a USRP, with the slower daughterboard clock that a UBX needs at low carriers.

    Only an open device tells whether it has a UBX, so such a device is opened twice.
    """
    driver = _open(libraries, file, asked)
    if asked.carrier_hz >= UBX_LOW_BAND_HZ or "dboard_clock_rate" in file.device:
        return driver
    facts = driver.facts()
    has_ubx = facts["model"] in ("X300", "X310") and "UBX" in facts["front_end"]
    if not has_ubx or facts["master_clock_hz"] % UBX_CLOCK_HZ:
        return driver
    driver.close()
    del driver
    device = f"{file.device},dboard_clock_rate={UBX_CLOCK_HZ:.0f}".lstrip(",")
    return _open(libraries, file.model_copy(update={"device": device}), asked)


def _open(libraries: Libraries, file: NodeFile, asked: Open) -> Driver:
    gc.collect()  # An old flowgraph holds the device until it is collected.
    transmits = bool(asked.users("tx"))
    if asked.driver == "uhd":
        if file.gnuradio != Flowgraph():
            raise RadioError("mismatch", "its node file adds to a flowgraph: give it driver: gnuradio")
        return UhdDriver(libraries.uhd(), file.device, asked.channels, transmits)
    gr_uhd = libraries.gr_uhd()
    from otafl_hw.hardware.node.gnuradio_driver import GnuRadioDriver

    return GnuRadioDriver(gr_uhd, file, asked.channels, transmits, libraries.clock)
