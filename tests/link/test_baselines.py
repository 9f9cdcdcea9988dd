"""The field's baselines, against closed forms, through the real link."""

import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.optimize import minimize
from scipy.special import exp1, ndtr

import otafl_hw as ota
from fl.schedulers import LinkAccess
from phy.schemes.power_control import receive_factor
from tests.link.support import EVERY_SYMBOL, Flaky, bench, mean_and_error, small, updates

EXAMPLES = Path(__file__).parents[2] / "examples"
IDEAL = {"uplink.scheme": "ideal"}
SHAPES = [(12, 2, 5), (6,), (2, 3), (9, 12)]


def one_antenna(clients, snr_db, settings):
    """Equal clients in Rayleigh fading. snr_db: of one at full power."""
    network = {"network.clients": clients, "network.aps": 1, "network.antennas": 1}
    levels = {
        "network.client_gain_db": [-60, -60],
        "channel.snr_db": snr_db + 10 * np.log10(clients),
        "uplink.csi": "perfect",
    }
    return ota.load_config("demo", network | levels | {"channel.coherence_tones": 1} | settings)


def fixed_channel(tmp_path, amplitudes, snr_db, settings):
    """No fading. At full power, client k arrives with amplitudes[k] over a noise of -snr_db."""
    gains = np.array(amplitudes) * np.exp(1j * np.arange(len(amplitudes)))
    ota.save_channel(tmp_path / "fixed.npz", ota.Paths(1e-6 * gains.reshape(-1, 1, 1, 1), np.zeros(1)))
    noise_dbm = -174 + 10 * np.log10(15625 * 52) + 7
    network = {"network.clients": len(gains), "network.aps": 1, "network.antennas": 1}
    channel = {"channel.model": "file", "channel.file": tmp_path / "fixed.npz", "uplink.csi": "perfect"}
    power = {"uplink.power_dbm": noise_dbm + 120 + snr_db, "uplink.pilot_boost_db": 30}
    return ota.load_config(ota.Config(), network | channel | power | settings)


def gaussian(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def votes(plus, minus, size):
    """Each entry's majority is at a random sign. Returns the updates and those signs."""
    signs = gaussian(size).sign()
    return torch.tensor([1.0] * plus + [-1.0] * minus)[:, None] * signs * gaussian(
        plus + minus, size
    ).abs(), signs


def assert_agrees(samples, wanted):
    mean, error = mean_and_error(samples)
    assert mean == pytest.approx(wanted, abs=4 * error)
    assert error < 0.03 * abs(wanted)


@pytest.mark.parametrize("name", ["sign", "sparse-projection", "top-k", "low-rank", "private"])
def test_each_codec_conforms(name):
    findings = ota.check_conformance(small({"uplink.codecs": [name]}))
    assert [finding for finding in findings if not finding.passed] == []


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"uplink.codecs": ["lowrank"]}, "uplink.codecs.0.name: .*low-rank"),
        ({"uplink.codecs": [{"name": "low-rank", "options": {"rank": 0}}]}, "uplink.codecs.0.options: rank"),
        ({"uplink.codecs": [{"name": "sign", "options": {"steps": 1}}]}, "uplink.codecs.0.options: steps"),
        ({"uplink.codecs": ["sparse-projection", "low-rank"]}, "changes the length"),
        ({"uplink.codecs": ["sparse-projection"] * 2}, "changes the length"),
        ({"uplink.scheme": "fsk-vote", "uplink.options.abstain": 1}, "abstain"),
        ({"training.scheduler": "best-channel"}, "needs training.participants"),
        ({"training.scheduler": "error-target", "uplink.alpha": 1}, "uplink.alpha"),
    ],
)
def test_bad_settings_are_named(settings, message):
    with pytest.raises(ota.InputError, match=message):
        ota.measure_link(small(settings), 2)


def test_sign_on_an_exact_link_is_the_majority_vote_bit_for_bit():
    sent = updates(6)
    with ota.open_link(small(IDEAL), codecs=[ota.codecs.Sign(2)]) as link:
        estimate = link.aggregate(sent).estimate
    assert torch.equal(estimate, 2 * sent.sign().sum(0).sign()) and (estimate == 0).any()


def test_noise_flips_a_vote_as_the_gaussian_tail_says(tmp_path):
    """Two signs share a symbol of unit energy, so a vote's amplitude over the real noise is the root of the SNR."""
    config = fixed_channel(tmp_path, [1] * 4, -6, {"uplink.scheme": "truncated-inversion"})
    sent, signs = votes(3, 1, 20_000)
    with ota.open_link(config, codecs=[ota.codecs.Sign(1)]) as link:
        assert_agrees(link.aggregate(sent).estimate != signs, ndtr(-2 * 10 ** (-6 / 20)))


