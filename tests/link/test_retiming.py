"""Free clocks are timed anew every few seconds, which may fall between two sums of one round."""

import pytest
import torch

import otafl_hw as ota
from otafl_hw.config.load import load_config


@pytest.mark.parametrize("seed", range(2))
def test_a_sounding_does_not_outlive_the_phases_that_it_showed(seed):
    settings = {"backend": "sionna-waveform", "clock": "free", "network.aps": 1, "network.clients": 2}
    rows = torch.randn(2, 2000, generator=torch.Generator().manual_seed(0))
    with ota.open_link(load_config("virtual-lab", settings | {"seed": seed})) as link:
        link.broadcast(rows[0])
        before = link.aggregate(rows, last=False).metrics
        link.phy.channel._acquisition.expire()
        link.broadcast(rows[0])
        after = link.aggregate(rows).metrics
    assert after["uplink_nmse_db"] < before["uplink_nmse_db"] + 3
    assert after["attempts"] == 1


def test_radios_that_drifted_are_timed_anew_in_one_round_trip():
    rows = torch.randn(4, 2000, generator=torch.Generator().manual_seed(0))
    with ota.open_link(load_config("virtual-lab", {"backend": "sionna-waveform", "clock": "free"})) as link:
        before, radios = link.aggregate(rows, last=False).metrics, link.phy.channel
        lag, began_s = radios.modems["ap0"].beacon_lag, radios.now_s()
        for name, samples in ((radios._acquisition.sources["downlink"], 90), ("ap1", -70)):
            radios.modems[name].follow(radios.air.now(), samples, 40)
        radios._acquisition.expire()
        radios.synchronise()
        assert radios.now_s() - began_s < 1.3 * link.phy.timing.round_trip_s
        assert abs(radios.modems["ap0"].beacon_lag - lag) <= 3
        after = link.aggregate(rows).metrics
    assert after["uplink_nmse_db"] < before["uplink_nmse_db"] + 3
    assert after["attempts"] == 1
