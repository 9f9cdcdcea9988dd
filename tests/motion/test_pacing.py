"""The link under motion: bursts that follow the coherence, and damaged sums."""

import numpy as np
import pytest
import torch

import otafl_hw as ota
from phy.seams.phy import allowed_change
from phy.waveform import coherence, receiver

BENCH = {"backend": "sionna", "uplink.scheme": "mmse", "downlink.scheme": "ideal"}
ACCEPT = {"faults.on_spoiled": "accept"}
SHORTENED = "the uplink's bursts were shortened, since the channel changes"


def bench(speed_m_s, settings=None):
    return ota.load_config("virtual-lab", BENCH | {"channel.speed_m_s": speed_m_s} | (settings or {}))


def updates(size=13_610):
    rng = np.random.default_rng(0)
    return rng.normal(size=(4, size)) + rng.normal(size=size)


def rounds(config, count, size=13_610, **parts):
    with ota.open_link(config, **parts) as link:
        return [link.aggregate(updates(size)).metrics for _ in range(count)]


@pytest.fixture
def measured(monkeypatch):
    """Of each data burst: its symbols, its tracking period, and the coherence that it showed."""

    def spy(frame, *rest):
        symbols = coherence.coherent_symbols(frame, *rest)
        if frame.data_symbols:
            seen.append((frame.data_symbols, frame.tracking_period, symbols))
        return symbols

    seen = []
    monkeypatch.setattr(receiver, "coherent_symbols", spy)
    return seen


@pytest.mark.parametrize("speed_m_s", [0.5, 2, 5])
def test_the_measured_coherence_is_clarkes(speed_m_s, measured):
    """With 16 antennas and 3 taps a link, little of the change is a turn of the whole link's phase."""
    settings = {
        "network.antennas": 16,
        "channel.snr_db": 80,
        "ofdm.burst_symbols": 64,
        "ofdm.tracking_period": 8,
    }
    rounds(bench(speed_m_s, settings | ACCEPT), 1, 6000)
    rate = (2 * np.pi * speed_m_s * 915e6 / 299_792_458 * 80e-6) ** 2 / 2
    wanted = (3 * allowed_change(np.zeros(())) / rate) ** 0.5
    assert measured[0][2] == pytest.approx(wanted, rel=4 / (2 * 4 * 32 * 3) ** 0.5)


def test_mmse_holds_at_walking_speed_under_the_default_policy():
    errors = [rounds(bench(1.5, {"seed": seed}), 3) for seed in range(8)]
    assert (
        10 * np.log10(np.mean([10 ** (each["uplink_nmse_db"] / 10) for run in errors for each in run])) < -15
    )


def test_each_client_keeps_its_weight_through_shortened_bursts():
    figures = ota.measure_link(bench(1.5), 12)
    gains, errors = np.array(figures["client_gains"]), np.array(figures["client_gain_errors"])
    assert SHORTENED in figures["notes"]
    assert errors.max() < 0.02
    assert (abs(gains - 1) < 4 * errors).all(), (gains, errors)


@pytest.mark.parametrize("backend", ["sionna", "sionna-waveform"])
def test_both_links_shorten_and_then_remember(backend, measured):
    with ota.open_link(bench(1.5, {"backend": backend, "downlink.scheme": "multicast"})) as link:
        for attempts in (2, 1):
            measured.clear()
            link.broadcast(updates()[0])
            metrics = link.aggregate(updates()).metrics
            assert (metrics["attempts"], metrics["missing_weight"]) == (attempts, 0)
    assert {SHORTENED, SHORTENED.replace("up", "down")} <= set(metrics["notes"])
    assert all(symbols < 50 and period < 16 for symbols, period, _ in measured)


def test_a_link_that_fades_at_one_of_many_aps_does_not_hide_the_motion():
    with ota.open_link(
        ota.load_config("demo", {"channel": {"speed_m_s": 1.5, "round_interval_s": 1}})
    ) as link:
        metrics = link.aggregate(np.tile(updates(), (5, 1))).metrics
    assert metrics["missing_weight"] == 0 and SHORTENED in metrics["notes"]


def test_clients_that_a_moving_downlink_loses_come_with_the_keys():
    with ota.open_link(bench(10, {"downlink.scheme": "multicast"})) as link:
        link.broadcast(updates(4000)[0])
        assert not link.reached().all()
        assert "downlink's channel changes" in (advice := link.start_round(1).bill()["notes"][-1])
    assert "faults.on_spoiled" in advice and "uplink" not in advice


@pytest.mark.parametrize("clock", ["shared", "free"])
def test_a_still_channel_keeps_its_bursts(clock):
    settings = {"backend": "sionna-waveform", "clock": clock, "downlink.scheme": "multicast"}
    with ota.open_link(bench(0, settings)) as link:
        for _ in range(3):
            link.broadcast(updates()[0])
            assert link.aggregate(updates()).metrics["notes"] == []


def test_the_phase_noise_of_many_aps_is_not_taken_for_motion():
    wide = {"backend": "sionna-waveform", "network.aps": 16, "ofdm.subcarrier_spacing_hz": 156_250}
    model = torch.randn(300_000, generator=torch.Generator().manual_seed(0))
    with ota.open_link(ota.load_config("virtual-lab", wide | {"uplink.scheme": "ideal"})) as link:
        for _ in range(4):
            link.broadcast(model)
            assert link.aggregate(torch.ones(4, 10)).metrics["notes"] == []


