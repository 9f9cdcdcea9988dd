import numpy as np
import torch
from pytest import approx

import otafl_hw as ota
from tests.examples.support import UNIT_GAIN, bench, db

ELEMENTS, AMPLITUDE = 8, 10 ** (-6 / 20)


def surface(clients, participants, antennas=1, **settings):
    return bench(
        clients,
        antennas=antennas,
        channel={"model": "surface:Surface", "options": {"elements": ELEMENTS}},
        training__scheduler="surface:JointDesign",
        training__scheduler_options={"elements": ELEMENTS, "participants": participants},
        uplink__scheme="aligned",
        **settings,
    )


def test_all_paths_of_one_client_add_in_phase():
    measured = ota.measure_link(surface(1, 1, network__client_gain_db=[-115, -115]), 3, size=4000)
    snr = 10**-11.5 / UNIT_GAIN * (1 + ELEMENTS * AMPLITUDE) ** 2
    assert measured["trial_nmse_db"] == approx([-db(snr)] * 3, abs=0.5)


def test_the_design_gains_by_elements_and_antennas_and_leaves_out_the_weak(example):
    rng, antennas, strength = np.random.default_rng(0), 4, np.array([0.01, 2, 0.02, 1])
    elements, array = (np.exp(2j * np.pi * rng.random(size)) for size in (ELEMENTS + 1, antennas))
    paths = np.einsum("n,k,a->nka", elements, strength, array)[:, None]
    phases, chosen = example("surface").design(torch.from_numpy(paths), participants=2)
    assert sorted(chosen) == [1, 3]
    gain = (abs(np.tensordot([1, *phases], paths, 1)[0, 3]) ** 2).sum()
    assert db(gain) == approx(db(antennas * (ELEMENTS + 1) ** 2), abs=0.05)


def test_each_pattern_is_billed_as_a_sounding():
    config = surface(4, 4, antennas=2)
    plain = ota.load_config(config, {"training.scheduler": "all"})
    steered, without = (ota.measure_link(each, 1, size=500)["pilot_airtime_s"] for each in (config, plain))
    sounding_s = (2 * 4 + 2) * 80e-6  # two OFDM symbols for each client, and two blanks
    assert steered - without == approx((ELEMENTS + 1) * sounding_s)


def test_the_steered_phases_are_saved_with_a_run(tmp_path):
    small = {"data.name": "tests.runs.parts:blobs", "model.name": "linear", "training.rounds": 2}
    config = ota.load_config(surface(3, 2), small)
    whole = ota.run(config, tmp_path / "whole", report=False)
    ota.run(ota.load_config(config, {"training.rounds": 1}), tmp_path / "cut", report=False)
    assert ota.run(config, tmp_path / "cut", resume=True, report=False).metrics == whole.metrics
