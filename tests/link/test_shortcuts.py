"""The simulator's shortcuts against Sionna's full path."""

import numpy as np
import pytest
import torch
from scipy import stats

import otafl_hw as ota
from sim_backend import sampler
from tests.link.support import EVERY_SYMBOL, small

FEW = {
    "network.clients": 3,
    "network.aps": 2,
    "network.pilots": 2,
    "uplink.scramble": False,
    "uplink.power_dbm": 0,
}


def errors(settings, rounds=1, size=60_000):
    sent = np.tile(np.array([[1.0, -2], [0.5, 0.3], [-1, 0.2]]), size // 2)
    with ota.open_link(small(FEW, settings)) as link:
        results = [link.aggregate(sent) for _ in range(rounds)]
    return torch.cat([result.estimate - result.target for result in results]).numpy()


def assert_same_distribution(first, second):
    for part in (0, 1):
        assert stats.ks_2samp(first[part::2], second[part::2]).pvalue > 1e-3


@pytest.mark.parametrize(
    "settings",
    [
        {"uplink.scheme": "paper-mrc", "uplink.csi": "additive"},
        {"uplink.scheme": "paper-mrc"},
        {"uplink.csi": "perfect"},
        {"network.antennas": 12, "network.angular_spread_deg": 2},  # Q is singular
    ],
    ids=str,
)
def test_the_sampler_has_the_full_paths_distribution_and_not_only_its_moments(settings):
    fast, full = (
        errors(EVERY_SYMBOL | settings),
        errors(EVERY_SYMBOL | settings | {"channel.shortcuts": False}),
    )
    assert_same_distribution(fast, full)
    gaussian = np.random.default_rng(0).normal(full[::2].mean(), full[::2].std(), len(full) // 2)
    assert stats.ks_2samp(gaussian, full[::2]).pvalue < 1e-3


def test_the_sampler_for_accelerators_has_it_too(monkeypatch):
    monkeypatch.setattr(sampler, "_compiled", sampler._in_torch)
    assert_same_distribution(errors(EVERY_SYMBOL), errors(EVERY_SYMBOL | {"channel.shortcuts": False}))


def test_the_block_shortcut_keeps_the_fading_and_the_noises_distribution():
    flat = {"channel.coherence_tones": None, "uplink.power_dbm": -30}
    assert_same_distribution(errors(flat), errors(flat | {"channel.shortcuts": False}))


def test_the_compiled_normals_are_normal_and_independent():
    real, imaginary = np.empty((2, 10**6), np.float32)
    sampler.fill_normal(real, imaginary, np.uint64(12345), 0)
    assert stats.kstest(real**2 + imaginary**2, "expon").pvalue > 1e-3
    assert stats.kstest(np.arctan2(imaginary, real), "uniform", (-np.pi, 2 * np.pi)).pvalue > 1e-3
    assert stats.kstest(real * 2**0.5, "norm").pvalue > 1e-3
    assert abs(np.corrcoef([real[1:], real[:-1], imaginary[1:]])[np.triu_indices(3, 1)]).max() < 4e-3


def test_no_draw_depends_on_the_thread_count():
    threads, draws = torch.get_num_threads(), []
    try:
        for count in (1, 2):
            torch.set_num_threads(count)
            draws.append(errors(EVERY_SYMBOL, size=6000))
    finally:
        torch.set_num_threads(threads)
    np.testing.assert_allclose(*draws, atol=1e-5)
