"""The GNU Radio driver, where the sink's messages about a burst come after later bursts were fed."""

from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pmt
import pytest

from otafl_hw.hardware.clock import HostClock
from otafl_hw.hardware.node.gnuradio_driver import GnuRadioDriver
from otafl_hw.hardware.node_file import NodeFile
from otafl_hw.hardware.wire import RadioError


@pytest.fixture
def driver():
    uhd = SimpleNamespace(
        time_spec_t=None, stream_args=dict, usrp_source=lambda *_: None, usrp_sink=lambda *_: None
    )
    driver = GnuRadioDriver(uhd, NodeFile(device="none"), [0], True, HostClock())
    driver.rate_hz = 1e6
    with patch.object(driver, "_drains", lambda: True):
        yield driver


def feed(driver):
    return driver.send(0, np.zeros((1, 100), np.complex64), 0.5)


def report(driver, *names):
    for name in names:
        codes = pmt.dict_add(pmt.make_dict(), pmt.intern("event_code"), pmt.list1(pmt.intern(name)))
        driver._reports.note(pmt.cons(pmt.intern("uhd_async_msg"), codes))


def test_an_error_spoils_its_burst_and_those_fed_since_and_no_other(driver):
    first, second, third = (feed(driver) for _ in range(3))
    report(driver, "burst_ack", "time_error", "burst_ack", "burst_ack")
    first()
    for confirm in (second, third):
        with pytest.raises(RadioError, match="late"):
            confirm()
    fourth, fifth = feed(driver), feed(driver)
    report(driver, "burst_ack")
    fourth()
    with pytest.raises(RadioError, match="did not confirm"):
        fifth()


def test_no_burst_is_fed_while_the_messages_of_a_spoiled_one_may_still_come(driver):
    def meanwhile():
        with pytest.raises(RadioError, match="late"):
            feed(driver)
        return True

    confirm, driver._drains = feed(driver), meanwhile
    report(driver, "underflow")
    with pytest.raises(RadioError, match="broke off"):
        confirm()
    assert driver._feeder.bursts.qsize() == 1