def test_truncated_inversion_has_the_silent_share_and_the_snr_of_its_closed_form():
    """0.1 W over 1,000 subcarriers, a gain of 1e-6, noise of -80 dBm and a tenth silent give 7.506 dB."""
    cutoff = -np.log(0.9)
    assert 10 * np.log10(10 / exp1(cutoff)) == pytest.approx(7.506, abs=1e-3)
    settings = {"uplink.scheme": "truncated-inversion", "uplink.options.cutoff": cutoff, "ofdm.tones": 1000}
    sent = torch.ones(1, 4000)
    with ota.open_link(one_antenna(1, 10, settings | {"uplink.scramble": False})) as link:
        estimates = torch.stack([link.aggregate(sent).estimate for _ in range(30)]).view(30, -1, 2)
    assert_agrees(1 - estimates.mean((1, 2)), 0.1)
    assert_agrees((estimates[..., 0] - estimates[..., 1]).square().mean(1) / 2, 10**-0.7506)


@pytest.mark.parametrize(("noise", "eta", "error"), [(0.1, 0.310408, 0.743590), (1, 1.814567, 1.737991)])
def test_power_control_has_the_optimum_of_its_closed_form(tmp_path, noise, eta, error):
    reach = np.array([1, 0.2, 2, 0.5])
    assert receive_factor(reach[None], np.ones(4), noise)[0] ** -2 == pytest.approx(eta, abs=1e-6)
    config = fixed_channel(tmp_path, reach, -10 * np.log10(noise), {"uplink.scheme": "power-control"})
    with ota.open_link(config) as link:
        results = [link.aggregate(gaussian(4, 4000, seed=seed)) for seed in range(10)]
    assert_agrees([float((4 * (each.estimate - each.target)).square().mean()) for each in results], error)
    assert_agrees([16 * each.predicted_error / 4000 for each in results], error)
    assert 4 * results[0].weights == pytest.approx(np.minimum(1, reach / eta**0.5), rel=0.05)


@pytest.mark.parametrize("seed", range(5))
def test_power_control_is_optimal_for_unequal_weights(seed):
    (reach, wanted), noise = np.random.default_rng(seed).exponential(size=(2, 5)), 0.3

    def error(c):
        return (np.maximum(0, wanted - c * reach) ** 2).sum() + noise * (c**2).sum()

    found = receive_factor(reach[None], wanted, noise)
    assert found == pytest.approx(minimize(error, [1.0]).x, rel=1e-3)


def test_an_fsk_minority_wins_as_often_as_its_share_of_the_energy():
    sent, signs = votes(7, 3, 30_000)
    with ota.open_link(one_antenna(10, 10, EVERY_SYMBOL | {"uplink.scheme": "fsk-vote"})) as link:
        assert_agrees(link.aggregate(sent).estimate.sign() != signs, 0.3020)


def test_a_near_client_does_not_outvote_the_others(tmp_path):
    sent, signs = votes(4, 1, 2000)
    config = fixed_channel(tmp_path, [1, 1, 1, 1, 10], 30, {"uplink.scheme": "fsk-vote"})
    with ota.open_link(config) as link:
        assert (link.aggregate(sent).estimate.sign() == signs).float().mean() > 0.7


def test_fsk_clients_abstain_on_tiny_entries():
    sent = torch.tensor([[1e-3, 1.0], [1e-3, 1.0], [-1.0, 1e-3]]).repeat(1, 500) + 1e-5 * gaussian(3, 1000)
    with ota.open_link(one_antenna(3, 60, {}), scheme=ota.schemes.FskVote(1, abstain=0.1)) as link:
        estimate = link.aggregate(sent).estimate
    assert (estimate == torch.tensor([-1, 1]).repeat(500)).float().mean() > 0.99


def test_fsk_needs_no_phase():
    poor = {"clock": "free", "impairments.phase_walk_deg_sqrt_s": 2000}
    sent, signs = votes(4, 0, 1000)
    with ota.open_link(bench(poor)) as link, pytest.raises(ota.LinkError, match="attempts failed"):
        link.aggregate(sent)
    with ota.open_link(bench(poor, {"uplink.scheme": "fsk-vote"})) as link:
        assert (link.aggregate(sent).estimate.sign() == signs).float().mean() > 0.97


