import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import otafl_hw as ota
from phy.link.packing import Scrambler, by_subcarrier, pack, put_back, unpack
from tests.link.support import small, updates

sizes = st.integers(1, 700)


@given(sizes, st.integers(1, 4))
def test_packing_is_lossless_and_pairs_neighbours(size, clients):
    values = updates(clients, size)
    symbols = pack(values)
    assert symbols.shape == (clients, (size + 1) // 2)
    assert torch.equal(symbols.real, values[:, ::2])
    assert torch.equal(unpack(symbols, size), values)


@given(sizes, st.integers(1, 64))
def test_each_subcarrier_carries_a_run_of_entries(size, tones):
    order = by_subcarrier(size, tones)
    assert torch.cat([order[tone::tones] for tone in range(tones)]).tolist() == list(range(size))
    assert put_back(order, order).tolist() == list(range(size))


@given(sizes, st.integers(0, 2**32))
def test_the_scrambler_keeps_energy_and_sums(size, seed):
    symbols = pack(updates(3, 2 * size))
    scrambler = Scrambler.draw(np.random.default_rng(seed), size, symbols.device)
    scrambled = scrambler.apply(symbols)
    assert_close(scrambled.norm(dim=1), symbols.norm(dim=1))
    assert_close(scrambler.undo(scrambled.sum(0)), symbols.sum(0), atol=1e-4, rtol=0)


def test_the_scrambler_flattens_one_huge_entry():
    spike = torch.zeros(500, dtype=torch.complex64)
    spike[17] = 500**0.5
    assert_close(
        Scrambler.draw(np.random.default_rng(0), 500, spike.device).apply(spike).abs(), torch.ones(500)
    )


@pytest.mark.parametrize("batch_values", [1, 500, 10**6])
def test_a_slice_of_wider_updates_arrives_in_batches_of_any_size(batch_values, monkeypatch):
    monkeypatch.setattr("phy.link.senders.BATCH_VALUES", batch_values)
    sent, weights = updates(6, 101)[:, :100], torch.arange(6.0)
    with ota.open_link(small({"uplink.scheme": "ideal"})) as link:
        assert_close(link.aggregate(sent, weights).estimate, weights @ sent / 15)
