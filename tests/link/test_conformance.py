"""The same suite on every backend and scheme, a user's among them."""

import runpy
from pathlib import Path

import pytest

import otafl_hw as ota
from otafl_hw.conformance import check_link
from phy.schemes import SCHEMES
from phy.schemes.mmse import Mmse
from tests.link.support import bench, small, updates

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


@pytest.mark.parametrize(("scheme", "name"), [(Shrinks(), "weight reported"), (Boasts(), "as predicted")])
def test_the_suite_catches_a_wrong_scheme(scheme, name):
    [failure] = failures(ota.check_conformance(small({"uplink.power_dbm": -10}), scheme=scheme))
    assert name in failure.name