@pytest.mark.parametrize(("density", "recovered"), [(0.35, True), (0.45, False)])
def test_message_passing_recovers_the_union_up_to_the_known_density(density, recovered):
    """At half as many measurements as entries, the limit is 0.385 non-zeros a measurement."""
    size, each = 12_001, round(density * 6000 / 6)
    sent = torch.zeros(6, size).scatter(
        1, gaussian(size).argsort()[: 6 * each].view(6, -1), gaussian(6, each)
    )
    with ota.open_link(small(IDEAL), codecs=[ota.codecs.SparseProjection(0.05, 0.5)]) as link:
        assert (link.aggregate(sent).metrics["update_nmse_db"] < -40) == recovered


def test_message_passing_does_not_take_noise_for_entries():
    with ota.open_link(
        small({"uplink.power_dbm": -10}), codecs=[ota.codecs.SparseProjection(1, 0.1)]
    ) as link:
        assert link.aggregate(updates(6, 10_000)).metrics["update_nmse_db"] < 0.2


@pytest.mark.parametrize(
    "codec",
    [ota.codecs.SparseProjection(0.1, 1), ota.codecs.TopK(0.1), ota.codecs.LowRank(2, alternate=False)],
)
def test_what_a_codec_holds_back_arrives_later(codec):
    sent = gaussian(6, 240)
    with ota.open_link(small(IDEAL), codecs=[codec]) as link:
        link.shapes = SHAPES
        estimates = torch.stack([link.aggregate(sent * (index == 0)).estimate for index in range(12)])
    assert (estimates[0] - sent.mean(0)).norm() > 0.3 * sent.mean(0).norm()
    assert (estimates.sum(0) - sent.mean(0)).norm() < 1e-3 * sent.mean(0).norm()


def test_low_rank_is_one_step_of_power_iteration_whoever_is_lost():
    """Client 0 sits the first round out, and client 5 is lost in the second one's last sum."""
    sent = gaussian(2, 6, 240).double()
    with ota.open_link(
        small(),
        scheme=Flaky(lost=dict.fromkeys(range(3, 9), 5)),
        codecs=[ota.codecs.LowRank(2, alternate=False)],
    ) as link:
        link.shapes = SHAPES
        first, second = link.aggregate(sent[0], [0, 1, 1, 1, 1, 1]), link.aggregate(sent[1])
    assert second.status.count("sent") == 5
    assert torch.allclose(second.estimate[120:132].double(), sent[1, :5, 120:132].mean(0), atol=1e-5)
    for part, rows in ((slice(120), 12), (slice(132, None), 9)):
        before, now = sent[:, :, part].unflatten(2, (rows, -1))
        left, _, right = torch.linalg.svd(first.estimate[part].double().view(rows, -1))
        residuals = before - left[:, :2] @ left[:, :2].T @ before
        mean = (now[:5].sum(0) + residuals[1:5].sum(0)) / 5
        basis = torch.linalg.qr(mean @ right[:2].T).Q
        assert torch.allclose(second.estimate[part].double(), (basis @ basis.T @ mean).flatten(), atol=1e-4)


def test_alternating_low_rank_finds_one_factor_in_one_sum_also_from_a_client_that_sat_out():
    sent = gaussian(2, 6, 240).double()
    with ota.open_link(small(), scheme=Flaky(), codecs=[ota.codecs.LowRank(2)]) as link:
        link.shapes = SHAPES
        first, second = link.aggregate(sent[0], [0, 1, 1, 1, 1, 1]), link.aggregate(sent[1])
        assert link.parts.scheme.state == {"attempts": 1}
    assert torch.allclose(second.estimate[120:132].double(), sent[1, :, 120:132].mean(0), atol=1e-5)
    for part, rows in ((slice(120), 12), (slice(132, None), 9)):
        before, now = sent[:, :, part].unflatten(2, (rows, -1))
        left, _, right = torch.linalg.svd(first.estimate[part].double().view(rows, -1))
        residuals = before - left[:, :2] @ left[:, :2].T @ before
        mean = (now.sum(0) + residuals[1:].sum(0)) / 6
        assert torch.allclose(
            second.estimate[part].double(), (mean @ right[:2].T @ right[:2]).flatten(), atol=1e-4
        )


def test_low_rank_reports_the_sum_that_went_on_air():
    with ota.open_link(small(), codecs=[ota.codecs.LowRank(2)]) as link:
        link.shapes = SHAPES
        metrics = link.aggregate(gaussian(6, 240)).metrics
    assert metrics["signals_added"] == 6 and -40 < metrics["predicted_nmse_db"] < 10


