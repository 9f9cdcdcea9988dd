"""What cannot get through round 1 is refused before it, and no false start blocks the corrected command."""

from pathlib import Path

import pytest
import torch

import otafl_hw as ota
from otafl_hw.config.load import dump_config
from tests.runs.parts import tiny, train
from tests.runs.test_runs import otafl

HERE = "tests.runs.test_first_round:"
MOVING = {"channel.model": "taps", "channel.speed_m_s": 1, "uplink.scheme": "mmse", "training.rounds": 1}


class Half(ota.Codec):
    def encode(self, update, client):
        return update[:30]

    def decode(self, mean, server):
        return torch.cat([mean, mean.new_zeros(43)])


class Undecoded(ota.Codec):
    encode = Half.encode


class Ragged(ota.Codec):
    def encode(self, update, client):
        return update[client.index :]


class Mistyped(ota.Codec):
    def decode(self, mean, server):
        return mean * server.sendres


class Failing(ota.Scheduler):
    """Stops the first round."""

    def __init__(self, error):
        self.error = error

    def invite(self, round):
        raise {"link": ota.LinkError, "bug": KeyError, "input": ota.InputError}[self.error]("stopped")


@pytest.mark.parametrize(
    ("uplink", "cause"),
    [
        (
            {"codecs": [{"name": "low-rank", "options": {"rank": 1}}, "sparse-projection"]},
            "`sparse-projection` cannot follow",
        ),
        ({"codecs": [HERE + "Half", "low-rank"]}, "`low-rank` cannot follow"),
        ({"codecs": ["sparse-projection"], "payload": "models"}, "set uplink.payload: differences"),
        ({"codecs": [HERE + "Half"], "payload": "models"}, "set uplink.payload: differences"),
        ({"codecs": [HERE + "Undecoded"]}, "decode gave 30 values"),
        ({"codecs": [HERE + "Ragged"]}, "rows of one length"),
        ({"codecs": [HERE + "Mistyped"]}, "sendres"),
    ],
)
def test_codecs_that_cannot_play_a_round_are_refused_before_it(uplink, cause, monkeypatch, capsys):
    config = tiny(uplink=uplink)
    Path("mine.yaml").write_text(dump_config(config))
    Path("study.yaml").write_text("base: mine.yaml")
    on_radios = ["--set", "backend=usrp", "--set", "usrp.virtual=true", "--set", "network.antennas=2"]
    for command in (["check", "mine.yaml"], ["run", "mine.yaml"], ["sweep", "study.yaml"]):
        assert otafl(monkeypatch, *command) == 2
        assert cause in capsys.readouterr().err
    assert otafl(monkeypatch, "check", "mine.yaml", *on_radios) == 2
    assert cause in capsys.readouterr().err
    assert not Path("runs").exists()


def test_the_trial_leaves_no_trace_in_a_codec():
    class Counting(ota.Codec):
        def __init__(self):
            self.state = {"sums": 0}

        def decode(self, mean, server):
            self.state["sums"] += 1
            server.log(sums=self.state["sums"])
            return mean

    assert train(tiny(training__rounds=2), codecs=[Counting(), Half()]).column("sums") == [1, 2]


def failing(error):
    return tiny(training__scheduler=HERE + "Failing", training__scheduler_options={"error": error})


@pytest.mark.parametrize("resume", [False, True])
@pytest.mark.parametrize("error", ["link", "bug"])
def test_a_run_that_played_no_round_is_set_aside_by_the_corrected_command(error, resume):
    for _ in range(2):
        with pytest.raises((ota.LinkError, KeyError), match="stopped"):
            train(failing(error), "a")
    Path("a/notes.txt").write_text("mine")
    assert train(tiny(training__rounds=1), "a", resume=resume).status == "finished"
    assert [ota.load_run(each).status for each in Path("a").glob("false-start-*")] == ["failed"] * 2
    assert Path("a/notes.txt").read_text() == "mine"
    with pytest.raises(ota.InputError, match="not empty"):
        train(tiny(), "a")


def test_a_run_with_a_round_is_never_set_aside():
    def stop(record):
        raise ota.InputError("stopped")

    with pytest.raises(ota.InputError, match="stopped"):
        train(tiny(), "a", on_round=stop)
    for lost in ("checkpoint.safetensors", "metrics.jsonl"):
        Path("a", lost).rename("kept")
        with pytest.raises(ota.InputError, match="not empty"):
            train(tiny(), "a")
        Path("kept").rename(Path("a", lost))
    assert len(ota.load_run("a").metrics) == 1


def test_bad_input_that_shows_in_round_1_leaves_no_folder():
    with pytest.raises(ota.InputError, match="stopped"):
        train(failing("input"), "a/b")
    assert not any(Path().iterdir())


@pytest.mark.parametrize("backend", [{"backend": "sionna"}, {"backend": "sionna-waveform", "record": True}])
def test_an_interval_must_hold_the_links_own_time(backend, monkeypatch, capsys):
    """A burst takes about a millisecond, and the wait for it over 50."""
    Path("mine.yaml").write_text(dump_config(tiny(**MOVING | backend, channel__round_interval_s=0.02)))
    for command in (["check"], ["run", "--out", "a"], ["link", "--out", "a"]):
        assert otafl(monkeypatch, *command, "mine.yaml") == 2
        assert "channel.round_interval_s: the link takes" in capsys.readouterr().err
    assert not Path("a").exists()
    assert otafl(monkeypatch, "check", "mine.yaml", "--set", "channel.round_interval_s=1") == 0


def test_a_later_round_that_overruns_the_interval_is_noted():
    with ota.open_link(tiny(**MOVING, channel__round_interval_s=0.3, channel__speed_m_s=0)) as link:
        short, long = (link.aggregate(torch.ones(4, size)).metrics["notes"] for size in (100, 400_000))
    assert not short and "the link took longer than channel.round_interval_s" in long
