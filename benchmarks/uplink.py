"""A `paper-cell-free` round beside the same round on Sionna's flat-fading blocks, with equal threads.

The baseline is Sionna used well: all APs in one batch, square roots and estimators computed once, and the
fastest of several chunk sizes. Its error is printed too, to show that it does the same job.
"""

import argparse
import resource
import time

import numpy as np
import torch
from training import compare

import otafl_hw as ota
from otafl_hw.links import scene_of
from otafl_hw.measure import probe_updates
from phy.link.packing import pack
from phy.seams.phy import Pilots
from phy.theory.closed_form import served_gain
from phy.units import from_db, to_db
from sim_backend import sampler  # noqa: F401  (numba counts among the imports)
from sim_backend.layout import square_root
from sim_backend.seeding import channel

PARAMETERS = 454_922


class SionnaUplink:
    def __init__(self, config, estimator):
        def tensor(values):
            return torch.tensor(values, dtype=torch.complex64)

        self.clients, self.aps, self.antennas = estimator.correlation.shape[:3]
        self.estimator, self.power_mw = estimator, from_db(config.uplink.power_dbm)
        self.roots = tensor(square_root(scene_of(config).layout.correlation))
        weights = estimator.serve / (self.clients * served_gain(estimator))[:, None]
        self.filters = tensor(weights[..., None, None] * estimator.matrices)
        self.pilots = tensor(np.eye(config.network.pilots)[estimator.pilot])
        self.generate = channel.GenerateFlatFadingChannel(self.clients, self.antennas, device="cpu")
        self.apply, self.awgn = channel.ApplyFlatFadingChannel(device="cpu"), channel.AWGN(device="cpu")

    def __call__(self, symbols, chunk):
        alpha = (self.power_mw / symbols.abs().square().sum(1).max()).sqrt()
        estimate = torch.empty_like(symbols[0])
        for start in range(0, symbols.shape[1], chunk):
            sent = alpha * symbols[:, start : start + chunk].T
            white = self.generate(len(sent) * self.aps).view(len(sent), self.aps, self.antennas, self.clients)
            fading = torch.einsum("nlac,slcn->slan", self.roots, white).flatten(1, 2)
            received = self.apply(sent, fading, self.estimator.noise_mw)
            observed = self.awgn(fading @ self.pilots, self.estimator.pilot_noise).unflatten(
                1, (self.aps, -1)
            )
            filters = torch.einsum("nlac,nt->lact", self.filters, self.pilots)
            beams = torch.einsum("lact,slct->sla", filters, observed).flatten(1)
            estimate[start : start + chunk] = (beams.conj() * received).sum(1) / alpha
        return estimate


def timed(call):
    began = time.perf_counter()
    result = call()
    return time.perf_counter() - began, result


def peak_mb():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parameters", type=int, default=PARAMETERS)
    size = parser.parse_args().parameters
    config, imports_mb = ota.load_config("paper-cell-free"), peak_mb()
    updates = probe_updates(np.random.default_rng(0), config.network.clients, size)
    with ota.open_link(config) as link:
        link.aggregate(updates[:, :2000])  # loads the compiled kernel
        ours_s, result = min(
            (timed(lambda: link.aggregate(updates)) for _ in range(3)), key=lambda run: run[0]
        )
        pilots = Pilots(from_db(config.uplink.pilot_power_dbm), shared=True)
        estimator = link.phy.estimator(
            np.arange(config.network.clients), pilots, link.phy.band("uplink", size // 2)
        )
    print(f"{torch.get_num_threads()} thread(s), {size // 2:,} symbols")
    print(f"ours: {ours_s:.2f} s, NMSE {result.metrics['uplink_nmse_db']:.2f} dB")
    print(f"      {peak_mb() - imports_mb:.0f} MB beyond the imports, the updates included")

    baseline, symbols = SionnaUplink(config, estimator), pack(updates)
    trials = {
        chunk: timed(lambda chunk=chunk: baseline(symbols[:, :2048], chunk))[0]
        for chunk in (512, 16, 32, 64, 128, 256, 1024)
    }
    chunk = min(trials, key=trials.get)
    sionna_s, estimate = timed(lambda: baseline(symbols, chunk))
    nmse_db = to_db(float((estimate - symbols.mean(0)).norm() / symbols.mean(0).norm()) ** 2)
    print(f"Sionna, chunks of {chunk}: {sionna_s:.1f} s, NMSE {nmse_db:.2f} dB")
    print(f"uplink: {sionna_s / ours_s:.1f} times faster")

    training = config.training
    usual_s, trained_s = (
        config.network.clients * each
        for each in compare("cnn-mnist", training.batch_size, training.local_steps, 8, "float32")
    )
    print(f"training: usual {usual_s:.1f} s, ours {trained_s:.1f} s (one client's time, times the clients)")
    print(f"whole round: {(sionna_s + usual_s) / (ours_s + trained_s):.1f} times faster")
