"""The first day's tests of whole labs again, with each driver on its real library."""

import pytest

from tests.hardware.test_first_day import (  # noqa: F401
    test_a_late_burst_that_an_x310_sends_in_part_and_acknowledges_is_lost,
    test_radios_that_round_their_master_clocks_keep_step_for_hours,
)
from tests.hardware.test_shared_devices import (  # noqa: F401
    test_one_device_sends_and_captures_at_once_and_each_role_keeps_its_antennas,
    test_the_small_presets_carry_a_sum,
)
from tests.radio.test_drivers import RADIO


@pytest.fixture(params=["uhd", "gnuradio"])
def driver(request):
    return RADIO | {"usrp.driver": request.param}
