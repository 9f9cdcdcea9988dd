"""What one client's state, report or failure may not do to the run, and what stays on its host."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

import otafl_hw as ota
from otafl_hw.build.parts import link_settings
from otafl_hw.config.load import load_config
from otafl_hw.edge import messages as m
from otafl_hw.edge.client.admission import admit
from otafl_hw.edge.client.participant import Participant
from otafl_hw.edge.client.service import ClientService
from otafl_hw.edge.client.settings import ClientFile, read_client_file
from otafl_hw.edge.control.pool import RemotePool
from otafl_hw.round.messages import VALUES, Expected, Give, Offer, Train, VectorReport
from phy.link.round import AirRound
from phy.seams.phy import Size
from tests.edge import parts
from tests.edge.benches import PARTS, SMALL
from tests.edge.test_trust import setup_of

HERE = "tests.edge.test_isolation:"
NO_SCALES = {"scales": torch.empty(0)}


class EveryOther(ota.Codec):
    """Holds an update back, and sends it with the next."""

    def encode(self, update, client):
        if "held" in client.state:
            return update + client.state.pop("held")
        client.state["held"] = update
        return 0 * update


def trained(ask, round, kept):
    ask(1, m.Begin(round=round, kept=kept, retain=None), {})
    ask(2, Give(), {VALUES: torch.zeros(603)})
    return ask(3, Train(learning_rate=0.1, copies={"model": "2/values"}), NO_SCALES)


def test_a_state_that_a_codec_has_emptied_does_not_come_back(tmp_path):
    setup = setup_of({"uplink.codecs": [{"name": HERE + "EveryOther"}], "edge.audit": True})
    file = ClientFile(parts=[PARTS + "toy", HERE + "EveryOther"], audit=True)
    ask, kept, sent = Participant(admit(file, setup), setup, tmp_path).carry_out, 0, []
    for round in (1, 2, 3, 4):
        trained(ask, round, kept)
        offered, rows = ask(4, Offer(update="3/update", base=None, slot=0, serial=0, senders=(1,)), NO_SCALES)
        kept = round * offered.stateful
        sent.append(bool(rows["row/payload"].any()))
    assert sent == [False, True, False, True]


class Records(torch.utils.data.Dataset):
    readable = True

    def __len__(self):
        return 8

    def __getitem__(self, index):
        if not Records.readable:
            raise OSError("cannot read jane-doe.png")
        return torch.ones(200), index % 3


class Choosy(torch.nn.Linear):
    def __init__(self):
        super().__init__(200, 3)

    def forward(self, inputs):
        raise ValueError("cannot read jane-doe.png")


def test_why_training_on_its_own_data_failed_stays_on_the_host(tmp_path, monkeypatch, caplog):
    file = ClientFile(data={"name": HERE + "Records"}, parts=[HERE + "Choosy"], folder=tmp_path)
    service = ClientService(file, None)
    monkeypatch.setattr(service, "_check_lease", lambda session: None)

    def ask(number, command, tensors):
        frames = service._attempt(
            b"", m.CommandRequest(id=number, session="s", client=1, command=command), tensors
        )
        return m.decode(m.CommandReply, frames)[0]

    faults = [ask(0, setup_of({"model.name": HERE + "Choosy"}, None), {}).fault]
    assert ask(0, setup_of({}), {}).ready and trained(ask, 1, 0).done
    monkeypatch.setattr(Records, "readable", False)
    faults.append(trained(ask, 2, 0).fault)
    assert all("log says why" in each.message and "jane" not in each.message for each in faults)
    assert caplog.text.count("jane-doe") >= 2


def asked(*replies):
    ready = m.Ready(size=1, own_data=True, data="", shared={}, versions={})

    def ask(commands, *_):
        opening = commands[0] is None or commands[0].op == "begin"
        told = [{"ready": ready, "done": m.Done()}] * len(replies) if opening else replies
        return 0, {n: (m.CommandReply(id=0, **each), {}) for n, each in enumerate(told)}

    config = load_config("virtual-lab", SMALL)
    pool = RemotePool(SimpleNamespace(ask=ask), config, [None] * 2, lambda _: {}, 4)
    pool.begin(
        AirRound(SimpleNamespace(size=Size(2, 1, 1)), link_settings(config), 1, np.ones(2), None), None
    )
    return pool.ask(np.arange(2), Give(), None, Expected(lengths={"update": 4}))


def test_of_two_clients_the_one_with_a_spare_vector_is_left_out():
    odd, good = (
        {"done": m.Done(vectors=dict.fromkeys(names, VectorReport(length=4)))}
        for names in (["update", "spare"], ["update"])
    )
    assert list(asked(odd, good).reports) == [1] and list(asked(good, odd).reports) == [0]


def test_one_client_that_diverges_while_the_other_is_away_leaves_the_run_resumable():
    with pytest.raises(ota.LinkError, match=r"ue0 +diverged\n +ue1 +absent"):
        asked(*({"fault": m.ClientFault(kind=kind, message=kind)} for kind in ("diverged", "absent")))


class Boasting(ota.Algorithm):
    def send(self, update, client):
        client.log(test_accuracy=2, uplink_symbols=0, wall_s=0, own=client.index)
        return super().send(update, client)


def test_a_client_cannot_log_over_a_metric_of_the_round(tmp_path):
    settings = SMALL | {"training.rounds": 1, "training.algorithm": HERE + "Boasting"}
    [record] = ota.run(load_config("virtual-lab", settings), tmp_path / "run", report=False).metrics
    assert record["test_accuracy"] <= 1 < record["uplink_symbols"] and record["logged"] == ["own"]
    assert record["notes"] == [
        "a log under test_accuracy, uplink_symbols, wall_s was dropped, since another metric has that name"
    ]


class Drowned(parts.TwoStages):
    """The clients' answers nearly cancel, so the second stage's error is far above the first's."""

    def answer(self, reply, client):
        return torch.linspace(1, 2, 2000) * (1.0 if client.index else -0.8)

    def decode(self, mean, server):
        return server.state["head"]


def test_the_estimated_error_is_that_of_a_codecs_worst_stage():
    config = load_config("virtual-lab", SMALL | {"backend": "sionna-waveform"})
    with ota.open_link(config, codecs=[Drowned()]) as link:
        metrics = link.aggregate(torch.linspace(1, 2, 100).expand(2, -1)).metrics
    assert metrics["uplink_nmse_db"] > -20
    assert metrics["estimated_nmse_db"] == pytest.approx(metrics["uplink_nmse_db"], abs=3)


@pytest.mark.parametrize(
    ("text", "words"),
    [("listen: tcp://127.0.0.1:5601", "each needs a port of its own"), ("folder: ~runs", "no such user")],
)
def test_a_client_file_that_cannot_work_is_refused(text, words, tmp_path):
    (path := tmp_path / "client.yaml").write_text(text)
    with pytest.raises(ota.InputError, match=words):
        read_client_file(path)