def test_what_the_user_has_set_stands(measured):
    (metrics,) = rounds(bench(5, ACCEPT | {"ofdm.burst_symbols": 140, "ofdm.tracking_period": 20}), 1)
    assert [each[:2] for each in measured] == [(133, 20)]
    assert metrics["spoiled_bursts"] == metrics["attempts"] == 1


def test_bursts_grow_again_when_the_channel_calms():
    with ota.open_link(bench(3)) as fast, ota.open_link(bench(0)) as still:
        fast.aggregate(updates())
        still.load_state_dict(fast.state_dict())
        used = [still.aggregate(updates(4000)).metrics for _ in range(40)]
    assert SHORTENED in used[0]["notes"]
    assert not used[-1]["notes"]
    assert used[-1]["uplink_symbols"] < 0.8 * used[0]["uplink_symbols"]


def test_a_resumed_link_equals_an_unbroken_one():
    config = bench(2, {"channel.round_interval_s": 5})
    with ota.open_link(config) as whole, ota.open_link(config) as resumed:
        whole.aggregate(updates())
        resumed.load_state_dict(whole.state_dict())
        assert torch.equal(whole.aggregate(updates()).estimate, resumed.aggregate(updates()).estimate)


def test_a_burst_that_stays_spoiled_is_halved_only_in_motion():
    class Touchy(ota.schemes.Mmse):
        def combine(self, transfer, sent):
            if transfer.size > 52 * 20:
                transfer.wait_for(sent)
                transfer.spoil("too long")
            return super().combine(transfer, sent)

    (metrics,) = rounds(bench(1.5), 1, scheme=Touchy())
    assert metrics["attempts"] > 5 and metrics["uplink_nmse_db"] < -17
    with pytest.raises(ota.LinkError, match=r"^4 attempts failed: too long\nWith faults\.on_spoiled"):
        rounds(bench(0), 1, scheme=Touchy())


def test_what_cannot_be_delivered_names_the_keys():
    with pytest.raises(ota.LinkError, match=r"(?s)ofdm\.subcarrier_spacing_hz.*faults\.on_spoiled"):
        rounds(bench(30), 1)
    with pytest.raises(ota.LinkError, match=r"hosts\.planning_s"):
        rounds(bench(1.5, {"uplink.scheme": "aligned", "network.clients": 4, "network.aps": 1}), 3)


@pytest.mark.parametrize("scheme", ["mmse", "aligned"])
def test_a_damaged_sum_is_accepted_with_its_true_error(scheme):
    with ota.open_link(bench(30, ACCEPT | {"uplink.scheme": scheme, "downlink.scheme": "multicast"})) as link:
        link.broadcast(updates()[0])
        result = link.aggregate(updates())
    mean, metrics = updates().mean(0), result.metrics
    error_db = 10 * np.log10(((result.estimate.numpy() - mean) ** 2).sum() / (mean**2).sum())
    assert metrics["uplink_nmse_db"] == pytest.approx(error_db, abs=0.01)
    assert error_db > -10
    assert metrics["spoiled_bursts"] > 10
    assert metrics["missing_weight"] == 0


def test_a_replay_counts_the_damaged_bursts_too(tmp_path):
    with ota.open_link(bench(30, ACCEPT | {"backend": "sionna-waveform"}), record_dir=tmp_path) as link:
        recorded = link.aggregate(updates(4000)).metrics
    replayed = ota.measure_link(ota.load_config("virtual-lab", {"backend": "replay", "replay.dir": tmp_path}))
    assert replayed["spoiled_bursts"] == recorded["spoiled_bursts"] > 0
    assert replayed["uplink_nmse_db"] == pytest.approx(recorded["uplink_nmse_db"], abs=0.01)


def test_a_scheme_that_is_not_checked_is_counted_and_keeps_its_clients():
    class Unsure(ota.schemes.Mmse):
        def combine(self, transfer, sent):
            return ota.Outcome(super().combine(transfer, sent).estimate)

    (votes,), (unsure,) = (
        rounds(bench(30, {"uplink.scheme": "fsk-vote"}), 1),
        rounds(bench(0), 1, scheme=Unsure()),
    )
    assert (votes["unchecked_bursts"], votes["missing_weight"], votes["notes"]) == (3, 0, [])
    assert unsure["unchecked_bursts"] == 1
    assert "unchecked_bursts" not in rounds(bench(0), 1)[0]


def test_a_report_names_the_schemes_whose_sums_were_damaged_or_unchecked(tmp_path):
    small = ACCEPT | {"model.name": "linear", "training.rounds": 1, "data.test_samples": 20}
    folders = [
        ota.run(bench(speed, small | {"uplink.scheme": scheme}), tmp_path / scheme, report=False).folder
        for scheme, speed in (("mmse", 30), ("fsk-vote", 0), ("aligned", 0))
    ]
    page = ota.report(folders, tmp_path / "all").read_text()
    assert "Damaged bursts were accepted under `mmse`" in page
    assert "Unchecked: `fsk-vote`" in page
    assert "`aligned`" not in page
