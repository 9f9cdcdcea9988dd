"""The tests of bursts and captures again, with each driver on its real library."""

from contextlib import closing

import pytest

from otafl_hw.build.backends import open_ready_lab
from tests.hardware.labs import flat
from tests.hardware.test_exchanges import *  # noqa: F403
from tests.hardware.test_streams import *  # noqa: F403
from tests.radio.test_drivers import RADIO


@pytest.fixture(scope="module", params=["uhd", "gnuradio"])
def lab(request):
    with closing(open_ready_lab(flat(RADIO | {"usrp.driver": request.param}))) as lab:
        assert lab.describe()["radios"]["ap0"]["uhd"][0] == "4"
        yield lab
