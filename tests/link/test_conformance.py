"""The same suite on every backend and scheme, a user's among them."""

import runpy
from pathlib import Path

import numpy as np
import pytest

import otafl_hw as ota
from otafl_hw.conformance import check_link
from phy.schemes import SCHEMES
from phy.schemes.mmse import Mmse
from tests.link.support import Half, bench, small, updates

EXAMPLES = Path(__file__).parents[2] / "examples"
BACKENDS = {
    "rayleigh": small,
    "multipath": lambda settings: bench(settings, {"backend": "sionna"}),
    "waveform": bench,
}
MajorityVote = runpy.run_path(str(EXAMPLES / "majority_vote.py"))["MajorityVote"]


def failures(findings):
    assert len(findings) >= 4
    return [finding for finding in findings if not finding.passed]


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("backend", BACKENDS)
def test_built_in_schemes_conform(backend, scheme):
    downlink = "multicast" if scheme == "mrc" else "ideal"
    config = BACKENDS[backend](
        {"uplink.scheme": scheme, "downlink.scheme": downlink, "ofdm.burst_symbols": 48}
    )
    assert failures(ota.check_conformance(config)) == []


@pytest.mark.parametrize("backend", ["sionna", "sionna-waveform", "usrp"])
def test_the_example_scheme_runs_unchanged(backend, monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    config = bench(
        {"backend": backend, "uplink.scheme": "majority_vote:MajorityVote", "uplink.options.step": 2}
    )
    sent = updates(4)
    with ota.open_link(config) as link:
        estimate = link.aggregate(sent, [1, 1, 1, 0]).estimate
        assert failures(check_link(link)) == []
    assert (estimate == 2 * sent[:3].sign().sum(0).sign()).float().mean() > 0.97


def test_the_example_scheme_is_short_and_works_as_an_object():
    assert len((EXAMPLES / "majority_vote.py").read_text().splitlines()) < 30
    assert failures(ota.check_conformance(small(), scheme=MajorityVote())) == []


def test_the_example_loop_converges(capsys):
    assert runpy.run_path(str(EXAMPLES / "own_loop.py"))["error"] < 0.1


class Shrinks(Mmse):
    def combine(self, transfer, sent):
        outcome = super().combine(transfer, sent)
        return ota.Outcome(0.8 * outcome.estimate, outcome.gains)


class Boasts(Mmse):
    def combine(self, transfer, sent):
        outcome = super().combine(transfer, sent)
        return ota.Outcome(outcome.estimate, outcome.gains, outcome.mse / 10)


class Peeks(Mmse):
    def combine(self, transfer, sent):
        outcome = super().combine(transfer, sent)
        truth = transfer.tensor(transfer.weights) @ transfer.symbols
        return ota.Outcome((outcome.estimate + truth) / 2, outcome.gains)


class Mixes(Mmse):
    def encode(self, updates):
        return updates + 0.01 * updates.mean(0)


class Halves(ota.Scheme):
    def send(self, transfer):
        half = transfer.among(np.arange(len(transfer.clients))[::2])
        return ota.Outcome(Mmse().send(half).estimate)


WRONG = {
    "weight reported": Shrinks(),
    "as predicted": Boasts(),
    "no true symbols": Peeks(),
    "groups of one": Mixes(),
    "no client out": Halves(),
}


@pytest.mark.parametrize(("name", "scheme"), WRONG.items())
def test_the_suite_catches_a_wrong_scheme(scheme, name):
    [failure] = failures(ota.check_conformance(small({"uplink.power_dbm": -10}), scheme=scheme))
    assert name in failure.name


def test_the_suite_goes_on_until_a_wrong_gain_would_show():
    class Quiet(ota.schemes.Mrc):
        def send(self, transfer):
            transfer.weights = transfer.weights * np.where(transfer.clients % 2, 0.6, 1)
            return ota.Outcome(super().send(transfer).estimate)

    assert [each.name for each in failures(ota.check_conformance("demo", scheme=Quiet()))] == [
        "each client has the weight reported"
    ]


def test_a_codec_that_keeps_its_memory_for_all_clients_is_caught():
    class Shared(ota.Codec):
        residual = 0

        def encode(self, update, client):
            self.residual = (update + self.residual) / 2
            return self.residual

    assert failures(ota.check_conformance(small(), codecs=[Half()])) == []
    [failure] = failures(ota.check_conformance(small(), codecs=[Shared()]))
    assert "groups of one" in failure.name
