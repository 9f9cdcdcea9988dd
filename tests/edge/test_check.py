"""`otafl check` on a lab with edge clients."""

import json
import time
from contextlib import closing

import pytest
import torch

import otafl_hw as ota
from otafl_hw.build.backends import open_lab
from otafl_hw.preflight import check_lab
from otafl_hw.preflight.clients import ClientCheck
from otafl_hw.preflight.result import Preflight
from tests.hardware.labs import small

TASK = {"edge.enabled": True, "data.name": "tests.runs.parts:blobs", "model.name": "tests.runs.parts:network"}
TASK |= {"training.algorithm": "tests.edge.test_check:Hinted"}
NAP_S = 0.3


class Hinted(ota.Algorithm):
    """Its clients need a second broadcast, keep a state, and are slow. Client 1 never ends."""

    def broadcast(self, server):
        return {"hint": torch.ones(3)}

    def train(self, trainer):
        assert trainer.received["hint"].tolist() == [1, 1, 1]
        trainer.state["seen"] = 1
        time.sleep(600 if trainer.index == 1 else NAP_S)
        super().train(trainer)


def test_a_virtual_lab_starts_its_client_and_checks_its_radio_through_it(tmp_path, capsys):
    result = check_lab(small(TASK | {"network.clients": 1}), tmp_path, rounds=2)
    found = json.loads(json.dumps(result.as_json()))
    assert found["ok"] and found["measured_nmse_db"]["aligned"] < -15
    client = found["clients"]["ue0"]
    assert (client["admitted"], client["size"], client["own_data"]) == (True, 90, False)
    assert NAP_S <= client["training_s"] < client["deadline_s"] == 300
    result.print()
    assert (
        "Training (s)" in capsys.readouterr().out and "Training (s)" in (tmp_path / "check.html").read_text()
    )


def test_each_client_is_judged_alone_and_nothing_stays_on_its_host(tmp_path):
    config = small(TASK | {"network.clients": 3, "edge.deadline_s": 1, "record": True})
    check, result = ClientCheck(config), Preflight(True, {})
    files = check.local_files(tmp_path)
    files["ue0"]["parts"].remove("tests.runs.parts:network")
    del files["ue2"]
    with closing(open_lab(config, clients=files)) as lab:
        check.run(lab, result)
    strict, late, absent = result.clients.values()
    assert late["admitted"] and late["training_s"] is None and "deadline of 1 s" in late["problems"][0]
    assert not strict["admitted"] and "list it under `parts`" in strict["problems"][0]
    assert "put `otafl client` in front of it" in absent["problems"][0]
    assert not result.ok and not list(tmp_path.iterdir())


def test_what_a_run_would_refuse_is_refused_before_the_lab_is_opened(tmp_path):
    with pytest.raises(ota.InputError, match=r"edge\.audit: true"):
        check_lab(small(TASK | {"uplink.scheme": "ideal"}), tmp_path)
