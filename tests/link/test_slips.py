"""Slips in a user's scheme that get a named error."""

import numpy as np
import pytest
import torch

import otafl_hw as ota
from otafl_hw.config.load import load_config

CONFIG = load_config("virtual-lab", {"backend": "sionna-waveform", "network.clients": 2})


def test_a_beam_that_is_not_returned():
    class Forgetful(ota.schemes.Multicast):
        def beam(self, transfer):
            super().beam(transfer)

    with ota.open_link(CONFIG, downlink=Forgetful()) as link, pytest.raises(ota.InputError, match="`return`"):
        link.broadcast(torch.ones(50))


@pytest.mark.parametrize("nobody", [[], np.zeros(0, int), np.zeros(2, bool)])
def test_a_group_of_no_clients(nobody):
    class Empty(ota.Scheme):
        def send(self, transfer):
            return ota.schemes.Mmse().send(transfer.among(nobody))

    with ota.open_link(CONFIG, scheme=Empty()) as link, pytest.raises(ota.InputError, match="at least one"):
        link.aggregate(torch.ones(2, 50))


def test_a_module_that_fails_as_it_is_imported(tmp_path, monkeypatch):
    (tmp_path / "half_written.py").write_text("\nScheme = undefined")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(ota.InputError, match=r"uplink\.scheme: .*NameError in .*half_written\.py, line 2"):
        ota.open_link(load_config(CONFIG, {"uplink.scheme": "half_written:Scheme"}))
