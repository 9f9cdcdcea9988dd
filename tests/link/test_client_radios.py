"""Many clients on a few transmitters: each keeps its weight, and what cannot be right is refused."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import otafl_hw as ota
from fl.schedulers import LinkAccess
from otafl_hw.measure import run_trials, summarise
from otafl_hw.reports.link import print_figures
from phy.units import from_db
from tests.link.support import Flaky, Half, bench, small, updates
from tests.link.test_baselines import assert_agrees, fixed_channel
from tests.runs.parts import TINY, tiny

SEVEN_ON_THREE = {"network.clients": 7, "network.client_radios": 3}
WEIGHTS = np.array([1.0, 2, 3, 8, 5, 0, 4])
IDEAL = {"uplink.scheme": "ideal"}
MULTICAST = {"downlink.scheme": "multicast"}


def mean_of(rows, weights):
    return torch.from_numpy(weights / weights.sum()).float() @ rows


@pytest.mark.parametrize(
    ("config", "signals"),
    [
        (small(SEVEN_ON_THREE), 3),
        (small(SEVEN_ON_THREE, {"uplink.scheme": "mmse", "uplink.options": {"group_size": 2}}), 2),
        (small(SEVEN_ON_THREE, {"uplink.scheme": "digital", "uplink.options": {"bits": 8}}), 0),
        (small(SEVEN_ON_THREE, {"uplink.scheme": "power-control", "uplink.power_dbm": -25}), 3),
        (bench(SEVEN_ON_THREE), 3),
        (bench({"backend": "sionna", "network.clients": 200, "network.client_radios": 2}), 2),
        (bench({"backend": "sionna", "network.clients": 5, "network.client_radios": 1}), 1),
    ],
    ids=["mrc", "turns", "digital", "biased", "samples", "200 on 2", "one radio"],
)
def test_each_client_has_the_gain_reported_and_the_error_is_as_predicted(config, signals):
    sizes = np.random.default_rng(0).integers(1, 10, config.network.clients)
    with ota.open_link(config, size=6000) as link:
        figures = summarise(run_trials(link, 6, 6000, sizes))
    gains, errors, reported = (
        np.array(figures[key]) for key in ("client_gains", "client_gain_errors", "predicted_client_gains")
    )
    assert (abs(gains - reported) < 6 * errors + 0.01).all() and np.median(errors) < 0.05
    if link.scheme.unbiased:
        assert_allclose(reported, 1, atol=0.01)
    if link.scheme.linear:
        assert figures["uplink_nmse_db"] == pytest.approx(figures["predicted_nmse_db"], abs=1.5)
    assert figures["signals_added"] == signals


def test_the_error_has_its_closed_form(tmp_path):
    """Radio r, at the amplitude a_r, must bring sum_k w_k u_k. The noise is s^2 max_r (sum_k w_k^2) / a_r^2."""
    reach, weights = np.array([1, 0.5, 2]), WEIGHTS / WEIGHTS.sum()
    settings = {"uplink.scheme": "aligned"}
    config = ota.load_config(fixed_channel(tmp_path, reach, 20, settings), SEVEN_ON_THREE)
    sent = torch.randn(7, 40_000, generator=torch.Generator().manual_seed(0))
    with ota.open_link(config) as link:
        result = link.aggregate(sent, WEIGHTS)
    needs = np.array([(weights[radio::3] ** 2).sum() for radio in range(3)]) / reach**2
    assert_agrees((result.estimate - mean_of(sent, WEIGHTS)).square(), 0.01 * needs.max())
    limit_mw = from_db(config.uplink.power_dbm)
    assert_allclose(result.metrics["client_power_mw"], limit_mw * needs / needs.max(), rtol=0.05)


def test_a_radio_with_no_invited_client_is_silent():
    with ota.open_link(small(SEVEN_ON_THREE)) as link:
        result = link.aggregate(updates(7), [1, 0, 0, 3, 0, 4, 0])
    assert_allclose(result.weights, np.array([1, 0, 0, 3, 0, 4, 0]) / 8, atol=1e-6)
    assert result.metrics["participants"] == [0, 3, 5] and result.status[6] == "not scheduled"
    assert result.metrics["client_power_mw"][1] == 0 and result.metrics["signals_added"] == 2


def test_a_lost_radio_loses_all_its_clients_and_their_states():
    sent, heard = updates(7), WEIGHTS * (np.arange(7) % 3 != 1)
    with ota.open_link(small(SEVEN_ON_THREE), scheme=Flaky(lost={0: 1}), codecs=[Half()]) as link:
        first, second = link.aggregate(sent, WEIGHTS), link.aggregate(0 * sent)
    assert [client for client, status in enumerate(first.status) if status.startswith("absent")] == [1, 4]
    assert first.metrics["missing_weight"] == pytest.approx(7 / 23)
    torch.testing.assert_close(first.estimate, mean_of(sent, heard) / 2)
    torch.testing.assert_close(second.estimate, sent[heard > 0].sum(0) / 4 / 7)


@pytest.mark.parametrize("least", [4, 5])
def test_min_clients_counts_the_clients_on_the_radios_that_are_left(least):
    config = small(SEVEN_ON_THREE, {"faults.min_clients": least})
    with ota.open_link(config, scheme=Flaky(lost={0: 1})) as link:
        if least == 4:
            assert link.aggregate(updates(7), WEIGHTS).metrics["participants"] == [0, 2, 3, 6]
        else:
            with pytest.raises(ota.LinkError, match="4 clients are left"):
                link.aggregate(updates(7), WEIGHTS)


def test_a_radios_clients_share_its_copy_whose_noise_comes_back_up_together():
    settings = {"uplink.payload": "models", "downlink.power_dbm": -10}
    with ota.open_link(small(SEVEN_ON_THREE, IDEAL, MULTICAST, settings)) as link:
        link.start_round(1, WEIGHTS)
        copies = link.broadcast(updates(1, 20_000, seed=1)[0])
        assert link.reached().tolist() == (WEIGHTS > 0).tolist() and not copies[5].any()
        metrics = link.aggregate(updates(7, 20_000)).metrics
    assert torch.equal(copies[0], copies[6]) and not torch.equal(copies[0], copies[1])
    assert metrics["downlink_noise"][1] == metrics["downlink_noise"][4] > 0
    assert metrics["uplink_nmse_db"] == pytest.approx(metrics["predicted_nmse_db"], abs=0.5)


def test_a_schemes_encode_runs_at_each_client_before_its_radio_adds_them():
    class Signs(ota.schemes.Ideal):
        def encode(self, updates):
            return updates.sign()

    with ota.open_link(small(SEVEN_ON_THREE), scheme=Signs()) as link:
        estimate = link.aggregate(updates(7), WEIGHTS).estimate
    torch.testing.assert_close(estimate, mean_of(updates(7).sign(), WEIGHTS))


def test_privacy_is_counted_as_with_a_radio_each():
    def spent(radios):
        settings = {"network.client_radios": radios, "uplink.codecs": [{"name": "private"}]}
        with ota.open_link(small(SEVEN_ON_THREE, IDEAL, settings)) as link:
            metrics = link.aggregate(updates(7), WEIGHTS).metrics
        return metrics["epsilon"], metrics["epsilon_local"]

    assert spent(3) == pytest.approx(spent(None))


def test_best_channel_takes_the_best_radios_clients_and_favours_none_of_them(tmp_path):
    config = ota.load_config(fixed_channel(tmp_path, [2, 1, 0.5], 20, {}), SEVEN_ON_THREE)
    with ota.open_link(config) as link:
        trials = run_trials(link, 12, 100, scheduler=ota.schedulers.BestChannel(2))
        assert {client for each in trials for client in each.result.metrics["participants"]} == {0, 3, 6}


def test_error_target_plans_for_the_radios(tmp_path):
    """The weaker radio's two clients of five set the noise, 2 / 25 over its SNR. The mean's energy is 5 / 25."""
    config = fixed_channel(tmp_path, [2, 0.1, 1], 20, {"uplink.scheme": "aligned"})
    with ota.open_link(ota.load_config(config, SEVEN_ON_THREE)) as link:
        sounded, logged = link.start_round(1).sound(torch.ones(4000)), {}
    rng, radios = np.random.default_rng(0), link.radios.of_client
    access = LinkAccess(lambda: sounded, radios=radios)
    now = ota.schedulers.Round(1, np.ones(7), rng, logged.update, access, norms=np.zeros(7))
    assert ota.schedulers.ErrorTarget(-20).invite(now).tolist() == [0, 2, 3, 5, 6]
    snr = now.power_mw * now.gains[2] / now.noise_mw
    assert from_db(logged["planned_nmse_db"]) == pytest.approx(2 / 5 / snr, rel=1e-3)


def test_it_conforms():
    findings = ota.check_conformance(bench(SEVEN_ON_THREE, MULTICAST, {"backend": "sionna"}), codecs=[Half()])
    assert [each for each in findings if not each.passed] == []


def test_a_recording_is_replayed_client_by_client(tmp_path):
    with ota.open_link(bench(SEVEN_ON_THREE), record_dir=tmp_path) as link:
        result = link.aggregate(updates(7), WEIGHTS)
    [again] = ota.replay(ota.load_config(ota.Config(), {"backend": "replay", "replay.dir": tmp_path}))
    torch.testing.assert_close(again.estimate, result.estimate, atol=1e-5, rtol=0)
    assert_allclose(again.result.weights, result.weights, atol=1e-5)


def test_what_needs_each_clients_own_signal_is_refused():
    class Median(ota.schemes.Ideal):
        def send(self, transfer):
            return ota.Outcome(torch.view_as_complex(torch.view_as_real(transfer.symbols).median(0).values))

    with pytest.raises(ota.InputError, match=r"client_radios.*not linear"):
        small(SEVEN_ON_THREE, {"uplink.scheme": "fsk-vote"})
    with pytest.raises(ota.InputError, match=r"client_radios.*not linear"):
        ota.open_link(small(SEVEN_ON_THREE), scheme=Median())
    with pytest.raises(ota.InputError, match=r"client_radios.*edge client"):
        ota.load_config("virtual-lab", SEVEN_ON_THREE | {"edge.enabled": True})
    with ota.open_link(small(SEVEN_ON_THREE)) as link, pytest.raises(ota.InputError, match="client_radios"):
        ota.theory.mrc_uplink(link, 100)
    small({"network.client_radios": 6, "uplink.scheme": "fsk-vote"})


def test_positions_count_the_radios():
    config = ota.load_config(small(SEVEN_ON_THREE), {"network.client_positions_m": [[0, 0], [9, 9]]})
    assert (config.network.clients, config.network.client_radios) == (7, 2)


TRAINING = {
    "network.clients": 20,
    "data.options": {"samples": 600},
    "training.scheduler": "random",
    "training.participants": 8,
    "uplink.codecs": [{"name": "low-rank"}],
    "model.name": "linear",
}


def test_on_the_ideal_link_20_clients_on_3_radios_train_as_on_20(tmp_path):
    shared, apart = (
        ota.run(tiny(**TRAINING | IDEAL, network__client_radios=radios), tmp_path / str(radios), report=False)
        for radios in (3, 20)
    )
    assert shared.column("participants") == apart.column("participants")
    assert shared.column("test_loss") == pytest.approx(apart.column("test_loss"), rel=1e-5)
    assert_allclose(shared.column("client_weights"), apart.column("client_weights"), atol=1e-12)


def test_a_run_resumes_exactly_and_its_reports_say_what_the_air_added(tmp_path):
    settings = TRAINING | MULTICAST | {"network.client_radios": 3, "downlink.full_model_every": 3}
    ota.run(tiny(**settings, training__rounds=2), tmp_path / "a", report=False)
    resumed = ota.run(tiny(**settings), tmp_path / "a", resume=True)
    assert resumed.metrics == ota.run(tiny(**settings), tmp_path / "b", report=False).metrics
    for page in (resumed.report.read_text(), ota.load_results(tmp_path / "b")._repr_html_()):
        assert (
            "no more signals than network.client_radios: 3" in page and "Signals that the air added" in page
        )


def test_20_clients_train_and_resume_on_3_virtual_usrps(tmp_path):
    settings = TRAINING | {"data.name": TINY["data.name"], "network.client_radios": 3, "usrp.timeout_s": 30}
    for rounds in (2, 4):
        config = ota.load_config("virtual-lab", settings | {"training.rounds": rounds})
        run = ota.run(config, tmp_path, resume=True, report=False)
    ideal = ota.load_config(config, IDEAL | {"backend": "sionna", "downlink.scheme": "ideal"})
    wanted = ota.run(ideal, tmp_path / "ideal", report=False)
    assert run.column("participants") == wanted.column("participants")
    assert run.column("test_loss") == pytest.approx(wanted.column("test_loss"), rel=0.15)
    assert sorted(run.manifest["link"]["radios"]) == ["ap0", "ap1", "ue0", "ue1", "ue2"]


def test_the_link_measurement_names_each_clients_radio(capsys):
    print_figures(ota.measure_link(small(SEVEN_ON_THREE), 2, size=100))
    assert "5 on ue2" in capsys.readouterr().out
