"""Users' models and channels, from `ota.run` to the run's folder."""

import numpy as np
import pytest
import torch
from torch import nn

import otafl_hw as ota
from tests.channels.test_inputs import BEST_GAIN_DB, CASES
from tests.fl.test_inputs import Centre, X, Y

DATA = (X[:40], Y[:40]), (X[40:], Y[40:])
SITE = {"network.clients": 4, "network.aps": 2, "network.antennas": 2, "channel.model": "file"}


def train(folder, model, rounds):
    config = ota.load_config("demo", {"network.clients": 3, "training.rounds": rounds})
    return ota.run(config, folder, model=model, data=DATA, resume=True, report=False)


def test_a_buffer_that_is_not_persistent_resumes_exactly(tmp_path):
    model = nn.Sequential(Centre(torch.zeros(8), persistent=False), nn.Linear(8, 3))
    train(tmp_path / "broken", model, 2)
    resumed, unbroken = train(tmp_path / "broken", model, 4), train(tmp_path / "whole", model, 4)
    assert resumed.metrics == unbroken.metrics
    model.load_state_dict(resumed.state_dict())


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_model_that_holds_results_of_its_last_pass_trains(tmp_path):
    assert train(tmp_path, nn.utils.weight_norm(nn.Linear(8, 3)), 1).status == "finished"


@pytest.mark.parametrize("backend", ["sionna", "sionna-waveform", "usrp"])
def test_a_link_describes_the_file_and_no_unused_layout(backend):
    settings = SITE | {"backend": backend, "channel.file": CASES / "site.npz", "network.client_gain_db": None}
    with ota.open_link(ota.load_config("virtual-lab", settings)) as link:
        facts = link.describe()
    assert facts["best_gain_db"] == pytest.approx(BEST_GAIN_DB, abs=0.002)
    assert "client_positions_m" not in facts


def test_a_twin_has_noise_of_its_own_and_so_any_gain(tmp_path):
    ota.save_channel(tmp_path / "twin.npz", ota.Paths(np.full((4, 2, 2, 1), 10j), np.zeros(1)))
    noise_dbm = dict.fromkeys(["ap0", "ap1", "ue0", "ue1", "ue2", "ue3"], -20)
    settings = SITE | {"backend": "sionna-waveform", "channel.file": tmp_path / "twin.npz"}
    settings |= {"channel.snr_db": None, "impairments.noise_dbm": noise_dbm}
    with ota.open_link(ota.load_config("virtual-lab", settings)) as link:
        assert link.describe()["best_gain_db"] == pytest.approx([20] * 4)