@pytest.mark.parametrize(("antennas", "cutoff"), [(1, 0.2), (16, 0.05)])
def test_truncated_inversions_cutoff_follows_its_antennas(antennas, cutoff):
    config = small({"network.aps": 1, "network.antennas": antennas})
    usual, same, other = (
        ota.measure_link(config, 1, size=200, scheme=ota.schemes.TruncatedInversion(each))["uplink_nmse_db"]
        for each in (None, cutoff, 4 * cutoff)
    )
    assert usual == same != other


def test_best_channel_invites_the_strongest(tmp_path):
    settings = {"training.scheduler": "best-channel", "training.participants": 2, "uplink.scheme": "aligned"}
    config = fixed_channel(
        tmp_path, [1, 4, 2, 3], 20, settings | {"training.rounds": 1, "model.name": "linear"}
    )
    assert ota.run(config, tmp_path / "run", report=False).metrics[0]["trained"] == [1, 3]


@pytest.mark.parametrize(
    ("target_db", "chosen"), [(-4, [0, 1, 2, 3]), (-15, [0, 2, 3]), (-21, [0, 2]), (-40, [2])]
)
def test_error_target_invites_the_largest_set_that_meets_it(tmp_path, target_db, chosen):
    """K clients, the weakest of amplitude q, have an error of noise / (K q^2)."""
    reach = np.array([1, 0.1, 2, 0.5])
    wanted, planned, errors = 0.01 / len(chosen) / reach[chosen].min() ** 2, [], []
    scheduler = ota.schedulers.ErrorTarget(target_db)
    with ota.open_link(fixed_channel(tmp_path, reach, 20, {"uplink.scheme": "aligned"})) as link:
        for index in range(1, 21):
            sent, logged = gaussian(4, 4000, seed=index).sign(), {}
            sounded = link.start_round(index).sound(sent[0])
            access = LinkAccess(lambda s=sounded: s)
            now = ota.schedulers.Round(
                index, np.ones(4), np.random.default_rng(0), logged.update, access, norms=np.zeros(4)
            )
            assert scheduler.invite(now).tolist() == chosen
            result = link.aggregate(sent, np.isin(range(4), chosen).astype(float))
            errors.append(10 ** (result.metrics["uplink_nmse_db"] / 10))
            planned.append(10 ** (logged["planned_nmse_db"] / 10))
    assert_agrees(planned, wanted)
    assert_agrees(errors, wanted)


def test_an_error_target_invites_nobody_if_no_client_is_heard():
    silence = LinkAccess(lambda: (np.zeros((1, 4, 2), complex), 1.0, 1.0))
    now = ota.schedulers.Round(1, np.ones(4), np.random.default_rng(0), {}.update, silence, norms=np.zeros(4))
    assert not len(ota.schedulers.ErrorTarget().invite(now))


def test_the_majority_vote_example_needs_one_antenna(tmp_path):
    scheme, sent = runpy.run_path(str(EXAMPLES / "majority_vote.py"))["MajorityVote"](1), updates(7)
    with ota.open_link(fixed_channel(tmp_path, range(1, 8), 30, {}), scheme=scheme) as link:
        assert torch.equal(link.aggregate(sent).estimate, sent.sign().sum(0).sign())


def test_the_repeating_example_divides_the_noise_by_its_repeats(tmp_path):
    scheme = runpy.run_path(str(EXAMPLES / "repeat.py"))["Repeat"](target_db=-17, most=9)
    with ota.open_link(fixed_channel(tmp_path, [1, 1], 10, {}), scheme=scheme) as link:
        result = link.aggregate(gaussian(2, 8000).sign())
    assert result.metrics["repeats"] == 3
    assert_agrees((result.estimate - result.target).square(), 0.1 / 4 / 3)
    assert [each for each in ota.check_conformance(small(), scheme=scheme) if not each.passed] == []


def test_the_geometric_median_example_finds_it_among_hostile_clients():
    codec, sent = runpy.run_path(str(EXAMPLES / "geometric_median.py"))["GeometricMedian"](30), updates(6, 20)
    sent[0] *= -100
    median = minimize(lambda z: np.linalg.norm(sent.numpy() - z, axis=1).sum(), np.zeros(20)).x
    with ota.open_link(small(IDEAL), codecs=[codec]) as link:
        assert link.aggregate(sent).estimate.numpy() == pytest.approx(median, abs=1e-3 * abs(median).max())
